"""The critic: Gaussian process regression of the score on the mode, the scene and the plan. It needs no training.

Model. An outcome has a mode m, standardized scene features x, a standardized plan p and a normalized score. With y the
n scores minus their mean ȳ, y ~ N(0, σ² (K + I)), where

    K_ij = c [m_i = m_j] + a ([m_i = m_j] x_i · x_j + exp(-|p_i - p_j|² / 2))

So each mode has its own mean and its own linear dependence on the scene, and similar plans have similar scores.

With K* the kernel between outcomes and candidates, K** that among candidates, and the Cholesky factor L Lᵀ = K + I:

    z = L⁻¹ y        V = L⁻¹ K*
    σ² = |z|² / n                          the maximum likelihood estimate
    mean = ȳ + Vᵀ z                        covariance = σ² (K** - Vᵀ V)
    ln p(y | a) = -n/2 ln σ² - Σ ln L_ii   up to a constant

The scale a is the member of `KERNEL_SCALES` with the largest marginal likelihood p(y | a).
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy.linalg import cholesky, solve_triangular

from gpl.outcomes.history import History

MIN_OUTCOME_COUNT = 12
MAX_OUTCOME_COUNT = 240
RESERVED_FAILURE_COUNT = 80  # Of `MAX_OUTCOME_COUNT`.
KERNEL_SCALES = (0, 1, 8, 64)  # The values of a. The first is the null model, in which only the mode matters.
MODE_VARIANCE = 10.0  # c
MIN_FEATURE_STD = 1e-6


@dataclass(frozen=True)
class CandidatePlans:
    """One plan for each mode that may be selected.

    Attributes:
        modes: The names of the modes.
        plans: The plans, in the dataset's units.
        scene: The features of the current scene. It may be empty.
    """

    modes: Shaped[np.ndarray, "mode"]
    plans: Float[np.ndarray, "mode plan"]
    scene: Float[np.ndarray, "scene"]


@dataclass(frozen=True)
class CriticPosterior:
    """The posterior of the candidates' expected scores, in units where the worst score is 0 and the best is 1.

    Attributes:
        mean: The posterior mean.
        covariance: The posterior covariance, without the observation noise.
        log_bayes_factor: ln p(y | a) - ln p(y | 0): the evidence that the scene or the plan matters, given the mode.
    """

    mean: Float[np.ndarray, "mode"]
    covariance: Float[np.ndarray, "mode mode"]
    log_bayes_factor: float


class _KernelFit(NamedTuple):
    """The regression for one value of a."""

    log_likelihood: float
    mean: Float[np.ndarray, "mode"]
    covariance: Float[np.ndarray, "mode mode"]


def compute_critic_posterior(history: History, candidates: CandidatePlans) -> CriticPosterior | None:
    """Predict the score of each candidate in its scene.

    Args:
        history: The task's outcomes.
        candidates: The plans to score.

    Returns:
        The posterior, or None if fewer than `MIN_OUTCOME_COUNT` outcomes are usable or all have the same score.
    """
    history = select_critic_history(history, len(candidates.scene))
    scores = history.normalized_scores
    if len(history) < MIN_OUTCOME_COUNT or np.ptp(scores) == 0:
        return None
    mode_kernel, feature_kernel = _compute_kernels(history, candidates)
    fits = []
    for scale in KERNEL_SCALES:
        kernel = MODE_VARIANCE * mode_kernel + scale * feature_kernel
        fits.append(_fit_kernel(kernel, scores))
    null_fit = fits[0]
    best_fit = max(fits, key=attrgetter("log_likelihood"))
    return CriticPosterior(
        mean=best_fit.mean,
        covariance=best_fit.covariance,
        log_bayes_factor=best_fit.log_likelihood - null_fit.log_likelihood,
    )


def select_critic_history(history: History, scene_size: int) -> History:
    """Return up to `MAX_OUTCOME_COUNT` of the latest outcomes whose scene has `scene_size` features, oldest first.

    The latest `RESERVED_FAILURE_COUNT` failures are always included. Once the agent has stopped failing, only they
    show which plans fail in which scenes.
    """
    has_matching_scene = [len(scene) == scene_size for scene in history.scenes]
    history = history[np.array(has_matching_scene, bool)]
    failure_indices = np.flatnonzero(history.scores == 0)
    priorities = np.arange(len(history))
    priorities[failure_indices[-RESERVED_FAILURE_COUNT:]] += len(history)
    selected_indices = priorities.argsort()[-MAX_OUTCOME_COUNT:]
    return history[np.sort(selected_indices)]


def _compute_kernels(
    history: History, candidates: CandidatePlans
) -> tuple[Shaped[np.ndarray, "row row"], Float[np.ndarray, "row row"]]:
    """Return the terms of K that c and a multiply. The rows are the outcomes, followed by the candidates."""
    mode_names = np.append(history.modes, candidates.modes)
    _, mode_indices = np.unique(mode_names, return_inverse=True)
    mode_kernel = mode_indices[:, None] == mode_indices

    candidate_scenes = [candidates.scene] * len(candidates.modes)
    scenes = np.array([*history.scenes, *candidate_scenes])
    scenes = _standardize_features(scenes, len(history))
    scene_kernel = mode_kernel * (scenes @ scenes.T)

    plans = np.array([*history.plans, *candidates.plans])
    plans = _standardize_features(plans, len(history))
    squared_norms = np.square(plans).sum(axis=1)
    mean_squared_norms = (squared_norms[:, None] + squared_norms) / 2
    plan_kernel = np.exp(plans @ plans.T - mean_squared_norms)
    return mode_kernel, scene_kernel + plan_kernel


def _fit_kernel(kernel: Float[np.ndarray, "row row"], scores: Float[np.ndarray, "outcome"]) -> _KernelFit:
    """Condition the Gaussian process on `scores`, which belong to the first rows of `kernel`."""
    outcome_count = len(scores)
    outcome_kernel = kernel[:outcome_count, :outcome_count]  # K
    cross_kernel = kernel[:outcome_count, outcome_count:]  # K*
    candidate_kernel = kernel[outcome_count:, outcome_count:]  # K**
    mean_score = scores.mean()

    noisy_kernel = outcome_kernel + np.eye(outcome_count)
    cholesky_factor = cholesky(noisy_kernel, lower=True, check_finite=False)  # L
    right_hand_sides = np.column_stack([scores - mean_score, cross_kernel])
    solutions = solve_triangular(cholesky_factor, right_hand_sides, lower=True, check_finite=False)
    whitened_scores = solutions[:, 0]  # z
    whitened_cross_kernel = solutions[:, 1:]  # V

    noise_variance = np.square(whitened_scores).mean()  # σ²
    half_log_determinant = np.log(cholesky_factor.diagonal()).sum()
    explained_covariance = whitened_cross_kernel.T @ whitened_cross_kernel
    return _KernelFit(
        log_likelihood=-outcome_count / 2 * np.log(noise_variance) - half_log_determinant,
        mean=mean_score + whitened_scores @ whitened_cross_kernel,
        covariance=noise_variance * (candidate_kernel - explained_covariance),
    )


def _standardize_features(
    features: Float[np.ndarray, "row feature"], outcome_count: int
) -> Float[np.ndarray, "row feature"]:
    """Shift and scale all rows so that the first `outcome_count` have mean 0 and a mean squared norm of at most 1.

    A feature that is constant in those rows becomes 0.
    """
    centered = features.astype(float) - features[:outcome_count].mean(axis=0)
    stds = centered[:outcome_count].std(axis=0)
    inverse_stds = np.divide(1, stds, np.zeros_like(stds), where=stds > MIN_FEATURE_STD)
    feature_count = max(1, features.shape[1])
    return centered * inverse_stds / np.sqrt(feature_count)
