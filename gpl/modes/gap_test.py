"""A significance test for a low-density gap between two groups of scalars.

Objects are placed anywhere in a region, which adds variance to the demos without separating them. Distinct strategies
leave a gap. Under a uniform density, the length of k consecutive spacings, as a fraction of their total length with
the next m, follows Beta(k, m). A gap must be significantly wider than that relative to the points on both of its
sides, which cannot happen under a unimodal or monotonic density.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betainc

MIN_DENSITY_RATIO = 4  # of each side to the gap
MIN_GAP_WIDTH = 0.4  # standard deviations
MAX_SIDE_TO_GAP_RATIO = 8  # of their widths
SPACING_COUNTS = (1, 2, 4, 8, 16, 32)  # the values of k
MIN_POINTS_PER_SPACING = 20  # for k > 1
SIDE_FRACTIONS = (1, 0.8, 0.5, 0.25, 0.125)  # m, as a fraction of the points on one side
SIDE_CORRECTIONS = (1, 10, 10, 10, 10)  # the multiple-comparison factor of each of SIDE_FRACTIONS
WEAKER_SIDE_EXPONENT = 3


@dataclass(frozen=True, order=True)
class DensityGap:
    """A gap between sorted values. Instances order from the most significant.

    Attributes:
        p_value: The probability of a gap this wide at this position under a uniform density.
        threshold: The value that separates the two sides.
    """

    p_value: float
    threshold: float


def find_density_gaps(samples: Float[np.ndarray, "sample point"], min_group_size: int) -> list[DensityGap]:
    """Return each sample's most significant gap that has at least `min_group_size` points on each side."""
    sorted_values = np.sort(samples)
    point_count = samples.shape[1]
    best_gaps = [DensityGap(p_value=1.0, threshold=0.0)] * len(samples)
    for spacing_count in SPACING_COUNTS:
        if spacing_count > 1 and spacing_count > point_count / MIN_POINTS_PER_SPACING:
            break
        lower_edges = np.arange(min_group_size - 1, point_count - min_group_size - spacing_count + 1)
        if len(lower_edges) == 0:
            break
        gaps = _select_gaps(sorted_values, lower_edges, spacing_count)
        best_gaps = list(map(min, best_gaps, gaps))
    return best_gaps


def _select_gaps(
    sorted_values: Float[np.ndarray, "sample point"], lower_edges: Int[np.ndarray, "gap"], spacing_count: int
) -> list[DensityGap]:
    """Return each sample's best gap of `spacing_count` spacings that starts at one of `lower_edges`."""
    upper_edges = lower_edges + spacing_count
    widths = sorted_values[:, upper_edges] - sorted_values[:, lower_edges]
    mirrored_values = -sorted_values[:, ::-1]
    mirrored_edges = sorted_values.shape[1] - 1 - upper_edges
    lower_p_values = _compute_side_p_values(sorted_values, lower_edges, widths, spacing_count)
    upper_p_values = _compute_side_p_values(mirrored_values, mirrored_edges, widths, spacing_count)

    # The weaker side bounds the product, so that one side alone cannot make a gap significant.
    weaker_p_values = np.maximum(lower_p_values, upper_p_values)
    p_values = np.maximum(lower_p_values * upper_p_values, weaker_p_values**WEAKER_SIDE_EXPONENT)

    # The threshold is the midpoint of the widest spacing in the gap.
    gap_indices = lower_edges[p_values.argmin(1), None] + np.arange(spacing_count + 1)
    gap_values = np.take_along_axis(sorted_values, gap_indices, 1)
    widest_indices = np.diff(gap_values).argmax(1, keepdims=True)
    thresholds = np.take_along_axis(gap_values, widest_indices + np.arange(2), 1).mean(1)
    return list(map(DensityGap, p_values.min(1).tolist(), thresholds.tolist()))


def _compute_side_p_values(
    sorted_values: Float[np.ndarray, "sample point"],
    lower_edges: Int[np.ndarray, "gap"],
    widths: Float[np.ndarray, "sample gap"],
    spacing_count: int,
) -> Float[np.ndarray, "sample gap"]:
    """Return each gap's p-value relative to the points below it.

    It is the minimum over `SIDE_FRACTIONS`, since only the nearest of those points may belong to the adjacent group.
    """
    sample_indices, gap_indices = np.nonzero(widths > MIN_GAP_WIDTH * sorted_values.std(1, keepdims=True))
    edges = lower_edges[gap_indices]
    gap_widths = widths[sample_indices, gap_indices]

    side_counts = np.ceil(np.outer(SIDE_FRACTIONS, edges)).astype(int)
    side_widths = sorted_values[sample_indices, edges] - sorted_values[sample_indices, edges - side_counts]
    is_sparse = gap_widths / spacing_count > MIN_DENSITY_RATIO * side_widths / side_counts
    is_wide = gap_widths > side_widths / MAX_SIDE_TO_GAP_RATIO
    side_fractions = side_widths / (gap_widths + side_widths)
    tail_probabilities = betainc(side_counts, spacing_count, side_fractions)
    side_p_values = (np.array(SIDE_CORRECTIONS)[:, None] * tail_probabilities).clip(max=1)

    p_values = np.ones(widths.shape)
    p_values[sample_indices, gap_indices] = np.where(is_sparse & is_wide, side_p_values, 1).min(0)
    return p_values
