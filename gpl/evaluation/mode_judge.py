"""A user-defined function that determines the executed mode, in place of the task's."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from gpl.errors import ConfigError

type Judge = Callable[[Any, dict[str, Any]], str | None]
"""Maps the unwrapped env and a step's `info` to the mode that is being executed, or to None if it is undetermined."""


class ModeJudgeWrapper(gym.Wrapper):
    """Sets `info["executed_mode"]` to the last mode that a judge returned in the episode.

    Args:
        env: The env to wrap.
        judge: Called after every step.
        modes: The modes that `judge` can identify. They override the env's `modes`.
    """

    def __init__(self, env: gym.Env, judge: Judge, modes: Sequence[str]) -> None:
        super().__init__(env)
        self.judge = judge
        self.modes = modes
        self._executed_mode: str | None = None

    def reset(self, **options: Any) -> Any:
        self._executed_mode = None
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action)
        mode = self.judge(self.unwrapped, info)
        if not isinstance(mode, str | None):
            raise ConfigError(f"The judge must return a mode's name or None, but returned {mode!r}.")
        if mode:
            self._executed_mode = mode
        info = info | {"executed_mode": self._executed_mode}
        return observation, reward, terminated, truncated, info
