"""The density gap test."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.modes.gap_test import find_density_gaps


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    seed=st.integers(0, 10**6),
    point_count=st.integers(10, 1000),
    distribution=st.sampled_from(["uniform", "normal", "exponential", "laplace"]),
)
def test_unimodal_sample_has_no_significant_gap(seed, point_count, distribution):
    sample_values = getattr(np.random.default_rng(seed), distribution)
    (gap,) = find_density_gaps(sample_values(size=(1, point_count)), min_group_size=4)
    assert gap.p_value > 0.003 / point_count**3


def test_threshold_is_the_midpoint_between_two_groups():
    values = np.concatenate([np.linspace(0, 1, 20), np.linspace(3, 4, 20)])
    gap, shifted_gap, constant_gap = find_density_gaps(np.stack([values, values + 1, 0 * values]), min_group_size=4)
    assert gap.threshold == 2
    assert gap.p_value < 1e-9
    assert shifted_gap.threshold == 3
    assert constant_gap.p_value == 1
