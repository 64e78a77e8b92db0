"""*When to Plan* (arXiv:2607.16421) on its five envs, for docs/results.md.

With `--env`, `--seeds` or `--json` it prints the main comparison alone, and leaves that page unchanged.
"""

import json
import os
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.stats import ttest_1samp

from common.cache import load_or_compute
from common.tables import publish_section
from common.when_to_plan import DEFAULT_CONDITIONS, Metrics, measure_joint_training, measure_strategies
from gpl.report.markdown import format_markdown_table
from gpl.utils.logs import set_log_level
from gpl_tasks import WHEN_TO_PLAN_ENVS

SEED_COUNT = 5
ABLATION_SEED_COUNT = 3
ABLATION_ENVS = ("box-push", "fetch")
SWEEP_ENVS = ("door-key", "maze")
JOINT_TRAINING_ENVS = ("box-push", "door-key", "maze")
MASKED_INPUTS = ("uncertainty", "distance", "last option", "history")
SWEEPS = {"share": (0.25, 0.5, 1.0), "alpha": (0.1, 0.5, 2.0), "noise": (0.0, 0.1, 0.3)}
PAPER_RESULTS = {"uncertainty": "Much worse in both", "history": "4.5× and 1.7× the cost"}

type SeedResults = Sequence[dict[str, Metrics]]  # for each seed, each strategy's metrics


def load_condition(env: str, seed: int, key: str = "without", value: Any = None) -> dict[str, Any]:
    """Return the cached result of `measure_strategies`. Every default value shares one result."""
    if value == DEFAULT_CONDITIONS[key]:
        return load_or_compute(measure_strategies, env, seed)
    return load_or_compute(measure_strategies, env, seed, key, value)


def run_conditions(env: str, seed: int, is_full_study: bool) -> None:
    """Measure every condition of one env and seed in one process, which then plans each state only once."""
    torch.set_num_threads(1)
    set_log_level("WARNING")
    load_condition(env, seed)
    if not is_full_study or seed >= ABLATION_SEED_COUNT:
        return
    if env in ABLATION_ENVS:
        for name in MASKED_INPUTS:
            load_condition(env, seed, "without", name)
    if env in SWEEP_ENVS:
        for key, values in SWEEPS.items():
            for value in values:
                load_condition(env, seed, key, value)
    if env in JOINT_TRAINING_ENVS:
        load_or_compute(measure_joint_training, env, seed)


def load_seeds(env: str, seed_count: int, *condition: Any, task_set: str = "trained") -> SeedResults:
    return [load_condition(env, seed, *condition)[task_set] for seed in range(seed_count)]


def get_metric(results: SeedResults, strategy: str = "meta", metric: str = "return") -> list[float]:
    return [result[strategy][metric] for result in results]


def format_mean(values: Sequence[float], number_format: str = ".1f") -> str:
    """Return the mean with the half width of Student's 95% interval."""
    mean = fmean(values)
    half_width = mean - ttest_1samp(values, 0).confidence_interval().low
    return f"{mean:{number_format}} ± {half_width:.1f}"


def format_lead(results: SeedResults, baseline_returns: Sequence[float] | None = None) -> str:
    """Return the meta-policy's paired lead over a baseline, which by default is the best fixed strategy."""
    if baseline_returns is None:
        fixed_returns = [get_metric(results, strategy) for strategy in results[0] if strategy != "meta"]
        baseline_returns = max(fixed_returns, key=fmean)
    return format_mean(np.subtract(get_metric(results), baseline_returns).tolist(), "+.1f")


def format_percentage(results: SeedResults, metric: str, strategy: str = "meta") -> str:
    return f"{fmean(get_metric(results, strategy, metric)):.0%}"


def format_return_table() -> str:
    rows = []
    for env in WHEN_TO_PLAN_ENVS:
        results = load_seeds(env, SEED_COUNT)
        returns = [format_mean(get_metric(results, strategy)) for strategy in results[0]]
        rows.append([f"`{env}`", *returns, format_lead(results)])
    return format_markdown_table(
        ["Return", *(f"`{strategy}`" for strategy in results[0]), "Lead over the best fixed"], rows
    )


