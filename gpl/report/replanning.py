"""Report sections for a meta-policy: each episode's decisions, and success against the number of backbone passes."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from gpl.evaluation.closed_loop import EpisodeResult, Evaluation
from gpl.evaluation.meta_comparison import Comparison, OperatingPoint, get_operating_point, interpolate_frontier
from gpl.replanning.options import KINDS, SIGNALS
from gpl.report.figures import BLUE, COLORS, GREEN, ORANGE, PINK, SKY_BLUE, hide_outer_spines, render_figure
from gpl.report.page import ReportImage, Section
from gpl.report.plots import make_rate_axes

MAX_TIMELINES = 50  # The table of episodes lists the decisions of the others as text.
FRONTIER_POINT_COUNT = 200

LIGHT_GRAY = "#c5cad3"
DARK_GRAY = "#566074"
RED = "#d55e00"
DECISION_COLORS = dict(zip(KINDS, (LIGHT_GRAY, ORANGE, PINK), strict=True))
SIGNAL_COLORS = dict(zip(SIGNALS, (BLUE, GREEN, DARK_GRAY, SKY_BLUE, RED), strict=True))

# A timeline's y axis, in the signals' units. The signals are clipped so that they stay above the decision bars.
TIMELINE_Y_LIMIT = 3.6
SIGNAL_RANGE = (-2.7, 3.4)
DECISION_BAR_HEIGHT = 0.6
LEGEND_COLUMN_COUNT = 3


def build_comparison_sections(comparison: Comparison) -> list[Section]:
    """Return the sections of the report of `gpl meta eval`."""
    meta_points = {"Meta-policy": get_operating_point(comparison.meta)}
    plot = plot_trade_off(comparison.fixed_points, meta_points, "All are evaluated on the same scenes.")
    return [
        Section("Results", metrics=comparison.format_summary(), image_groups=[[plot]]),
        *build_timeline_sections(comparison.meta),
    ]


def build_timeline_sections(evaluation: Evaluation) -> list[Section]:
    """Return one section with a plot of each episode's decisions, or no section if no meta-policy was used."""
    episodes = evaluation.episodes[:MAX_TIMELINES]
    image_groups = [[_plot_timeline(episode)] for episode in episodes if episode.decisions]
    if not image_groups:
        return []
    text = (
        "The signals at each backbone pass, by env step. A bar spans the actions executed before the next pass: "
        "gray keeps the plan, orange resamples it, and pink resamples it in another mode."
    )
    return [Section("Timelines", text, image_groups=image_groups)]


def _plot_timeline(episode: EpisodeResult) -> ReportImage:
    figure = Figure(figsize=(3, 2.1))
    figure.subplots_adjust(left=0.09, bottom=0.12, right=0.98, top=0.82)
    axes = figure.add_subplot(xlim=(-0.5, episode.steps), ylim=(-TIMELINE_Y_LIMIT, TIMELINE_Y_LIMIT))
    decisions = episode.decisions
    steps = [decision.step for decision in decisions]
    for signal, color in SIGNAL_COLORS.items():
        values = [decision.signals[signal] for decision in decisions]
        axes.plot(steps, np.clip(values, *SIGNAL_RANGE), ".-", color=color, label=signal)
    axes.bar(
        steps,
        height=DECISION_BAR_HEIGHT,
        width=np.diff([*steps, episode.steps]),
        bottom=-TIMELINE_Y_LIMIT,
        align="edge",
        color=[DECISION_COLORS[decision.kind] for decision in decisions],
        edgecolor="white",
    )
    hide_outer_spines(axes)
    axes.locator_params(integer=True)
    figure.legend(
        loc="upper center", ncols=LEGEND_COLUMN_COUNT, frameon=False, fontsize=8, handlelength=1, columnspacing=1
    )
    status = "succeeded" if episode.success else "failed"
    return render_figure(figure, f"Scene {episode.seed}: {status}")


def plot_trade_off(
    fixed_points: list[OperatingPoint], labeled_points: Mapping[str, OperatingPoint], caption: str = ""
) -> ReportImage:
    """Plot the success rate against the number of backbone passes.

    Args:
        fixed_points: The operating points of the fixed schedules. Their frontier is drawn as a line.
        labeled_points: The operating points to highlight, by legend label.
        caption: The text below the plot.
    """
    figure, axes = make_rate_axes("Backbone passes per episode", "Success")
    pass_counts, success_rates = np.transpose(fixed_points)
    budgets = np.linspace(pass_counts.min(), pass_counts.max(), FRONTIER_POINT_COUNT)
    frontier = [interpolate_frontier(fixed_points, budget) for budget in budgets]
    axes.plot(budgets, frontier, color=DARK_GRAY, linewidth=1)
    axes.scatter(pass_counts, success_rates, color=DARK_GRAY, s=14, label="Fixed schedules and their frontier")
    for color, (label, point) in zip(COLORS, labeled_points.items(), strict=False):
        axes.scatter(*point, color=color, s=50, label=label, zorder=3)
    axes.set_xlim(left=0)
    axes.legend(loc="lower right", frameon=False)
    return render_figure(figure, caption, is_wide=True)
