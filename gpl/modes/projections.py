"""Scalar projections of the episodes' poses, and the splits at their significant density gaps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gpl.modes.gap_test import find_density_gaps
from gpl.modes.stability import Split

# The p-value threshold is SIGNIFICANCE_SCALE / family size / episode count ** SIGNIFICANCE_EXPONENT.
SIGNIFICANCE_SCALE = 2.0
SIGNIFICANCE_EXPONENT = 4
MIN_CORRECTED_COUNT = 16  # Fewer episodes have the threshold of this many.
MIN_SINGULAR_RATIO = 1e-5


class Projection(NamedTuple):
    """One scalar for each episode.

    Attributes:
        values: The scalars.
        source_features: The features from which they were computed, in units of the minimum separation: the means of
            two clusters must differ by at least 1 in one of them.
    """

    values: Float[np.ndarray, "episode"]
    source_features: Float[np.ndarray, "episode *feature"]


def iter_gap_splits(families: Sequence[Sequence[Projection]], min_size: int) -> Iterator[Split]:
    """Yield the splits at the significant gaps of several projections, from the most significant.

    Args:
        families: The projections. The Bonferroni correction applies within each family.
        min_size: The minimum number of episodes on each side.
    """
    projections = [projection for family in families for projection in family]
    if not projections:
        return
    family_sizes = [len(family) for family in families for _ in family]
    samples = np.array([projection.values for projection in projections])
    gaps = find_density_gaps(samples, min_size)
    max_p_value = SIGNIFICANCE_SCALE / max(samples.shape[1], MIN_CORRECTED_COUNT) ** SIGNIFICANCE_EXPONENT

    for index in np.argsort([gap.p_value for gap in gaps], kind="stable"):
        if gaps[index].p_value * family_sizes[index] > max_p_value:
            continue
        values, source_features = projections[index]
        split = values >= gaps[index].threshold
        if np.abs(compute_mean_difference(source_features, split)).max() >= 1:
            yield split


def compute_mean_difference(features: Float[np.ndarray, "episode *feature"], split: Split) -> np.ndarray:
    """Return the mean of `features` on the upper side of `split`, minus their mean on its lower side."""
    return features[split].mean(0) - features[~split].mean(0)


def compute_principal_components(
    values: Float[np.ndarray, "episode feature"], max_count: int, min_singular_ratio: float = MIN_SINGULAR_RATIO
) -> Float[np.ndarray, "episode component"]:
    """Return orthonormal principal component scores, each signed to increase with its largest-loading feature.

    A component is dropped unless its singular value exceeds `min_singular_ratio` times the first.
    """
    scores, singular_values, loadings = np.linalg.svd(values - values.mean(0), full_matrices=False)
    dominant_features = np.abs(loadings).argmax(1)
    signs = np.sign(loadings[np.arange(len(loadings)), dominant_features])
    is_significant = singular_values > min_singular_ratio * singular_values[0]
    return (scores * signs)[:, is_significant][:, :max_count]
