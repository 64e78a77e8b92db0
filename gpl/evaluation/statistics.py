"""Proportions and means, with 95% confidence intervals that are clustered by scene."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.stats import binomtest, bootstrap

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 4000
BOOTSTRAP_SEED = 0
MAX_BATCH_ELEMENTS = 250_000  # Resamples times scenes in one batch. It bounds the bootstrap's memory.

type Interval = tuple[float, float]


def compute_bootstrap_interval(values: Sequence[float], scenes: Sequence[Any]) -> Interval:
    """Compute the percentile bootstrap interval of a mean by resampling whole scenes, with a fixed seed.

    Args:
        values: One value for each episode.
        scenes: The identifier of each episode's scene.

    Returns:
        The lower and upper bounds. Both equal the mean if there is only one scene.
    """
    _, scene_indices = np.unique(scenes, return_inverse=True)
    scene_sums = np.bincount(scene_indices, weights=np.array(values, float))
    episode_counts = np.bincount(scene_indices)
    scene_count = len(scene_sums)
    if scene_count == 1:  # SciPy requires two observations.
        mean = float(scene_sums[0] / episode_counts[0])
        return mean, mean

    result = bootstrap(
        (scene_sums, episode_counts),
        _compute_pooled_mean,
        n_resamples=RESAMPLE_COUNT,
        batch=max(1, MAX_BATCH_ELEMENTS // scene_count),
        paired=True,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=np.random.default_rng(BOOTSTRAP_SEED),
    )
    low, high = result.confidence_interval
    return float(low), float(high)


def _compute_pooled_mean(scene_sums: np.ndarray, episode_counts: np.ndarray, axis: int) -> np.ndarray:
    return scene_sums.sum(axis=axis) / episode_counts.sum(axis=axis)


@dataclass(frozen=True)
class Proportion:
    """The fraction of trials that were positive.

    Attributes:
        hits: The number of positive trials.
        total: The number of trials.
        bootstrap_interval: The interval from resampling scenes, or None if no scene repeats.
    """

    hits: int
    total: int
    bootstrap_interval: Interval | None = None

    @classmethod
    def from_trials(cls, trials: Sequence[Any], scenes: Sequence[Any] = ()) -> Self:
        """Count the true values in `trials`.

        Args:
            trials: One truth value for each trial.
            scenes: The identifier of each trial's scene. Without them, the trials are treated as independent.
        """
        results = [bool(trial) for trial in trials]
        bootstrap_interval = None
        if len(set(scenes)) < len(scenes):
            bootstrap_interval = compute_bootstrap_interval(results, scenes)
        return cls(sum(results), len(results), bootstrap_interval)

    @property
    def value(self) -> float:
        return self.hits / self.total

    @property
    def interval(self) -> Interval:
        """The Wilson interval, extended to contain `bootstrap_interval`."""
        test_result = binomtest(self.hits, self.total)
        low, high = test_result.proportion_ci(CONFIDENCE_LEVEL, method="wilson")
        bounds = [float(low), float(high)]
        if self.bootstrap_interval is not None:
            bounds += self.bootstrap_interval
        return min(bounds), max(bounds)

    def format_percentages(self) -> str:
        """Return the value and the interval in percent, such as `75.0 (53.1 to 88.8)`."""
        return _format_percentages(self.value, self.interval, ".1f")

    def __str__(self) -> str:
        low, high = self.interval
        interval_text = f"{CONFIDENCE_LEVEL:.0%} interval {low:.1%} to {high:.1%}"
        return f"{self.value:.1%} ({self.hits}/{self.total}; {interval_text})"


@dataclass(frozen=True)
class PairedDifference:
    """One proportion minus another, measured on paired episodes."""

    value: float
    interval: Interval

    @classmethod
    def from_trials(cls, trials: Sequence[bool], baseline: Sequence[bool], scenes: Sequence[Any]) -> Self:
        """Subtract the proportion of `baseline` from that of `trials`.

        The bootstrap interval has zero width if no pair differs. It is therefore extended to contain the interval
        that combines the Wilson intervals of the improved pairs and of the regressed pairs.

        Args:
            trials: One result for each episode.
            baseline: The result of each paired episode.
            scenes: The identifier of each pair's scene.
        """
        pairs = zip(trials, baseline, strict=True)
        differences = [int(result) - int(baseline_result) for result, baseline_result in pairs]
        improved = Proportion(differences.count(1), len(differences))
        regressed = Proportion(differences.count(-1), len(differences))
        value = improved.value - regressed.value

        improved_low, improved_high = improved.interval
        regressed_low, regressed_high = regressed.interval
        lower_margin = np.hypot(improved.value - improved_low, regressed_high - regressed.value)
        upper_margin = np.hypot(improved_high - improved.value, regressed.value - regressed_low)
        bootstrap_low, bootstrap_high = compute_bootstrap_interval(differences, scenes)
        low = min(bootstrap_low, value - float(lower_margin))
        high = max(bootstrap_high, value + float(upper_margin))
        return cls(value, (low, high))

    def __str__(self) -> str:
        return _format_percentages(self.value, self.interval, "+.1f")


def _format_percentages(value: float, interval: Interval, format_spec: str) -> str:
    value_text, low_text, high_text = (format(100 * fraction, format_spec) for fraction in (value, *interval))
    return f"{value_text} ({low_text} to {high_text})"
