"""The 96 human demos of D3IL's Avoiding task: route diversity, route requests, and adaptation to blocked gaps.

The demos are read from `$GPL_TEST_DATA/d3il-avoiding/trajectories.csv`, and rendered by the bundled task `avoiding`.
"""

import json
import os
import shutil
import sys
from collections import Counter
from contextlib import ExitStack
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
from datasets import disable_progress_bars
from jaxtyping import Float
from lerobot.datasets import LeRobotDataset
from scipy.stats import entropy

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, STUDY_DIRECTORY, Episodes, load_or_compute, make_lock
from common.runs import BATCH_SIZE, load_or_fit, make_task_factory, run_episodes, tag_episodes
from common.scene_data import TRUTH_FILE, make_requests, read_true_modes
from common.tables import compute_follow_rate, compute_success_rate, format_columns, publish_section
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.rollout import roll_out
from gpl.task import ACTION, MODE, STATE, TASK, Observation
from gpl_tasks.avoiding import (
    CAMERA,
    GAPS,
    MAX_TARGET_STEP,
    ROUTES,
    SUBSTEP_COUNT,
    Avoiding,
    find_route,
)

TASK_NAME = "avoiding"
BASE = "pi0-nano"
EPISODE_COUNT = 480
OPEN_ROUTE_COUNT = 4
DEPLOYMENT_COUNT = 16
SCORED_EPISODES = range(15, 40)  # the 16th to the 40th
SCORER_NAMES = ("auto", "table")

type Recording = Float[np.ndarray, "frame 4"]  # the rod's (x, y), then its target's


@cache
def read_recordings() -> list[Recording]:
    """Return each demo at the recording's frame rate, which is that of the env's substeps."""
    path = Path(os.environ["GPL_TEST_DATA"]) / "d3il-avoiding" / "trajectories.csv"
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    episode_indices = rows[:, 0]
    return [rows[episode_indices == index, 2:] for index in np.unique(episode_indices)]


def compute_actions(recording: Recording) -> Float[np.ndarray, "step 2"]:
    """Return the env's actions that pass through every `SUBSTEP_COUNT`th recorded target."""
    targets = recording[::SUBSTEP_COUNT, 2:]
    actions = np.diff(targets, axis=0) / MAX_TARGET_STEP
    return actions.clip(-1, 1).astype(np.float32)


def replay_recordings() -> dict[str, float]:
    """Execute each demo's actions open-loop. Return the successes, and errors in meters up to each episode's end."""
    env = Avoiding()
    success_count = 0
    errors = []
    lags = []
    for recording in read_recordings():
        env.reset()
        for action in compute_actions(recording):
            _, _, terminated, _, info = env.step(action)
            if terminated:
                break
        success_count += info["is_success"] and info["executed_mode"] == find_route(recording[:, :2])
        positions, targets = np.hsplit(recording[: len(env.path)], 2)
        errors.extend(np.linalg.norm(positions - env.path, axis=1))
        lags.extend(np.linalg.norm(positions - targets, axis=1))
    return {"success_count": success_count, "rms_error": _compute_rms(errors), "rms_lag": _compute_rms(lags)}


def _compute_rms(values: list[float]) -> float:
    return float(np.sqrt(np.square(values).mean()))


def build_dataset() -> Path:
    """Return the demos as a LeRobot dataset with no labels, writing it if it does not exist."""
    path = STUDY_DIRECTORY / TASK_NAME
    with make_lock(path.name):
        if not path.exists():
            draft_path = path.with_suffix(".draft")
            shutil.rmtree(draft_path, ignore_errors=True)
            _write_dataset(draft_path)
            draft_path.rename(path)
    return path


def _write_dataset(path: Path) -> None:
    disable_progress_bars()
    env = Avoiding()
    features: dict[str, Any] = {
        CAMERA: {"dtype": "image", "shape": (env.image_size, env.image_size, 3), "names": None},
    }
    for key in (STATE, ACTION):
        names = env.feature_names[key]
        features[key] = {"dtype": "float32", "shape": (len(names),), "names": names}

    fps = env.metadata["render_fps"]
    dataset = LeRobotDataset.create("local/demos", fps, features, path, use_videos=False, video_backend="pyav")
    routes = [find_route(recording[:, :2]) for recording in read_recordings()]
    for recording in read_recordings():
        for row, action in zip(recording[::SUBSTEP_COUNT], compute_actions(recording), strict=False):
            observation = env.make_observation(position=row[:2], target=row[2:])
            dataset.add_frame({**observation, ACTION: action, TASK: env.task_description})
        dataset.save_episode()
    dataset.finalize()
    (path / TRUTH_FILE).write_text(json.dumps({MODE: routes}))


@cache
def load_agent() -> Agent:
    """Return the agent, with the run's default number of denoising steps."""
    agent = load_or_fit(BASE, build_dataset(), "default")
    return agent.variant(denoising_steps=None)


def evaluate_unsteered(guidance: float) -> Episodes:
    agent = load_agent().variant(guidance=guidance)
    return run_episodes(agent, TASK_NAME, {}, EPISODE_COUNT, FIRST_TEST_SEED, batch_size=BATCH_SIZE)


