"""The Gymnasium env over a set of tasks of one class."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np

from gpl.errors import ConfigError, SimulatorError, summarize_error
from gpl_tasks.when_to_plan.grid import MAX_PIXEL_VALUE
from gpl_tasks.when_to_plan.task import Task, generate_task

STEP_LIMIT = 60
MAX_OBSERVATION_MAGNITUDE = 10  # Of an observation that is not an image.


class World(gym.Env):
    """Episodes on numbered tasks. A seed selects `tasks[seed % len(tasks)]`, and randomizes the initial state.

    The reward is -1 per step. An episode whose goal has become unreachable terminates, and also gets -1 for each step
    that remained until `STEP_LIMIT`.

    Args:
        kind: The subclass of `Task`, as the entry point `module:class`.
        tasks: The numbers of the layouts.
        noise: The probability that an action is replaced by a random one.

    Raises:
        ConfigError: If `noise` or `tasks` is out of range.
        SimulatorError: If a dependency of the task is not installed.
    """

    def __init__(self, kind: str, tasks: Sequence[int] = range(20), noise: float = 0) -> None:
        if not 0 <= noise <= 1:
            raise ConfigError(f"noise must be a probability from 0 to 1, not {noise}.")
        if len(tasks) == 0 or min(tasks) < 0:
            raise ConfigError(f"tasks must list at least one task number, and no negative one, not {tasks}.")
        self.kind = kind
        self.tasks = tasks
        self.noise = noise
        self.task = _load_task(kind, tasks[0])
        self.action_space = self.task.action_space
        self.observation_space = _build_observation_space(self.task)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        task_count = len(self.tasks)
        task_index = self.np_random.integers(task_count) if seed is None else seed % task_count
        self.task = _load_task(self.kind, self.tasks[int(task_index)])
        self.step_count = 0
        self.state = self.task.sample_initial_state(self.np_random)
        return self._build_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.noise and self.np_random.random() < self.noise:
            action = self.task.sample_action(self.np_random)
        self.state = self.task.apply_action(self.state, action)
        self.step_count += 1

        distance = self.distance()
        is_success = distance == 0
        is_unreachable = distance == inf
        reward = -1.0
        if is_unreachable:
            reward -= STEP_LIMIT - self.step_count
        terminated = is_success or is_unreachable
        truncated = self.step_count >= STEP_LIMIT
        return self._build_observation(), reward, terminated, truncated, {"is_success": is_success}

    def plan(self, _: object, horizon: int) -> Sequence[Any]:
        """Return up to `horizon` actions toward the goal. `World.plan` serves as the `plan` of `ReactOrPlan`.

        It ignores the observation: as in the paper, the planner has the true state and transition function.
        """
        return self.task.find_plan(self.state, horizon)

    def distance(self, _: object = None) -> float:
        """Estimate the number of steps to the goal. `World.distance` serves as the `distance` of `ReactOrPlan`."""
        return self.task.estimate_distance(self.state)

    def _build_observation(self) -> np.ndarray:
        return self.task.build_observation(self.state).copy()


@lru_cache(maxsize=64)  # Envs share each task and its memoized plans.
def _load_task(entry_point: str, task_number: int) -> Task:
    try:
        return generate_task(resolve_name(entry_point), task_number)
    except ImportError as error:
        raise SimulatorError(
            f"Cannot import {entry_point}: {summarize_error(error)}. Install GPL with `.[when-to-plan]`."
        ) from error


def _build_observation_space(task: Task) -> gym.spaces.Box:
    observation = task.build_observation(task.start_state)
    if observation.dtype == np.uint8:
        return gym.spaces.Box(0, MAX_PIXEL_VALUE, observation.shape, np.uint8)
    return gym.spaces.Box(
        low=-MAX_OBSERVATION_MAGNITUDE,
        high=MAX_OBSERVATION_MAGNITUDE,
        shape=observation.shape,
        dtype=observation.dtype.type,
    )
