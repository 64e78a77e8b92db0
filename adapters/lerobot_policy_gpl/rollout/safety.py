"""Safety checks for an unattended robot: step limits, frozen cameras and consecutive failures."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpl.errors import Refusal
from gpl.task import STATE, Observation, get_camera_keys

MOTION_THRESHOLD_FRACTION = 0.05  # of half a state dimension's range in the demos
MOTION_EPSILON = 1e-6  # for dimensions that are constant in the demos
MIN_RANGE_FRACTION = 0.1  # of the widest joint's range
UNTRIED_MODE_LIMIT_FACTOR = 3  # multiplies the failure limit while some allowed mode has not failed


class SafetyStopError(Refusal):
    """The run must stop until a person has checked the setup."""


def compute_step_limits(half_ranges: Mapping[str, float], fraction: float) -> dict[str, float]:
    """Return the maximum distance from each position-controlled joint to its target.

    Args:
        half_ranges: Half of each state dimension's range in the demos, by name. Only `.pos` dimensions get a limit.
        fraction: The limit, as a fraction of the half range.
    """
    joint_ranges = {name: value for name, value in half_ranges.items() if name.endswith(".pos")}
    # A joint that barely moved in the demos still needs some position error to hold its load.
    min_range = MIN_RANGE_FRACTION * max(joint_ranges.values(), default=0)
    return {name: fraction * max(value, min_range) for name, value in joint_ranges.items()}


def clip_action(
    action: Mapping[str, float], positions: Mapping[str, Any], step_limits: Mapping[str, float]
) -> dict[str, float]:
    """Return `action` with each target in `step_limits` clipped to within its limit of the measured position."""
    clipped_action = dict(action)
    for name in action.keys() & step_limits.keys():
        low = positions[name] - step_limits[name]
        high = positions[name] + step_limits[name]
        clipped_action[name] = float(np.clip(action[name], low, high))
    return clipped_action


@dataclass
class _RepeatedImage:
    image: np.ndarray
    initial_state: np.ndarray  # when the image first appeared
    repeat_count: int = 0


class FrozenCameraDetector:
    """Detects a camera whose image stays identical while the robot moves.

    Args:
        max_repeat_count: The number of control ticks with an identical image from which motion is an error.
        half_ranges: Half of each state dimension's range in the demos.
    """

    def __init__(self, max_repeat_count: int, half_ranges: Collection[float]) -> None:
        self._max_repeat_count = max_repeat_count
        self._motion_thresholds = MOTION_THRESHOLD_FRACTION * np.array(half_ranges) + MOTION_EPSILON
        self._latest_images: dict[str, _RepeatedImage] = {}

    def check_observation(self, observation: Observation) -> None:
        """Compare the observation of one control tick with the previous ones.

        Raises:
            SafetyStopError: If a camera is frozen.
        """
        state = observation[STATE]
        for key in get_camera_keys(observation):
            latest = self._latest_images.get(key)
            if latest is None or not np.array_equal(latest.image, observation[key]):
                self._latest_images[key] = _RepeatedImage(np.array(observation[key]), np.array(state))
                continue
            latest.repeat_count += 1
            displacements = np.abs(state - latest.initial_state)
            has_moved = (displacements > self._motion_thresholds).any()
            if has_moved and latest.repeat_count >= self._max_repeat_count:
                raise SafetyStopError(
                    f"The camera {key} is frozen: its image was identical for {latest.repeat_count} control ticks "
                    "while the robot moved."
                )


class _Failure(NamedTuple):
    mode: str
    drawn_at: str


class ConsecutiveFailureGuard:
    """Stops a run in which every mode fails, which indicates a broken setup and not a poor choice of mode.

    Args:
        limit: The number of consecutive failures that stops the run, once they include every allowed mode.
        outcomes_path: The outcome file, for the error message.
    """

    def __init__(self, limit: int, outcomes_path: str) -> None:
        self._limit = limit
        self._outcomes_path = outcomes_path
        self._failures: list[_Failure] = []

    def check_outcome(self, score: float, mode: str, drawn_at: str, allowed_modes: Collection[str]) -> None:
        """Count one episode.

        Args:
            score: The episode's outcome. Only 0 is a failure.
            mode: The mode of its plan.
            drawn_at: The timestamp of its plan in the outcome file.
            allowed_modes: The modes that its task and request allow.

        Raises:
            SafetyStopError: If the limit is reached. The message has the command that voids the failures.
        """
        if score != 0:
            self._failures.clear()
            return
        self._failures.append(_Failure(mode, drawn_at))
        failed_modes = {failure.mode for failure in self._failures}
        limit = self._limit
        if not failed_modes.issuperset(allowed_modes):
            limit *= UNTRIED_MODE_LIMIT_FACTOR
        if len(self._failures) >= limit:
            mode_list = ", ".join(sorted(failed_modes))
            raise SafetyStopError(
                f"{len(self._failures)} consecutive episodes failed, in {mode_list}. If the setup caused this, run:\n"
                f"gpl outcomes void {self._outcomes_path} --since {self._failures[0].drawn_at}"
            )
