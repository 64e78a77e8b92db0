"""Cross-validated ridge regression."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from gpl.models.ridge import FOLD_COUNT, PENALTIES, fit_ridge, fit_robust_ridge, solve_penalty_path

ROW_COUNT = 60


def sample_centered_matrix(column_count, dtype):
    values = torch.randn(ROW_COUNT, column_count).to(dtype)
    return values - values.mean(dim=0)


@pytest.mark.parametrize("feature_count", [5, 200])
def test_weights_and_held_out_residuals_match_scikit_learn(feature_count):
    features = sample_centered_matrix(feature_count, torch.float32)
    targets = sample_centered_matrix(2, torch.float64)
    folds = [torch.arange(fold, ROW_COUNT, FOLD_COUNT) for fold in range(FOLD_COUNT)]
    test_rows = folds[0]
    training_rows = torch.cat(folds[1:])
    total_variance = features.square().sum().item() / ROW_COUNT

    solutions = solve_penalty_path(features, targets, folds)
    for penalty, (weight, residuals) in zip(PENALTIES, solutions, strict=True):
        model = Ridge(alpha=penalty * total_variance)
        model.fit(features, targets)
        np.testing.assert_allclose(weight, model.coef_.T, atol=1e-4)
        model.fit(features[training_rows], targets[training_rows])
        expected_residuals = targets[test_rows].numpy() - model.predict(features[test_rows])
        np.testing.assert_allclose(residuals[test_rows], expected_residuals, atol=1e-3)


def test_a_fit_on_one_episode_predicts_the_mean():
    targets = torch.randn(ROW_COUNT, 2)
    fit = fit_ridge(torch.randn(ROW_COUNT, 3), targets, np.zeros(ROW_COUNT, int), blocks=[3])
    assert not fit.weight.any()
    torch.testing.assert_close(fit.bias, targets.mean(dim=0))


def test_a_robust_fit_excludes_outliers():
    features = torch.randn(ROW_COUNT, 3)
    expected_weight = torch.tensor([[1.0], [-2.0], [0.5]])
    targets = features @ expected_weight + 0.01 * torch.randn(ROW_COUNT, 1)
    targets[:2] += 20
    fit = fit_robust_ridge(features, targets, np.arange(ROW_COUNT), blocks=[3])
    torch.testing.assert_close(fit.weight, expected_weight, atol=0.05, rtol=0)
