"""The statistics that are computed from demos."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gpl.data.statistics import compute_range
from gpl.nn.normalization import MAX_NORMALIZED_VALUE, Normalizer

METHODS = ["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]
BOUND_WITH_ROUNDING = MAX_NORMALIZED_VALUE * 1.001
MATRICES = arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e6, 1e6))


def test_range_has_the_midpoint_and_the_scaled_half_width():
    value_range = compute_range(np.array([[0.0, 5.0], [1.0, 5.0], [4.0, 5.0]]), scale=3)
    assert value_range.center == (2, 5)
    assert value_range.spread == (6, 0)


def test_quantiles_are_computed_over_all_frames():
    values = np.repeat([10.0, 50.0], [900, 100])[:, None]
    normalizer = Normalizer.from_values(values, "QUANTILES")
    assert normalizer.unnormalize(torch.ones(1)).item() == 50


@pytest.mark.parametrize("method", METHODS)
def test_outlier_in_a_constant_column_is_bounded(method):
    values = np.full((10_000, 2), [3.0, 7.0])
    values[-1, 0] = 1e6
    normalizer = Normalizer.from_values(values, method)
    normalized_values = normalizer.normalize(torch.from_numpy(values))
    assert normalized_values.abs().max() <= BOUND_WITH_ROUNDING


@settings(derandomize=True, deadline=None, max_examples=60)
@given(MATRICES, st.sampled_from(METHODS))
def test_normalization_is_bounded_and_invertible(matrix, method):
    normalizer = Normalizer.from_values(matrix, method)
    values = torch.tensor(matrix)
    normalized_values = normalizer.normalize(values)
    assert normalized_values.abs().max() <= BOUND_WITH_ROUNDING
    torch.testing.assert_close(normalizer.unnormalize(normalized_values), values, atol=1e-6, rtol=1e-9)
