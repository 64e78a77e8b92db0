"""The meta-MDP: at each decision, a meta-policy reads a few signals and selects one option, which has a cost.

    observation = (signals, previous option) of the last 4 decisions
    reward = task reward - cost of the option

A `System` defines the signals and executes the options. Its methods take many episodes at once, so that those can share
a model's forward passes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from jaxtyping import Float

HISTORY_LENGTH = 4  # Decisions in an observation.
MAX_SIGNAL_MAGNITUDE = 10.0
POLICY_RNG_STREAM = 4  # Separates the policy's random numbers from others that derive from the episode's seed.

type MetaObservation = Float[np.ndarray, "observation"]
type OptionPolicy = Callable[["DecisionHistory", np.random.Generator], int]
"""Maps an episode's history and random generator to the index of an option."""


@dataclass(frozen=True)
class Option:
    """An action of the meta-MDP.

    Attributes:
        name: Identifies it in a meta-policy's file.
        cost: Subtracted from the reward each time that it is selected.
    """

    name: str
    cost: float


@dataclass(frozen=True)
class OptionResult:
    """The result of executing one option in one episode.

    Attributes:
        reward: The task's reward, without the option's cost.
        ended: Whether the episode ended. A timeout is terminal, as a failure is.
        success: Whether the episode succeeded.
    """

    reward: float
    ended: bool
    success: bool


class System[Episode](Protocol):
    """What a meta-policy controls. `Episode` is any object that holds one episode's state.

    Attributes:
        options: The options to select from.
        signals: The names of the signals, in the order in which `sense` returns them.
    """

    options: Sequence[Option]
    signals: Sequence[str]

    def begin(self, seed: int) -> Episode:
        """Start an episode with this seed."""

    def sense(self, episodes: Sequence[Episode]) -> Float[np.ndarray, "episode signal"]:
        """Compute each episode's signals for its next decision. Each signal should have a magnitude of about 1."""

    def carry_out(self, episodes: Sequence[Episode], options: Sequence[int]) -> Sequence[OptionResult]:
        """Execute one option in each episode. `options` holds indices into `self.options`."""


class DecisionHistory:
    """One episode's decisions, oldest first.

    Attributes:
        signals: The signals at each decision, including a pending one.
        taken: The index of the option that was selected at each decision.
    """

    def __init__(self) -> None:
        self.signals: list[np.ndarray] = []
        self.taken: list[int] = []

    def build_observation(self, option_count: int) -> MetaObservation:
        """Return the last `HISTORY_LENGTH` decisions as one vector, newest first and padded with zeros.

        Each contributes its clipped signals, followed by the previous option as a one-hot vector of `option_count`.
        """
        signal_count = len(self.signals[0])
        window = np.zeros((HISTORY_LENGTH, signal_count + option_count), np.float32)
        newest_first = reversed(range(len(self.signals)))
        for row, decision_index in zip(window, newest_first, strict=False):
            signals = self.signals[decision_index]
            row[:signal_count] = signals.clip(-MAX_SIGNAL_MAGNITUDE, MAX_SIGNAL_MAGNITUDE)
            if decision_index > 0:
                previous_option = self.taken[decision_index - 1]
                row[signal_count + previous_option] = 1
        return window.ravel()


