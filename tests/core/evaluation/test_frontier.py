"""The frontier of success against backbone passes, to which a meta-policy is compared."""

import pytest

from gpl.evaluation.meta_comparison import interpolate_frontier


@pytest.mark.parametrize(("pass_count", "expected"), [(1, 0.5), (2, 0.5), (4, 0.7), (6, 0.9), (20, 0.9)])
def test_frontier_interpolates_between_two_fixed_schedules(pass_count, expected):
    points = [(2, 0.5), (4, 0.6), (6, 0.9), (9, 0.8)]
    assert interpolate_frontier(points, pass_count) == pytest.approx(expected)
