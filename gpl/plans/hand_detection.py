"""Detection and calibration of multi-fingered hands: their fingers' dimensions and their closing direction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpl.data.table import FrameTable
from gpl.plans.dimension_names import HAND_TOKENS, get_side, is_hand_joint_name, is_pose_name, tokenize_name
from gpl.plans.grippers import COPIED_ACTION_REASON, Gripper, UncalibratedGripper
from gpl.plans.hands import Hand, compute_finger_weights
from gpl.plans.signals import (
    MAX_LAG_SECONDS,
    Signal,
    compute_correlation,
    compute_within_episode_std,
    find_moving_dimensions,
    find_tracking_state,
    is_copy_of_state,
    shift_rows,
)
from gpl.task import ACTION, STATE

MIN_FINGER_COUNT = 3
MIN_SYNCHRONOUS_CORRELATION = 0.9  # between the binary commands of two fingers
MIN_HAND_MOTION_RATIO = 0.2  # to the motion of the hand that moves most

END_REGION_SIZE = 0.4  # of the travel, at either end
MAX_STEADY_COMMAND_CHANGE = 0.1  # of the travel, in `MAX_LAG_SECONDS`
SPREAD_QUANTILES = (0.3, 0.9)  # asymmetric, since an object can only keep a finger more open
MIN_SPREAD_RATIO = 1.5  # of the fingers' residuals at the closed end, to those at the open end
MIN_CONTACT_SPREAD = 0.01  # of a finger's range
MIN_CONSISTENT_START_FRACTION = 0.8  # of the episodes


def group_named_fingers(names: Sequence[str]) -> list[list[int]]:
    """Return the dimensions of each hand, which are the finger joints that are named for the same side."""
    groups: dict[str | None, list[int]] = {}
    for dimension, name in enumerate(names):
        if is_hand_joint_name(name):
            groups.setdefault(get_side(name), []).append(dimension)
    return [
        group
        for group in groups.values()
        if len(group) >= MIN_FINGER_COUNT and any(tokenize_name(names[dimension]) & HAND_TOKENS for dimension in group)
    ]


def group_synchronous_commands(table: FrameTable, binary_actions: Sequence[int]) -> list[list[int]]:
    """Return the dimensions of each hand, which are adjacent binary commands that switch together."""
    groups: list[list[int]] = []
    for action in binary_actions:
        correlation = compute_correlation(table.action[:, action - 1], table.action[:, action])
        if action - 1 in binary_actions and abs(correlation) > MIN_SYNCHRONOUS_CORRELATION:
            groups[-1].append(action)
        else:
            groups.append([action])
    return [group for group in groups if len(group) >= MIN_FINGER_COUNT]


def calibrate_hands(table: FrameTable, finger_groups: Sequence[Sequence[int]]) -> list[Gripper]:
    """Return a gripper for each group of action dimensions, except for a hand that is idle or absent from the state."""
    if not finger_groups:
        return []
    moving_actions = find_moving_dimensions(table, table.action)
    motions = compute_within_episode_std(table, table.action)
    max_motion = max(motions[list(group)].mean() for group in finger_groups)

    hands = []
    for group in finger_groups:
        if motions[list(group)].mean() < MIN_HAND_MOTION_RATIO * max_motion:
            continue
        matches = {action: _match_finger_state(table, action) for action in group if action in moving_actions}
        state_by_action = {action: state for action, state in matches.items() if state is not None}
        if state_by_action:
            hands.append(_calibrate_hand(table, tuple(state_by_action), tuple(state_by_action.values())))
    return hands


def _match_finger_state(table: FrameTable, action: int) -> int | None:
    """Return the varying state dimension with the command's name, else with its index, else the one that tracks it."""
    action_names = table.get_dimension_names(ACTION, table.action.shape[1])
    state_names = table.get_dimension_names(STATE, table.state.shape[1])
    if action_names[action] in state_names:
        state = state_names.index(action_names[action])
    elif len(state_names) == len(action_names) and not is_pose_name(state_names[action]):
        state = action
    else:
        candidates = [index for index, name in enumerate(state_names) if not is_pose_name(name)]
        return find_tracking_state(table, action, candidates)
    return state if np.ptp(table.state[:, state]) > 0 else None


def _calibrate_hand(table: FrameTable, actions: tuple[int, ...], states: tuple[int, ...]) -> Gripper:
    if all(is_copy_of_state(table, action, state) for action, state in zip(actions, states, strict=True)):
        return UncalibratedGripper(actions[0], states[0], COPIED_ACTION_REASON, states[1:])

    commands = table.action[:, actions].astype(float)
    standardized_commands = (commands - commands.mean(0)) / commands.std(0)
    _, eigenvectors = np.linalg.eigh(standardized_commands.T @ standardized_commands)
    weights = compute_finger_weights(commands, standardized_commands @ eigenvectors[:, -1])
    hand = Hand(actions[0], states[0], actions, states, tuple(weights))
    candidates = [hand, replace(hand, weights=tuple(-weights))]

    # At the open end the command determines the fingers, even at a joint limit. At the closed end an object does.
    spreads = [_compute_closed_spread(table, candidate) for candidate in candidates]
    for candidate, spread, open_spread in zip(candidates, spreads, reversed(spreads), strict=True):
        if spread > MIN_CONTACT_SPREAD and spread > MIN_SPREAD_RATIO * open_spread:
            return candidate
    for candidate in candidates:
        command, _ = candidate.get_signals(table)
        if np.mean(command[table.starts] > 1 - END_REGION_SIZE) >= MIN_CONSISTENT_START_FRACTION:
            return replace(candidate, is_direction_assumed=True)
    reason = "neither contact nor the first frames show which direction closes the hand"
    return UncalibratedGripper(actions[0], states[0], reason, states[1:])


def _compute_closed_spread(table: FrameTable, hand: Hand) -> float:
    """Return the largest spread of any finger under a steady closed command, or NaN if there is no such command."""
    command, _ = hand.get_signals(table)
    lag = round(MAX_LAG_SECONDS * table.fps)
    recent_commands = command[shift_rows(table, np.arange(len(table)), -np.arange(lag + 1)[:, None])]
    is_steady = np.ptp(recent_commands, 0) < MAX_STEADY_COMMAND_CHANGE
    is_closed = is_steady & (command < END_REGION_SIZE)
    if is_closed.sum() <= lag:
        return np.nan
    shortfall_spreads = []
    for action, state in zip(hand.actions, hand.states, strict=True):
        states = table.state[:, state]
        openings = states * np.sign(compute_correlation(states, command)) / np.ptp(states)
        shortfall_spreads.append(_compute_shortfall_spread(table.action[is_closed, action], openings[is_closed]))
    return max(shortfall_spreads)


def _compute_shortfall_spread(commands: Signal, openings: Signal) -> float:
    """Return the upper tail's width of a finger's opening about an affine function of its command."""
    regressors = np.column_stack([commands, np.ones(len(commands))])
    coefficients, *_ = np.linalg.lstsq(regressors, openings)
    low, high = np.quantile(openings - regressors @ coefficients, SPREAD_QUANTILES)
    return float(high - low)
