"""Calibration of a gripper with one degree of freedom: its closing direction and the limits of its travel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from gpl.data.table import FrameTable
from gpl.plans.grippers import POSITION_TOLERANCE, JawGripper
from gpl.plans.signals import (
    compute_filtered_limits,
    compute_lagged_correlation,
    compute_stationary_mask,
    find_true_intervals,
    is_binary,
    normalize_signal,
    sample_lagged_states,
)

MIN_HOLD_FRACTION = 0.02  # of all frames
INTERMEDIATE_COMMAND_RADIUS = 0.4  # of a command's range, from its midpoint
MAX_TRACKING_ERROR = 0.08  # of a command's range
MAX_TRACKING_OFFSET = 0.15  # of a command's range, if the error is constant
MIN_OPEN_COMMAND = 0.5  # of the travel
OPEN_ERROR_QUANTILE = 0.25  # Low, since an object may block the fingers in some of the frames with an open command.

COMMON_SCALE_LIMITS = np.array([0, 1, -1, 100, -100, 255])
SCALE_LIMIT_TOLERANCE = 0.1  # of the observed travel
MAX_SCALE_LIMIT_DISTANCE = 3  # times the observed travel

type Limits = Float[np.ndarray, "2"]


def calibrate_gripper(table: FrameTable, action: int, state: int, closed_state: float | None = None) -> JawGripper:
    """Infer a gripper's closing direction and travel.

    Args:
        table: The demos.
        action: The command's dimension, which must not be constant.
        state: The fingers' dimension, which must not be constant.
        closed_state: The state when the fingers are closed with no object, or None to infer it.
    """
    command_limits = compute_filtered_limits(table.action[:, action])
    state_limits = _compute_state_limits(table, action, state)
    has_same_units = _has_same_units(table, action, state)
    travel_limits = command_limits if has_same_units else state_limits

    # `candidates[index]` is the gripper that closes at `command_limits[index]`.
    candidates = [
        JawGripper(
            action,
            state,
            closed_command=command_limits[index],
            open_command=command_limits[1 - index],
            closed_state=travel_limits[index],
            open_state=travel_limits[1 - index],
        )
        for index in (0, 1)
    ]
    if has_same_units:
        candidates = [_remove_tracking_offset(table, candidate) for candidate in candidates]
    if closed_state is not None:
        closed_index = int(np.abs(state_limits - closed_state).argmin())
        return replace(candidates[closed_index], closed_state=closed_state)

    closed_index = _select_closed_limit(table, action, command_limits, candidates)
    gripper = candidates[closed_index]
    tightest_state = state_limits[closed_index]
    initial_state = np.median(table.state[table.starts, state])
    if abs(initial_state - tightest_state) < POSITION_TOLERANCE * np.ptp(state_limits):
        # Episodes that start at the tightest observed state start closed with no object.
        return replace(gripper, closed_state=tightest_state)
    if has_same_units:
        return gripper
    return replace(gripper, closed_state=_estimate_closed_state(table, gripper))


def _compute_state_limits(table: FrameTable, action: int, state: int) -> Limits:
    """Return the extreme states at the minimum and at the maximum of the command."""
    limits = compute_filtered_limits(table.state[:, state])
    if is_binary(table.action[:, action]):
        # Contact can deflect a finger past its joint limit, so a limit is a state at which the fingers settle.
        settled_states = _list_settled_states(table, action, state)
        if len(settled_states) > 1 and np.ptp(settled_states) > np.ptp(limits) / 2:
            limits = np.array([min(settled_states), max(settled_states)])
    is_inverted = compute_lagged_correlation(table, action, state) < 0
    return limits[::-1] if is_inverted else limits


def _list_settled_states(table: FrameTable, action: int, state: int) -> list[float]:
    """Return the median stationary state of each interval in which a binary command is constant."""
    states = table.state[:, state]
    normalized_states = normalize_signal(states)
    is_high = normalize_signal(table.action[:, action]) > 0.5
    settled_states = []
    for span in table.spans:
        is_stationary = compute_stationary_mask(normalized_states[span], table.fps)
        for start, end in find_true_intervals(is_high[span]) + find_true_intervals(~is_high[span]):
            stationary_states = states[span][start:end][is_stationary[start:end]]
            if len(stationary_states) > 0:
                settled_states.append(float(np.median(stationary_states)))
    return settled_states


def _has_same_units(table: FrameTable, action: int, state: int) -> bool:
    """Return whether the fingers track the intermediate values of their command."""
    command, lagged_states = sample_lagged_states(table, action, state)
    command_range = np.ptp(command)
    midpoint = (command.max() + command.min()) / 2
    is_intermediate = np.abs(command - midpoint) < INTERMEDIATE_COMMAND_RADIUS * command_range
    if is_binary(command) or not is_intermediate.any():
        return False
    if compute_lagged_correlation(table, action, state) < 0:
        return False
    errors = (lagged_states - command)[:, is_intermediate] / command_range
    if np.median(np.abs(errors), 1).min() < MAX_TRACKING_ERROR:
        return True
    offsets = np.median(errors, 1, keepdims=True)
    has_constant_offset = np.median(np.abs(errors - offsets), 1) < POSITION_TOLERANCE
    return bool(np.any(has_constant_offset & (np.abs(offsets[:, 0]) < MAX_TRACKING_OFFSET)))


def _remove_tracking_offset(table: FrameTable, gripper: JawGripper) -> JawGripper:
    """Shift the travel by the steady-state error of the open fingers, which would otherwise count as a hold."""
    command, opening = gripper.get_signals(table)
    is_steady = compute_stationary_mask(command, table.fps) & compute_stationary_mask(opening, table.fps)
    errors = (opening - command)[is_steady & (command > MIN_OPEN_COMMAND)]
    if len(errors) == 0:
        return gripper
    # A negative error may be a joint limit at the open end, which does not apply to the closed end.
    error = np.clip(np.quantile(errors, OPEN_ERROR_QUANTILE), 0, MAX_TRACKING_OFFSET)
    offset = error * (gripper.open_state - gripper.closed_state)
    return replace(gripper, closed_state=gripper.closed_state + offset, open_state=gripper.open_state + offset)


def _select_closed_limit(
    table: FrameTable, action: int, command_limits: Limits, candidates: Sequence[JawGripper]
) -> int:
    """Return the index of the limit that closes. Episodes start open, unless the fingers are blocked at that limit."""
    initial_command = np.median(table.action[table.starts, action])
    initial_index = int(np.abs(command_limits - initial_command).argmin())
    opposite_index = 1 - initial_index

    threshold = MIN_HOLD_FRACTION
    if not is_binary(table.action[:, action]):
        threshold = max(threshold, candidates[opposite_index].compute_hold_fraction(table))
    is_initially_closed = candidates[initial_index].compute_hold_fraction(table) > threshold
    return initial_index if is_initially_closed else opposite_index


def _estimate_closed_state(table: FrameTable, gripper: JawGripper) -> float:
    """Return the state when closed with no object, for a `gripper` whose `closed_state` is the tightest observed.

    That state is kept if it is at a limit of a common scale, such as a gap of zero, or if no limit is near and it
    already yields holds. Otherwise it moves toward the nearest limit, by at most the observed travel.
    """
    tightest_state = gripper.closed_state
    travel = gripper.closed_state - gripper.open_state
    scale_limits = np.append(COMMON_SCALE_LIMITS, gripper.closed_command)
    distances = (scale_limits - tightest_state) / travel
    min_distance = distances[distances > -SCALE_LIMIT_TOLERANCE].min(initial=np.inf)
    if min_distance <= SCALE_LIMIT_TOLERANCE:
        return tightest_state
    if min_distance > MAX_SCALE_LIMIT_DISTANCE and gripper.compute_hold_fraction(table) > 0:
        return tightest_state
    return tightest_state + min(min_distance, 1) * travel
