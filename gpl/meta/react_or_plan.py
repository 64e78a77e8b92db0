"""The system of *When to Plan*: react for one step, or plan and execute k steps open-loop at a cost of αk."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf, isfinite, log10
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gpl.errors import ConfigError, NumericalError
from gpl.meta.mdp import Option, OptionResult
from gpl.utils.validation import check_minimum

REACT_HORIZON = 0  # The horizon of the option that does not plan.
UNCERTAINTY_OFFSET = 1e-6  # Keeps the logarithm finite.
NOISE_RNG_STREAM = 1  # Separates the noise of `demonstrate` from the env's random numbers.

type ReactivePolicy = Callable[[Sequence[Any]], Iterable[tuple[Any, float]]]
"""Maps a batch of observations to an `(action, uncertainty)` pair for each. An uncertainty is at least 0."""
type PlanFn = Callable[[Any, Any, int], Sequence[Any]]
"""Maps an unwrapped env, its observation and a horizon to the next actions."""
type DistanceFn = Callable[[Any, Any], float]
"""Maps an unwrapped env and its observation to an estimate of the number of steps to the goal."""
type TeachFn = Callable[[Any, Any, float], None]
"""Receives an observation, the action that was planned for it, and the number of steps that the plan looked ahead."""


@dataclass
class ActiveEpisode:
    """The state of one episode.

    Attributes:
        env: Its env, which a later episode reuses after this one ends.
        observation: The latest observation.
        reactive_action: The reactive policy's action at the latest decision.
        steps: The number of env steps so far.
        reactive_steps: The number of those for which the `react` option was selected.
    """

    env: gym.Env
    observation: Any
    reactive_action: Any = None
    steps: int = 0
    reactive_steps: int = 0


class ReactOrPlan(ExitStack):
    """A `System` with the options `react` and `plan-K`, for each horizon K. Closing it closes its envs.

    Args:
        make_env: Creates an env, which must end its episodes. Its reward should penalize time, as -1 per step does.
        react: The reactive policy.
        plan: The planner. If it returns no action, the reactive policy acts once, and the option's cost still applies.
        distance: The estimate of the number of steps to the goal.
        horizons: The values of K.
        alpha: The cost of planning per step of the horizon, in units of reward.
        teach: Called for each planned step that was executed, for example `Ensemble.remember`.

    Raises:
        ConfigError: If `alpha` is negative, or `horizons` is empty or has a value below 1.
    """

    signals: Sequence[str] = ("uncertainty", "distance")

    def __init__(
        self,
        make_env: Callable[[], gym.Env],
        react: ReactivePolicy,
        plan: PlanFn,
        distance: DistanceFn,
        horizons: Sequence[int] = (5, 10, 20),
        alpha: float = 0.5,
        teach: TeachFn | None = None,
    ) -> None:
        super().__init__()
        check_minimum(0, alpha=alpha)
        self._shortest_horizon = min(horizons, default=0)
        check_minimum(1, shortest_horizon=self._shortest_horizon)
        self.make_env = make_env
        self.react = react
        self.plan = plan
        self.distance = distance
        self.teach = teach
        self.horizons = (REACT_HORIZON, *sorted(set(horizons)))
        self.options: Sequence[Option] = [_make_option(horizon, alpha) for horizon in self.horizons]
        self._idle_envs: list[gym.Env] = []

    def begin(self, seed: int) -> ActiveEpisode:
        if not self._idle_envs:
            self._idle_envs.append(self.enter_context(self.make_env()))
        env = self._idle_envs.pop()
        observation, _ = env.reset(seed=seed)
        return ActiveEpisode(env, observation)

    def sense(self, episodes: Sequence[ActiveEpisode]) -> Float[np.ndarray, "episode signal"]:
        """Run the reactive policy, store its actions in `episodes`, and return the signals.

        Raises:
            ConfigError: If `react` returns the wrong number of pairs.
            NumericalError: If an uncertainty is negative, or an uncertainty or a distance is not finite.
        """
        observations = [episode.observation for episode in episodes]
        predictions = list(self.react(observations))
        if len(predictions) != len(episodes):
            raise ConfigError(
                f"react must return one (action, uncertainty) pair for each of {len(episodes)} observations, "
                f"but it returned {len(predictions)}."
            )
        signals = []
        for episode, (action, uncertainty) in zip(episodes, predictions, strict=True):
            episode.reactive_action = action
            distance = self.distance(episode.env.unwrapped, episode.observation)
            signals.append(self._normalize_signals(uncertainty, distance))
        return np.array(signals)

    def carry_out(self, episodes: Sequence[ActiveEpisode], options: Sequence[int]) -> list[OptionResult]:
        return [
            self._execute_option(episode, self.horizons[option_index])
            for episode, option_index in zip(episodes, options, strict=True)
        ]

    def _normalize_signals(self, uncertainty: float, distance: float) -> list[float]:
        """Return the uncertainty on a log scale, so that its unit matters little, and the distance in horizons."""
        if not 0 <= uncertainty < inf:
            raise NumericalError(f"react must return an uncertainty that is finite and at least 0, not {uncertainty}.")
        if not isfinite(distance):
            raise NumericalError(f"distance must return a finite number, not {distance}.")
        log_uncertainty = log10(uncertainty + UNCERTAINTY_OFFSET)
        scaled_uncertainty = 1 + log_uncertainty / 2  # Maps 1e-4 to -1, and 1 to 1.
        return [scaled_uncertainty, distance / self._shortest_horizon]

    def _execute_option(self, episode: ActiveEpisode, horizon: int) -> OptionResult:
        planned_actions = []
        if horizon == REACT_HORIZON:
            episode.reactive_steps += 1
        else:
            plan = self.plan(episode.env.unwrapped, episode.observation, horizon)
            planned_actions = list(plan)[:horizon]

        observations, result = _execute_actions(episode, planned_actions or [episode.reactive_action])
        if result.ended:
            self._idle_envs.append(episode.env)

        if self.teach:
            executed_pairs = zip(observations, planned_actions, strict=False)
            for step_index, (observation, action) in enumerate(executed_pairs):
                lookahead_steps = inf if result.success else horizon - step_index
                self.teach(observation, action, lookahead_steps)
        return result


def _make_option(horizon: int, alpha: float) -> Option:
    name = "react" if horizon == REACT_HORIZON else f"plan-{horizon}"
    return Option(name, cost=alpha * horizon)


def _execute_actions(episode: ActiveEpisode, actions: Sequence[Any]) -> tuple[list[Any], OptionResult]:
    """Step the env until `actions` or the episode ends. Return the observation before each step, and the result."""
    observations = []
    total_reward = 0.0
    for action in actions:
        observations.append(episode.observation)
        episode.observation, reward, terminated, truncated, info = episode.env.step(action)
        episode.steps += 1
        total_reward += float(reward)
        if terminated or truncated:
            success = bool(info.get("is_success", terminated))
            return observations, OptionResult(total_reward, ended=True, success=success)
    return observations, OptionResult(total_reward, ended=False, success=False)


def demonstrate(
    env: gym.Env, plan: PlanFn, teach: TeachFn, seeds: Iterable[int], horizon: int, noise: float = 0.2
) -> None:
    """Run the planner in closed loop, and pass its first action at each step to `teach`.

    Args:
        env: The env.
        plan: The planner. An episode stops early if it returns no action.
        teach: Receives each observation and planned action, with an infinite lookahead.
        seeds: One seed for each episode.
        horizon: The planner's horizon.
        noise: The probability of executing a random action in place of the planned one. It adds examples of recovery
            from states off the planner's path.
    """
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        rng = np.random.default_rng([seed, NOISE_RNG_STREAM])
        env.action_space.seed(seed)
        ended = False
        while not ended:
            planned_actions = plan(env.unwrapped, observation, horizon)
            if len(planned_actions) == 0:
                break
            action = planned_actions[0]
            teach(observation, action, inf)
            if rng.random() < noise:
                action = env.action_space.sample()
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
