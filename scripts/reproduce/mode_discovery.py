"""Mode discovery: the number of modes found in random subsets of demos, and the routes found in D3IL's Avoiding.

    python scripts/reproduce/mode_discovery.py [one-cube|unitree-g1|two-cubes|...|d3il-avoiding]...

Name some datasets to measure those alone. The recordings are read from the directory that GPL_TEST_DATA names.
"""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from common.cache import FIRST_TEST_SEED, load_or_compute
from common.runs import make_task_factory
from common.tables import publish_section
from gpl.data.collection import collect_demos
from gpl.data.table import DemoDataset, FrameTable
from gpl.modes.assignment import ModeAssignment
from gpl.modes.trajectory_features import TrajectoryFeatures
from gpl.plans.arms import find_arms
from gpl.report.markdown import format_markdown_table
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import LeRobotDemos

HUMANOID = "unitree-g1"
AVOIDING = "d3il-avoiding"
STRATEGY_COUNTS = {
    "one-cube": 1,
    HUMANOID: 1,
    "two-cubes": 2,
    "grasp-angle": 2,
    "pick-or-push": 2,
    "sweep": 2,
    "maze": 2,
}
SIMULATED_DEMO_COUNT = 200
FIRST_SCENE_SEED = 3_000_000  # The thresholds were tuned on other scenes, and on subsets with seeds below 10,000.
SUBSET_COUNT = 100
SUBSET_SIZE = 25
OBSTACLE_ROWS = {-0.1: [0.5], 0.08: [0.425, 0.575], 0.26: [0.35, 0.5, 0.65]}  # the cylinders' x by y, in meters


@dataclass(frozen=True)
class ArrayDemos:
    """A `DemoDataset` of one task with no camera. Each episode maps `STATE` and `ACTION` to an array."""

    episodes: Sequence[dict[str, Any]]
    dimension_names: dict[str, Sequence[str]]
    fps: float
    cameras: Sequence[str] = ()
    columns: Sequence[str] = (STATE, ACTION)
    tasks: Sequence[str] = ("task",)

    def get_column(self, name: str) -> np.ndarray:
        if name in self.columns:
            return np.concatenate([episode[name] for episode in self.episodes])
        lengths = [len(episode[STATE]) for episode in self.episodes]
        episode_indices = np.repeat(np.arange(len(lengths)), lengths)
        return episode_indices if name == "episode_index" else np.zeros_like(episode_indices)

    def get_dimension_names(self, column: str) -> Sequence[str]:
        return self.dimension_names.get(column, ())

    def read_images(self, rows: Sequence[int], cameras: Sequence[str]) -> dict[str, Any]:
        return {}


def simulate_demos(task: str) -> dict[str, Any]:
    """Return the arguments of `ArrayDemos` for the demos of the task's scripted expert."""
    make_env = make_task_factory(task)
    episodes = []
    for scene in collect_demos(make_env, SIMULATED_DEMO_COUNT, FIRST_SCENE_SEED):
        episodes += [{key: [frame[key].tolist() for frame in demo] for key in (STATE, ACTION)} for demo in scene.demos]
    with make_env() as env:
        dimension_names = env.get_wrapper_attr("feature_names")
        fps = env.metadata["render_fps"]
    return {"episodes": episodes, "dimension_names": dimension_names, "fps": fps}


@cache
def load_demos(name: str) -> ArrayDemos:
    if name != HUMANOID:
        return ArrayDemos(**load_or_compute(simulate_demos, name))
    table = FrameTable(LeRobotDemos(Path(os.environ["GPL_TEST_DATA"], name)))
    episodes = [{STATE: table.state[span], ACTION: table.action[span]} for span in table.spans]
    dimension_names = {key: table.demos.get_dimension_names(key) for key in (STATE, ACTION)}
    return ArrayDemos(episodes, dimension_names, table.fps)


def find_episode_modes(demos: ArrayDemos) -> list[int]:
    table = FrameTable(cast(DemoDataset, demos))
    moving_arms = [arm for arm in find_arms(table) if arm.names]
    features = TrajectoryFeatures.from_table(table, moving_arms)
    return ModeAssignment.from_clusters(table, features, labels={}).mode[table.starts].tolist()


def count_subset_modes(name: str, has_names: bool) -> list[int]:
    """Return the number of modes in each subset. The grippers are detected anew in each."""
    demos = load_demos(name)
    if not has_names:
        demos = replace(demos, dimension_names={})
    mode_counts = []
    for seed in range(FIRST_TEST_SEED, FIRST_TEST_SEED + SUBSET_COUNT):
        indices = np.random.default_rng(seed).choice(len(demos.episodes), SUBSET_SIZE, replace=False)
        subset = replace(demos, episodes=[demos.episodes[index] for index in indices])
        mode_counts.append(len(set(find_episode_modes(subset))))
    return mode_counts


def find_true_route(positions: np.ndarray) -> tuple[int, ...]:
    """Return the index of the gap through which the rod first crosses each row of obstacles."""
    route = []
    for row_y, obstacle_xs in OBSTACLE_ROWS.items():
        crossing_frame = np.argmax(positions[:, 1] > row_y)
        route.append(int(np.searchsorted(obstacle_xs, positions[crossing_frame, 0])))
    return tuple(route)


def describe_routes() -> str:
    frames = pd.read_csv(Path(os.environ["GPL_TEST_DATA"], AVOIDING, "trajectories.csv"))
    episodes = [
        {STATE: rows[["x", "y"]].to_numpy(), ACTION: rows[["target_x", "target_y"]].to_numpy()}
        for _, rows in frames.groupby("episode")
    ]
    modes = find_episode_modes(ArrayDemos(episodes, {STATE: ["x", "y"]}, fps=30))
    routes = [find_true_route(episode[STATE]) for episode in episodes]
    pairs = set(zip(modes, routes, strict=True))
    route_counts = Counter(mode for mode, _ in pairs)
    pure_routes = {route for mode, route in pairs if route_counts[mode] == 1}
    return (
        f"The {len(episodes)} demos of `{AVOIDING}` give {len(route_counts)} modes, "
        f"and {len(pure_routes)} of the {len(set(routes))} routes are pure modes."
    )


def format_subset_table(names: list[str]) -> str:
    rows = []
    for name in names:
        expected_count = STRATEGY_COUNTS[name]
        results = [load_or_compute(count_subset_modes, name, has_names) for has_names in (True, False)]
        cells = [f"{mode_counts.count(expected_count)} of {len(mode_counts)}" for mode_counts in results]
        rows.append([f"`{name}`", expected_count, *cells])
    header = ["Dataset", "Strategies", "Subsets with that many modes", "Without dimension names"]
    return format_markdown_table(header, rows)


if __name__ == "__main__":
    dataset_names = sys.argv[1:] or [*STRATEGY_COUNTS, AVOIDING]
    paragraphs = [format_subset_table([name for name in dataset_names if name != AVOIDING])]
    if AVOIDING in dataset_names:
        paragraphs.append(load_or_compute(describe_routes))
    if sys.argv[1:]:
        print(*paragraphs, sep="\n\n")
    else:
        publish_section("mode-discovery", *paragraphs)
