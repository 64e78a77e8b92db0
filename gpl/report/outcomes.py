"""The report of `gpl outcomes show`."""

from dataclasses import asdict
from itertools import cycle, product
from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from gpl.outcomes.history import History
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import ATTEMPTS_HEADING, OutcomeSummary, TaskSummary
from gpl.report.figures import COLORS, disable_math_parsing, format_legend_label, hide_outer_spines, render_figure
from gpl.report.page import ReportImage, Section, build_table_section, write_report

MOVING_AVERAGE_WINDOW = 10  # Outcomes.
MAX_PLOTTED_TASKS = 30
MARKERS = "os^Dv*"  # Each is combined with every color.
MAX_LEGEND_ROWS = 12
LEGEND_COLUMN_INCHES = 1.5


def write_outcomes_report(path: Path, store: OutcomeStore, summary: OutcomeSummary) -> None:
    """Write the HTML report of an outcome store.

    Args:
        path: The HTML file.
        store: The open store.
        summary: Its summary.
    """
    sections = []
    for index, task_summary in enumerate(summary.tasks):
        image_groups = []
        if index < MAX_PLOTTED_TASKS:
            history = store.get_history(task_summary.task)
            image_groups.append([_plot_scores(history, task_summary)])
        section = Section(
            title=task_summary.task,
            text=task_summary.format_verdict(),
            image_groups=image_groups,
            rows=task_summary.format_rows(),
        )
        sections.append(section)
    if summary.attempts:
        rows = [asdict(attempts) for attempts in summary.attempts]
        sections.append(build_table_section(ATTEMPTS_HEADING, rows))
    write_report(path, f"Outcomes in {store.path.name}", summary.headline, sections)


def _plot_scores(history: History, task_summary: TaskSummary) -> ReportImage:
    extra_column_count = len(task_summary.modes) // MAX_LEGEND_ROWS
    figure = Figure(figsize=(7 + LEGEND_COLUMN_INCHES * extra_column_count, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="Plan number", ylabel="Score")
    styles = cycle(product(MARKERS, COLORS))
    for mode, (marker, color) in zip(task_summary.modes, styles, strict=False):
        is_in_mode = history.modes == mode.name
        averages = _compute_moving_averages(history.ranked_scores[is_in_mode])
        label = format_legend_label(mode.name)
        plan_numbers = history.numbers[is_in_mode]
        axes.plot(plan_numbers, averages, marker=marker, color=color, label=label, linewidth=1, markersize=2)
    if task_summary.changed_at_plan:
        axes.axvline(task_summary.changed_at_plan, color="gray", linestyle="--", label="changepoint")
    hide_outer_spines(axes)
    legend = figure.legend(loc="outside right center", frameon=False, ncols=1 + extra_column_count)
    disable_math_parsing(legend.get_texts())
    caption = f"One dot per outcome, at the mean of that mode's last {MOVING_AVERAGE_WINDOW} scores."
    return render_figure(figure, caption, is_wide=True)


def _compute_moving_averages(scores: Float[np.ndarray, "outcome"]) -> list[float]:
    averages = []
    for end in range(1, len(scores) + 1):
        start = max(0, end - MOVING_AVERAGE_WINDOW)
        averages.append(scores[start:end].mean())
    return averages
