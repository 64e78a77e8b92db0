"""Calibrated grippers and their contact events, from states and actions alone.

Fingers that hold an object stop before they reach their command. Both signals are normalized to the gripper's
*travel*, where 0 is closed with no object and 1 is the widest opening in the demos, so units and sign do not matter.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpl.data.table import FrameTable
from gpl.plans.signals import MAX_LAG_SECONDS, Signal, compute_stationary_mask, fill_short_gaps, find_true_intervals

POSITION_TOLERANCE = 0.04  # of the travel. Fingers farther than this from their command are blocked or still moving.
MIN_HOLD_SECONDS = 0.15
GLITCH_FRAMES = 3  # A glitch lasts up to the longer of these two durations.
GLITCH_SECONDS = 0.1
GRASP_REMAINING_FRACTION = 0.2  # A hold starts when this fraction of the closing motion remains.
COPIED_ACTION_REASON = "the action is equal to the state, so the command is unknown"


@dataclass(frozen=True)
class GripperEvent:
    """A grasp or a release.

    Attributes:
        row: Its row in the `FrameTable`.
        gripper: The gripper's dimension in the action.
        kind: Whether the hold starts or ends.
    """

    row: int
    gripper: int
    kind: Literal["grasp", "release"]


@dataclass(frozen=True)
class Gripper(ABC):
    """An end effector that can hold an object.

    Attributes:
        action: The command's dimension in the action. For a hand, that of its first finger.
        state: The fingers' dimension in the state. For a hand, that of its first finger.
    """

    action: int
    state: int

    @property
    def state_dimensions(self) -> tuple[int, ...]:
        """The state dimensions of all fingers."""
        return (self.state,)

    @abstractmethod
    def describe_calibration(self) -> str:
        """Return the gripper's dimensions and what was inferred about them."""

    def find_holds(self, table: FrameTable) -> Iterator[tuple[int, int, slice]]:
        """Yield the first row, the exclusive end row and the episode's span of each interval that holds an object."""
        yield from ()

    def find_events(self, table: FrameTable) -> Iterator[GripperEvent]:
        """Yield the grasps and releases in order. A hold has no event at an episode's boundary."""
        for start, end, span in self.find_holds(table):
            if start > span.start:
                yield GripperEvent(int(start), self.action, "grasp")
            if end < span.stop:
                yield GripperEvent(int(end), self.action, "release")

    def compute_hold_fraction(self, table: FrameTable) -> float:
        """Return the fraction of all frames in which the gripper holds an object."""
        hold_frame_count = sum(end - start for start, end, _ in self.find_holds(table))
        return hold_frame_count / len(table)


@dataclass(frozen=True)
class UncalibratedGripper(Gripper):
    """A gripper whose holds the demos do not determine. It has no events, so its arm's plan is based on the path.

    Attributes:
        reason: Why it cannot be calibrated, as a clause.
        other_states: The state dimensions of a hand's other fingers.
    """

    reason: str
    other_states: tuple[int, ...] = ()

    @property
    def state_dimensions(self) -> tuple[int, ...]:
        return (self.state, *self.other_states)

    def describe_calibration(self) -> str:
        return (
            f"action {self.action}, with its fingers at state {self.state}: grasps cannot be detected because "
            f"{self.reason}. The arm's path is used instead"
        )


@dataclass(frozen=True)
class CalibratedGripper(Gripper):
    """A gripper whose closing direction and travel are known."""

    @abstractmethod
    def get_signals(self, table: FrameTable) -> tuple[Signal, Signal]:
        """Return the command and the finger opening of each frame, as fractions of the travel."""


@dataclass(frozen=True)
class JawGripper(CalibratedGripper):
    """A gripper with one degree of freedom. It holds an object while its fingers are blocked.

    Attributes:
        closed_command: The command that closes the fingers.
        open_command: The command that opens them.
        closed_state: The state when they are closed with no object.
        open_state: The state when they are open.
    """

    closed_command: float
    open_command: float
    closed_state: float
    open_state: float

    def describe_calibration(self) -> str:
        return (
            f"action {self.action}, with its fingers at state {self.state} "
            f"(open at {self.open_state:.3g}, closed with no object at {self.closed_state:.3g})"
        )

    def get_signals(self, table: FrameTable) -> tuple[Signal, Signal]:
        command_range = self.open_command - self.closed_command
        state_range = self.open_state - self.closed_state
        command = (table.action[:, self.action] - self.closed_command) / command_range
        opening = (table.state[:, self.state] - self.closed_state) / state_range
        return command, opening

    def find_holds(self, table: FrameTable) -> Iterator[tuple[int, int, slice]]:
        command, opening = self.get_signals(table)
        for span in table.spans:
            for start, end in _find_episode_holds(command[span], opening[span], table.fps):
                yield span.start + start, span.start + end, span


def _find_episode_holds(command: Signal, opening: Signal, fps: float) -> Iterator[tuple[int, int]]:
    """Yield the start and the exclusive end of each interval in which the fingers have closed on an object."""
    max_glitch_frames = max(GLITCH_FRAMES, round(GLITCH_SECONDS * fps))
    min_hold_frames = max(1, int(MIN_HOLD_SECONDS * fps))
    is_above_command = opening - command > POSITION_TOLERANCE
    is_blocked = compute_stationary_mask(opening, fps) & is_above_command

    for start, end in find_true_intervals(fill_short_gaps(is_above_command, max_glitch_frames)):
        is_glitch = end - start <= max_glitch_frames and end < len(opening)
        if is_glitch:
            continue
        lookback_start = max(0, start - max_glitch_frames - 1)
        initial_opening = opening[lookback_start : start + 1].max() if start > 0 else 1
        openings = opening[start:end]
        is_holding = is_blocked[start:end] & (openings < initial_opening - POSITION_TOLERANCE)
        if is_holding.sum() >= min_hold_frames:
            object_width = openings[is_holding][0]
            grasp_opening = object_width + GRASP_REMAINING_FRACTION * (initial_opening - object_width)
            grasp_offset = int(np.argmax(openings <= grasp_opening))
            yield start + grasp_offset, end
        elif is_blocked[start:end].sum() > MAX_LAG_SECONDS * fps and _was_closing(opening[: start + 1]):
            # A slow command passes the object's width some time after the fingers have stopped at it.
            yield start, end


def _was_closing(opening: Signal) -> bool:
    """Return whether the fingers reached the last value of `opening` from a wider one."""
    displacements = opening - opening[-1]
    large_displacements = displacements[np.abs(displacements) > POSITION_TOLERANCE]
    return len(large_displacements) > 0 and large_displacements[-1] > 0
