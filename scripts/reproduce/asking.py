"""Each kind of request, closed-loop through the shared run.

The simulated operator reads the simulator's state to make a request and to know which mode satisfies it. The policy
does not.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

import lerobot_policy_gpl as library
from common.cache import STUDY_DIRECTORY, Episodes, make_lock
from common.runs import BASES, SHARED_TASKS, TASK_MODES, collect_over_seeds, load_default_run, run_test_episodes
from common.tables import Estimate, compute_follow_rate, compute_rate, format_columns, publish_section
from gpl.data.trajectory import DemoTrajectory
from gpl.inference.episode import Episode
from lerobot_policy_gpl import Away, Cost, Like, Mode, Near, Not

EPISODES_PER_KIND = 100
EXAMPLE_COUNT = 16  # of each task, from scenes that no fit has seen
FIRST_EXAMPLE_SEED = 4_000_000
MODE_CHANGE_STEP = 3
POINTING_ERROR = 0.01  # meters


class Situation(NamedTuple):
    """What the operator knows when it makes a request."""

    env: Any
    mode: str  # the one that should be executed
    other_mode: str
    rng: np.random.Generator

    def point_at(self, mode: str) -> np.ndarray:
        """Return the position of a mode's cube or corner, with a pointing error."""
        return self.env.place(mode) + self.rng.uniform(-POINTING_ERROR, POINTING_ERROR, 2)


class RequestKind(NamedTuple):
    title: str
    tasks: tuple[str, ...]
    make_requests: Callable[[Situation], list[Any]]


@cache
def load_examples() -> list[DemoTrajectory]:
    path = STUDY_DIRECTORY / "examples"
    with make_lock(path.name):
        if not path.exists():
            library.record(SHARED_TASKS, EXAMPLE_COUNT, path, seed=FIRST_EXAMPLE_SEED)
    return list(library.examples(path).values())


def request_several_modes(situation: Situation) -> list[Any]:
    other_tasks = [task for task in SHARED_TASKS if situation.mode not in TASK_MODES[task]]
    return [Mode(situation.mode, *(situation.rng.choice(TASK_MODES[task]) for task in other_tasks))]


def request_negation(situation: Situation) -> list[Any]:
    return [Not(situation.other_mode)]


def request_example(situation: Situation) -> list[Any]:
    task_demos = [demo for demo in load_examples() if demo.task == situation.env.task_description]
    mode_index = situation.env.modes.index(situation.mode)
    mode_demos = task_demos[mode_index::2]  # The modes are recorded in turn.
    return [Like(mode_demos[situation.rng.integers(len(mode_demos))])]


def request_point(situation: Situation) -> list[Any]:
    radius = 0.09 if "corner" in situation.mode else None  # The gripper stops 8 cm short of a corner.
    return [Near(situation.point_at(situation.mode), within=radius)]


def request_avoidance(situation: Situation) -> list[Any]:
    center = situation.point_at(situation.other_mode)
    half_width = 0.08 if "corner" in situation.mode else 0.03
    return [Away(center - half_width, center + half_width)]


def request_cost(situation: Situation) -> list[Any]:
    if situation.mode in TASK_MODES["grasp-angle"]:
        direction = 1 if situation.mode == "anticlockwise" else -1
        angle = direction * situation.rng.uniform(0.5, 1.2)
        return [Cost(lambda plan: 1 - torch.cos(plan["event1.yaw"] - angle))]
    height = 0.07 if situation.mode == "pick" else 0.01
    return [Cost(lambda plan: (plan["event3.z"] - height).abs())]


def request_composition(situation: Situation) -> list[Any]:
    avoidance = Away(situation.point_at(situation.other_mode))
    return ["not push", avoidance, Cost(lambda plan: plan["event1.yaw"].square())]


def request_mode_change(situation: Situation) -> list[Any]:
    return [situation.other_mode if situation.env.steps == 0 else situation.mode]


REQUEST_KINDS = {
    "modes": RequestKind("Several modes: one of each task", SHARED_TASKS, request_several_modes),
    "not": RequestKind("Not this mode", SHARED_TASKS, request_negation),
    "like": RequestKind("Like an episode from another scene", SHARED_TASKS, request_example),
    "near": RequestKind("Near a point", ("two-cubes", "sweep"), request_point),
    "away": RequestKind("Away from a region", ("two-cubes", "sweep"), request_avoidance),
    "cost": RequestKind(
        "A cost: of the wrist's angle, or of the path's height", ("grasp-angle", "pick-or-push"), request_cost
    ),
    "composed": RequestKind("Composed: not a mode, away from a point, and a cost", ("two-cubes",), request_composition),
    "change": RequestKind(f"A change of mode after {MODE_CHANGE_STEP} steps", SHARED_TASKS, request_mode_change),
}


