"""The posterior of each mode's mean score, when the means may change at unknown times.

Model. Changepoints divide the n outcomes into segments. One follows any outcome with the hazard h, and resets every
mode. Within a segment, a mode's outcomes are Bernoulli, and their mean has a Beta(1, 1) prior. A normalized score y
counts as w y successes and w (1 - y) failures, where the weight w is 1 for binary outcomes.

With S_m(s, t) and F_m(s, t) the successes and failures of mode m in the outcomes s to t - 1, and B the beta function:

    L(s, t) = Π_m B(1 + S_m(s, t), 1 + F_m(s, t))     the marginal likelihood of those outcomes as one segment
    Z(t) = h Σ_s Z(s) L(s, t), with Z(0) = 1          that of the outcomes before t, and a changepoint at t
    P(the last segment starts at s) ∝ Z(s) L(s, n)
    mean of m | s ~ Beta(1 + S_m(s, n), 1 + F_m(s, n))

The factors 1 - h are omitted, since h is small. To bound the cost, s and t range over a grid of outcome indices that is
dense near n. A grid point's hazard is h times its distance from the previous one.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betaln, softmax

from gpl.outcomes.history import MAX_BERNOULLI_STD

HAZARD = 0.005  # h
MAX_GRID_SIZE = 48
MAX_SCORE_WEIGHT = 4.0  # The limit of w. With a larger one, a single outlier would be detected as a changepoint.
MAX_BERNOULLI_VARIANCE = 0.25
MIN_SQUARED_ERROR = 1e-9


@dataclass(frozen=True, eq=False)
class ChangepointPosterior:
    """The joint posterior of the changepoints and of each mode's current mean score.

    Attributes:
        grid: The outcome indices at which a segment may start or end, ascending from 0 to n.
        log_joint: At [t, s], ln Z(s) L(s, t) for the grid points s < t, and -inf elsewhere.
        start_probabilities: The probability that the last segment starts at each grid point.
        beta_parameters: The two parameters of each mode's Beta posterior, given the start of the last segment.
    """

    grid: Int[np.ndarray, "grid"]
    log_joint: Float[np.ndarray, "grid grid"]
    start_probabilities: Float[np.ndarray, "grid"]
    beta_parameters: Float[np.ndarray, "2 grid mode"]

    @classmethod
    def from_outcomes(
        cls,
        mode_indices: Int[np.ndarray, "outcome"],
        normalized_scores: Float[np.ndarray, "outcome"],
        mode_count: int,
    ) -> Self:
        """Compute the posterior.

        Args:
            mode_indices: The credited mode of each outcome, oldest first. It may be empty.
            normalized_scores: The score of each outcome, in [0, 1].
            mode_count: The number of modes, including those with no outcome.
        """
        grid = _build_grid(len(normalized_scores))
        mode_one_hot = np.eye(mode_count)[mode_indices]
        counts = _count_outcomes_before(grid, mode_one_hot, normalized_scores)
        log_joint = _compute_log_joint(grid, counts)
        last_segment_counts = (counts[:, -1:] - counts).clip(0)
        return cls(
            grid=grid,
            log_joint=log_joint,
            start_probabilities=softmax(log_joint[-1]),
            beta_parameters=1 + last_segment_counts,
        )

    def compute_upper_bounds(self) -> Float[np.ndarray, "mode"]:
        """Return each mode's posterior mean, plus an upper bound on its posterior standard deviation."""
        concentrations = self.beta_parameters.sum(axis=0)
        means = self.beta_parameters[0] / concentrations
        std_bounds = MAX_BERNOULLI_STD / np.sqrt(concentrations)
        return self.start_probabilities @ (means + std_bounds)

    def sample_means(self, rng: np.random.Generator, sample_count: int) -> Float[np.ndarray, "sample mode"]:
        """Sample the modes' current mean scores from the posterior."""
        starts = rng.choice(len(self.grid), sample_count, p=self.start_probabilities)
        alphas, betas = self.beta_parameters[:, starts]
        return np.asarray(rng.beta(alphas, betas))

    def find_segment_bounds(self) -> list[int]:
        """Return the outcome indices that bound the estimated segments, ascending from 0 to n.

        It backtracks from n. A segment starts at 0 if that has a probability above one half, and otherwise at the
        most probable changepoint.
        """
        grid_indices = [len(self.grid) - 1]
        while grid_indices[-1] > 0:
            start_probabilities = softmax(self.log_joint[grid_indices[-1]])
            if start_probabilities[0] > 0.5:
                grid_indices.append(0)
            else:
                grid_indices.append(1 + int(start_probabilities[1:].argmax()))
        return self.grid[grid_indices[::-1]].tolist()


