"""The posterior of the offset at which a task's plans succeed, from successes and failures.

Model. A hypothesis has a center θ and a tolerance w along each direction, and each mode m has a peak success rate c_m
in `PEAK_RATES`. A plan of mode m whose offset has the coordinates u succeeds with the probability

    p = ε + (c_m - ε) / (1 + r⁴)        where r = |(u - θ) / w|

θ is 0 unless there is a shift, which displaces it along some of the directions. A low c_m explains the failures that
no offset can prevent, such as a blocked mode's.

A changepoint follows any outcome with the probability `HAZARD`, and resamples θ, w and every c_m from the prior. The
hypotheses are a fixed sample of the prior. A forward filter updates their weights and, for each, the distributions of
the c_m, which it treats as independent.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from gpl.outcomes.offset_space import Coordinates

HAZARD = 0.01
SHIFT_PROBABILITY = 0.3  # That θ is not 0.
SHIFTED_HYPOTHESIS_COUNT = 960
UNSHIFTED_HYPOTHESIS_COUNT = 64
TOLERANCE_RANGE = (0.5, 1.1)  # Of w, which is log-uniform, in standard deviations of the demos' plans.
SHIFT_RANGE = (1.3, 2.5)  # Of |θ / w|, which is uniform.
DISPLACEMENT_PROBABILITY = 0.3  # That a shift displaces θ along each direction besides one.
# The probability that success does not depend on any other direction, as on the yaw of a grasp. Its w is then infinite.
IRRELEVANCE_PROBABILITY = 0.4
MIN_SUCCESS_RATE = 0.01  # ε
PEAK_RATES = np.array([0.02, 0.35, 0.65, 0.95])
UNSHIFTED_PEAK_PRIOR = (0.15, 0.1, 0.15, 0.6)
SHIFTED_PEAK_PRIOR = (0.15, 0.01, 0.02, 0.82)  # Mostly high, so that a mediocre offset is refined further.


@dataclass(frozen=True, eq=False)
class _Hypotheses:
    """Samples of θ and 1 / w, their prior probabilities, and the prior of c_m given each."""

    centers: Float[np.ndarray, "hypothesis direction"]
    inverse_tolerances: Float[np.ndarray, "hypothesis direction"]
    prior: Float[np.ndarray, "hypothesis"]
    peak_prior: Float[np.ndarray, "peak_rate hypothesis"]

    def compute_squared_distances(self, coordinates: Coordinates) -> Float[np.ndarray, "k hypothesis"]:
        """Return r². Expanding the square avoids an array that has an axis for the directions as well."""
        precisions = np.square(self.inverse_tolerances)
        constants = (precisions * np.square(self.centers)).sum(axis=1)
        coefficients = np.column_stack([precisions, -2 * precisions * self.centers, constants])
        monomials = np.column_stack([np.square(coordinates), coordinates, np.ones(len(coordinates))])
        return monomials @ coefficients.T

    def compute_falloffs(self, coordinates: Coordinates) -> Float[np.ndarray, "k hypothesis"]:
        """Return 1 / (1 + r⁴)."""
        squared_distances = self.compute_squared_distances(coordinates)
        return 1 / (1 + np.square(squared_distances))


@dataclass(frozen=True, eq=False)
class OffsetPosterior:
    """The distribution of the hypotheses for the next episode.

    Attributes:
        hypotheses: The sample of the prior.
        weights: The probability of each hypothesis.
        peak_rates: The mean of each mode's c_m, given each hypothesis.
    """

    hypotheses: _Hypotheses
    weights: Float[np.ndarray, "hypothesis"]
    peak_rates: Float[np.ndarray, "mode hypothesis"]

    @classmethod
    def from_outcomes(
        cls,
        coordinates: Float[np.ndarray, "outcome direction"],
        mode_indices: Int[np.ndarray, "outcome"],
        is_success: Bool[np.ndarray, "outcome"],
        mode_count: int,
    ) -> Self:
        """Run the filter.

        Args:
            coordinates: The offset of each outcome's plan, oldest first.
            mode_indices: Each outcome's mode.
            is_success: Whether each succeeded.
            mode_count: The number of modes, including those with no outcome.
        """
        hypotheses = _sample_hypotheses(coordinates.shape[1])
        weights = hypotheses.prior
        peak_prior = hypotheses.peak_prior
        peak_probabilities = np.tile(peak_prior, (mode_count, 1, 1))  # [mode, peak rate, hypothesis]
        falloffs = hypotheses.compute_falloffs(coordinates)
        for falloff, mode_index, has_succeeded in zip(falloffs, mode_indices, is_success, strict=True):
            success_rates = MIN_SUCCESS_RATE + (PEAK_RATES[:, None] - MIN_SUCCESS_RATE) * falloff
            joint = peak_probabilities[mode_index] * (success_rates if has_succeeded else 1 - success_rates)
            likelihoods = joint.sum(axis=0)
            peak_probabilities[mode_index] = joint / likelihoods
            weights = weights * likelihoods / (weights @ likelihoods)

            resampled_weights = HAZARD * hypotheses.prior
            weights = (1 - HAZARD) * weights + resampled_weights
            peak_probabilities += resampled_weights / weights * (peak_prior - peak_probabilities)
        return cls(hypotheses, weights, PEAK_RATES @ peak_probabilities)

    def predict_success_rates(self, coordinates: Coordinates, mode_index: int) -> Float[np.ndarray, "k"]:
        """Return the probability that a plan of this mode succeeds, with each of the offsets."""
        falloffs = self.hypotheses.compute_falloffs(coordinates)
        return MIN_SUCCESS_RATE + falloffs @ (self.weights * (self.peak_rates[mode_index] - MIN_SUCCESS_RATE))

    def compute_centralities(self, coordinates: Coordinates, mode_index: int) -> Float[np.ndarray, "k"]:
        """Return the mean of c_m exp(-r²), which is highest far from the edges of the region that succeeds."""
        squared_distances = self.hypotheses.compute_squared_distances(coordinates)
        return np.exp(-squared_distances) @ (self.weights * self.peak_rates[mode_index])


@cache
def _sample_hypotheses(direction_count: int) -> _Hypotheses:
    """The seed is fixed, so that every process computes the same posterior from the same outcomes."""
    rng = np.random.default_rng(0)
    counts = [UNSHIFTED_HYPOTHESIS_COUNT, SHIFTED_HYPOTHESIS_COUNT]
    is_shifted = np.repeat([False, True], counts)
    shape = (len(is_shifted), direction_count)
    min_log_tolerance, max_log_tolerance = np.log(TOLERANCE_RANGE)
    tolerances = np.exp(rng.uniform(min_log_tolerance, max_log_tolerance, shape))
    is_displaced = rng.random(shape) < DISPLACEMENT_PROBABILITY
    is_displaced[np.arange(len(is_shifted)), rng.integers(direction_count, size=len(is_shifted))] = True
    is_relevant = is_displaced | (rng.random(shape) >= IRRELEVANCE_PROBABILITY)

    unit_vectors = rng.normal(size=shape) * is_displaced
    unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True)
    relative_distances = rng.uniform(*SHIFT_RANGE, len(is_shifted)) * is_shifted
    centers = relative_distances[:, None] * unit_vectors * tolerances
    group_probabilities = np.array([1 - SHIFT_PROBABILITY, SHIFT_PROBABILITY])
    return _Hypotheses(
        centers=centers,
        inverse_tolerances=is_relevant / tolerances,
        prior=np.repeat(group_probabilities / counts, counts),
        peak_prior=np.repeat(np.transpose([UNSHIFTED_PEAK_PRIOR, SHIFTED_PEAK_PRIOR]), counts, axis=1),
    )
