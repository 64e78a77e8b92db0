"""Plots of sampled plans, and of success rates."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from jaxtyping import Bool
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gpl.evaluation.experiments import SampledScene
from gpl.evaluation.statistics import Proportion
from gpl.report.figures import COLORS, disable_math_parsing, hide_outer_spines, render_figure
from gpl.report.images import get_first_camera_image
from gpl.report.page import ReportImage

SMOOTHING_WINDOW = 5  # The number of episodes in each point of an adaptation curve.
GRID_COLOR = "#e5e7eb"


def make_rate_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Return a figure and its axes. The y axis shows fractions from 0 to 1 as percentages."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(0, 1.04))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    hide_outer_spines(axes)
    axes.grid(axis="y", color=GRID_COLOR)
    return figure, axes


def plot_sampled_plans(scene: SampledScene, modes: Sequence[str]) -> ReportImage:
    """Plot a scene's sampled plans on its first camera's image, with one color for each of `modes`."""
    figure = Figure(figsize=(3, 3))
    axes = figure.add_axes((0, 0, 1, 1))
    image = get_first_camera_image(scene.observation)
    axes.imshow(np.asarray(image), interpolation="bicubic")
    sample_modes = np.array(scene.draws.modes)
    for mode, color in zip(modes, cycle(COLORS)):
        x, y = scene.pixels[sample_modes == mode].T
        label = f"{mode}: {len(x)}"
        axes.scatter(x, y, s=45, color=color, edgecolors="white", linewidths=0.7, label=label)
    legend = axes.legend(loc="upper center", ncols=2, fontsize=11, handletextpad=0, columnspacing=0.6)
    disable_math_parsing(legend.get_texts())
    axes.set_axis_off()
    return render_figure(figure, f"Scene {scene.seed}")


def plot_steering_curves(curves: Mapping[str, Mapping[float, Proportion]], caption: str) -> ReportImage:
    """Plot results of `measure_steering_curve`, with their intervals.

    Args:
        curves: The curves, by legend label.
        caption: The text below the plot.
    """
    figure, axes = make_rate_axes("Steering weight", "Followed and succeeded")
    for color, (label, curve) in zip(COLORS, curves.items(), strict=False):
        weights = list(curve)
        rates = [proportion.value for proportion in curve.values()]
        intervals = np.array([proportion.interval for proportion in curve.values()])
        lower_bounds, upper_bounds = intervals.T
        axes.plot(weights, rates, "o-", color=color, label=label)
        axes.fill_between(weights, lower_bounds, upper_bounds, color=color, alpha=0.15, linewidth=0)
    axes.legend(loc="lower right")
    return render_figure(figure, caption, is_wide=True)


def plot_adaptation_curves(curves: Mapping[str, Bool[np.ndarray, "deployment episode"]], caption: str) -> ReportImage:
    """Plot results of `run_deployments`, averaged over the deployments and over blocks of episodes.

    Args:
        curves: The successes, by legend label.
        caption: The text below the plot.
    """
    figure, axes = make_rate_axes("Episode", "Success")
    for color, (label, successes) in zip(COLORS, curves.items(), strict=False):
        episode_count = successes.shape[1]
        block_count = max(1, episode_count // SMOOTHING_WINDOW)
        blocks = np.array_split(np.arange(episode_count), block_count)
        episode_numbers = [block.mean() + 1 for block in blocks]
        success_rates = [successes[:, block].mean() for block in blocks]
        axes.plot(episode_numbers, success_rates, "o-", color=color, label=label)
    axes.legend(loc="lower right")
    return render_figure(figure, caption, is_wide=True)
