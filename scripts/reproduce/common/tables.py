"""Estimates with confidence intervals, and their tables and plots in docs/results.md."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from common.cache import REPOSITORY_ROOT, Episodes, make_lock
from gpl.evaluation.statistics import PairedDifference, Proportion, compute_bootstrap_interval
from gpl.report import ReportImage
from gpl.report.figures import COLORS, render_figure
from gpl.report.markdown import format_markdown_table
from gpl.report.plots import make_rate_axes
from gpl.utils.files import write_atomically

RESULTS_PAGE = REPOSITORY_ROOT / "docs" / "results.md"


@dataclass(frozen=True)
class Estimate:
    """A fraction with its 95% interval. It prints as a percentage."""

    value: float
    low: float
    high: float
    number_format: str = ".1f"

    def __str__(self) -> str:
        value, low, high = (format(100 * number, self.number_format) for number in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def estimate_mean(values: Sequence[float], scenes: Sequence[Any], number_format: str = "+.1f") -> Estimate:
    """Return the mean, with an interval from a bootstrap over scenes."""
    low, high = compute_bootstrap_interval(values, scenes)
    return Estimate(float(np.mean(values)), low, high, number_format)


def compute_rate(episodes: Episodes, predicate: Callable[[dict[str, Any]], Any]) -> Estimate:
    """Return the fraction of the episodes that satisfy `predicate`."""
    trials = [predicate(episode) for episode in episodes]
    proportion = Proportion.from_trials(trials, get_column(episodes, "scene"))
    return Estimate(proportion.value, *proportion.interval)


def compute_success_rate(episodes: Episodes) -> Estimate:
    return compute_rate(episodes, lambda episode: episode["success"])


def compute_follow_rate(episodes: Episodes) -> Estimate:
    """Return the fraction that succeeded in the requested mode, as the simulator's judge saw it."""

    def is_followed_and_successful(episode: dict[str, Any]) -> bool:
        return episode["success"] and episode["executed_mode"] == episode["requested_mode"]

    return compute_rate(episodes, is_followed_and_successful)


def compute_success_difference(episodes: Episodes, baseline: Episodes) -> Estimate:
    """Return the success rate of `episodes` minus that of `baseline`, which has the same scenes in the same order."""
    scenes = get_column(episodes, "scene")
    assert scenes == get_column(baseline, "scene")
    difference = PairedDifference.from_trials(get_column(episodes, "success"), get_column(baseline, "success"), scenes)
    low, high = difference.interval
    return Estimate(difference.value, low, high, "+.1f")


def compute_steering_effect(episodes: Episodes) -> Estimate:
    """Return how much more probable one of two modes is when it is requested than when the other is."""
    effects = []
    for episode in episodes:
        if episode["executed_mode"] is None:
            effects.append(0)
        else:
            effects.append(1 if episode["executed_mode"] == episode["requested_mode"] else -1)
    return estimate_mean(effects, get_column(episodes, "scene"))


def compute_mean_passes(episodes: Episodes) -> float:
    """Return the mean number of backbone passes in an episode."""
    return fmean(get_column(episodes, "backbone_calls"))


def get_column(episodes: Episodes, key: str) -> list[Any]:
    return [episode[key] for episode in episodes]


def group_episodes(episodes: Episodes, key: str) -> dict[Any, Episodes]:
    """Return the episodes by their value of `key`, in the order of first appearance."""
    groups: dict[Any, Episodes] = {}
    for episode in episodes:
        groups.setdefault(episode[key], []).append(episode)
    return groups


def format_columns(row_heading: str, columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a Markdown table from its columns, each of which maps the same row labels to cells."""
    row_labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in row_labels]
    return format_markdown_table([row_heading, *columns], rows)


def publish_plot(name: str, x_label: str, y_label: str, curves: Mapping[str, Mapping[Any, Estimate]]) -> str:
    """Plot each curve with its intervals into docs/figures, and return the Markdown that shows it."""
    figure, axes = make_rate_axes(x_label, y_label)
    for color, (label, curve) in zip(COLORS, curves.items(), strict=False):
        values, lows, highs = np.transpose([(point.value, point.low, point.high) for point in curve.values()])
        axes.plot(list(curve), values, "o-", color=color, label=label)
        axes.fill_between(list(curve), lows, highs, color=color, alpha=0.15, lw=0)
    figure.legend(loc="outside right center", frameon=False)
    return publish_image(name, render_figure(figure, f"{y_label} against {x_label.lower()}"))


def publish_image(name: str, image: ReportImage) -> str:
    """Write the image into docs/figures, and return the Markdown that shows it."""
    write_atomically(RESULTS_PAGE.with_name("figures") / f"{name}.png", image.content)
    return f"![{image.caption}](figures/{name}.png)"


def publish_section(name: str, *paragraphs: str, page: Path = RESULTS_PAGE) -> None:
    """Print the paragraphs, and write them between `<!-- name -->` and `<!-- /name -->` in `page`."""
    text = "\n\n".join(paragraphs)
    print(text)
    start_marker = f"<!-- {name} -->"
    end_marker = f"<!-- /{name} -->"
    with make_lock("results"):
        before, _, after = re.split(f"{start_marker}|{end_marker}", page.read_text(encoding="utf-8"))
        write_atomically(page, f"{before}{start_marker}\n{text}\n{end_marker}{after}".encode())
