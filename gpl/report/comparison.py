"""The report of `gpl compare`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpl.evaluation.comparison import ComparedMetric, Comparison, Estimate
from gpl.report.figures import BLUE, disable_math_parsing, hide_outer_spines, render_figure
from gpl.report.page import ReportImage, Section, build_table_section, write_report

MAX_LABEL_LENGTH = 30  # characters of a run's name in a plot
METRIC_TEXTS = {
    "success": "The fraction of episodes that completed the task.",
    "followed_and_succeeded": "The fraction that succeeded in the requested mode or, with no request, the planned one.",
    "backbone_calls": "The mean number of backbone passes in an episode.",
    "action_error": "The mean absolute error of the action chunks, in standard deviations of the dataset's actions.",
    "plan_error": "The mean distance from the selected plan to the demonstrated one, in the dataset's units.",
}


def write_comparison_report(path: Path, comparison: Comparison, title: str, subtitle: str) -> None:
    """Write the HTML report of a comparison.

    Args:
        path: The HTML file.
        comparison: The results.
        title: The main heading.
        subtitle: The conditions of the comparison.
    """
    sections = []
    for metric in comparison.metrics:
        plot = _plot_metric(comparison, metric)
        rows = comparison.format_rows(metric)
        sections.append(Section(metric.label, METRIC_TEXTS[metric.key], image_groups=[[plot]], rows=rows))
    if disagreements := _list_disagreements(comparison):
        sections.append(build_table_section("Scenes where the runs differ", disagreements))
    write_report(path, title, f"{subtitle} · {comparison.format_method()}", sections)


def _plot_metric(comparison: Comparison, metric: ComparedMetric) -> ReportImage:
    run_count = len(comparison.names)
    figure = Figure(figsize=(7, 0.9 + 0.35 * run_count), layout="constrained")
    value_axes, difference_axes = figure.subplots(1, 2, sharey=True)
    _plot_estimates(value_axes, metric.estimates, first_row=0, is_rate=metric.is_rate)
    _plot_estimates(difference_axes, metric.differences, first_row=1, is_rate=metric.is_rate)
    difference_axes.axvline(0, color="gray", linewidth=1)
    value_axes.set_xlabel(metric.label)
    difference_axes.set_xlabel("Difference from the first run")

    labels = [name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH:]}" for name in comparison.names]
    value_axes.set_yticks(range(run_count), labels)
    value_axes.set_ylim(run_count - 0.5, -0.5)
    disable_math_parsing(value_axes.get_yticklabels())
    return render_figure(figure, f"{'Higher' if metric.is_rate else 'Lower'} is better.", is_wide=True)


def _plot_estimates(axes: Axes, estimates: list[Estimate], first_row: int, is_rate: bool) -> None:
    rows = first_row + np.arange(len(estimates))
    lower_bounds, upper_bounds = np.transpose([estimate.interval for estimate in estimates])
    axes.hlines(rows, lower_bounds, upper_bounds, color=BLUE)
    axes.plot([estimate.value for estimate in estimates], rows, "o", color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    if is_rate:
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    hide_outer_spines(axes)


def _list_disagreements(comparison: Comparison) -> list[dict[str, object]]:
    """Return a row for each seed on which some runs succeeded and others failed."""
    rows = []
    for episodes in zip(*(evaluation.episodes for evaluation in comparison.evaluations), strict=True):
        if len({episode.success for episode in episodes}) == 1:
            continue
        row: dict[str, object] = {"Seed": episodes[0].seed}
        for name, episode in zip(comparison.names, episodes, strict=True):
            status = "succeeded" if episode.success else "failed"
            row[name] = f"{status} ({episode.planned_mode})" if episode.planned_mode else status
        rows.append(row)
    return rows