def format_control_table() -> str:
    step_cost = 1 + DEFAULT_CONDITIONS["alpha"]
    rows = []
    for env in WHEN_TO_PLAN_ENVS:
        results = load_seeds(env, SEED_COUNT)
        unseen_results = load_seeds(env, SEED_COUNT, task_set="unseen")
        exact_returns = [-step_cost * steps for steps in get_metric(results, "plan-20", "steps")]
        percentages = [format_percentage(results, metric) for metric in ("reactive", "success")]
        rows.append([f"`{env}`", *percentages, format_lead(unseen_results), format_lead(results, exact_returns)])
    return format_markdown_table(
        ["`meta`", "Reactive", "Success", "Lead with unseen tasks", "Lead over an exact planner"], rows
    )


def format_ablation_table() -> str:
    rows = []
    for name in MASKED_INPUTS:
        cells = []
        for env in ABLATION_ENVS:
            results = load_seeds(env, ABLATION_SEED_COUNT, "without", name)
            unmasked_returns = get_metric(load_seeds(env, ABLATION_SEED_COUNT))
            cost_ratio = fmean(get_metric(results)) / fmean(unmasked_returns)
            cells.append(f"{format_lead(results, unmasked_returns)} ({cost_ratio:.2f}×)")
        rows.append([name.capitalize(), *cells, PAPER_RESULTS.get(name, "Less critical")])
    return format_markdown_table(["Change in return without", *(f"`{env}`" for env in ABLATION_ENVS), "Paper"], rows)


def format_sweep_table() -> str:
    header = ["Sweep"]
    for env in SWEEP_ENVS:
        header += [f"`{env}`: reactive", "Longest plans", "Lead"]
    rows = []
    for key, values in SWEEPS.items():
        for value in values:
            row = [f"{key} {value:g}"]
            for env in SWEEP_ENVS:
                results = load_seeds(env, ABLATION_SEED_COUNT, key, value)
                row += [format_percentage(results, metric) for metric in ("reactive", "long plans")]
                row.append(format_lead(results))
            rows.append(row)
    return format_markdown_table(header, rows)


def format_joint_training_table() -> str:
    rows = []
    for env in JOINT_TRAINING_ENVS:
        frozen = load_seeds(env, ABLATION_SEED_COUNT)
        joint = [load_or_compute(measure_joint_training, env, seed) for seed in range(ABLATION_SEED_COUNT)]
        reactive_by_seed = ", ".join(f"{fraction:.1%}" for fraction in get_metric(joint, metric="reactive"))
        success_change = " to ".join(format_percentage(results, "success", "react") for results in (frozen, joint))
        return_change = " to ".join(f"{fmean(get_metric(results)):.1f}" for results in (frozen, joint))
        rows.append(
            [f"`{env}`", format_percentage(frozen, "reactive"), reactive_by_seed, success_change, return_change]
        )
    header = ["Joint training", "Reactive without it", "With it, by seed", "Success of `react`", "Return of `meta`"]
    return format_markdown_table(header, rows)


def compute_mean_returns(env: str, seed_count: int) -> dict[str, float]:
    results = load_seeds(env, seed_count)
    return {strategy: round(fmean(get_metric(results, strategy)), 3) for strategy in results[0]}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--env", type=lambda name: name.strip().lower().replace("_", "-"), choices=WHEN_TO_PLAN_ENVS)
    parser.add_argument("--seeds", type=int, choices=range(1, 101), metavar="N", help=f"default: {SEED_COUNT}")
    parser.add_argument("--json", action="store_true", help="print each strategy's mean return, by its name")
    arguments = parser.parse_args()
    is_full_study = not (arguments.env or arguments.seeds or arguments.json)
    seed_count = arguments.seeds or SEED_COUNT
    envs = [arguments.env] if arguments.env else WHEN_TO_PLAN_ENVS

    worker_count = min(os.cpu_count() or 1, seed_count * len(envs))
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        jobs = [pool.submit(run_conditions, env, seed, is_full_study) for seed, env in product(range(seed_count), envs)]
        for job in jobs:
            job.result()

    mean_returns = {env: compute_mean_returns(env, seed_count) for env in envs}
    if is_full_study:
        main_tables = [format_return_table(), format_control_table()]
        other_tables = [format_ablation_table(), format_sweep_table(), format_joint_training_table()]
        publish_section("when_to_plan", *main_tables, *other_tables)
    elif arguments.json:
        print(json.dumps(mean_returns.get(arguments.env, mean_returns)))
    else:
        rows = [[env, *returns.values()] for env, returns in mean_returns.items()]
        print(format_markdown_table(["Return", *mean_returns[envs[0]]], rows))


if __name__ == "__main__":
    main()
