"""The request types. Each is validated against a run when the agent is steered."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.data.trajectory import Trajectory
from gpl.errors import RequestError
from gpl.requests.constraint import PixelTarget, PlanConstraint
from gpl.requests.context import RequestContext
from gpl.requests.waypoints import WaypointExtractor, compute_box_distance
from gpl.utils.validation import match_choice

type Point = Sequence[float] | np.ndarray

DEFAULT_DISTANCE = 0.5  # standard deviations of the demos' waypoints
MIN_CLEARANCE = 1e-6  # standard deviations. It must be positive, since the distance inside a box is 0.
MIN_PIXEL_COORDINATE = -0.5  # the outer edge of the first pixel
MAX_PIXEL_COORDINATE = 100_000


class Request(ABC):
    """A condition on the plans that an agent executes."""

    @abstractmethod
    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        """Compile this request for the run that `context` describes.

        Raises:
            RequestError: If it is invalid for that run.
        """


class Mode(Request):
    """Requests any of several modes, or any of several classes that were learned together.

    Args:
        names: The names of the modes or classes, in any letter case. An option of a decision, such as `2c` in
            `1a/2c/3b`, stands for all of the modes that take it.
    """

    is_negated = False

    def __init__(self, *names: str) -> None:
        self.names = names

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        names = {context.match_name(name) for name in self.names}
        text = " or ".join(sorted(names))
        if self.is_negated:
            text = f"not {text}"

        if names.isdisjoint(context.classes):
            named_modes = {mode for name in names for mode in context.get_modes(name)}
            allowed_modes = set(context.space.modes) - named_modes if self.is_negated else named_modes
            return PlanConstraint(text, frozenset(map(context.space.modes.index, allowed_modes)))

        classifier, *other_classifiers = {context.classes.get(name) for name in names}
        if classifier is None or other_classifiers:
            raise RequestError(f"In {text!r}, `or` can join only modes, or only classes that were learned together.")
        cost = classifier.make_cost_function(set(classifier.names) - names if self.is_negated else names)
        return context.allow_all_modes(text, limits=(cost,), costs=(cost,))


class Not(Mode):
    """Requests none of several modes or classes.

    Args:
        names: The names of the modes or classes, in any letter case. An option of a decision, such as `2c` in
            `1a/2c/3b`, stands for all of the modes that take it.
    """

    is_negated = True


@dataclass(frozen=True)
class Near(Request):
    """Requests a plan with an upcoming waypoint near a point.

    Args:
        point: (x, y) or (x, y, z), in the units of the robot's state.
        within: The maximum distance. It defaults to half the standard deviation of the demos' waypoints.
    """

    point: Point
    within: float | None = None

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        point = _convert_point(self.point)
        extractor = WaypointExtractor.from_space(context.space, len(point))
        radius = DEFAULT_DISTANCE * extractor.std if self.within is None else self.within
        _check_distance("within", radius)

        def compute_excess_distance(plans: Tensor) -> Tensor:
            waypoints, is_upcoming = extractor.get_waypoints(plans)
            return compute_box_distance(waypoints, is_upcoming, point, point) - radius

        text = f"near {_format_point(point)} within {radius:.3g}"
        return context.allow_all_modes(text, limits=(compute_excess_distance,))


@dataclass(frozen=True)
class Away(Request):
    """Requests a plan whose upcoming waypoints, and the straight lines between them, avoid a point or a box.

    Args:
        point: (x, y) or (x, y, z), in the units of the robot's state.
        to: The opposite corner of an axis-aligned box from `point`, or None to avoid only the point.
        by: The minimum distance. It defaults to 0 from a box, and to half the standard deviation of the demos'
            waypoints from a point.
    """

    point: Point
    to: Point | None = None
    by: float | None = None

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        corner = _convert_point(self.point)
        opposite_corner = corner if self.to is None else _convert_point(self.to)
        if len(corner) != len(opposite_corner):
            raise RequestError(
                "The two corners of a box must have the same number of coordinates, "
                f"but `point` has {len(corner)} and `to` has {len(opposite_corner)}."
            )
        box_min = corner.minimum(opposite_corner)
        box_max = corner.maximum(opposite_corner)

        extractor = WaypointExtractor.from_space(context.space, len(corner))
        default_margin = DEFAULT_DISTANCE * extractor.std if self.to is None else 0
        margin = default_margin if self.by is None else self.by
        _check_distance("by", margin)
        clearance = max(margin, MIN_CLEARANCE * extractor.std)

        def compute_intrusion(plans: Tensor) -> Tensor:
            route, is_upcoming = extractor.interpolate_route(plans)
            return clearance - compute_box_distance(route, is_upcoming, box_min, box_max)

        region = _format_point(corner)
        if self.to is not None:
            region += f" to {_format_point(opposite_corner)}"
        return context.allow_all_modes(f"away from {region} by {margin:.3g}", limits=(compute_intrusion,))


@dataclass(frozen=True)
class Pixel(Request):
    """Requests a plan that acts on the object at a pixel of the episode's next observation.

    The coordinates are those of the image that you pass to the agent, at its own size. The center of the top left
    pixel is (0, 0). The plan is then kept until the request changes.

    Args:
        x: The column, from the left.
        y: The row, from the top.
        camera: The camera's key, such as `observation.images.front` or `front`. It may be omitted if only one camera
            has a plan-to-pixel map.
    """

    x: float
    y: float
    camera: str | None = None

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        for value in (self.x, self.y):
            if not isinstance(value, Real) or not MIN_PIXEL_COORDINATE <= float(value) <= MAX_PIXEL_COORDINATE:
                raise RequestError(
                    f"A pixel's x and y are numbers from 0 to the image's width and height, not {self.x!r},{self.y!r}."
                )
        if not isinstance(self.camera, str | None):
            raise RequestError(f"A pixel's camera is the key of an image in the observation, not {self.camera!r}.")
        pixel = PixelTarget(context.match_camera(self.camera), float(self.x), float(self.y))
        constraint = context.allow_all_modes(f"pixel {pixel.x:g},{pixel.y:g} in {pixel.camera}")
        return replace(constraint, pixel=pixel)


@dataclass(frozen=True)
class Like(Request):
    """Requests the mode of an example episode and, within that mode, the plans nearest to the example's.

    Args:
        episode: An episode from `examples`, or one that the agent has run.
    """

    episode: Trajectory

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        mode, example_plan = context.classify_trajectory(self.episode)

        def compute_squared_distance(plans: Tensor) -> Tensor:
            differences = context.space.normalize_plans(plans) - example_plan
            return differences.square().sum(1)

        text = f"like an episode in mode {context.space.modes[mode]}"
        return PlanConstraint(text, frozenset([mode]), costs=(compute_squared_distance,))


@dataclass(frozen=True)
class Cost(Request):
    """Requests plans that minimize a function.

    Args:
        function: Receives a mapping from the name of each plan dimension to a tensor with its value in each sampled
            plan, and returns a tensor with the cost of each plan. Its gradient guides the sampling.
        at_most: The maximum cost of a plan that satisfies the request, or None for no limit.
    """

    function: Callable[[Mapping[str, Tensor]], Tensor]
    at_most: float | None = None

    def build_constraint(self, context: RequestContext) -> PlanConstraint:
        compute_costs = partial(self._compute_costs, context.space.names)
        mean_plans = context.space.unnormalize_plans(torch.zeros(2, context.space.size))
        compute_costs(mean_plans)  # An invalid function fails here, before any episode starts.

        text = f"cost {self._function_name}"
        max_cost = self.at_most
        if max_cost is None:
            return context.allow_all_modes(text, costs=(compute_costs,))

        def compute_excess_cost(plans: Tensor) -> Tensor:
            return compute_costs(plans) - max_cost

        text += f" at most {max_cost:g}"
        return context.allow_all_modes(text, limits=(compute_excess_cost,), costs=(compute_costs,))

    @property
    def _function_name(self) -> str:
        return getattr(self.function, "__name__", "given")

    def _compute_costs(self, dimension_names: Sequence[str], plans: Float[Tensor, "k plan"]) -> Float[Tensor, "k"]:
        dimensions = dict(zip(dimension_names, plans.T, strict=True))
        try:
            costs = self.function(dimensions)
        except KeyError as error:
            # Lists the valid names, if the missing key is not one of them.
            kind = f"plan dimension in the cost {self._function_name}:"
            match_choice(str(error.args[0]), dimension_names, kind, RequestError)
            raise

        has_expected_shape = isinstance(costs, Tensor) and costs.shape == plans.shape[:1]
        if not has_expected_shape or not costs.isfinite().all():
            raise RequestError(
                f"The cost {self._function_name} must return a torch tensor with one finite number for each draw."
            )
        return costs.float()


def _convert_point(coordinates: Point) -> Float[Tensor, "axis"]:
    point = torch.tensor(np.asarray(coordinates, np.float32))
    if point.shape not in ((2,), (3,)) or not point.isfinite().all():
        raise RequestError(f"A point is x,y or x,y,z with finite coordinates, not {coordinates}.")
    return point


def _format_point(point: Float[Tensor, "axis"]) -> str:
    return ",".join(f"{coordinate:.4g}" for coordinate in point.tolist())


def _check_distance(name: str, distance: float) -> None:
    if not 0 <= distance < math.inf:
        raise RequestError(f"The distance `{name}` must be finite and at least 0, not {distance}.")