def find_last_score_drop(normalized_scores: Float[np.ndarray, "outcome"]) -> int:
    """Return the index of the last changepoint at which the mean score of all modes decreased, or 0 if there is none.

    An increase is no evidence that the environment changed, since adaptation itself increases the scores.
    """
    pooled_modes = np.zeros(len(normalized_scores), int)
    posterior = ChangepointPosterior.from_outcomes(pooled_modes, normalized_scores, mode_count=1)
    segments = pairwise(posterior.find_segment_bounds())
    last_drop_index = 0
    for (start, changepoint), (_, end) in pairwise(segments):
        mean_before = normalized_scores[start:changepoint].mean()
        mean_after = normalized_scores[changepoint:end].mean()
        if mean_after < mean_before:
            last_drop_index = changepoint
    return last_drop_index


def _build_grid(outcome_count: int) -> Int[np.ndarray, "grid"]:
    """Return indices from 0 to `outcome_count`: consecutive near the end, and geometrically sparser before it."""
    if outcome_count == 0:
        return np.zeros(2, int)  # One empty segment.
    geometric_term = np.geomspace(1, outcome_count + 1, MAX_GRID_SIZE)
    ages = np.arange(MAX_GRID_SIZE) + geometric_term - 1
    ages = np.minimum(ages, outcome_count).round()
    descending_ages = np.unique(ages)[::-1]
    return outcome_count - descending_ages.astype(int)


def _count_outcomes_before(
    grid: Int[np.ndarray, "grid"],
    mode_one_hot: Float[np.ndarray, "outcome mode"],
    normalized_scores: Float[np.ndarray, "outcome"],
) -> Float[np.ndarray, "2 grid mode"]:
    """Return S_m(0, t) and F_m(0, t) for each grid point t."""
    successes = mode_one_hot * normalized_scores[:, None]
    failures = mode_one_hot * (1 - normalized_scores[:, None])
    score_weight = _estimate_score_weight(mode_one_hot, normalized_scores)
    increments = score_weight * np.stack([successes, failures])
    increments = np.pad(increments, ((0, 0), (1, 0), (0, 0)))  # The counts before index 0 are 0.
    return increments.cumsum(axis=1)[:, grid]


def _estimate_score_weight(
    mode_one_hot: Float[np.ndarray, "outcome mode"],
    normalized_scores: Float[np.ndarray, "outcome"],
) -> float:
    """Return w: the variance of Bernoulli outcomes with the modes' means, over the variance of the scores.

    Each mode that has an outcome adds one pseudo-observation of the largest variance to the denominator.
    """
    outcome_counts = mode_one_hot.sum(axis=0)
    mode_means = normalized_scores @ mode_one_hot / outcome_counts.clip(1)
    predictions = mode_one_hot @ mode_means
    observed_mode_count = (outcome_counts > 0).sum()
    squared_error = np.square(normalized_scores - predictions).sum()
    squared_error += MAX_BERNOULLI_VARIANCE * observed_mode_count
    bernoulli_squared_error = (predictions * (1 - predictions)).sum()
    variance_ratio = bernoulli_squared_error / max(squared_error, MIN_SQUARED_ERROR)
    return float(np.clip(variance_ratio, 1, MAX_SCORE_WEIGHT))


def _compute_log_joint(
    grid: Int[np.ndarray, "grid"],
    counts: Float[np.ndarray, "2 grid mode"],
) -> Float[np.ndarray, "grid grid"]:
    """Return ln Z(s) L(s, t) at [t, s]."""
    grid_size = len(grid)
    starts, ends = np.triu_indices(grid_size, 1)
    alphas, betas = 1 + counts[:, ends] - counts[:, starts]
    log_joint = np.full((grid_size, grid_size), -np.inf)
    log_joint[ends, starts] = betaln(alphas, betas).sum(axis=1)  # ln L(s, t)
    for grid_index, spacing in enumerate(np.diff(grid), start=1):
        log_hazard = np.log(HAZARD * max(spacing, 1))
        log_likelihood_before = np.logaddexp.reduce(log_joint[grid_index])
        log_joint[:, grid_index] += log_hazard + log_likelihood_before  # ln Z(s)
    return log_joint
