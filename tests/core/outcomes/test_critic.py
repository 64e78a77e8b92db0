"""The Gaussian process critic, on synthetic outcomes."""

import numpy as np
import pytest

from gpl.outcomes.critic import (
    MAX_OUTCOME_COUNT,
    MIN_OUTCOME_COUNT,
    RESERVED_FAILURE_COUNT,
    CandidatePlans,
    compute_critic_posterior,
    select_critic_history,
)
from gpl.outcomes.history import SCENE_DTYPE, History
from gpl.outcomes.scorers import MIN_LOG_BAYES_FACTOR

MODES = np.array(["a", "b"])


def make_history(scores, scene_features):
    """Return outcomes that alternate between the two modes, with one scene feature each."""
    rows = []
    for index, (score, feature) in enumerate(zip(scores, scene_features, strict=True)):
        scene_bytes = np.array([feature], SCENE_DTYPE).tobytes()
        rows.append((index, MODES[index % 2], score, "[0.0]", scene_bytes, None))
    return History.from_rows(rows)


def make_candidates(scene_feature):
    return CandidatePlans(MODES, plans=np.zeros((2, 1)), scene=np.array([scene_feature]))


@pytest.mark.parametrize(
    "scores",
    [np.arange(MIN_OUTCOME_COUNT - 1), np.ones(50)],
    ids=["too few outcomes", "constant scores"],
)
def test_uninformative_history_has_no_posterior(scores):
    history = make_history(scores, np.zeros(len(scores)))
    assert compute_critic_posterior(history, make_candidates(0.0)) is None


def test_scores_that_depend_only_on_the_mode_select_the_null_model():
    scene_features = np.random.default_rng(0).normal(size=60)
    history = make_history([1, 0] * 30, scene_features)
    posterior = compute_critic_posterior(history, make_candidates(1.0))
    np.testing.assert_allclose(posterior.mean, [1, 0], atol=0.01)
    assert posterior.log_bayes_factor == 0


@pytest.mark.parametrize(("scene_feature", "expected_mode"), [(-1.0, "a"), (1.0, "b")])
def test_best_mode_follows_the_scene(scene_feature, expected_mode):
    scene_features = np.random.default_rng(0).normal(size=60)
    mode_signs = np.tile([-1, 1], 30)
    history = make_history(mode_signs * scene_features > 0, scene_features)
    posterior = compute_critic_posterior(history, make_candidates(scene_feature))
    assert MODES[posterior.mean.argmax()] == expected_mode
    assert posterior.log_bayes_factor > MIN_LOG_BAYES_FACTOR


def test_selected_history_reserves_capacity_for_old_failures():
    history = make_history([0] * 100 + [1] * 400, np.zeros(500))
    selected = select_critic_history(history, scene_size=1)
    success_count = MAX_OUTCOME_COUNT - RESERVED_FAILURE_COUNT
    failure_numbers = range(100 - RESERVED_FAILURE_COUNT, 100)
    success_numbers = range(500 - success_count, 500)
    assert selected.numbers.tolist() == [*failure_numbers, *success_numbers]


def test_selected_history_excludes_scenes_of_another_size():
    history = make_history([0, 1], [0.0, 0.0])
    assert len(select_critic_history(history, scene_size=2)) == 0