def evaluate_requests() -> Episodes:
    """Request each true route equally often, as the modes in which it is the majority."""
    requests = make_requests(build_dataset())
    episodes_per_route = EPISODE_COUNT // len(requests)
    episodes: Episodes = []
    for route, request in requests.items():
        agent = load_agent().variant(request)
        first_seed = FIRST_TEST_SEED + len(episodes)
        route_episodes = run_episodes(agent, TASK_NAME, {}, episodes_per_route, first_seed, batch_size=BATCH_SIZE)
        episodes += tag_episodes(route_episodes, requested_mode=route)
    return episodes


def sample_blockings() -> list[tuple[str, ...]]:
    """Return each deployment's open gaps, sampled without replacement from all sets that leave 4 routes."""
    blockings = []
    for gap_count in range(len(GAPS)):
        for open_gaps in combinations(GAPS, gap_count):
            open_routes = [gaps for gaps in ROUTES.values() if set(gaps) <= set(open_gaps)]
            if len(open_routes) == OPEN_ROUTE_COUNT:
                blockings.append(open_gaps)
    indices = np.random.default_rng(0).choice(len(blockings), DEPLOYMENT_COUNT, replace=False)
    return [blockings[index] for index in indices]


def run_deployments(scorer_name: str) -> Episodes:
    """Run independent deployments, each with its own blocking and outcome store. They share the backbone's passes."""
    blockings = sample_blockings()
    agents = [load_agent().variant(scorer=scorer_name) for _ in blockings]

    def start_episode(env: gym.Env, seed: int) -> Episode:
        deployment = seed % DEPLOYMENT_COUNT
        cast(Avoiding, env.unwrapped).open_gaps = set(blockings[deployment])
        return agents[deployment].start_env_episode(env, seed)

    def select_actions(observations: list[Observation], episodes: list[Episode]) -> list[np.ndarray]:
        for observation, episode in zip(observations, episodes, strict=True):
            if episode.plan is None:
                episode.preview(observation)  # This selects the plan by the outcomes of the episode's own agent.
        return load_agent().act(observations, episodes)

    make_env = make_task_factory(TASK_NAME, shift="blocked")
    results = []
    with ExitStack() as exit_stack:
        for agent in agents:
            exit_stack.enter_context(agent.adapting(":memory:"))
        for index in range(SCORED_EPISODES.stop):
            first_seed = FIRST_TEST_SEED + index * DEPLOYMENT_COUNT
            seeds = range(first_seed, first_seed + DEPLOYMENT_COUNT)
            for rollout in roll_out(make_env, seeds, start_episode, select_actions, DEPLOYMENT_COUNT):
                rollout.state.report(rollout.success)
                deployment = rollout.seed % DEPLOYMENT_COUNT  # The intervals are clustered by it.
                results.append({"index": index, "scene": deployment, "success": rollout.success})
    return results


def compute_route_entropy(episodes: Episodes) -> float:
    """Return the entropy of the successful episodes' routes, in base 24."""
    route_counts = Counter(episode["executed_mode"] for episode in episodes if episode["success"])
    return float(entropy(list(route_counts.values()), base=len(ROUTES)))


def count_pure_routes() -> int:
    """Return the number of routes that have a mode which contains no other route's demo."""
    routes = read_true_modes(build_dataset())
    modes = library.inspect(build_dataset()).tasks[0].modes
    route_sets = [frozenset(routes[episode_indices]) for episode_indices in modes.values()]
    return len({route_set for route_set in route_sets if len(route_set) == 1})


def build_column() -> dict[str, Any]:
    unsteered = load_or_compute(evaluate_unsteered, 1)
    plan_free = load_or_compute(evaluate_unsteered, 0)
    column = {
        "Routes that have a pure mode, of 24": load_or_compute(count_pure_routes),
        "Unsteered: success": compute_success_rate(unsteered),
        "Unsteered: route entropy": f"{compute_route_entropy(unsteered):.3f}",
        "Plan-free executor: success": compute_success_rate(plan_free),
        "Plan-free executor: route entropy": f"{compute_route_entropy(plan_free):.3f}",
        "Requested route: followed and succeeded": compute_follow_rate(load_or_compute(evaluate_requests)),
    }
    for scorer_name in SCORER_NAMES:
        episodes = load_or_compute(run_deployments, scorer_name)
        scored_episodes = [episode for episode in episodes if episode["index"] in SCORED_EPISODES]
        column[f"4 routes left, episodes 16 to 40: `{scorer_name}`"] = compute_success_rate(scored_episodes)
    return column


def main() -> None:
    if "GPL_TEST_DATA" not in os.environ:
        sys.exit("Set GPL_TEST_DATA to the directory that contains d3il-avoiding/trajectories.csv.")
    replay = replay_recordings()
    replay_text = (
        f"Replayed open-loop, {replay['success_count']} of the {len(read_recordings())} recorded command sequences "
        f"succeed on their own route. The rod's RMS distance from the recorded one is "
        f"{1000 * replay['rms_error']:.1f} mm, and that of the recorded command is {1000 * replay['rms_lag']:.1f} mm."
    )
    publish_section("avoiding", replay_text, format_columns("Measure", {f"`{BASE}`": build_column()}))


if __name__ == "__main__":
    main()
