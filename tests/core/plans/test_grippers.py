"""Gripper detection and contact events, from states and actions."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lerobot_policy_gpl as gpl
from gpl.config import GripperConfig
from gpl.data.table import FrameTable
from gpl.errors import ConfigError
from gpl.plans.gripper_detection import find_grippers
from lerobot_policy_gpl.dataset import LeRobotDemos
from support.datasets import SyntheticDemos

# For each episode of the SO-101 recording: the left arm's grasp and release frames, then the right's. Model-labelled.
RECORDING_EVENT_FRAMES = [
    (111, 262, 241, 313),
    (139, 302, 280, 342),
    (115, 247, 234, 289),
    (141, 296, 271, 342),
    (86, 265, 234, 305),
]
RECORDING_GRIPPERS = [5, 11]
FRAME_TOLERANCE = 15

# From an opening in [0, 1] to the units of a state or an action.
UNIT_CONVERSIONS = {
    "0-1": lambda opening: opening,
    "0-100": lambda opening: 100 * opening,
    "±1": lambda opening: 2 * opening - 1,
    "0-1, inverted": lambda opening: 1 - opening,
    "0-100, inverted": lambda opening: 100 - 100 * opening,
    "±1, inverted": lambda opening: 1 - 2 * opening,
    "meters": lambda opening: 0.08 * opening,
}
FINGER_SPEED = 4  # full openings per second
GRIPPER_DIMENSION = 2


class Phase(NamedTuple):
    seconds: float
    command: float
    min_opening: float = 0


def make_open_phase(seconds=1):
    return Phase(seconds, command=1)


def make_grasp_phase(seconds=1):
    return Phase(seconds, command=0, min_opening=0.4)


def make_empty_close_phase(seconds=1):
    return Phase(seconds, command=0)


def simulate_episode(phases, state_units, action_units, fps=30, noise_std=0.0):
    """Return the states and actions of two oscillating joints and a gripper that executes `phases`."""
    frame_counts = [round(phase.seconds * fps) for phase in phases]
    commands = np.repeat([float(phase.command) for phase in phases], frame_counts)
    min_openings = np.repeat([phase.min_opening for phase in phases], frame_counts)

    max_step = FINGER_SPEED / fps
    openings = [max(commands[0], min_openings[0])]
    for command, min_opening in zip(commands[:-1], min_openings[:-1], strict=True):
        step = np.clip(command - openings[-1], -max_step, max_step)
        openings.append(max(min_opening, openings[-1] + step))
    noise = np.random.default_rng(0).normal(0, noise_std, len(openings))

    times = np.arange(len(commands)) / fps
    joints = np.sin(times[:, None] * [1, 1.7])
    states = np.column_stack([joints, UNIT_CONVERSIONS[state_units](openings + noise)])
    actions = np.column_stack([joints, UNIT_CONVERSIONS[action_units](commands)])
    return states, actions


def find_events(table):
    return [event for gripper in find_grippers(table) for event in gripper.find_events(table)]


def assert_single_hold(episode, grasp_seconds, release_seconds, fps=30):
    events = find_events(FrameTable(SyntheticDemos([episode], fps=fps)))
    assert [event.kind for event in events] == ["grasp", "release"]
    event_times = [event.row / fps for event in events]
    assert event_times == pytest.approx([grasp_seconds, release_seconds], abs=0.25)


def assert_recording_events(events):
    """`events` has the (episode, gripper, frame, kind) of each event."""
    episodes, grippers, frames, kinds = zip(*sorted(events), strict=True)
    assert list(kinds) == ["grasp", "release"] * 10
    assert list(episodes) == np.repeat(range(5), 4).tolist()
    assert list(grippers) == [5, 5, 11, 11] * 5
    frame_errors = np.abs(frames - np.ravel(RECORDING_EVENT_FRAMES))
    assert frame_errors.max() <= FRAME_TOLERANCE


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    state_units=st.sampled_from(list(UNIT_CONVERSIONS)),
    action_units=st.sampled_from(list(UNIT_CONVERSIONS)),
    fps=st.sampled_from([10, 30, 50]),
    starts_closed=st.booleans(),
    noise_std=st.sampled_from([0, 0.002]),
)
def test_failed_grasp_is_not_an_event_in_any_units(state_units, action_units, fps, starts_closed, noise_std):
    phases = [
        make_empty_close_phase() if starts_closed else make_open_phase(),
        make_open_phase(),
        make_empty_close_phase(),
        make_open_phase(),
        make_grasp_phase(2),
        make_open_phase(),
        make_empty_close_phase(),
    ]
    episode = simulate_episode(phases, state_units, action_units, fps, noise_std)
    assert_single_hold(episode, 4.1, 6, fps)


@pytest.mark.parametrize("state_units", UNIT_CONVERSIONS)
@pytest.mark.parametrize("action_units", UNIT_CONVERSIONS)
def test_grasp_is_detected_if_the_gripper_never_closes_fully(state_units, action_units):
    phases = [make_open_phase(), make_grasp_phase(2), make_open_phase()]
    assert_single_hold(simulate_episode(phases, state_units, action_units), 1.1, 3)


@pytest.mark.parametrize("fps", [10, 30])
@pytest.mark.parametrize(("state_units", "action_units"), [("0-100", "0-100"), ("meters", "±1, inverted")])
def test_three_frame_command_glitches_are_not_events(fps, state_units, action_units):
    phases = [
        make_open_phase(2),
        make_grasp_phase(3),
        make_open_phase(2),
        make_empty_close_phase(),
    ]
    states, actions = simulate_episode(phases, state_units, action_units, fps)
    commands = actions[:, GRIPPER_DIMENSION]
    open_command = commands[0]
    close_command = commands[3 * fps]
    commands[fps : fps + 3] = close_command
    commands[3 * fps : 3 * fps + 3] = open_command
    assert_single_hold((states, actions), 2.1, 5, fps)


def test_mechanical_stop_above_the_closed_command_is_not_a_grasp():
    mechanical_stop = 0.08
    closed_phase = Phase(1, command=0, min_opening=mechanical_stop)
    ramp = [Phase(0.04, command, mechanical_stop) for command in np.linspace(0, 1, 25)]
    empty_cycle = [closed_phase, *ramp, make_open_phase(), *reversed(ramp)]
    grasp_cycle = [closed_phase, *ramp, make_grasp_phase(2), make_open_phase()]
    episode = simulate_episode(empty_cycle + grasp_cycle, "0-100", "0-100", fps=25)
    assert_single_hold(episode, 6.1, 8, fps=25)


def test_push_with_closed_fingers_has_no_events():
    episode = simulate_episode([make_open_phase(), make_empty_close_phase(3)], "meters", "±1")
    assert find_events(FrameTable(SyntheticDemos([episode] * 3))) == []


def test_config_sets_the_closed_state_and_is_validated():
    phases = [make_open_phase(), make_empty_close_phase(), make_open_phase(), make_grasp_phase()]
    states, actions = simulate_episode(phases, "0-1, inverted", "±1")
    table = FrameTable(SyntheticDemos([(states * 0.8, actions)]))

    (gripper,) = find_grippers(table, [GripperConfig(action=2, state=2, empty=0.8)])
    assert [event.row // table.fps for event in gripper.find_events(table)] == [3]
    with pytest.raises(ConfigError, match=r"grippers.*out of range"):
        find_grippers(table, [GripperConfig(action=9, state=2)])


def test_inspect_finds_the_events_of_a_real_recording(shared_data, tmp_path):
    inspection = gpl.inspect(shared_data / "so101-handover", report=tmp_path / "report.html")
    result = inspection.to_json()
    events = [(event["episode"], event["gripper"], event["frame"], event["kind"]) for event in result["events"]]
    assert_recording_events(events)
    assert result["modes"] == [{"name": "mode-1", "episodes": [0, 1, 2, 3, 4]}]
    assert "108-D contact sketch" in result["plan"]


@pytest.fixture(scope="module")
def recording(shared_data):
    return FrameTable(LeRobotDemos(shared_data / "so101-handover"))


@pytest.mark.parametrize(
    ("state_units", "action_units", "is_binary"),
    [
        *((units, units, False) for units in UNIT_CONVERSIONS),
        ("meters", "±1", False),
        ("meters", "±1, inverted", True),
    ],
)
def test_real_recording_events_need_no_dimension_names_or_units(recording, state_units, action_units, is_binary):
    states = recording.state.copy()
    actions = recording.action.copy()
    openings = states[:, RECORDING_GRIPPERS] / 100
    commands = actions[:, RECORDING_GRIPPERS] / 100
    if is_binary:
        commands = (commands > 0.04).astype(float)
    states[:, RECORDING_GRIPPERS] = UNIT_CONVERSIONS[state_units](openings)
    actions[:, RECORDING_GRIPPERS] = UNIT_CONVERSIONS[action_units](commands)
    episodes = [(states[span], actions[span]) for span in recording.spans]
    table = FrameTable(SyntheticDemos(episodes))

    events = []
    for event in find_events(table):
        episode = table.episode[event.row]
        frame = event.row - table.starts[episode]
        events.append((episode, event.gripper, frame, event.kind))
    assert_recording_events(events)
