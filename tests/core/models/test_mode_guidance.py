"""Classifier guidance of a head that is given its mode."""

import numpy as np
import pytest


@pytest.mark.parametrize("guides_given_modes", [False, True])
def test_mode_request_moves_the_samples_only_if_the_run_says_so(agent, make_observation, guides_given_modes):
    estimator = agent.fitted.planner.estimator
    estimator.layout = estimator.layout.model_copy(update={"guides_given_modes": guides_given_modes})
    observation = make_observation()
    unguided_draws = agent.variant("left", steering=0).draw(observation, seed=0)
    guided_draws = agent.variant("left", steering=4).draw(observation, seed=0)
    assert np.array_equal(guided_draws.plans, unguided_draws.plans) != guides_given_modes
