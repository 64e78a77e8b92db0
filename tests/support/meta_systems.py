"""Systems, envs and policies for the tests of the meta-MDP."""

import gymnasium as gym
import numpy as np

from gpl.meta.mdp import Option, OptionResult
from gpl.meta.react_or_plan import ReactOrPlan
from gpl_tasks.when_to_plan.world import World

REACT = 0
PLAN = 1


class Corridor:
    """Five cells, some of them icy. Reacting is free and fails on ice, and planning has a cost and never fails.

    An episode is the list of its remaining cells, each True if it is icy.
    """

    CELL_COUNT = 5
    ICE_PROBABILITY = 0.3
    SUCCESS_REWARD = 2.0

    options = (Option("react", 0), Option("plan", 0.15))
    signals = ("uncertainty", "distance")

    def begin(self, seed):
        rng = np.random.default_rng(seed)
        return list(rng.random(self.CELL_COUNT) < self.ICE_PROBABILITY)

    def sense(self, episodes):
        signals = []
        for cells in episodes:
            uncertainty = 1 if cells[0] else -1
            signals.append([uncertainty, len(cells) / self.CELL_COUNT])
        return np.array(signals)

    def carry_out(self, episodes, options):
        results = []
        for cells, option in zip(episodes, options, strict=True):
            is_icy = bool(cells.pop(0))
            failed = is_icy and option == REACT
            success = not cells and not failed
            reward = self.SUCCESS_REWARD if success else 0.0
            results.append(OptionResult(reward, ended=success or failed, success=success))
        return results


def make_constant_policy(option_index):
    """Return an `OptionPolicy` that always selects this option."""
    return lambda _history, _rng: option_index


def predict_first_action(observations):
    """A reactive policy that always returns action 0, with an uncertainty of 1."""
    return [(0, 1.0)] * len(observations)


def make_world(name, tasks=range(4), **options):
    """Return the unwrapped env `gpl-when-to-plan/NAME`."""
    return gym.make(f"gpl-when-to-plan/{name}", tasks=tasks, **options).unwrapped


def make_world_system(make_env, **overrides):
    """Return a `ReactOrPlan` with `predict_first_action` and the env's planner and distance, unless overridden."""
    defaults = {"react": predict_first_action, "plan": World.plan, "distance": World.distance}
    return ReactOrPlan(make_env, **(defaults | overrides))
