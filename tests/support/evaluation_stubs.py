"""An agent, an env, a judge and episode results for tests of the evaluation code that need no model."""

from dataclasses import dataclass, field, replace

import gymnasium as gym
import numpy as np

from gpl.errors import SimulatorConnectionError
from gpl.evaluation.closed_loop import EpisodeResult
from support.constants import CAMERA

STEP_COUNT = 3


def make_episode_result(seed=0, **overrides):
    """Return the result of a successful episode in the mode `left`, with `overrides` applied."""
    result = EpisodeResult(
        seed=seed,
        scene=str(seed),
        success=True,
        planned_mode="left",
        executed_mode="left",
        followed=True,
        request_met=True,
        steps=STEP_COUNT,
        backbone_calls=1,
        outcome=1.0,
    )
    return replace(result, **overrides)


def swap_executed_mode(env, info):
    """A judge that returns the opposite of the task's executed mode."""
    opposite_modes = {"left": "right", "right": "left"}
    return opposite_modes.get(info["executed_mode"])


class StubEnv(gym.Env):
    """Executes the mode `left` in `STEP_COUNT` steps, and succeeds on even seeds."""

    modes = ("left", "right")
    task_description = "task"

    def __init__(self, failing_seed=None):
        self.failing_seed = failing_seed

    def reset(self, *, seed=None, options=None):
        if seed == self.failing_seed:
            raise SimulatorConnectionError("The simulator exited.")
        self.episode_seed = seed
        self.step_count = 0
        return self._get_observation(), {}

    def step(self, action):
        self.step_count += 1
        info = {"is_success": self.episode_seed % 2 == 0, "executed_mode": "left"}
        is_terminated = self.step_count == STEP_COUNT
        return self._get_observation(), 0.0, is_terminated, False, info

    def _get_observation(self):
        return {CAMERA: np.full((8, 8, 3), 50 * self.step_count, np.uint8)}


@dataclass
class StubEpisode:
    mode: str | None = "left"
    request: object = None
    allowed_modes: tuple[str, ...] = ()
    meets_request: bool = True
    backbone_calls: int = 1
    decisions: list = field(default_factory=list)
    alarm_step: int | None = None


class StubAgent:
    """Starts each episode as a `StubEpisode` with `episode_fields`, and logs its seed."""

    modes = ("left", "right", "mode-3")
    outcomes = None

    def __init__(self, **episode_fields):
        self.episode_fields = episode_fields
        self.started_seeds = []

    def start_env_episode(self, env, seed):
        self.started_seeds.append(seed)
        return StubEpisode(**self.episode_fields)

    def act(self, observations, episodes, strict):
        return [np.zeros(1) for _ in observations]
