"""Confidence intervals of proportions and of their differences."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.evaluation import statistics
from gpl.evaluation.statistics import PairedDifference, Proportion, compute_bootstrap_interval


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=20))
def test_interval_contains_the_value_and_has_nonzero_width(pairs):
    trials, baseline = zip(*pairs, strict=True)
    scenes = list(range(len(pairs)))
    difference = PairedDifference.from_trials(trials, baseline, scenes)
    proportion = Proportion.from_trials(trials * 2, scenes * 2)
    for estimate in (difference, proportion):
        low, high = estimate.interval
        assert low <= estimate.value <= high
        assert low < high


def test_repeated_scenes_do_not_narrow_the_interval():
    trials = [True, False] * 10
    scenes = list(range(20))
    independent = Proportion.from_trials(trials)
    repeated = Proportion.from_trials(trials * 9, scenes * 9)
    assert np.ptp(repeated.interval) == pytest.approx(np.ptp(independent.interval), rel=0.2)


def test_bootstrap_is_seeded_and_matches_the_normal_approximation():
    values = np.random.default_rng(1).normal(size=400)
    scenes = range(len(values))
    margin = 1.96 * values.std() / np.sqrt(len(values))
    expected = (values.mean() - margin, values.mean() + margin)
    interval = compute_bootstrap_interval(values, scenes)
    assert interval == pytest.approx(expected, abs=0.01)
    assert interval == compute_bootstrap_interval(values, scenes)


def test_bootstrap_weights_each_scene_by_its_episode_count():
    values = [1] * 900 + [0] * 100
    large_scenes = np.arange(900) // 9
    small_scenes = np.arange(100, 200)
    low, high = compute_bootstrap_interval(values, [*large_scenes, *small_scenes])
    assert 0.85 < low < 0.9 < high < 0.95


def test_bootstrap_of_one_scene_returns_its_mean():
    assert compute_bootstrap_interval([0, 1, 1, 1], ["scene"] * 4) == (0.75, 0.75)


def test_bootstrap_memory_is_bounded_for_100_000_episodes(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 100)  # As one batch, their indices alone would take 80 MB.
    scenes = np.arange(100_000)
    tracemalloc.start()
    try:
        compute_bootstrap_interval(scenes % 2, scenes)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30e6


def test_text_shows_percentages():
    proportion = Proportion(hits=15, total=20)
    assert str(proportion) == "75.0% (15/20; 95% interval 53.1% to 88.8%)"
    assert proportion.format_percentages() == "75.0 (53.1 to 88.8)"
    assert str(PairedDifference(0.1, (-0.05, 0.25))) == "+10.0 (-5.0 to +25.0)"
