"""The changepoint posterior, on synthetic scores."""

import numpy as np
import pytest

from gpl.outcomes.changepoints import HAZARD, ChangepointPosterior, find_last_score_drop


def compute_single_mode_posterior(scores, mode_count=1):
    mode_indices = np.zeros(len(scores), int)
    return ChangepointPosterior.from_outcomes(mode_indices, np.array(scores, float), mode_count)


def test_start_probabilities_match_the_closed_form_for_two_outcomes():
    posterior = compute_single_mode_posterior([1, 0])
    one_segment = 1 / 6  # B(2, 2)
    two_segments = HAZARD / 4  # h B(2, 1) B(1, 2)
    expected = np.array([one_segment, two_segments, 0]) / (one_segment + two_segments)
    np.testing.assert_allclose(posterior.start_probabilities, expected)


@pytest.mark.parametrize("outcome_count", [0, 30])
def test_mode_without_outcomes_has_the_upper_bound_of_the_prior(outcome_count):
    posterior = compute_single_mode_posterior([0] * outcome_count, mode_count=2)
    _, upper_bound = posterior.compute_upper_bounds()
    assert upper_bound == pytest.approx(0.5 + 0.5 / np.sqrt(2))


def test_constant_scores_form_one_segment():
    assert compute_single_mode_posterior([1] * 200).find_segment_bounds() == [0, 200]


def test_sampled_means_follow_the_last_segment():
    posterior = compute_single_mode_posterior([1] * 100 + [0] * 20)
    means = posterior.sample_means(np.random.default_rng(0), 1000)
    assert means.mean() < 0.1


def test_decrease_in_scores_is_located():
    scores = np.repeat([1.0, 0.0], [100, 20])
    assert find_last_score_drop(scores) == pytest.approx(100, abs=1)


def test_increase_in_scores_is_ignored():
    scores = np.repeat([0.0, 1.0], [100, 20])
    assert find_last_score_drop(scores) == 0
