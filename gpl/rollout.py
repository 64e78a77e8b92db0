"""The rollout loop that recording, evaluation and the studies share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import gymnasium as gym
import numpy as np

from gpl.task import TASK, EnvFactory, Observation


@dataclass
class Rollout[State]:
    """One episode in one env.

    Attributes:
        seed: The seed that the env was reset with.
        state: The actor's data for this episode.
        observation: The latest observation, with the task's text.
        steps: The number of steps taken.
        info: The `info` of the latest step.
    """

    seed: int
    state: State
    observation: Observation
    steps: int = 0
    info: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_env(cls, env: gym.Env, seed: int, begin: Callable[[gym.Env, int], State]) -> Self:
        """Reset `env` with `seed`, and then create the actor's state with `begin(env, seed)`."""
        observation, _ = env.reset(seed=seed)
        state = begin(env, seed)
        return cls(seed, state, add_task_text(env, observation))

    def take_step(self, env: gym.Env, action: np.ndarray) -> bool:
        """Execute `action` in `env`, and return whether the episode has ended."""
        observation, _, terminated, truncated, info = env.step(action)
        self.observation = add_task_text(env, observation)
        self.info = info
        self.steps += 1
        return terminated or truncated

    @property
    def success(self) -> bool:
        """Whether the latest step reported `is_success`."""
        return bool(self.info.get("is_success", False))


def roll_out[State](
    make_env: EnvFactory,
    seeds: Iterable[int],
    begin: Callable[[gym.Env, int], State],
    act: Callable[[list[Observation], list[State]], Sequence[np.ndarray]],
    batch_size: int = 1,
) -> Iterator[Rollout[State]]:
    """Run one episode for each seed.

    Every episode starts with `reset(seed=seed)`, so its scene depends on neither the actor nor `batch_size`. An env
    takes its next seed only after the caller has received its last episode, so outcomes can affect later episodes.

    Args:
        make_env: Creates an env. Envs are reused between episodes, and closed when the iteration ends.
        seeds: The episodes' seeds, which are consumed lazily.
        begin: From a newly reset env and its seed to the actor's state for that episode.
        act: From the observations and states of the active episodes to one action for each.
        batch_size: The maximum number of concurrent episodes.

    Yields:
        Each episode, as soon as it ends.
    """
    pending_seeds = iter(seeds)
    idle_envs: list[gym.Env] = []
    active_rollouts: dict[gym.Env, Rollout[State]] = {}
    with ExitStack() as exit_stack:
        while True:
            for seed in islice(pending_seeds, batch_size - len(active_rollouts)):
                env = idle_envs.pop() if idle_envs else exit_stack.enter_context(make_env())
                active_rollouts[env] = Rollout.from_env(env, seed, begin)
            if not active_rollouts:
                return

            observations = [rollout.observation for rollout in active_rollouts.values()]
            states = [rollout.state for rollout in active_rollouts.values()]
            actions = act(observations, states)
            for env, action in zip(list(active_rollouts), actions, strict=True):
                has_ended = active_rollouts[env].take_step(env, action)
                if has_ended:
                    idle_envs.append(env)
                    yield active_rollouts.pop(env)


def add_task_text(env: gym.Env, observation: Observation) -> Observation:
    """Return a copy of `observation` with the env's `task_description` under the key `TASK`."""
    return {**observation, TASK: env.get_wrapper_attr("task_description")}
