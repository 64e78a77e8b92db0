"""Gripper detection under the effects of real hardware: hands, slow commands, tracking error and joint limits."""

import json

import numpy as np
import pandas as pd
import pytest

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.fitting.inspection import Inspection
from gpl.fitting.labelling import Labelling
from gpl.plans.arms import find_arms
from gpl.plans.gripper_detection import find_grippers
from gpl.plans.grippers import UncalibratedGripper
from gpl.task import ACTION, STATE
from support.datasets import SyntheticDemos

FRAMES = np.arange(400)
JOINTS = np.sin(FRAMES[:, None] / [30, 47])
GRIPPER_NAMES = ["shoulder", "elbow", "gripper"]
HAND_NAMES = ["shoulder", "elbow", "hand_thumb", "hand_index", "hand_middle"]
GR1_GRASP_FRAMES = [228, 325, 325, 252, 178]  # model-labelled


def make_table(finger_states, finger_commands, names=()):
    """Return two identical episodes of two moving joints, followed by the fingers."""
    episode = (np.column_stack([JOINTS, finger_states]), np.column_stack([JOINTS, finger_commands]))
    return FrameTable(SyntheticDemos([episode] * 2, (names, names)))


def read_table(root, has_names=True):
    """Return the states and actions of a recording, without its images."""
    info = json.loads((root / "meta/info.json").read_text())
    frames = pd.read_parquet(root / "data", columns=[STATE, ACTION, "episode_index"])
    episodes = [(np.stack(rows[STATE]), np.stack(rows[ACTION])) for _, rows in frames.groupby("episode_index")]
    names = np.ravel(info["features"][STATE]["names"]).tolist() if has_names else ()
    return FrameTable(SyntheticDemos(episodes, (names, names), info["fps"]))


def assert_events(table, expected_frames):
    """Assert that the first episode's events alternate from a grasp, and are within 15 frames of those expected."""
    (arm,) = find_arms(table)
    events = arm.events[0]
    assert [event.row for event in events] == pytest.approx(expected_frames, abs=15)
    assert [event.kind for event in events] == np.resize(["grasp", "release"], len(events)).tolist()


@pytest.mark.parametrize("names", [GRIPPER_NAMES, ()])
def test_slow_command_past_stalled_fingers_is_one_hold(names):
    key_frames = [30, 50, 80, 110, 155, 240, 250, 330, 340]
    key_values = [1, 40, 40, 10, 1, 1, 40, 40, 1]
    lower_limits = np.where((FRAMES > 100) & (FRAMES < 260), 10, 2)
    states = np.maximum(np.interp(FRAMES - 3, key_frames, key_values), lower_limits)
    assert_events(make_table(states, np.interp(FRAMES, key_frames, key_values), names), [113, 242])


@pytest.mark.parametrize("offset", [0.06, 0.12])
def test_steady_state_error_of_a_gripper_is_not_a_hold(offset):
    commands = np.interp(FRAMES, [50, 70, 120, 140, 200, 220, 300, 320], [1, 0, 0, 1, 1, 0, 0, 1])
    states = np.maximum(commands, np.where(FRAMES > 200, 0.3, 0)) + offset
    assert_events(make_table(states, commands, GRIPPER_NAMES), [213, 307])


@pytest.mark.parametrize(("closed_state", "expected_frames"), [(1.47, []), (0.9, [132, 260])])
def test_deflected_finger_at_its_open_limit_is_not_reversed(closed_state, expected_frames):
    commands = np.where((FRAMES >= 120) & (FRAMES < 260), 1.5, -1.5)
    states = np.interp(FRAMES, [80, 100, 120, 135, 260, 275], [0.02, -0.3, 0.02, closed_state, closed_state, 0.02])
    table = make_table(states, commands, GRIPPER_NAMES)
    assert find_grippers(table)[0].closed_command == 1.5
    assert_events(table, expected_frames)


