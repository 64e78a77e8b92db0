"""A variant of two-cubes that simulates the loss of a simulator."""

from typing import ClassVar

import gymnasium as gym

from gpl.errors import SimulatorConnectionError
from gpl_tasks.two_cubes import TwoCubes

DISCONNECTING_TASK = f"{__name__}:disconnecting"


class DisconnectingEnv(TwoCubes):
    """Raises `SimulatorConnectionError` on a reset with one of `failing_seeds`, and logs the other resets' seeds."""

    failing_seeds: ClassVar[set[int]] = set()
    reset_seeds: ClassVar[list[int]] = []

    def reset(self, *, seed=None, options=None):
        if seed in self.failing_seeds:
            raise SimulatorConnectionError("The simulator exited.")
        self.reset_seeds.append(seed)
        return super().reset(seed=seed)


def set_failing_seeds(monkeypatch, seeds):
    """Set `DisconnectingEnv.failing_seeds`, and clear its `reset_seeds`, for the current test."""
    monkeypatch.setattr(DisconnectingEnv, "failing_seeds", set(seeds))
    monkeypatch.setattr(DisconnectingEnv, "reset_seeds", [])


gym.register("disconnecting", DisconnectingEnv, max_episode_steps=40)
