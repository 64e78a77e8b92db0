"""A task: one layout with a start and a goal. The env and the planner share its transition function."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from gpl.meta.search import a_star

# The range of the number of steps in a task's shortest path.
MIN_PATH_LENGTH = 10
MAX_PATH_LENGTH = 20
RANDOM_START_STEPS = 3  # Random actions between a task's start state and an episode's.
TASK_RNG_STREAM = 0  # Separates the layout's random numbers from others that derive from the task's number.


class Task[State](ABC):
    """A deterministic model of one layout. It holds no episode state, so envs can share it.

    Attributes:
        action_space: The actions of every task of this class.
        start_state: The state from which episodes' initial states are sampled.
    """

    action_space: ClassVar[gym.Space]
    start_state: State

    @abstractmethod
    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        """Sample a candidate layout for `generate_task`. It need not be solvable."""

    @abstractmethod
    def apply_action(self, state: State, action: Any) -> State:
        """Return the next state."""

    @abstractmethod
    def estimate_distance(self, state: State) -> float:
        """Return the number of steps to the goal, ignoring obstacles.

        It is 0 only at the goal, and infinite if the goal is known to be unreachable.
        """

    @abstractmethod
    def build_observation(self, state: State) -> np.ndarray:
        """Return the observation of `state`. It may be cached, so the caller must not modify it."""

    @abstractmethod
    def find_plan(self, state: State, horizon: int) -> Sequence[Any]:
        """Return up to `horizon` actions toward the goal."""

    @abstractmethod
    def sample_action(self, rng: np.random.Generator) -> Any:
        """Return a uniformly random action."""

    def sample_initial_state(self, rng: np.random.Generator) -> State:
        """Return the state after `RANDOM_START_STEPS` random actions from `start_state`."""
        state = self.start_state
        for _ in range(RANDOM_START_STEPS):
            state = self.apply_action(state, self.sample_action(rng))
        return state

    def _cache_methods(self, *methods: Any) -> None:
        """Memoize these bound methods on this instance, so that the caches are freed with it."""
        for method in methods:
            setattr(self, method.__name__, cache(method))


class DiscreteTask[State: Hashable](Task[State]):
    """A task with finite states and actions. Its results are memoized, since its states recur."""

    action_space: ClassVar[gym.spaces.Discrete]

    def __init__(self) -> None:
        self._cache_methods(
            self.list_successors,
            self.estimate_distance,
            self.build_observation,
            self.find_plan,
        )

    def list_successors(self, state: State) -> list[tuple[int, State]]:
        """Return an `(action, next state)` pair for each action."""
        actions = range(self.action_space.n)
        return [(action, self.apply_action(state, action)) for action in actions]

    def find_plan(self, state: State, horizon: int) -> Sequence[int]:
        return a_star(state, self.list_successors, self.estimate_distance, horizon)

    def sample_action(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.action_space.n))


def generate_task(task_class: type[Task], task_number: int) -> Task:
    """Return the first candidate layout whose shortest path has `MIN_PATH_LENGTH` to `MAX_PATH_LENGTH` steps.

    Args:
        task_class: The kind of task.
        task_number: The seed of the layout.
    """
    rng = np.random.default_rng([task_number, TASK_RNG_STREAM])
    while True:
        task = task_class(task_number, rng)
        if task.estimate_distance(task.start_state) > MAX_PATH_LENGTH:
            continue
        plan = task.find_plan(task.start_state, MAX_PATH_LENGTH + 1)
        if MIN_PATH_LENGTH <= len(plan) <= MAX_PATH_LENGTH:
            return task