def evaluate_request_kind(base: str, name: str, seed: int) -> Episodes:
    kind = REQUEST_KINDS[name]
    request_steps = (0, MODE_CHANGE_STEP) if name == "change" else (0,)
    requested_modes: dict[int, str] = {}  # by the scene's seed

    def make_request(env: gym.Env, episode: Episode) -> None:
        task: Any = env.unwrapped
        if task.steps in request_steps:
            scene_seed = task.np_random_seed
            mode, other_mode = np.roll(task.modes, scene_seed).tolist()
            requested_modes[scene_seed] = mode
            situation = Situation(task, mode, other_mode, np.random.default_rng(scene_seed))
            episode.steer(*kind.make_requests(situation))

    agent = load_default_run("shared", seed, base)
    episodes = []
    for task_name in kind.tasks:
        results = run_test_episodes(agent, task_name, EPISODES_PER_KIND // len(kind.tasks), seed, make_request)
        episodes += [result | {"requested_mode": requested_modes[result["seed"]]} for result in results]
    return episodes


def evaluate_new_class(base: str, seed: int) -> Episodes:
    """The front and the back half of the table cut across the modes. Only scenes with a cube in each half count."""
    agent = load_default_run("shared", seed, base).variant()
    classes: dict[str, list[DemoTrajectory]] = {"front": [], "back": []}
    for demo in load_examples()[:EXAMPLE_COUNT]:
        classes[_get_table_half(demo.states[-1])].append(demo)
    agent.learn(classes)
    matching_modes: dict[int, list[str]] = {}  # by the scene's seed

    def request_class(env: gym.Env, episode: Episode) -> None:
        task: Any = env.unwrapped
        if task.steps == 0:
            scene_seed = task.np_random_seed
            half = list(classes)[scene_seed % 2]
            matching_modes[scene_seed] = [mode for mode in task.modes if _get_table_half(task.place(mode)) == half]
            episode.steer(half)

    episodes = []
    for result in run_test_episodes(agent, "two-cubes", 2 * EPISODES_PER_KIND, seed, request_class):
        modes = matching_modes[result["seed"]]
        if len(modes) == 1:
            episodes.append(result | {"requested_mode": modes[0]})
    return episodes


def _get_table_half(position: np.ndarray) -> str:
    return "back" if position[1] > 0 else "front"


def evaluate_impossible_request(base: str, seed: int) -> Episodes:
    """Request the point that is farthest from both cubes, of 20 random points on the table."""

    def request_empty_point(env: gym.Env, episode: Episode) -> None:
        task: Any = env.unwrapped
        if task.steps == 0:
            rng = np.random.default_rng(task.np_random_seed)
            points = rng.uniform([-0.12, -0.08], [0.12, 0.08], (20, 2))
            cube_positions = [task.place(mode) for mode in task.modes]
            clearances = np.linalg.norm(points[:, None] - cube_positions, axis=-1).min(axis=1)
            episode.steer(Near(points[clearances.argmax()]))

    return run_test_episodes(load_default_run("shared", seed, base), "two-cubes", 34, seed, request_empty_point)


def build_column(base: str) -> dict[str, Estimate]:
    groups = {kind.title: collect_over_seeds(evaluate_request_kind, base, name) for name, kind in REQUEST_KINDS.items()}
    groups[f"A new class from {EXAMPLE_COUNT} labelled episodes"] = collect_over_seeds(evaluate_new_class, base)
    column = {}
    for title, episodes in groups.items():
        scored = [episode | {"success": episode["success"] and episode["request_met"]} for episode in episodes]
        column[title] = compute_follow_rate(scored)
    impossible = collect_over_seeds(evaluate_impossible_request, base)
    unmet_rate = compute_rate(impossible, lambda episode: not episode["request_met"])
    return column | {"Near a point with no cube: reported as unmet": unmet_rate}


if __name__ == "__main__":
    publish_section("asking", format_columns("Request", {f"`{base}`": build_column(base) for base in BASES}))
