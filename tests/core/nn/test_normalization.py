"""The statistics of a normalizer."""

import numpy as np
import pytest
import torch

from gpl.nn.normalization import MAX_NORMALIZED_VALUE, Normalizer


@pytest.mark.parametrize(
    ("method", "center", "spread"),
    [
        ("IDENTITY", 0, 1),
        ("MEAN_STD", 50, 850**0.5),
        ("MIN_MAX", 50, 50),
        ("QUANTILES", 50, 49),
        ("QUANTILE10", 50, 40),
    ],
)
def test_each_method_computes_its_statistics_and_is_invertible(method, center, spread):
    values = torch.arange(101.0)[:, None]
    normalizer = Normalizer.from_values(values.numpy(), method)
    assert normalizer.center == pytest.approx([center])
    assert normalizer.spread == pytest.approx([spread])
    torch.testing.assert_close(normalizer.unnormalize(normalizer.normalize(values)), values)


def test_constant_and_nearly_constant_dimensions_have_bounded_values():
    values = np.full((1000, 2), 3.0)
    values[0, 1] = 4
    normalized_values = Normalizer.from_values(values).normalize(torch.from_numpy(values))
    assert normalized_values.abs().amax(dim=0).tolist() == pytest.approx([0, MAX_NORMALIZED_VALUE])
