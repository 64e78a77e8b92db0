"""`demo`: record, fit, steer and adapt in a scene that the base was not pretrained on, and write a report."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpl.errors import StorageError
from gpl.evaluation.experiments import evaluate_each_mode, measure_steering_curve, run_deployments, sample_scenes
from gpl.inference.agent import Agent
from gpl.report import Section, write_report
from gpl.report.demo import (
    build_adaptation_section,
    build_sampling_section,
    build_steering_curve_section,
    build_steering_section,
)
from gpl.runs.directory import RunDirectory
from gpl.utils.argument_checks import check_dataset_output
from lerobot_policy_gpl.api.record import record
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.fit_job import FitJob

logger = logging.getLogger(__name__)

BASE = "pi0-nano"
TASK = "two-cubes@variant0"
SHIFT = "left-unreliable"
DEMO_COUNT = 50
SCENE_COUNT = 100
VIDEO_COUNT = 2
STEERING_WEIGHTS = (0, 0.5, 1, 2, 4, 8)
DEPLOYMENT_COUNT = 5
DEPLOYMENT_EPISODE_COUNT = 40


def demo(out: str | Path = "outputs/demo", *, overwrite: bool = False) -> dict[str, Any]:
    """Record demos, fit a run on a bundled base, and evaluate its steering and adaptation.

    Args:
        out: The output directory, for `dataset`, `run` and `report.html`.
        overwrite: Whether to replace the outputs of an earlier call.

    Returns:
        The paths `dataset`, `run` and `report`, the name of the `task`, and the report's metrics as `figures`.

    Raises:
        Refusal: If `out` is not writable, or has earlier outputs and `overwrite` is false.
    """
    output_directory = Path(out).expanduser()
    dataset_path = output_directory / "dataset"
    report_path = output_directory / "report.html"
    check_dataset_output(dataset_path, overwrite)
    run_directory = RunDirectory(output_directory / "run", overwrite=overwrite)
    if report_path.exists() and not overwrite:
        raise StorageError(f"{report_path} already exists. Choose another --out, or add --overwrite to replace it.")

    logger.info(f"1/4 Record {DEMO_COUNT} demos of a scripted expert")
    checkpoint = Checkpoint(BASE)
    dataset = record(TASK, DEMO_COUNT, dataset_path, overwrite=overwrite)
    job = FitJob(checkpoint, dataset)

    logger.info(f"2/4 Fit GPL on the frozen {BASE}")
    agent = job.run_fit(run_directory)

    logger.info("3/4 Evaluate steering on new layouts, and compare with the paper's plain head")
    plain_agent = _fit_plain_head(job, agent)
    sections = _evaluate_steering(agent, plain_agent)

    logger.info("4/4 Make the left cube slip, and adapt to the outcomes")
    sections.append(_evaluate_adaptation(agent))

    subtitle = (
        f"Backbone: {BASE}, a frozen π0 of about a million parameters, on {agent.backbone.device}. "
        f"One fit on {DEMO_COUNT} demos of {TASK}, a scene that it was not pretrained on. "
        "Every metric is measured on new layouts, and rollouts are closed-loop from pixels."
    )
    write_report(report_path, "GPL demo: plan sampling, steering and adaptation", subtitle, sections)
    metrics = {label: str(value) for section in sections for label, value in section.metrics.items()}
    return {
        "dataset": str(dataset_path),
        "run": str(run_directory.path),
        "report": str(report_path),
        "task": TASK,
        "figures": metrics,
    }


def _fit_plain_head(job: FitJob, agent: Agent) -> Agent:
    """Return an agent with the executor of `agent`, and a new planner whose head is of the kind `plain`."""
    head_config = job.config.head.model_copy(update={"kind": "plain"})
    planner = job.planner_trainer(head_config)
    run = replace(agent.fitted, planner=planner)
    return Agent(agent.backbone, agent.interface, run)


def _evaluate_steering(agent: Agent, plain_agent: Agent) -> list[Section]:
    make_env = make_env_factory(TASK)
    scenes = sample_scenes(agent, make_env, range(SCENE_COUNT))
    evaluations = evaluate_each_mode(agent, make_env, SCENE_COUNT, seed=0, video_count=VIDEO_COUNT)

    curve_episode_count = SCENE_COUNT // 2
    agents = {"Mode-first head": agent, "Plain head": plain_agent}
    curves = {
        label: measure_steering_curve(head_agent, make_env, STEERING_WEIGHTS, curve_episode_count, seed=0)
        for label, head_agent in agents.items()
    }
    return [
        build_sampling_section(scenes, agent.modes),
        build_steering_section(evaluations),
        build_steering_curve_section(curves),
    ]


def _evaluate_adaptation(agent: Agent) -> Section:
    make_env = make_env_factory(TASK, SHIFT)
    curves = {}
    for label, adapt in {"With outcomes": True, "Without outcomes": False}.items():
        curves[label] = run_deployments(
            agent, make_env, DEPLOYMENT_COUNT, DEPLOYMENT_EPISODE_COUNT, seed=0, adapt=adapt
        )
    text = (
        "The left cube now slips in 80% of episodes and the right in 10%, which is not visible in the image. The agent "
        "receives only the success of each episode, and uses it to select among its sampled plans. No weight changes."
    )
    return build_adaptation_section(curves, text)
