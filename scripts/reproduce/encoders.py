"""Frozen pretrained encoders: three simulators, SigLIP's draws among distractors, and two real recordings.

    python scripts/reproduce/encoders.py [libero|simpler|robocasa|siglip|so101-handover|unitree-g1]...

Name some parts to run those alone. The recordings are read from the directory that GPL_TEST_DATA names.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, STUDY_DIRECTORY, load_or_compute, make_lock
from common.scene_data import TRUTH_FILE, evaluate_requests, record_unlabelled, strip_labels
from common.tables import compute_follow_rate, publish_section
from gpl.evaluation.experiments import MAX_VALID_DISTANCE
from gpl.evaluation.statistics import Proportion
from gpl.fitting.planner_trainer import PlannerTrainer
from gpl.inference.agent import Agent
from gpl.models.planner import Planner
from gpl.plans.contacts import find_first_contact
from gpl.report.markdown import format_markdown_table
from gpl.rollout import add_task_text
from gpl.runs.directory import RunDirectory
from gpl.runs.manifest import CHECK_RESULT_FILE
from gpl.runs.run import Run
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.fit_job import FitJob

DINOV2 = "facebook/dinov2-small"
SIGLIP = "google/siglip-base-patch16-224"
SIMULATOR_TASKS = {  # with the number of demos
    "libero": ("libero/two-bowls@128px", 100),
    "simpler": ("simpler/two-cubes@128px", 100),
    "robocasa": ("robocasa/two-drawers@128px", 60),
}
EPISODES_PER_MODE = 50
SIGLIP_VARIANTS = (5, 6, 7)
SIGLIP_SCENE_COUNT = 50
# No action is executed, so the head reads 100 frames and the executor is not trained.
SIGLIP_CONFIG = {"head": {"frames": 100}, "new_scene": {"priming_steps": 0}}
RECORDING_CONFIGS: dict[str, dict[str, Any]] = {
    "so101-handover": {"head": {"frames": 150}, "executor": {"steps": 300, "reuse": 100}},  # 342 frames are encoded.
    # The right thumb stands for the hand, and the demos show one strategy.
    "unitree-g1": {
        "plan": "sketch",
        "grippers": [{"action": 24, "state": 24}],
        "labels": dict.fromkeys(range(93), "pick"),
    },
}


def evaluate_simulator(name: str) -> dict[str, Any]:
    task, demo_count = SIMULATOR_TASKS[name]
    dataset = STUDY_DIRECTORY / "sims" / f"{name}-128px-demos"
    with make_lock(dataset.name):
        if not (dataset / TRUTH_FILE).exists():
            strip_labels(library.record(task, demo_count, dataset, overwrite=True))
    directory = STUDY_DIRECTORY / "sims" / f"{name}-dinov2"
    agent = library.fit(DINOV2, dataset, directory, resume=True)
    episodes = evaluate_requests(agent, task, dataset, EPISODES_PER_MODE)
    return {"check": json.loads((directory / CHECK_RESULT_FILE).read_bytes()), "episodes": episodes}


def measure_siglip_distances(variant: int) -> list[Any]:
    """Return the distance in meters from each draw's first contact to each cube, as [scene, draw, cube]."""
    task = f"two-cubes@variant{variant}@224px"
    job = FitJob(open_base(SIGLIP), record_unlabelled(task, 50), SIGLIP_CONFIG)
    planner = job.planner_trainer(job.config.head)
    executor = job.training_data.build_executor(planner.held_out_error, job.choose_scene_recipe(planner))
    agent = Agent(
        job.training_data.backbone,
        job.interface,
        Run.from_fit(None, job.fit_spec, job.interface, planner, executor, {}),
    )
    columns = [planner.space.names.index(f"event1.{axis}") for axis in "xy"]
    distances = []
    with make_env_factory(task)() as env:
        scene: Any = env.unwrapped
        for seed in range(FIRST_TEST_SEED, FIRST_TEST_SEED + SIGLIP_SCENE_COUNT):
            positions = agent.draw(add_task_text(env, env.reset(seed=seed)[0]), seed=seed).plans[:, columns]
            cubes = np.array([scene.plan(mode) for mode in scene.modes])
            distances.append(np.linalg.norm(positions[:, None] - cubes, axis=-1).tolist())
    return distances


