"""Ridge regression, with each output's penalty selected by cross-validation over episodes.

With U S Vᵀ the centered features, the fit is ŷ = H y for H = U diag(S² / (S² + α)) Uᵀ + 1/n. Leaving out a fold g
changes its residuals to (I - H_gg)⁻¹ (y - ŷ)_g, so one decomposition serves every fold and penalty.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

FOLD_COUNT = 10
PENALTIES = (1e4, 10, 1, 0.1, 0.01, 1e-3)  # times the features' total variance
DOMINANT_BLOCK_SCALE = 8
MIN_BLOCK_VARIANCE = 1e-9  # At or below this, a block is constant and is ignored.
MIN_EIGENVALUE_RATIO = 1e-7  # to the largest eigenvalue
EIGENVALUE_EPSILON = 1e-12
OUTLIER_THRESHOLD = 4.0  # median errors, as a root mean square over a row's outputs
MAX_OUTLIER_FRACTION = 0.3
MIN_MEDIAN_ERROR = 1e-6  # At or below this, an output is constant and identifies no outliers.


@dataclass(frozen=True)
class RidgeFit:
    """A linear model, `features @ weight + bias`.

    Attributes:
        weight: The coefficients, in the units of the unscaled features.
        bias: The intercept.
        held_out: Each row's prediction from a fit on the episodes of the other folds.
    """

    weight: Float[Tensor, "feature output"]
    bias: Float[Tensor, "output"]
    held_out: Float[Tensor, "row output"]


def fit_ridge(
    features: Float[Tensor, "row feature"],
    targets: Float[Tensor, "row output"],
    episodes: Int[np.ndarray, "row"],
    blocks: Sequence[int],
) -> RidgeFit:
    """Fit each output with the penalty and the block scaling that minimize its mean absolute held-out error.

    Args:
        features: The inputs.
        targets: The outputs.
        episodes: Each row's episode. The rows of an episode are held out together.
        blocks: The sizes of consecutive blocks of features, each of which is scaled as a unit.

    Returns:
        The fit. With only one episode, it predicts the mean of `targets`.
    """
    folds = _split_folds(episodes)
    feature_mean = features.mean(dim=0)
    target_mean = targets.mean(dim=0)
    centered_targets = targets - target_mean
    if len(folds) > 1:
        weight, residuals = _select_weights(features, centered_targets, folds, blocks)
    else:
        weight = features.new_zeros(len(feature_mean), len(target_mean))
        residuals = centered_targets
    bias = target_mean - feature_mean @ weight
    return RidgeFit(weight, bias, held_out=targets - residuals)


def fit_robust_ridge(
    features: Float[Tensor, "row feature"],
    targets: Float[Tensor, "row output"],
    episodes: Int[np.ndarray, "row"],
    blocks: Sequence[int],
    is_used: Bool[np.ndarray, "row"] | None = None,
) -> RidgeFit:
    """Fit as `fit_ridge` does, and then again without the rows whose held-out errors are outliers.

    Args:
        features: The inputs.
        targets: The outputs.
        episodes: Each row's episode.
        blocks: The sizes of the blocks of features.
        is_used: The rows to fit on. The default is all. The `held_out` of any other row is the fit's prediction.
    """
    rows = np.arange(len(features)) if is_used is None else np.flatnonzero(is_used)
    fit = fit_ridge(features[rows], targets[rows], episodes[rows], blocks)
    is_outlier = _find_outliers((fit.held_out - targets[rows]).abs())
    if 0 < int(is_outlier.sum()) <= MAX_OUTLIER_FRACTION * len(rows):
        rows = rows[~is_outlier.numpy()]
        fit = fit_ridge(features[rows], targets[rows], episodes[rows], blocks)
    held_out = features @ fit.weight + fit.bias
    held_out[rows] = fit.held_out
    return RidgeFit(fit.weight, fit.bias, held_out)


def solve_penalty_path(
    features: Float[Tensor, "row feature"],
    targets: Float[Tensor, "row output"],
    folds: Sequence[Tensor],
) -> Iterator[tuple[Float[Tensor, "feature output"], Float[Tensor, "row output"]]]:
    """Yield the weights and the held-out residuals for each of `PENALTIES`, in float32.

    Args:
        features: The centered inputs, in float32.
        targets: The centered outputs, in float64.
        folds: The row indices of each fold.
    """
    row_count = len(features)
    eigenvalues, basis = _decompose_features(features)
    for penalty in PENALTIES:
        alpha = penalty * eigenvalues.sum() / row_count
        inverse_eigenvalues = 1 / (eigenvalues + alpha)
        dual_weights = basis @ (inverse_eigenvalues[:, None] * (basis.T @ targets))
        predictions = basis @ (eigenvalues[:, None] * (basis.T @ dual_weights))
        residuals = targets - predictions
        for fold in folds:
            hat_matrix = (basis[fold] * eigenvalues * inverse_eigenvalues) @ basis[fold].T + 1 / row_count
            identity = torch.eye(len(fold), dtype=hat_matrix.dtype)
            residuals[fold] = torch.linalg.solve(identity - hat_matrix, residuals[fold])
        yield features.T @ dual_weights.float(), residuals.float()


def _split_folds(episodes: Int[np.ndarray, "row"]) -> list[Tensor]:
    """Return the row indices of each fold. Episodes are assigned to the folds cyclically, in sorted order."""
    unique_episodes, episode_ranks = np.unique(episodes, return_inverse=True)
    row_folds = episode_ranks % FOLD_COUNT
    fold_count = min(FOLD_COUNT, len(unique_episodes))
    return [torch.from_numpy(np.flatnonzero(row_folds == fold)) for fold in range(fold_count)]


def _select_weights(
    features: Tensor,
    centered_targets: Tensor,
    folds: Sequence[Tensor],
    blocks: Sequence[int],
) -> tuple[Float[Tensor, "feature output"], Float[Tensor, "row output"]]:
    """Return each output's best weights and their held-out residuals, over all block scalings and penalties."""
    feature_mean = features.mean(dim=0)
    double_targets = centered_targets.double()
    best_weight = features.new_zeros(features.shape[1], centered_targets.shape[1])
    best_residuals = torch.full_like(centered_targets, torch.inf)
    for scaling in _iter_block_scalings(features, blocks):
        scaled_features = (features - feature_mean) * scaling
        for weight, residuals in solve_penalty_path(scaled_features, double_targets, folds):
            is_better = residuals.abs().mean(dim=0) < best_residuals.abs().mean(dim=0)
            best_weight = torch.where(is_better, weight * scaling[:, None], best_weight)
            best_residuals = torch.where(is_better, residuals, best_residuals)
    return best_weight, best_residuals


