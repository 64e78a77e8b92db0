"""The interface that GPL requires of a Gymnasium env.

An observation is a dict with LeRobot's feature names: `observation.state`, and one `observation.images.NAME` for each
camera. The env's `task_description` is the instruction. The final `info` holds `is_success` and, if the task has a
judge, `executed_mode`. To be recorded, an env also implements `ScriptedTask`.

The unwrapped env may have these members. Read each through its function, which supplies the default.

| Member          | Meaning                                                  | Function               |
|-----------------|----------------------------------------------------------|------------------------|
| `feature_names` | The dimension names of the state, the action and a plan  | `get_feature_names`    |
| `batch_size`    | The number of envs that an evaluation runs concurrently  | `get_batch_size`       |
| `jostle`        | The noise that a recording adds to the expert's actions  | `get_action_noise_std` |
| `habit()`       | The mode that the expert prefers in the current scene    | `get_habit`            |
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast, runtime_checkable

import gymnasium as gym
import numpy as np
from jaxtyping import Float

STATE = "observation.state"
IMAGE = "observation.image"  # The prefix of every camera's key.
ACTION = "action"
TASK = "task"
PLAN = "plan"
MODE = "mode"

DEFAULT_BATCH_SIZE = 16
DEFAULT_ACTION_NOISE_FRACTION = 0.15  # of each action dimension's half range

type Observation = Mapping[str, Any]
type EnvFactory = Callable[[], gym.Env]


@runtime_checkable
class ScriptedTask(Protocol):
    """An env that can demonstrate each of its modes.

    Its methods read the simulator's state, so a policy must not call them.

    Attributes:
        modes: The names of the strategies that solve the task.
    """

    modes: tuple[str, ...]

    def expert(self, mode: str) -> Float[np.ndarray, "action"]:
        """Return the next action that executes `mode` from the current state."""

    def plan(self, mode: str) -> Float[np.ndarray, "plan"]:
        """Return the ground-truth plan of `mode` in the current state."""


class ProjectableTask(ScriptedTask, Protocol):
    """A scripted task whose plans a report can draw on its image."""

    def project_plans(self, plans: Float[np.ndarray, "k plan"]) -> Float[np.ndarray, "k 2"]:
        """Return each plan's (column, row) in the first camera's image."""


def get_camera_keys(observation: Observation) -> list[str]:
    """Return the image keys of `observation`, in its order."""
    return [key for key in observation if key.startswith(IMAGE)]


def get_feature_names(env: gym.Env) -> dict[str, list[str]]:
    """Return the env's `feature_names`: the dimension names under any of the keys `STATE`, `ACTION` and `PLAN`.

    By default no dimension has a name.
    """
    return getattr(env.unwrapped, "feature_names", {})


def get_batch_size(env: gym.Env) -> int:
    """Return the env's `batch_size`: how many instances an evaluation runs concurrently, unless its caller sets that.

    The default is `DEFAULT_BATCH_SIZE`.
    """
    return getattr(env.unwrapped, "batch_size", DEFAULT_BATCH_SIZE)


def get_action_noise_std(env: gym.Env) -> Float[np.ndarray, "action"]:
    """Return the env's `jostle`: the standard deviation of the noise that a recording adds to each action dimension.

    The default is `DEFAULT_ACTION_NOISE_FRACTION` of the half range of the action space, which must be a `Box`.
    """
    action_space = cast(gym.spaces.Box, env.action_space)
    default_std = DEFAULT_ACTION_NOISE_FRACTION * (action_space.high - action_space.low) / 2
    return getattr(env.unwrapped, "jostle", default_std)


def get_habit(env: gym.Env) -> Callable[[], str] | None:
    """Return the env's `habit` method, which gives the mode that the expert prefers in the current scene.

    The default is None, and such a task cannot be recorded with `modes="habit"`.
    """
    return getattr(env.unwrapped, "habit", None)
