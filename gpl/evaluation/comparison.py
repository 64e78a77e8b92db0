"""Several policies on the same episodes, with each one's paired difference from the first."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.statistics import CONFIDENCE_LEVEL, PairedDifference, Proportion, compute_bootstrap_interval

MIN_DECISIVE_SCENES = 5  # With fewer, a bootstrap interval is far too narrow.


@dataclass(frozen=True)
class Estimate:
    """A value with its confidence interval. The field names are JSON keys."""

    value: float
    interval: tuple[float, float]

    @classmethod
    def from_values(cls, values: Sequence[float], scenes: Sequence[Any]) -> Self:
        """Return the mean of `values`, with an interval from resampling their `scenes`."""
        return cls(float(np.mean(values)), compute_bootstrap_interval(values, scenes))


@dataclass(frozen=True)
class ComparedMetric:
    """One metric of each policy.

    Attributes:
        key: Its JSON key.
        label: Its name in a table.
        is_rate: Whether it is a proportion, where higher is better. Otherwise it is a mean, where lower is better.
        estimates: Each policy's value.
        differences: The value of each policy after the first, minus the first's.
    """

    key: str
    label: str
    is_rate: bool
    estimates: list[Estimate]
    differences: list[Estimate]

    @classmethod
    def from_trials(cls, key: str, label: str, trials: Sequence[Sequence[bool]], scenes: Sequence[Any]) -> Self:
        """Compare proportions. `trials` has, for each policy, one result for each of `scenes`."""
        proportions = [Proportion.from_trials(results, scenes) for results in trials]
        differences = [PairedDifference.from_trials(results, trials[0], scenes) for results in trials[1:]]
        return cls(
            key=key,
            label=label,
            is_rate=True,
            estimates=[Estimate(proportion.value, proportion.interval) for proportion in proportions],
            differences=[Estimate(difference.value, difference.interval) for difference in differences],
        )

    @classmethod
    def from_costs(cls, key: str, label: str, costs: Sequence[Sequence[float]], scenes: Sequence[Any]) -> Self:
        """Compare means. `costs` has, for each policy, one value for each of `scenes`."""
        return cls(
            key=key,
            label=label,
            is_rate=False,
            estimates=[Estimate.from_values(values, scenes) for values in costs],
            differences=[Estimate.from_values(np.subtract(values, costs[0]).tolist(), scenes) for values in costs[1:]],
        )

    def format_estimate(self, estimate: Estimate, is_difference: bool = False) -> str:
        """Return a text such as `75.0% (53.1 to 88.8)` or `-0.012 (-0.02 to -0.004)`."""
        sign = "+" if is_difference else ""
        numbers = (estimate.value, *estimate.interval)
        if not self.is_rate:
            value, low, high = (format(number, f"{sign}.3g") for number in numbers)
            return f"{value} ({low} to {high})"
        value, low, high = (format(100 * number, f"{sign}.1f") for number in numbers)
        unit = " points" if is_difference else "%"
        return f"{value}{unit} ({low} to {high})"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        names: Each policy as the caller named it. The first is the baseline.
        scenes: The scene of each paired episode, or its `episode_index` in a dataset.
        metrics: The metrics. The first is the main one.
        evaluations: In closed loop, each policy's episodes.
    """

    names: list[str]
    scenes: list[Any]
    metrics: list[ComparedMetric]
    evaluations: Sequence[Evaluation] = ()

    @classmethod
    def from_evaluations(cls, names: list[str], evaluations: Sequence[Evaluation]) -> Self:
        """Compare evaluations that have the same seeds."""
        scenes = [episode.scene for episode in evaluations[0].episodes]
        successes = [[episode.success for episode in evaluation.episodes] for evaluation in evaluations]
        metrics = [ComparedMetric.from_trials("success", "Success", successes, scenes)]
        if all(evaluation.followed is not None for evaluation in evaluations):
            trials = [
                [bool(episode.success and episode.followed) for episode in evaluation.episodes]
                for evaluation in evaluations
            ]
            metrics.append(
                ComparedMetric.from_trials("followed_and_succeeded", "Followed and succeeded", trials, scenes)
            )
        passes = [[episode.backbone_calls for episode in evaluation.episodes] for evaluation in evaluations]
        metrics.append(ComparedMetric.from_costs("backbone_calls", "Backbone passes", passes, scenes))
        return cls(names, scenes, metrics, evaluations)

    def judge_difference(self, metric: ComparedMetric, index: int) -> str:
        """Return "better" or "worse" if policy `index` differs significantly from the first, else "inconclusive"."""
        low, high = metric.differences[index - 1].interval
        if low <= 0 <= high or len(set(self.scenes)) < MIN_DECISIVE_SCENES:
            return "inconclusive"
        return "better" if (low > 0) == metric.is_rate else "worse"

    def format_rows(self, metric: ComparedMetric) -> list[dict[str, str]]:
        """Return the table of one metric, with a row for each policy."""
        rows = []
        for index, (name, estimate) in enumerate(zip(self.names, metric.estimates, strict=True)):
            difference = "baseline"
            if index > 0:
                difference_text = metric.format_estimate(metric.differences[index - 1], is_difference=True)
                difference = f"{difference_text}: {self.judge_difference(metric, index)}"
            rows.append({"Run": name, metric.label: metric.format_estimate(estimate), "Difference": difference})
        return rows

    def format_method(self) -> str:
        """Return a sentence on the number of episodes and the meaning of the intervals."""
        return f"{len(self.scenes)} paired episodes, with {CONFIDENCE_LEVEL:.0%} intervals in parentheses."

    def to_json(self) -> dict[str, Any]:
        """Return the value that `gpl compare --json` prints."""
        runs = []
        for index, name in enumerate(self.names):
            run: dict[str, Any] = {"run": name}
            for metric in self.metrics:
                difference = None
                if index > 0:
                    difference = asdict(metric.differences[index - 1])
                    difference["verdict"] = self.judge_difference(metric, index)
                run[metric.key] = asdict(metric.estimates[index]) | {"difference": difference}
            runs.append(run)
        return {"episode_count": len(self.scenes), "runs": runs}