def _iter_block_scalings(features: Tensor, blocks: Sequence[int]) -> Iterator[Float[Tensor, "feature"]]:
    """Yield the scaling that gives all blocks equal variance, and then one in which each block in turn is dominant."""
    feature_variances = features.var(dim=0, correction=0)
    block_variances = torch.stack([block.sum() for block in feature_variances.split(list(blocks))])
    equalizing_scales = torch.where(block_variances > MIN_BLOCK_VARIANCE, block_variances.rsqrt(), 0)
    block_count = len(blocks)
    for exponents in (torch.zeros(block_count), *torch.eye(block_count)):
        block_scales = equalizing_scales * DOMINANT_BLOCK_SCALE**exponents
        yield block_scales.repeat_interleave(torch.tensor(blocks))


def _decompose_features(features: Tensor) -> tuple[Float[Tensor, "rank"], Float[Tensor, "row rank"]]:
    """Return S² and U in float64, without the negligible components. They come from the smaller Gram matrix."""
    row_count, feature_count = features.shape
    is_wide = feature_count > row_count
    gram_matrix = features @ features.T if is_wide else features.T @ features
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_matrix.double())
    max_eigenvalue = eigenvalues[-1].clamp(min=EIGENVALUE_EPSILON)
    is_significant = eigenvalues > MIN_EIGENVALUE_RATIO * max_eigenvalue
    eigenvalues = eigenvalues[is_significant]
    eigenvectors = eigenvectors[:, is_significant]
    if is_wide:
        return eigenvalues, eigenvectors
    return eigenvalues, features.double() @ eigenvectors / eigenvalues.sqrt()


def _find_outliers(absolute_errors: Float[Tensor, "row output"]) -> Bool[Tensor, "row"]:
    median_errors = absolute_errors.median(dim=0).values
    is_varying = median_errors > MIN_MEDIAN_ERROR
    relative_errors = (absolute_errors / median_errors)[:, is_varying]
    return relative_errors.square().mean(dim=1).sqrt() > OUTLIER_THRESHOLD
