"""The offsets that may be added to a task's plans: their directions and their bounds, from the demos.

A plan dimension is *eligible* if it is continuous, and the scene determines most of its variance within the modes. So
an object's position is eligible, but neither a gripper flag nor the noise in the height of a grasp is.

The directions are the first columns of a pivoted Cholesky factor of the eligible dimensions' covariance. Each is one
dimension together with those that vary with it, such as the x of a grasp and of the following lift. An offset's
*coordinates* are its multiples of the directions, in standard deviations of the demos' plans within a mode.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from gpl.outcomes.history import NamedOffset
from gpl.plans.dimension_names import is_height_name

MAX_DIRECTION_COUNT = 3
MIN_DEMO_COUNT = 5  # Of a mode.
MIN_DISTINCT_VALUE_COUNT = 4  # A dimension with fewer is categorical.
MAX_RELATIVE_ERROR = 0.5  # The median absolute error of the held-out estimates, over that of the modes' means.
MIN_RESIDUAL_VARIANCE = 0.25  # Of a standardized dimension, after regression on the earlier directions.
MIN_LOADING = 0.4  # A smaller entry of a standardized direction is treated as a chance correlation.
RANGE_MARGIN = 0.5  # Standard deviations beyond the demos' range. A height has no margin.
GRID_STEP_COUNT = 6  # From zero to the largest offset, along each direction.

type Coordinates = Float[np.ndarray, "*batch direction"]


@dataclass(frozen=True)
class ModeDemos:
    """The first plan of each of one mode's demos, and its held-out estimate, in the dataset's units."""

    plans: Float[np.ndarray, "demo plan"]
    estimates: Float[np.ndarray, "demo plan"]


@dataclass(frozen=True, eq=False)
class OffsetSpace:
    """The directions of one task's offsets, which its modes share.

    Attributes:
        names: The name of each plan dimension.
        directions: The offset for a coordinate of 1 along each direction, in the dataset's units.
        bounds: The minimum and the maximum of an offset plan, for each mode that may be offset.
    """

    names: tuple[str, ...]
    directions: Float[np.ndarray, "direction plan"]
    bounds: Mapping[str, Float[np.ndarray, "2 plan"]]

    @classmethod
    def from_demos(cls, names: Sequence[str], demos_by_mode: Mapping[str, ModeDemos]) -> Self | None:
        """Compute the space, or return None if the demos' plans give no direction.

        Args:
            names: The name of each plan dimension.
            demos_by_mode: The task's demos. A mode with fewer than `MIN_DEMO_COUNT` is never offset.
        """
        demos_by_mode = {mode: demos for mode, demos in demos_by_mode.items() if len(demos.plans) >= MIN_DEMO_COUNT}
        if not demos_by_mode:
            return None
        all_demos = list(demos_by_mode.values())
        deviations = np.concatenate([demos.plans - demos.plans.mean(axis=0) for demos in all_demos])
        is_eligible = _find_eligible_dimensions(names, all_demos, deviations)
        if not is_eligible.any():
            return None

        stds = deviations.std(axis=0)
        loadings = _compute_loadings(deviations[:, is_eligible] / stds[is_eligible])
        directions = np.zeros((len(loadings), len(names)))
        directions[:, is_eligible] = loadings * stds[is_eligible]

        is_height = np.array([is_height_name(name) for name in names])
        margins = np.where(is_height, 0, RANGE_MARGIN * stds)
        bounds = {}
        for mode, demos in demos_by_mode.items():
            bounds[mode] = np.stack([demos.plans.min(axis=0) - margins, demos.plans.max(axis=0) + margins])
        return cls(tuple(names), directions, bounds)

    def list_coordinates(self, max_norm: float) -> Coordinates:
        """Return a grid of the coordinates with a norm of at most `max_norm`, by ascending norm. The first is zero."""
        steps = range(-GRID_STEP_COUNT, GRID_STEP_COUNT + 1)
        grid = np.array(list(product(steps, repeat=len(self.directions))))
        norms = np.linalg.norm(grid, axis=1)
        order = norms.argsort(kind="stable")
        return grid[order[norms[order] <= GRID_STEP_COUNT]] * max_norm / GRID_STEP_COUNT

    def is_within_bounds(
        self, mode: str, plan: Float[np.ndarray, "plan"], offsets: Float[np.ndarray, "k plan"]
    ) -> Bool[np.ndarray, "k"]:
        """Return whether each offset keeps every dimension of `plan` within the bounds, or moves it no further out."""
        lower_bounds, upper_bounds = self.bounds[mode]
        is_above_minimum = offsets >= np.minimum(lower_bounds - plan, 0)
        is_below_maximum = offsets <= np.maximum(upper_bounds - plan, 0)
        return np.all(is_above_minimum & is_below_maximum, axis=1)

    def compute_coordinates(self, offsets: Sequence[NamedOffset]) -> Coordinates:
        """Return the least-squares coordinates of stored offsets, which may be those of another run."""
        vectors = np.array([[offset.get(name, 0) for name in self.names] for offset in offsets])
        scales = np.linalg.norm(self.directions, axis=0)
        is_used = scales > 0
        standardized_directions = self.directions[:, is_used] / scales[is_used]
        return vectors[:, is_used] / scales[is_used] @ np.linalg.pinv(standardized_directions)


def _find_eligible_dimensions(
    names: Sequence[str], all_demos: Sequence[ModeDemos], deviations: Float[np.ndarray, "demo plan"]
) -> Bool[np.ndarray, "plan"]:
    """An offset is stored by dimension name, so a name that occurs twice is not eligible."""
    plans = np.concatenate([demos.plans for demos in all_demos])
    estimates = np.concatenate([demos.estimates for demos in all_demos])
    median_errors = np.median(np.abs(estimates - plans), axis=0)
    is_predictable = median_errors < MAX_RELATIVE_ERROR * np.median(np.abs(deviations), axis=0)
    is_continuous = [len(np.unique(values)) >= MIN_DISTINCT_VALUE_COUNT for values in plans.T]
    name_counts = Counter(names)
    has_unique_name = [name_counts[name] == 1 for name in names]
    return is_predictable & is_continuous & has_unique_name


def _compute_loadings(
    standardized_plans: Float[np.ndarray, "demo dimension"],
) -> Float[np.ndarray, "direction dimension"]:
    """Return the directions in standardized units. Each pivot is the dimension that explains the most variance."""
    covariance = standardized_plans.T @ standardized_plans / len(standardized_plans)
    loadings = []
    for _ in range(MAX_DIRECTION_COUNT):
        (pivots,) = np.nonzero(covariance.diagonal() >= MIN_RESIDUAL_VARIANCE)
        if len(pivots) == 0:
            break
        columns = covariance[pivots] / np.sqrt(covariance.diagonal()[pivots, None])
        column = columns[np.square(columns).sum(axis=1).argmax()]
        covariance = covariance - np.outer(column, column)
        loadings.append(np.where(np.abs(column) >= MIN_LOADING, column, 0))
    return np.array(loadings)
