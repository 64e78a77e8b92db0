"""The points in space that a plan contains, identified by dimensions named `x`, `y` and `z` with a common prefix."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.errors import RequestError
from gpl.plans.dimension_names import ANGLE_PATTERN, POSITION_PATTERN, VELOCITY_PATTERN
from gpl.plans.space import PlanSpace

SLOT_PREFIX_PATTERN = re.compile(r"(?P<arm>arm\d+\.)?(event\d+\.)?")
POINTS_PER_SEGMENT = 12  # between two consecutive waypoints
NO_FLAG = -1
FLAG_THRESHOLD = 0.5

type MaskedPoints = tuple[Float[Tensor, "k point axis"], Bool[Tensor, "k point"]]
"""The points of each plan, and whether each point is upcoming."""


@dataclass(frozen=True, eq=False)
class WaypointExtractor:
    """Reads the waypoints of unnormalized plans.

    Attributes:
        coordinate_dimensions: The plan dimension of each coordinate of each waypoint.
        flag_dimensions: The plan dimension of each waypoint's `coming` flag, or `NO_FLAG` if it is always upcoming.
        is_same_arm: Whether each waypoint and the next belong to one arm.
        std: The largest standard deviation of a waypoint coordinate in the demos.
    """

    coordinate_dimensions: Int[Tensor, "waypoint axis"]
    flag_dimensions: Int[Tensor, "waypoint"]
    is_same_arm: Bool[Tensor, "waypoint-1"]
    std: float

    @classmethod
    def from_space(cls, space: PlanSpace, axis_count: int) -> Self:
        """Locate the waypoints in a plan space.

        Args:
            space: The run's plan space.
            axis_count: 3 for (x, y, z), or 2 to ignore z.

        Raises:
            RequestError: If no waypoint has those axes.
        """
        waypoints = _find_waypoints(space.names, "xyz"[:axis_count])
        if not waypoints and _find_waypoints(space.names, "xy"):
            raise RequestError(f"This run's plans have no z: they come from {space.about}. Give the point as x,y.")
        if not waypoints:
            raise RequestError(
                f"This run's plans have no x and y: they come from {space.about}. "
                "Request a mode, an episode, a class or a cost instead."
            )

        flag_dimensions = []
        arm_prefixes = []
        for name in waypoints:
            slot_prefix = SLOT_PREFIX_PATTERN.match(name)
            assert slot_prefix is not None  # The pattern matches the empty string.
            flag_name = f"{slot_prefix[0]}coming"
            flag_dimensions.append(space.names.index(flag_name) if flag_name in space.names else NO_FLAG)
            arm_prefixes.append(slot_prefix["arm"])

        coordinate_dimensions = torch.tensor(list(waypoints.values()))
        is_same_arm = [arm == next_arm for arm, next_arm in pairwise(arm_prefixes)]
        return cls(
            coordinate_dimensions=coordinate_dimensions,
            flag_dimensions=torch.tensor(flag_dimensions),
            is_same_arm=torch.tensor(is_same_arm, dtype=torch.bool),
            std=_compute_max_std(space, coordinate_dimensions.flatten()),
        )

    def get_waypoints(self, plans: Float[Tensor, "k plan"]) -> MaskedPoints:
        """Return the waypoints of each plan, and whether each is upcoming."""
        has_no_flag = self.flag_dimensions == NO_FLAG
        is_flag_set = plans[:, self.flag_dimensions] > FLAG_THRESHOLD
        return plans[:, self.coordinate_dimensions], has_no_flag | is_flag_set

    def interpolate_route(self, plans: Float[Tensor, "k plan"]) -> MaskedPoints:
        """Return the waypoints followed by points on the straight lines between them, and whether each is upcoming."""
        waypoints, is_upcoming = self.get_waypoints(plans)
        fractions = torch.linspace(0, 1, POINTS_PER_SEGMENT + 2)[1:-1, None]
        segment_starts = waypoints[:, :-1, None]
        segment_ends = waypoints[:, 1:, None]
        segment_points = torch.lerp(segment_starts, segment_ends, fractions).flatten(1, 2)

        is_segment_upcoming = is_upcoming[:, :-1] & is_upcoming[:, 1:] & self.is_same_arm
        segment_point_mask = is_segment_upcoming.repeat_interleave(POINTS_PER_SEGMENT, 1)
        return torch.cat([waypoints, segment_points], 1), torch.cat([is_upcoming, segment_point_mask], 1)


def _find_waypoints(dimension_names: Sequence[str], axes: str) -> dict[str, list[int]]:
    """Return the dimensions of each waypoint that has all of `axes`, by its name without the axis letter."""
    axis_dimensions: dict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(dimension_names):
        axis_match = POSITION_PATTERN.search(name)
        is_other_quantity = ANGLE_PATTERN.search(name) or VELOCITY_PATTERN.search(name) or "approach_" in name
        if axis_match and not is_other_quantity:
            waypoint_name = POSITION_PATTERN.sub("", name)
            axis_dimensions[waypoint_name][axis_match[0].lower()] = index

    return {
        waypoint_name: [dimensions[axis] for axis in axes]
        for waypoint_name, dimensions in axis_dimensions.items()
        if dimensions.keys() >= set(axes)
    }


def _compute_max_std(space: PlanSpace, dimensions: Int[Tensor, "coordinate"]) -> float:
    """Return the largest scale of `dimensions`. A constant one has a placeholder, which counts only if all do."""
    scales = torch.tensor(space.scale.spread)[dimensions]
    is_varying = torch.isin(dimensions, torch.tensor(space.varying))
    if is_varying.any():
        scales = scales[is_varying]
    return float(scales.max())


def compute_box_distance(
    points: Float[Tensor, "k point axis"],
    is_upcoming: Bool[Tensor, "k point"],
    box_min: Float[Tensor, "axis"],
    box_max: Float[Tensor, "axis"],
) -> Float[Tensor, "k"]:
    """Return the distance from an axis-aligned box to each plan's nearest upcoming point.

    Args:
        points: The points of each plan.
        is_upcoming: Which points to include. For a plan with no upcoming point, all are included.
        box_min: The box's lower corner.
        box_max: Its upper corner.
    """
    offsets = points - points.clamp(box_min, box_max)
    distances = torch.linalg.vector_norm(offsets, dim=-1)
    is_excluded = ~is_upcoming & is_upcoming.any(1, keepdim=True)
    return distances.masked_fill(is_excluded, torch.inf).amin(1)
