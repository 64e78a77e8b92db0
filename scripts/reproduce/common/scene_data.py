"""Unlabelled demos of scenes that no base has seen, and the evaluation of a run whose modes were clustered."""

import json
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from zlib import crc32

import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, STUDY_DIRECTORY, Episodes, make_lock
from common.runs import remove_labels
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.agent import Agent
from lerobot_policy_gpl.api.record import FIRST_DEMO_SEED
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory

TRUTH_FILE = "truth.json"  # each episode's true mode and first plan, which no fit reads
SCENES_PER_DATASET = 1000


def record_unlabelled(task: str, demo_count: int) -> Path:
    """Return a dataset without the `plan` and `mode` columns. Each task name has its own demo scenes."""
    path = STUDY_DIRECTORY / "scenes" / f"{task.rpartition(':')[2].replace('/', '-')}-{demo_count}"
    with make_lock(path.name):
        if not path.exists():
            draft = path.with_name(f"{path.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            seed = FIRST_DEMO_SEED + SCENES_PER_DATASET * (crc32(task.encode()) % 1000)
            library.record(task, demo_count, draft, seed=seed)
            strip_labels(draft)
            draft.rename(path)
    return path


def strip_labels(dataset: Path) -> None:
    demos = LeRobotDemos(dataset)
    is_first_frame = demos.get_column("frame_index") == 0
    truth = {name: demos.get_column(name)[is_first_frame].tolist() for name in ("mode", "plan")}
    (dataset / TRUTH_FILE).write_text(json.dumps(truth))
    remove_labels(dataset)


def read_true_modes(dataset: Path) -> np.ndarray:
    return np.array(json.loads((dataset / TRUTH_FILE).read_bytes())["mode"])


def make_requests(dataset: Path) -> dict[str, str]:
    """Return the request for each true mode: the clusters in which it is the majority.

    A mode that is the majority of no cluster takes the cluster that has the most of its demos.
    """
    true_modes = read_true_modes(dataset)
    clusters = library.inspect(dataset).tasks[0].modes
    counts = {cluster: Counter(true_modes[episodes].tolist()) for cluster, episodes in clusters.items()}
    requests = {}
    for mode in np.unique(true_modes).tolist():
        majority_clusters = [cluster for cluster in counts if counts[cluster].most_common(1)[0][0] == mode]
        requests[mode] = " or ".join(majority_clusters or [max(counts, key=lambda cluster: counts[cluster][mode])])
    return requests


def evaluate_requests(
    agent: Agent, task: str, dataset: Path, episodes_per_mode: int, first_scene: int = FIRST_TEST_SEED
) -> Episodes:
    """Request each true mode on the same scenes. An episode is followed if the task's judge names that mode."""
    episodes = []
    for mode, request in make_requests(dataset).items():
        result = evaluate_agent(
            agent.variant(request), make_env_factory(task), episodes_per_mode, first_scene, label=None
        )
        for episode in result.episodes:
            overrides = {
                "requested_mode": mode,
                "followed": episode.executed_mode == mode,
                "scene": f"{task} {episode.seed}",
            }
            episodes.append(asdict(episode) | overrides)
    return episodes
