"""The datasets, runs and rollouts that the studies of the GPL agent share."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import pyarrow.parquet as pq

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, STUDY_DIRECTORY, Episodes, load_or_compute, make_lock
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.agent import Agent
from gpl.runs.manifest import MANIFEST_FILE
from gpl.task import MODE, PLAN, EnvFactory
from gpl_tasks import TABLETOP_STEP_LIMITS
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.fit_job import FitJob

TRAINING_SEEDS = (0, 1, 2)
BASES = ("pi0-nano", "pi05-nano")
SHARED_TASKS = ("two-cubes", "grasp-angle", "pick-or-push", "sweep")  # One run, named `shared`, is fitted on all four.
TASK_MODES: dict[str, list[str]] = {
    task["name"]: task["modes"] for task in library.tasks() if task["name"] in TABLETOP_STEP_LIMITS
}
LABEL_COLUMNS = [PLAN, MODE]
BATCH_SIZE = 50


def get_task_id(task: str) -> str:
    """Return the name that `gpl eval --task` takes for a bundled task or one of its variants."""
    family, _, _ = task.partition("@")
    return task if f"gpl/{family}" in gym.registry else f"gpl_tasks:gpl-variant/{task}"


def record_dataset(task: str, demo_count: int = 300, has_labels: bool = True) -> Path:
    """Return a dataset of the task, recording it if it does not exist.

    Args:
        task: A task, or `shared` for `SHARED_TASKS` with some hidden targets and false starts.
        demo_count: The number of demos of each task.
        has_labels: Whether to keep the `plan` and `mode` columns.
    """
    suffix = "" if has_labels else "-unlabelled"
    path = STUDY_DIRECTORY / f"{task}-{demo_count}{suffix}"
    with make_lock(path.name):
        if path.exists():
            return path
        record = partial(library.record, episodes=demo_count, out=path.with_suffix(".draft"), overwrite=True)
        if task == "shared":
            draft_path = record(SHARED_TASKS, shift="hidden", shifted=0.5, false_starts=0.25)
        else:
            draft_path = record(get_task_id(task))
        if not has_labels:
            remove_labels(draft_path)
        draft_path.rename(path)
    return path


def remove_labels(dataset: Path) -> None:
    """Delete the `plan` and `mode` columns of a dataset, in place."""
    for path in dataset.glob("data/*/*.parquet"):
        frames = pq.read_table(path).drop_columns(LABEL_COLUMNS)
        pq.write_table(frames.replace_schema_metadata(), path)
    info_path = dataset / "meta/info.json"
    info = json.loads(info_path.read_bytes())
    for column in LABEL_COLUMNS:
        del info["features"][column]
    info_path.write_text(json.dumps(info))


def load_or_fit(base: str | Path, dataset: Path, name: str, **fit_options: Any) -> Agent:
    """Return the agent of a run, fitting it if it does not exist. `name` must distinguish the `fit_options`."""
    directory = STUDY_DIRECTORY / "runs" / f"{Path(base).name} {dataset.name} {name}"
    with make_lock(directory.name):
        if (directory / MANIFEST_FILE).exists():
            agent = library.load(directory)
        else:
            agent = library.fit(base, dataset, directory, resume=True, **fit_options)
    # The studies compare with the stock base, so they take its number of denoising steps.
    return agent.variant(denoising_steps=agent.backbone.spec.denoising_steps)


@cache
def load_default_run(task: str, seed: int, base: str = "pi0-nano") -> Agent:
    """Return the agent of a fit with default options on `record_dataset(task)`."""
    return load_or_fit(base, record_dataset(task), f"seed {seed}", seed=seed)


def load_run_for_task(task: str, seed: int, base: str = "pi0-nano") -> Agent:
    """Return the shared run if it covers `task`, and otherwise that task's own run."""
    return load_default_run("shared" if task in SHARED_TASKS else task, seed, base)


def fit_other_heads(agent: Agent, dataset: Path, kinds: Iterable[str]) -> tuple[dict[str, Agent], FitJob]:
    """Return an agent for each kind of plan head, with the executor of `agent`, and the job that fitted them."""
    manifest = agent.fitted.manifest
    job = FitJob(Checkpoint(manifest.base.source), dataset, manifest.config.model_dump(mode="json"))
    agents = {}
    for kind in kinds:
        head_config = job.config.head.model_copy(update={"kind": kind})
        run = replace(agent.fitted, planner=job.planner_trainer(head_config))
        agents[kind] = Agent(agent.backbone, agent.interface, run, agent.settings)
    return agents, job


def make_task_factory(task: str, **env_options: Any) -> EnvFactory:
    """Return a function that makes the task's env."""
    env_options["disable_env_checker"] = True
    return partial(make_env_factory(get_task_id(task)), **env_options)


def run_test_episodes(
    agent: Agent, task: str, episode_count: int, training_seed: int, operator: Any = None, **env_options: Any
) -> Episodes:
    """Evaluate on the test scenes of `training_seed`. Each training seed has scenes of its own."""
    first_seed = FIRST_TEST_SEED + episode_count * training_seed
    return run_episodes(agent, task, env_options, episode_count, first_seed, batch_size=BATCH_SIZE, operator=operator)


def run_episodes(
    agent: Agent, task: str, env_options: dict[str, Any], episode_count: int, first_seed: int, **options: Any
) -> Episodes:
    """Evaluate on consecutive seeds, with the `options` of `evaluate_agent`. Each result has a `scene` key."""
    make_env = make_task_factory(task, **env_options)
    evaluation = evaluate_agent(agent, make_env, episode_count, first_seed, label=None, **options)
    return [asdict(episode) | {"scene": f"{task} {episode.seed}"} for episode in evaluation.episodes]


def run_each_mode(agent: Agent, task: str, episode_count: int, training_seed: int, **settings: Any) -> Episodes:
    """Request each of the task's modes on the same scenes. Each result has a `requested_mode` key."""
    episodes = []
    for mode in TASK_MODES[task]:
        mode_episodes = run_test_episodes(agent.variant(mode, **settings), task, episode_count, training_seed)
        episodes += tag_episodes(mode_episodes, requested_mode=mode)
    return episodes


def tag_episodes(episodes: Episodes, **tags: Any) -> Episodes:
    """Return copies of the episodes with these keys added."""
    return [episode | tags for episode in episodes]


def collect_over_seeds(function: Callable[..., Episodes], *arguments: Any) -> Episodes:
    """Concatenate the cached results of `function(*arguments, seed)` over the training seeds."""
    episodes = []
    for seed in TRAINING_SEEDS:
        episodes += load_or_compute(function, *arguments, seed)
    return episodes