class MetaStep(NamedTuple):
    """The return value of Gymnasium's `step`."""

    observation: MetaObservation
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class MetaEnv(gym.Env):
    """A system as a Gymnasium env, with one episode at a time.

    Args:
        system: The system. Several envs may share it.
        stride: The increment from one episode's seed to the next, when `reset` gets no seed. The first is then 0.
    """

    def __init__(self, system: System, stride: int = 1) -> None:
        self.system = system
        self.stride = stride
        self.episode_seed = -stride
        self.action_space = gym.spaces.Discrete(len(system.options))
        observation_size = compute_observation_size(len(system.signals), len(system.options))
        self.observation_space = gym.spaces.Box(-MAX_SIGNAL_MAGNITUDE, MAX_SIGNAL_MAGNITUDE, (observation_size,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[MetaObservation, dict[str, Any]]:
        super().reset(seed=seed)
        self.start_episode(seed)
        _record_signals([self])
        return self.build_observation(), {}

    def step(self, action: int) -> MetaStep:
        return step_envs([self], [action])[0]

    def start_episode(self, seed: int | None = None) -> None:
        """Start an episode, without computing its signals. `seed` defaults to the previous seed plus `stride`."""
        if seed is None:
            seed = self.episode_seed + self.stride
        self.episode_seed = seed
        self.episode = self.system.begin(seed)
        self.history = DecisionHistory()

    def build_observation(self) -> MetaObservation:
        """Return the observation of the latest decision."""
        return self.history.build_observation(len(self.system.options))


def compute_observation_size(signal_count: int, option_count: int) -> int:
    """Return the length of an observation of a system with these counts."""
    return HISTORY_LENGTH * (signal_count + option_count)


def _record_signals(envs: Sequence[MetaEnv]) -> None:
    """Append the current signals to each env's history, with one call to the system that the envs share."""
    if not envs:
        return
    system = envs[0].system
    batch_signals = system.sense([env.episode for env in envs])
    for env, signals in zip(envs, batch_signals, strict=True):
        env.history.signals.append(signals)


def step_envs(envs: Sequence[MetaEnv], actions: Sequence[int], auto_reset: bool = False) -> list[MetaStep]:
    """Step envs that share a system, as one batch.

    Args:
        envs: At least one env.
        actions: The index of an option for each env.
        auto_reset: Whether an env whose episode ends starts the next, and returns its first observation.
    """
    system = envs[0].system
    option_indices = [int(action) for action in actions]
    results = system.carry_out([env.episode for env in envs], option_indices)

    active_envs = []
    for env, option_index, result in zip(envs, option_indices, results, strict=True):
        env.history.taken.append(option_index)
        if result.ended and auto_reset:
            env.start_episode()
        if auto_reset or not result.ended:
            active_envs.append(env)
    _record_signals(active_envs)

    return [
        MetaStep(
            observation=env.build_observation(),
            reward=result.reward - system.options[option_index].cost,
            terminated=result.ended,
            truncated=False,
            info={"is_success": result.success},
        )
        for env, option_index, result in zip(envs, option_indices, results, strict=True)
    ]


@dataclass
class EpisodeReturn[Episode]:
    """One episode that `play` ran.

    Attributes:
        episode: The system's state at the end.
        history: The signals and the selected options.
        total: The undiscounted return, including the options' costs.
        success: Whether the episode succeeded.
    """

    episode: Episode
    history: DecisionHistory
    total: float = 0
    success: bool = False


def play[Episode](
    system: System[Episode], decide: OptionPolicy, seeds: Iterable[int], at_once: int = 64
) -> Iterator[EpisodeReturn[Episode]]:
    """Run one episode for each seed.

    Args:
        system: The system to run.
        decide: A `MetaPolicy`, or any function from a history and a random generator to the index of an option.
        seeds: The episodes' seeds.
        at_once: The number of episodes in a batch. Use 1 for a real robot.

    Yields:
        The finished episodes, in the order of `seeds`.
    """
    for batch_seeds in batched(seeds, at_once):
        yield from _run_batch(system, decide, batch_seeds)


def _run_batch[Episode](
    system: System[Episode], policy: OptionPolicy, seeds: Sequence[int]
) -> list[EpisodeReturn[Episode]]:
    rngs = {}
    results = {}
    for seed in seeds:
        env = MetaEnv(system)
        rngs[env] = np.random.default_rng([seed, POLICY_RNG_STREAM])
        env.start_episode(seed)
        results[env] = EpisodeReturn(env.episode, env.history)

    active_envs = list(results)
    _record_signals(active_envs)
    while active_envs:
        actions = [policy(env.history, rngs[env]) for env in active_envs]
        steps = step_envs(active_envs, actions)
        unfinished_envs = []
        for env, step in zip(active_envs, steps, strict=True):
            results[env].total += step.reward
            results[env].success = step.info["is_success"]
            if not step.terminated:
                unfinished_envs.append(env)
        active_envs = unfinished_envs
    return list(results.values())