@pytest.mark.parametrize("names", [GRIPPER_NAMES, ()])
@pytest.mark.parametrize("lag", [0, 1])
def test_action_copied_from_the_state_is_reported_as_undetectable(names, lag):
    fingers = np.interp(FRAMES, [30, 50, 100, 120, 240, 250], [2, 40, 40, 10, 10, 40])
    states = np.column_stack([JOINTS, fingers])
    episode = (states[: len(states) - lag], states[lag:])
    labelling = Labelling(FrameTable(SyntheticDemos([episode] * 2, (names, names))), FitConfig())
    inspection = Inspection(labelling, [], "no features")
    summary = "\n".join(inspection.format_summary())
    assert "cannot be detected because the action is equal to the state" in summary
    assert "closed" not in summary
    assert "nothing is grasped" not in summary
    assert inspection.events == []


def test_saturated_velocity_command_is_not_a_gripper():
    velocities = np.where(FRAMES % 60 < 30, 1, -1)
    assert find_grippers(make_table(velocities.cumsum(), velocities)) == []


def test_pose_named_after_the_gripper_is_not_a_gripper():
    names = ["gripper_x", "gripper_y", "gripper_yaw"]
    (arm,) = find_arms(make_table(np.cos(FRAMES / 20), np.cos((FRAMES + 3) / 20), names))
    assert arm.gripper is None
    assert arm.names == names


@pytest.mark.parametrize("sign", [1, -1])
def test_hand_that_tracks_its_command_is_assumed_to_start_open(sign):
    opening = np.interp(FRAMES, [100, 120, 250, 270], [1, 0, 0, 1])
    commands = sign * opening[:, None] * [1, -2, 0.5]
    table = make_table(np.roll(commands, 3, 0), commands, HAND_NAMES)
    assert_events(table, [110, 260])
    assert "assuming that episodes start open" in find_grippers(table)[0].describe_calibration()


def test_hand_with_no_evidence_of_its_direction_has_no_events():
    commands = np.interp(FRAMES, [30, 50, 100, 120, 250, 270], [0.5, 1, 1, 0, 0, 0.5])[:, None] * [1, 2, 3]
    (arm,) = find_arms(make_table(np.roll(commands, 3, 0), commands, HAND_NAMES))
    assert isinstance(arm.gripper, UncalibratedGripper)
    assert arm.events == [[], []]
    assert arm.names == ["shoulder", "elbow"]


@pytest.mark.parametrize("has_names", [True, False])
def test_real_wrists_with_tracking_error_are_not_grippers(shared_data, has_names):
    table = read_table(shared_data / "so101-handover")
    joints = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    states = table.state[:, joints]
    actions = table.action[:, joints]
    states[:, [4, 9]] += 0.06 * np.ptp(actions[:, [4, 9]], axis=0)
    names = np.take(table.get_dimension_names(STATE, 12), joints).tolist() if has_names else ()
    episodes = [(states[span], actions[span]) for span in table.spans]
    assert find_grippers(FrameTable(SyntheticDemos(episodes, (names, names)))) == []


def test_right_hand_of_the_g1_is_its_only_gripper(shared_data):
    table = read_table(shared_data / "unitree-g1")
    (arm,) = find_arms(table)
    assert arm.gripper.actions == tuple(range(20, 26))
    assert arm.names == table.get_dimension_names(STATE, 26)[7:14]
    assert_events(table, [180, 305])
    is_single_hold = [[event.kind for event in events] == ["grasp", "release"] for events in arm.events]
    assert all(is_single_hold)


def test_unnamed_wrist_of_the_g1_is_not_a_gripper(shared_data):
    assert find_grippers(read_table(shared_data / "unitree-g1", has_names=False)) == []


def test_unnamed_hand_of_the_gr1_grasps_once_in_each_episode(shared_data):
    table = read_table(shared_data / "gr1-humanoid")
    (arm,) = find_arms(table)
    assert [[event.kind for event in events] for events in arm.events] == [["grasp", "release"]] * 5
    grasp_frames = [events[0].row for events in arm.events] - table.starts
    assert grasp_frames == pytest.approx(GR1_GRASP_FRAMES, abs=15)
