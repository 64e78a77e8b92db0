"""How often a fit may reuse its encoded frames: the steps to a held-out loss, and closed-loop success, on nano.

Stock's step count is that of GPL's loop with no reuse, one noise sample and the plan masked. Its loss and gradients
are then LeRobot's, as the parity tests show. The robot is new to the base, so there is something to learn.
"""

from statistics import fmean
from typing import Any

import torch

from common.cache import Episodes, load_or_compute
from common.runs import (
    SHARED_TASKS,
    TRAINING_SEEDS,
    collect_over_seeds,
    load_default_run,
    load_or_fit,
    record_dataset,
    run_each_mode,
)
from common.tables import compute_follow_rate, compute_success_difference
from gpl.config import merge_configs
from gpl.fitting.executor_trainer import ExecutorTrainer
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.fit_job import FitJob, get_recipe_paths

RECIPE = merge_configs(*get_recipe_paths("pi0", new_robot=False)).executor
STOCK_STEPS = 1024
STEP_BUDGETS = range(STOCK_STEPS, 2561, 256)  # Past these, a fit on a GPU would take over a tenth of stock's time.
LEARNING_RATE = 3e-3
EPISODES_PER_MODE = 25


def measure_held_out_loss(base: str, step_count: int, reuse: int, noise_samples: int, seed: int) -> float:
    executor_config = {
        "scope": "lora",
        "steps": step_count,
        "batch": RECIPE.batch,
        "lora_rank": RECIPE.lora_rank,
        "learning_rate": LEARNING_RATE,
        "reuse": reuse,
        "noise_samples": noise_samples,
        "priming_steps": 0,
    }
    if reuse == 1:
        executor_config["few_step_fraction"] = 0  # Stock's flow times are the base's alone.
    config = {"seed": seed, "held_out_frames": 512, "executor": executor_config}
    job = FitJob(Checkpoint(base), record_dataset("other-robot", 120), config)
    trainer = ExecutorTrainer(job.training_data, torch.zeros(1))
    trainer.executor.config = trainer.executor.config.model_copy(update={"plan_dropout": 1})
    _, metrics = trainer()
    return metrics["held_out_loss_without_plan"]


def compute_mean_loss(base: str, step_count: int, reuse: int, noise_samples: int) -> float:
    arguments = base, step_count, reuse, noise_samples
    return fmean(load_or_compute(measure_held_out_loss, *arguments, seed) for seed in TRAINING_SEEDS)


def find_matching_budget(base: str) -> dict[str, float]:
    """Return the smallest budget whose whole schedule ends at or below stock's loss, or else the largest."""
    stock_loss = compute_mean_loss(base, STOCK_STEPS, reuse=1, noise_samples=1)
    for step_count in STEP_BUDGETS:
        loss = compute_mean_loss(base, step_count, RECIPE.reuse, RECIPE.noise_samples)
        if loss <= stock_loss:
            break
    return {"stock loss": stock_loss, "loss": loss, "steps": step_count, "encoded batches": step_count / RECIPE.reuse}


def evaluate_reuse(base: str, reuse: int, seed: int) -> Episodes:
    """Evaluate a fit on the shared run's demos that differs from it in `reuse` alone."""
    if reuse == 1:
        agent = load_default_run("shared", seed, base)
    else:
        config = {"executor": {"reuse": reuse}}
        agent = load_or_fit(base, record_dataset("shared"), f"reuse {reuse} seed {seed}", seed=seed, config=config)
    episodes = []
    for task in SHARED_TASKS:
        episodes += run_each_mode(agent, task, EPISODES_PER_MODE, seed)
    return episodes


def build_closed_loop_cells(base: str) -> list[Any]:
    without_reuse = collect_over_seeds(evaluate_reuse, base, 1)
    with_reuse = collect_over_seeds(evaluate_reuse, base, RECIPE.reuse)
    difference = compute_success_difference(with_reuse, without_reuse)
    return [len(with_reuse), compute_follow_rate(without_reuse), compute_follow_rate(with_reuse), difference]
