"""Detection of the grippers and hands among the action dimensions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpl.config import GripperConfig
from gpl.data.table import FrameTable
from gpl.errors import ConfigError
from gpl.plans.dimension_names import VELOCITY_PATTERN, get_side, is_gripper_name, is_pose_name
from gpl.plans.gripper_calibration import MIN_HOLD_FRACTION, calibrate_gripper
from gpl.plans.grippers import COPIED_ACTION_REASON, POSITION_TOLERANCE, Gripper, JawGripper, UncalibratedGripper
from gpl.plans.hand_detection import calibrate_hands, group_named_fingers, group_synchronous_commands
from gpl.plans.signals import (
    compute_stationary_mask,
    find_moving_dimensions,
    find_tracking_state,
    is_binary,
    is_copy_of_state,
    normalize_signal,
)
from gpl.task import ACTION, STATE

MIN_BIMANUAL_ACTION_SIZE = 10
MIN_STATIONARY_FRACTION = 0.5  # of all frames, for unnamed fingers with a binary command
CLOSING_SECONDS = 1
MIN_CLOSING_MOTION = 0.35  # of the travel: the median motion of unnamed fingers in `CLOSING_SECONDS` before a hold
MAX_HOLD_COMMAND = 0.25  # of the travel: the median command during the holds of an unnamed gripper
MAX_JOINT_LIMIT_ERROR = 0.2  # of the travel
MAX_REVERSE_ERROR_RATIO = 0.1  # of the frames in which unnamed fingers rest past their command, to those of holds


def find_grippers(table: FrameTable, configs: Sequence[GripperConfig] | None = None) -> list[Gripper]:
    """Return the grippers and hands of the demos, in the order of their action dimensions or of `configs`.

    Args:
        table: The demos.
        configs: The grippers' dimensions. If None, the candidates are the action dimensions that are named as
            grippers or fingers, else the binary commands and the last dimension of each arm.

    Raises:
        ConfigError: If one of `configs` has a dimension that is out of range or constant.
    """
    if configs is not None:
        for config in configs:
            _check_gripper_config(table, config)
        return [_build_gripper(table, config.action, config.state, config.empty) for config in configs]

    names = table.get_dimension_names(ACTION, table.action.shape[1])
    if any(is_gripper_name(name) for name in names):
        grippers = _find_named_grippers(table, names)
    else:
        moving_actions = find_moving_dimensions(table, table.action)
        candidates = [action for action in moving_actions if not is_pose_name(names[action])]
        binary_actions = [action for action in candidates if is_binary(table.action[:, action])]
        continuous_actions = [action for action in candidates if action not in binary_actions]
        grippers = _find_binary_grippers(table, binary_actions) + _find_continuous_grippers(table, continuous_actions)
    return sorted(grippers, key=lambda gripper: gripper.action)


def describe_missing_gripper(table: FrameTable) -> str:
    """Return why demos in which `find_grippers` finds nothing have no events, and what is used instead."""
    shared_dimensions = range(min(table.action.shape[1], table.state.shape[1]))
    if all(is_copy_of_state(table, dimension, dimension) for dimension in shared_dimensions):
        return f"Grasps cannot be detected because {COPIED_ACTION_REASON}. The path is used instead."
    return (
        "No gripper was detected, so the path is used instead of grasps. "
        "If there is a gripper whose fingers are in the state, specify it under `grippers` in a config."
    )


def _check_gripper_config(table: FrameTable, config: GripperConfig) -> None:
    action_size = table.action.shape[1]
    state_size = table.state.shape[1]
    entry = f"The `grippers` entry with action={config.action} and state={config.state}"
    if config.action >= action_size or config.state >= state_size:
        raise ConfigError(f"{entry} is out of range: the demos have {action_size} actions and {state_size} states.")
    if np.ptp(table.action[:, config.action]) == 0 or np.ptp(table.state[:, config.state]) == 0:
        raise ConfigError(f"{entry} has a dimension that is constant in the demos. Remove the entry.")


def _find_named_grippers(table: FrameTable, names: Sequence[str]) -> list[Gripper]:
    finger_groups = group_named_fingers(names)
    hand_actions = {action for group in finger_groups for action in group}
    grippers = calibrate_hands(table, finger_groups)
    for action, name in enumerate(names):
        if is_gripper_name(name) and action not in hand_actions:
            state = _find_finger_state(table, action)
            if state is not None:
                grippers.append(_build_gripper(table, action, state))
    return grippers


def _find_binary_grippers(table: FrameTable, binary_actions: Sequence[int]) -> list[Gripper]:
    finger_groups = group_synchronous_commands(table, binary_actions)
    hand_actions = {action for group in finger_groups for action in group}
    grippers = calibrate_hands(table, finger_groups)
    for action in sorted(set(binary_actions) - hand_actions):
        state = _find_finger_state(table, action)
        if state is None:
            continue
        # A saturated velocity command is binary too, but its joint keeps moving.
        is_stationary = compute_stationary_mask(normalize_signal(table.state[:, state]), table.fps)
        if is_stationary.mean() > MIN_STATIONARY_FRACTION:
            grippers.append(_build_gripper(table, action, state))
    return grippers


def _find_continuous_grippers(table: FrameTable, candidates: Sequence[int]) -> list[Gripper]:
    grippers: list[Gripper] = []
    for action in _list_last_dimensions(table.action.shape[1]):
        state = _find_finger_state(table, action) if action in candidates else None
        if state is None:
            continue
        gripper = calibrate_gripper(table, action, state)
        if _has_gripper_behavior(table, gripper):
            grippers.append(gripper)
    return grippers


def _list_last_dimensions(action_size: int) -> list[int]:
    """Return each arm's last action dimension. A long action of even size is assumed to have two arms."""
    if action_size >= MIN_BIMANUAL_ACTION_SIZE and action_size % 2 == 0:
        return [action_size // 2 - 1, action_size - 1]
    return [action_size - 1]


def _has_gripper_behavior(table: FrameTable, gripper: JawGripper) -> bool:
    """Return whether a joint closes fast and is then blocked, near one end only. Tracking error occurs anywhere."""
    command, opening = gripper.get_signals(table)
    is_holding = np.zeros(len(table), bool)
    closing_motions = []
    for start, end, span in gripper.find_holds(table):
        is_holding[start:end] = True
        window_start = max(span.start, start - round(CLOSING_SECONDS * table.fps))
        closing_motions.append(opening[window_start : start + 1].max() - opening[start])
    if is_holding.mean() <= MIN_HOLD_FRACTION or np.median(closing_motions) < MIN_CLOSING_MOTION:
        return False
    if np.median(command[is_holding]) > MAX_HOLD_COMMAND:
        return False
    # A joint that is blocked only at its extreme position, and just short of its command, may be at its limit.
    is_at_extreme = np.median(opening[is_holding]) - opening.min() < POSITION_TOLERANCE
    if is_at_extreme and np.median((opening - command)[is_holding]) < MAX_JOINT_LIMIT_ERROR:
        return False
    reversed_gripper = replace(
        gripper,
        closed_command=gripper.open_command,
        open_command=gripper.closed_command,
        closed_state=gripper.open_state,
        open_state=gripper.closed_state,
    )
    return reversed_gripper.compute_hold_fraction(table) < MAX_REVERSE_ERROR_RATIO * float(is_holding.mean())


def _find_finger_state(table: FrameTable, action: int) -> int | None:
    """Return the state dimension that tracks a command, among those named as its side's fingers if any is."""
    action_side = get_side(table.get_dimension_names(ACTION, table.action.shape[1])[action])
    names = table.get_dimension_names(STATE, table.state.shape[1])
    candidates = [
        state
        for state, name in enumerate(names)
        if not is_pose_name(name) and (action_side is None or get_side(name) in (None, action_side))
    ]
    positions = [state for state in candidates if not VELOCITY_PATTERN.search(names[state])]
    named_states = [state for state in candidates if is_gripper_name(names[state])]
    named_positions = [state for state in named_states if state in positions]
    return find_tracking_state(table, action, named_positions or named_states or positions)


def _build_gripper(table: FrameTable, action: int, state: int, closed_state: float | None = None) -> Gripper:
    if is_copy_of_state(table, action, state):
        return UncalibratedGripper(action, state, COPIED_ACTION_REASON)
    return calibrate_gripper(table, action, state, closed_state)
