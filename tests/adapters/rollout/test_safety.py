"""The rollout strategy's safety checks, on synthetic data."""

import numpy as np
import pytest

from gpl.task import STATE
from lerobot_policy_gpl.rollout.safety import (
    ConsecutiveFailureGuard,
    FrozenCameraDetector,
    SafetyStopError,
    clip_action,
    compute_step_limits,
)
from support.constants import CAMERA

MODES = ["left", "right"]


def build_observation(brightness, position):
    return {CAMERA: np.full((2, 2, 3), brightness), STATE: np.array([position])}


def test_step_limits_cover_position_joints_and_have_a_lower_bound():
    half_ranges = {"wide.pos": 10.0, "static.pos": 0.0, "gripper.gap": 100.0}
    assert compute_step_limits(half_ranges, 0.5) == {"wide.pos": 5.0, "static.pos": 0.5}
    assert compute_step_limits({"dx": 1.0}, 0.5) == {}


def test_only_limited_joints_are_clipped():
    action = {"a.pos": 9.0, "b.pos": -9.0, "gripper": 9.0}
    positions = {"a.pos": 1.0, "b.pos": 1.0}
    step_limits = {"a.pos": 0.5, "b.pos": 2.0}
    assert clip_action(action, positions, step_limits) == {"a.pos": 1.5, "b.pos": -1.0, "gripper": 9.0}


def test_identical_images_raise_only_after_the_limit_and_with_motion():
    detector = FrozenCameraDetector(max_repeat_count=2, half_ranges=[1.0])
    for _ in range(4):
        detector.check_observation(build_observation(brightness=0, position=0))
    detector.check_observation(build_observation(brightness=1, position=1))
    detector.check_observation(build_observation(brightness=1, position=2))
    with pytest.raises(SafetyStopError, match=f"{CAMERA} is frozen"):
        detector.check_observation(build_observation(brightness=1, position=2))


def test_failures_in_every_mode_raise_at_the_limit():
    guard = ConsecutiveFailureGuard(2, "outcomes.db")
    guard.check_outcome(0, "left", "time-1", MODES)
    with pytest.raises(SafetyStopError, match=r"gpl outcomes void outcomes\.db --since time-1"):
        guard.check_outcome(0, "right", "time-2", MODES)


def test_failures_in_one_mode_raise_at_three_times_the_limit():
    guard = ConsecutiveFailureGuard(2, "outcomes.db")
    for score in (0, 0, 1, 0, 0, 0, 0, 0):
        guard.check_outcome(score, "left", "time-1", MODES)
    with pytest.raises(SafetyStopError, match="6 consecutive episodes"):
        guard.check_outcome(0, "left", "time-2", MODES)
