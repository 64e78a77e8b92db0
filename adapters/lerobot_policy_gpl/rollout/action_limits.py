"""Limits on the actions that are sent to a robot, computed from the demos."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpl.data.robot import RobotInterface
from gpl.nn.normalization import MAX_NORMALIZED_VALUE

logger = logging.getLogger(__name__)

POSITION_SUFFIX = ".pos"
DEMO_MARGIN_FACTOR = 1.5  # multiplies the demos' largest offset, or the half width of their range
MIN_RANGE_FRACTION = 0.1  # of the widest joint's range
MIN_STEP_FRACTION = 0.025  # of half the widest joint's range
# For a run without `action_extremes`, as fractions of half the joint's range. A gripper's target can cross its range.
FALLBACK_JOINT_STEP = 1.0
FALLBACK_GRIPPER_STEP = 2.0


class ActionLimiter:
    """Clips a position target to an interval around the measured position, and any other action to a fixed interval.

    Args:
        interface: The run's statistics.
        state_names: The robot's name for each state dimension.
        action_names: The robot's name for each action dimension.
        max_step: The limit of position targets, as a fraction of half their range in the demos. None derives each
            joint's from its largest distance to its target in the demos.

    Attributes:
        step_limits: The maximum distance from each joint to its target, by name.
        value_ranges: The minimum and maximum of each other action, by name.
    """

    def __init__(
        self,
        interface: RobotInterface,
        state_names: Sequence[str],
        action_names: Sequence[str],
        max_step: float | None = None,
    ) -> None:
        self.step_limits = _compute_step_limits(interface, state_names, action_names, max_step)
        value_ranges = _compute_value_ranges(interface, action_names)
        self.value_ranges = {name: bounds for name, bounds in value_ranges.items() if name not in self.step_limits}
        self._clipped_names: set[str] = set()

    def clip_action(self, action: Mapping[str, float], positions: Mapping[str, Any]) -> dict[str, float]:
        """Return `action` within its limits, given the measured `positions`. A dimension's first clipping is logged."""
        bounds = dict(self.value_ranges)
        for name, step_limit in self.step_limits.items():
            bounds[name] = (positions[name] - step_limit, positions[name] + step_limit)
        clipped_action = dict(action)
        for name in action.keys() & bounds.keys():
            clipped_action[name] = float(np.clip(action[name], *bounds[name]))
            if name not in self._clipped_names and not np.isclose(clipped_action[name], action[name]):
                self._clipped_names.add(name)
                logger.warning(f"The action {name} was clipped from {action[name]:.4g} to {clipped_action[name]:.4g}.")
        return clipped_action


def _compute_step_limits(
    interface: RobotInterface, state_names: Sequence[str], action_names: Sequence[str], max_step: float | None
) -> dict[str, float]:
    half_ranges = dict(zip(state_names, interface.state_range.spread, strict=False))
    joint_ranges = {name: value for name, value in half_ranges.items() if name.endswith(POSITION_SUFFIX)}
    widest_range = max(joint_ranges.values(), default=0)
    extremes = interface.action_extremes
    max_offsets = {} if extremes is None else dict(zip(action_names, extremes.max_offsets, strict=False))

    step_limits = {}
    for name in joint_ranges.keys() & set(action_names):
        # A joint that barely moved in the demos still needs some position error to hold its load.
        half_range = max(joint_ranges[name], MIN_RANGE_FRACTION * widest_range)
        max_offset = max_offsets.get(name)
        if max_step is not None:
            step_limits[name] = max_step * half_range
        elif max_offset is not None:
            step_limits[name] = max(DEMO_MARGIN_FACTOR * max_offset, MIN_STEP_FRACTION * widest_range)
        else:
            fraction = FALLBACK_GRIPPER_STEP if "gripper" in name else FALLBACK_JOINT_STEP
            step_limits[name] = fraction * half_range
    return step_limits


def _compute_value_ranges(interface: RobotInterface, action_names: Sequence[str]) -> dict[str, tuple[float, float]]:
    if interface.action_extremes is not None:
        statistics = interface.action_extremes.range
        spread_factor = DEMO_MARGIN_FACTOR
        offset_indices: Sequence[int] = ()
    else:
        statistics = interface.action
        spread_factor = MAX_NORMALIZED_VALUE
        offset_indices = interface.relative  # Their statistics describe offsets, and not the actions that are sent.
    value_ranges = {}
    for index, name in enumerate(action_names[: len(statistics)]):
        if index not in offset_indices:
            half_width = spread_factor * statistics.spread[index]
            value_ranges[name] = (statistics.center[index] - half_width, statistics.center[index] + half_width)
    return value_ranges