def compute_estimate_errors(planner: Planner) -> dict[str, float]:
    """Return the cross-validated error of the first frames' estimates, at the first contact."""
    assert planner.estimator is not None
    record = planner.estimator.record
    errors = planner.space.unnormalize_plans(record.estimates) - planner.space.unnormalize_plans(record.plans)
    distances = torch.linalg.vector_norm(errors[:, find_first_contact(planner.space)], dim=1)
    return {"median": float(distances.median()), "mean": float(distances.mean())}


def measure_recording(name: str) -> dict[str, Any]:
    """Fit a recording, and then the ridge estimate alone on the same frames."""
    directory = STUDY_DIRECTORY / "runs" / f"dinov2-small {name}"
    job = FitJob(open_base(DINOV2), Path(os.environ["GPL_TEST_DATA"], name), RECORDING_CONFIGS[name])
    agent = job.run_fit(RunDirectory(directory, overwrite=True))
    ridge_head = job.config.head.model_copy(update={"estimator": "ridge", "steps": 1})
    job.training_data.config = job.config.model_copy(update={"head": ridge_head})
    return {
        "check": json.loads((directory / CHECK_RESULT_FILE).read_bytes()),
        "combined": compute_estimate_errors(agent.fitted.planner),
        "ridge": compute_estimate_errors(PlannerTrainer(job.training_data)(ridge_head)),
    }


def format_simulator_table(names: list[str]) -> str:
    rows = []
    for name in names:
        task, demo_count = SIMULATOR_TASKS[name]
        result = load_or_compute(evaluate_simulator, name)
        keypoint_count = len(result["check"]["keypoint_cameras"])
        rows.append([f"`{task}`", demo_count, keypoint_count, compute_follow_rate(result["episodes"])])
    return format_markdown_table(["Task", "Demos", "Keypoints", "Followed and succeeded"], rows)


def format_siglip_table() -> str:
    distances = np.concatenate([load_or_compute(measure_siglip_distances, variant) for variant in SIGLIP_VARIANTS])
    nearest_distances = distances.min(axis=2)
    coverage = Proportion.from_trials((distances.min(axis=1) <= MAX_VALID_DISTANCE).all(axis=1).tolist())
    row = [
        f"{1000 * np.median(nearest_distances):.1f} mm",
        f"{np.mean(nearest_distances > MAX_VALID_DISTANCE):.1%}",
        coverage,
    ]
    return format_markdown_table(
        ["Median distance to a cube", "Draws over 2 cm from a cube", "Scenes with both cubes covered"], [row]
    )


def format_recording_table(names: list[str]) -> str:
    rows = []
    for name in names:
        result = load_or_compute(measure_recording, name)
        errors = [f"{result[kind]['median']:.3g}, {result[kind]['mean']:.3g}" for kind in ("combined", "ridge")]
        blind_error = "{blind_median:.3g}, {blind_mean:.3g}".format(**result["check"]["plan_error"])
        rows.append([f"`{name}`", *errors, blind_error])
    return format_markdown_table(["Recording", "Estimate", "Ridge alone", "Image-blind"], rows)


if __name__ == "__main__":
    parts = sys.argv[1:] or [*SIMULATOR_TASKS, "siglip", *RECORDING_CONFIGS]
    tables = {
        "encoder-simulators": format_simulator_table([name for name in parts if name in SIMULATOR_TASKS]),
        "siglip": format_siglip_table() if "siglip" in parts else "",
        "recordings": format_recording_table([name for name in parts if name in RECORDING_CONFIGS]),
    }
    for marker, text in tables.items():
        print(text) if sys.argv[1:] else publish_section(marker, text)
