"""The sections of the report of `gpl demo`. The labels of their metrics are keys in `gpl demo --json`."""

from collections.abc import Mapping, Sequence
from itertools import batched

import numpy as np
from jaxtyping import Bool

from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.experiments import MAX_VALID_DISTANCE, SampledScene, compute_invalid_fraction, compute_mode_coverage
from gpl.evaluation.statistics import Proportion
from gpl.report.evaluation import build_episode_video
from gpl.report.page import Section
from gpl.report.plots import SMOOTHING_WINDOW, plot_adaptation_curves, plot_sampled_plans, plot_steering_curves

PLOTTED_SCENE_COUNT = 4
SCENES_PER_GROUP = 2
BURN_IN_EPISODE_COUNT = 10  # The first episodes of a deployment, which its success rate excludes.


def build_sampling_section(scenes: Sequence[SampledScene], modes: Sequence[str]) -> Section:
    """Return the section on plans that were sampled with no request.

    Args:
        scenes: The result of `sample_scenes`.
        modes: The run's modes.
    """
    max_distance_cm = 100 * MAX_VALID_DISTANCE
    invalid_fraction = compute_invalid_fraction(scenes)
    metrics = {
        "Scenes whose draws cover every mode": compute_mode_coverage(scenes),
        f"Draws over {max_distance_cm:g} cm from a true plan": f"{invalid_fraction:.1%}",
    }
    sample_count = len(scenes[0].draws.modes)
    text = (
        "The instruction does not specify the mode. "
        f"Each dot is one of {sample_count} plans that were sampled for the image. Many overlap."
    )
    plots = [plot_sampled_plans(scene, modes) for scene in scenes[:PLOTTED_SCENE_COUNT]]
    return Section("Plan sampling", text, metrics, list(batched(plots, SCENES_PER_GROUP)))


def build_steering_section(evaluations: Mapping[str, Evaluation]) -> Section:
    """Return the section on requests for a mode.

    Args:
        evaluations: The result of `evaluate_each_mode`.
    """
    metrics = {
        f"Asked for {mode}: followed and succeeded": evaluation.followed_and_succeeded
        for mode, evaluation in evaluations.items()
    }
    first_evaluation, *_ = evaluations.values()
    video_groups = []
    for seed in first_evaluation.videos:
        videos = [
            build_episode_video(evaluation, seed, f"Requested {mode}") for mode, evaluation in evaluations.items()
        ]
        video_groups.append(videos)
    text = "Each pair has the same scene, instruction and weights. Only the request differs."
    return Section("Steering", text, metrics, video_groups)


def build_steering_curve_section(curves: Mapping[str, Mapping[float, Proportion]]) -> Section:
    """Return the section on the steering weight.

    Args:
        curves: Results of `measure_steering_curve`, by the name of the plan head.
    """
    first_curve, *_ = curves.values()
    first_point, *_ = first_curve.values()
    text = (
        "One plan is sampled and executed, with no selection. The paper's plain head follows a request only through "
        "the classifier's gradient. The mode-first head samples in the requested mode at any weight."
    )
    caption = f"{first_point.total} episodes per point, with 95% intervals."
    plot = plot_steering_curves(curves, caption)
    return Section("Steering weight", text, image_groups=[[plot]])


def build_adaptation_section(curves: Mapping[str, Bool[np.ndarray, "deployment episode"]], text: str) -> Section:
    """Return the section on adaptation to outcomes.

    Args:
        curves: Results of `run_deployments` on the same scenes, by label.
        text: The description of the experiment.
    """
    first_curve, *_ = curves.values()
    deployment_count, episode_count = first_curve.shape
    episode_range = f"{BURN_IN_EPISODE_COUNT + 1}-{episode_count}"
    metrics = {}
    for label, successes in curves.items():
        trials = successes[:, BURN_IN_EPISODE_COUNT:].ravel()
        metrics[f"{label}, episodes {episode_range}"] = Proportion.from_trials(trials.tolist())
    caption = (
        f"Mean of {deployment_count} deployments, in blocks of {SMOOTHING_WINDOW} episodes. "
        "Both curves use the same scenes."
    )
    plot = plot_adaptation_curves(curves, caption)
    return Section("Adaptation", text, metrics, [[plot]])
