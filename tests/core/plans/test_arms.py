"""Arm poses and path geometry."""

import numpy as np
import pytest

from gpl.data.table import FrameTable
from gpl.plans.arms import find_arms, find_corner_frames, resample_path
from gpl.plans.orientations import unwrap_orientations
from support.datasets import SyntheticDemos
from support.pick_and_place import DIMENSION_NAMES, make_table

ANGLES_AROUND_PI = np.pi + np.linspace(-0.2, 0.2, 20)[:, None]


def test_pose_is_the_position_then_the_orientation_without_the_fingers():
    (arm,) = find_arms(make_table([{"yaw": 1.0}], episode_count=3))
    assert arm.names == ["x", "y", "z", "yaw"]
    assert arm.position == 3
    assert [event.kind for event in arm.events[0]] == ["grasp", "release"]


def test_angles_are_continuous_across_pi():
    wrapped_angles = (ANGLES_AROUND_PI + np.pi) % (2 * np.pi) - np.pi
    assert np.ptp(unwrap_orientations(wrapped_angles)) == pytest.approx(0.4)


def test_quaternions_are_continuous_across_sign_changes():
    half_angles = ANGLES_AROUND_PI / 2
    zeros = np.zeros_like(half_angles)
    quaternions = np.column_stack([np.sin(half_angles), zeros, zeros, np.cos(half_angles)])
    signs = np.resize([1, -1], (20, 1))
    unwrapped_quaternions = unwrap_orientations(quaternions * signs)
    assert np.ptp(unwrapped_quaternions, 0).max() < 0.3


def replace_orientation(table, orientation, names):
    """Return `table` with `orientation` instead of its yaw. `names` has the state's names, or is empty."""
    states = np.column_stack([table.state[:, :3], orientation, table.state[:, 4]])
    episodes = [(states[span], table.action[span]) for span in table.spans]
    return FrameTable(SyntheticDemos(episodes, (names, DIMENSION_NAMES if names else ())))


@pytest.mark.parametrize("has_names", [True, False])
def test_sign_changes_of_one_of_two_quaternions_do_not_change_the_pose(has_names):
    table = make_table([{"yaw": 1.0}], episode_count=4)
    half_angles = table.state[:, 3] / 2 + 0.8
    quaternions = np.column_stack([np.sin(half_angles), np.cos(half_angles)] * 2) / np.sqrt(2)
    signs = np.where((table.episode >= 2) & (np.arange(len(table)) % 50 > 2), -1, 1)[:, None]
    names = ["x", "y", "z", *(f"orientation[{index}]" for index in range(8)), "gap"] if has_names else ()
    (arm,) = find_arms(replace_orientation(table, np.column_stack([quaternions, quaternions * signs]), names))
    np.testing.assert_allclose(
        np.abs(arm.pose[:, 7:] - arm.pose[:, 7:].mean(0)), np.abs(quaternions - quaternions.mean(0)), atol=1e-5
    )


def test_unnamed_angle_is_continuous_across_pi():
    table = make_table([{"yaw": 0.5}], episode_count=4)
    yaw = table.state[:, 3]
    wrapped_yaw = (yaw + 2.9 + np.pi) % (2 * np.pi) - np.pi
    (arm,) = find_arms(replace_orientation(table, wrapped_yaw, ()))
    assert np.ptp(arm.pose[:, 3]) == pytest.approx(np.ptp(yaw), abs=1e-4)


def test_unnamed_jitter_has_less_weight_than_motion():
    table = make_table([{}], episode_count=4)
    jitter = np.random.default_rng(0).normal(0, 0.1, len(table))
    (arm,) = find_arms(replace_orientation(table, jitter, ()))
    stds = arm.scaled_pose.std(0)
    assert stds[3] < 0.3 * stds[:3].min()


def test_resampling_ignores_pauses():
    path = np.array([[0.0], [0], [0], [1], [4]])
    assert resample_path(path, np.array([0, 0.5, 1])).tolist() == [[0], [2], [4]]


def test_corner_is_the_frame_farthest_from_the_chord():
    path = np.array([[0.0, 0], [1, 0], [2, 0], [2, 1], [2, 2]])
    assert find_corner_frames(path, 1).tolist() == [2]
