"""A multi-fingered hand and its holds.

A teleoperated hand is often commanded to the object's shape, so its fingers need not be blocked. A hold is therefore
an interval in which the fingers are commanded to close together, and a close on nothing counts as one too.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gpl.data.table import FrameTable
from gpl.plans.grippers import CalibratedGripper
from gpl.plans.signals import Signal, compute_correlation, normalize_signal

MIN_CLOSING_MOTION = 0.25  # of the travel, for a grasp or a release
MIN_HAND_HOLD_SECONDS = 0.5


@dataclass(frozen=True)
class Hand(CalibratedGripper):
    """A hand, whose opening is a weighted sum of its fingers.

    Attributes:
        actions: The action dimension of each finger.
        states: The state dimension of each finger.
        weights: The weight of each finger's command in the opening.
        is_direction_assumed: Whether no contact shows which direction closes, so episodes are assumed to start open.
    """

    actions: tuple[int, ...]
    states: tuple[int, ...]
    weights: tuple[float, ...]
    is_direction_assumed: bool = False

    @property
    def state_dimensions(self) -> tuple[int, ...]:
        return self.states

    def describe_calibration(self) -> str:
        direction = "lower" if sum(self.weights) > 0 else "higher"
        assumption = ", assuming that episodes start open" if self.is_direction_assumed else ""
        return (
            f"a hand at actions {list(self.actions)}, with its fingers at states {list(self.states)} "
            f"(closed at {direction} commands{assumption}; a close on nothing also counts as a grasp)"
        )

    def get_signals(self, table: FrameTable) -> tuple[Signal, Signal]:
        command = normalize_signal(table.action[:, self.actions] @ np.array(self.weights))
        finger_states = table.state[:, self.states]
        return command, normalize_signal(finger_states @ compute_finger_weights(finger_states, command))

    def find_holds(self, table: FrameTable) -> Iterator[tuple[int, int, slice]]:
        command, _ = self.get_signals(table)
        is_closed_at_rest = np.median(command[table.starts]) < 0.5
        for span in table.spans:
            closures = _find_closures(command[span])
            holds = [(start, end) for start, end in closures if end - start >= MIN_HAND_HOLD_SECONDS * table.fps]
            is_closed_again = len(holds) > 1 and span.start + holds[-1][1] == span.stop
            if is_closed_at_rest and is_closed_again:
                holds.pop()  # The hand returns to its rest pose after its last release.
            for start, end in holds:
                yield span.start + start, span.start + end, span


def compute_finger_weights(values: Float[np.ndarray, "frame finger"], reference: Signal) -> Float[np.ndarray, "finger"]:
    """Return weights that standardize each finger, and scale it by its correlation with `reference`."""
    correlations = np.array([compute_correlation(column, reference) for column in values.T])
    stds = values.std(0, dtype=float)
    return np.divide(correlations, stds, out=np.zeros_like(stds), where=stds > 0)


def _find_closures(command: Signal) -> Iterator[tuple[int, int]]:
    """Yield the interval from the middle of each closing motion to the next opening motion, or to the last frame."""
    cursor = 0
    while (closing_frame := _find_next_decrease(command, cursor)) < len(command):
        opening_frame = _find_next_decrease(-command, closing_frame)
        widest_frame = cursor + int(command[cursor:closing_frame].argmax())
        midpoint = (command[widest_frame] + command[closing_frame:opening_frame].min()) / 2
        yield widest_frame + int(np.argmax(command[widest_frame:] < midpoint)), opening_frame
        cursor = opening_frame


def _find_next_decrease(values: Signal, start: int) -> int:
    """Return the first frame that is `MIN_CLOSING_MOTION` below the maximum since `start`, or else `len(values)`."""
    decreases = np.maximum.accumulate(values[start:]) - values[start:]
    offsets = np.flatnonzero(decreases > MIN_CLOSING_MOTION)
    return start + int(offsets[0]) if len(offsets) > 0 else len(values)
