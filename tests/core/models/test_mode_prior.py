"""The mode prior, and sampling modes from it."""

import numpy as np
import torch

from gpl.models.mode_prior import ModePrior, sample_quantiles, select_modes
from gpl.nn.rng import make_generator

EPISODE_COUNT = 120
FEATURE_COUNT = 40
TASKS = np.zeros(EPISODE_COUNT, int)


def sample_features():
    """Return training and test features, whose first dimension is near -1 or 1."""
    features = torch.randn(2, EPISODE_COUNT, FEATURE_COUNT)
    features[..., 0] = features[..., 0].sign() + 0.1 * features[..., 1]
    return features


def fit_prior(features, modes):
    prior = ModePrior(FEATURE_COUNT, task_count=1, mode_count=2)
    prior.fit_frequencies(TASKS, modes.numpy())
    prior.fit_probe(features, TASKS, modes.numpy(), [FEATURE_COUNT])
    return prior


def test_prior_uses_the_scene_if_that_determines_the_mode():
    training_features, test_features = sample_features()
    prior = fit_prior(training_features, (training_features[:, 0] > 0).long())
    probabilities = prior(test_features, torch.from_numpy(TASKS))
    expected_modes = (test_features[:, 0] > 0).long()
    assert probabilities[range(EPISODE_COUNT), expected_modes].mean() > 0.95


def test_prior_equals_the_frequencies_if_the_mode_is_independent_of_the_scene():
    training_features, test_features = sample_features()
    modes = (torch.arange(EPISODE_COUNT) % 4 == 0).long()
    probabilities = fit_prior(training_features, modes)(test_features, torch.from_numpy(TASKS))
    expected = torch.tensor([0.75, 0.25]).expand(EPISODE_COUNT, 2)
    torch.testing.assert_close(probabilities, expected)


def test_modes_are_selected_in_proportion_or_uniformly_among_the_supported():
    probabilities = torch.tensor([[75.0, 25.0, 0.0], [74.0, 25.0, 1.0]])
    quantiles = sample_quantiles(8, make_generator(0)).expand(2, -1)
    proportional_modes, uniform_modes = select_modes(probabilities, torch.tensor([False, True]), quantiles)
    assert proportional_modes.bincount().tolist() == [6, 2]
    assert uniform_modes.bincount().tolist() == [4, 4]
