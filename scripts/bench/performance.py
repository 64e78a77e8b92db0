"""Measure everything in docs/performance.md on this machine's fastest device, and rewrite its tables for that device.

On two CPU cores it takes about an hour and a half. With `--resume`, existing timings are kept.
"""

import json
import platform
import re
import sys
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "reproduce"))

import gpu
import torch
from commands import measure_wall_times
from harness import BATCH_SIZE, DEVICE, HAS_GPU
from headline import find_fastest_dtype, measure_both_policies
from passes import compare_at_equal_success
from reuse import RECIPE, STOCK_STEPS, build_closed_loop_cells, find_matching_budget

from common.cache import get_result_path, load_or_compute
from common.tables import RESULTS_PAGE, format_columns, publish_section
from gpl.config import FitConfig
from gpl.replanning.options import LATENCY_PATH
from gpl.report.markdown import format_markdown_table

PAGE = RESULTS_PAGE.with_name("performance.md")
FAMILY_LABELS = {"pi0": "π0", "pi05": "π0.5"}
CAMERA_COUNTS = (1, 2, 3)
INPUT_SCALES = (1, 10)

type Timings = dict[str, Any]  # a result of `measure_both_policies`


def measure_family(family: str, dtype: str) -> Timings:
    return measure_both_policies(family, dtype, CAMERA_COUNTS, is_brief=False)


def describe_hardware(dtype: str) -> str:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    device = f"{torch.get_num_threads()} cores of an {processors[0]}"
    return f"On {device}, in {dtype}, with torch {version('torch')} and LeRobot {version('lerobot')}."


def format_duration(seconds: float) -> str:
    if seconds < 0.2:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"


def format_speedup(seconds: float, stock_seconds: float) -> str:
    return f"{format_duration(seconds)} (**{stock_seconds / seconds:.2f}×**)"


def format_camera_table(timings: dict[str, Timings]) -> str:
    rows = []
    for family, family_timings in timings.items():
        gpl = family_timings["gpl"]
        stock = family_timings["stock"]
        for count in map(str, CAMERA_COUNTS):
            stock_chunk = stock["chunk"][count]
            step = gpl["step"][count]
            stock_step = stock["step"][count]
            row = [
                FAMILY_LABELS[family],
                count,
                format_duration(stock_chunk),
                format_speedup(gpl["chunk"][count], stock_chunk),
                format_speedup(gpl["guided chunk"][count], stock_chunk),
                format_duration(stock_step["seconds"]),
                format_speedup(step["seconds"], stock_step["seconds"]),
                f"{step['peak']:.1f} of {stock_step['peak']:.1f} GB ({step['peak'] / stock_step['peak']:.0%})",
            ]
            rows.append(row)
    header = ["", "Cameras", "Stock chunk", "GPL", "With guidance 2", f"Stock step, batch {BATCH_SIZE}", "GPL"]
    return format_markdown_table([*header, "Step's memory"], rows)


def build_detail_column(timings: Timings) -> dict[str, str]:
    gpl = timings["gpl"]
    stock = timings["stock"]
    planning_seconds = sum(gpl["planning"].values())
    planning_fraction = planning_seconds / gpl["chunk"]["2"]
    pass_durations = [format_duration(gpl["parts"][part]) for part in ("prefix", "denoising")]
    checkpointed = stock["checkpointed step"]
    checkpointed_duration = format_duration(checkpointed["seconds"])
    load = gpl["load"]
    return {
        "Difference from stock's actions with the plan masked, over their norm": f"{timings['difference']:.1e}",
        "Sampling, steering and scoring": f"{format_duration(planning_seconds)}, {planning_fraction:.1%} of a chunk",
        "The VLM's pass, and denoising": " and ".join(pass_durations),
        f"A training step on {RECIPE.batch} frames that are already encoded": format_duration(gpl["reused step"]),
        "Stock's step with gradient checkpointing": f"{checkpointed_duration}, in {checkpointed['peak']:.1f} GB",
        "Loading: stock": format_duration(stock["load"]["seconds"]),
        "Loading: GPL": format_speedup(load["seconds"], stock["load"]["seconds"]),
        "Peak memory while loading: stock, and GPL": f"{stock['load']['peak']:.1f} and {load['peak']:.1f} GB",
        "GPL's peak over the size of its weights": f"{load['peak'] / load['weights']:.2f}×",
    }


def build_convergence_row(family: str, timings: Timings) -> list[str]:
    """Price the nano's step counts at the full-size step times."""
    budget = find_matching_budget(f"{family}-nano")
    gpl = timings["gpl"]
    batch_ratio = RECIPE.batch / BATCH_SIZE  # of the recipe's batch to the timed one
    stock_seconds = STOCK_STEPS * batch_ratio * timings["stock"]["step"]["2"]["seconds"]
    executor_seconds = budget["steps"] * gpl["reused step"] + budget["encoded batches"] * batch_ratio * gpl["encoding"]
    head_seconds = FitConfig().head.frames / BATCH_SIZE * gpl["encoding"]
    row = [
        FAMILY_LABELS[family],
        f"{budget['stock loss']:.4f} in {STOCK_STEPS:,} steps",
        f"{budget['loss']:.4f} in {budget['steps']:,} steps, on {budget['encoded batches']:.0f} encoded batches",
    ]
    if budget["loss"] > budget["stock loss"]:
        return [*row, "**Not reached**", ""]
    total_seconds = executor_seconds + head_seconds
    return [*row, f"**{stock_seconds / executor_seconds:.1f}×**", f"{stock_seconds / total_seconds:.1f}×"]


def build_episode_row(family: str, timings: Timings, shift: str | None) -> list[str]:
    comparison = compare_at_equal_success(f"{family}-nano", shift)
    passes = comparison["passes"]
    pass_seconds = timings["gpl"]["chunk"]["2"] + timings["gpl"]["parts"]["monitor"]  # as if every pass resampled
    compute_ratio = passes["gpl"] * pass_seconds / (passes["stock"] * timings["stock"]["chunk"]["2"])
    cells = {name: f"{comparison['success'][name]} with {passes[name]:.1f}" for name in passes}
    stock_cell = f"`--execute {comparison['execute']}`: {cells['stock']}"
    return [FAMILY_LABELS[family], shift or "calm", cells["gpl"], stock_cell, f"**{compute_ratio:.0%}**"]


def format_command_table() -> str:
    small, large = (load_or_compute(measure_wall_times, scale) for scale in INPUT_SCALES)
    rows = []
    for label, seconds in small.items():
        rows.append([label, format_duration(seconds), format_duration(large[label]) if label in large else ""])
    return format_markdown_table(["`gpl`", "Time", "Ten times as many"], rows)


def format_cpu_tables(timings: dict[str, Timings]) -> list[str]:
    detail_columns = {FAMILY_LABELS[family]: build_detail_column(timings[family]) for family in timings}
    convergence_header = [
        "Held-out loss",
        "Stock, on nano",
        "GPL, on nano",
        "Faster at full size",
        "With the plan head's frames",
    ]
    convergence_rows = [build_convergence_row(family, timings[family]) for family in timings]
    episode_header = ["An episode", "Scenes", "GPL: success, passes", "Stock at its best", "Compute at full size"]
    episode_rows = [
        build_episode_row(family, timings[family], shift) for family in timings for shift in (None, "disturbed")
    ]
    reuse_header = ["Followed and succeeded", "Episodes", "No reuse", f"`reuse: {RECIPE.reuse}`", "Change"]
    return [
        format_camera_table(timings),
        format_columns("With two cameras", detail_columns),
        format_markdown_table(convergence_header, convergence_rows),
        format_markdown_table(episode_header, episode_rows),
        format_markdown_table(reuse_header, [["`pi0-nano`", *build_closed_loop_cells("pi0-nano")]]),
        format_command_table(),
    ]


def build_gpu_convergence_row(family: str, results: gpu.Results) -> list[str]:
    """Price the nano's step counts at the GPU's full-size π0.5 steps, encoding included."""
    budget = find_matching_budget(f"{family}-nano")
    if budget["loss"] > budget["stock loss"]:
        return [FAMILY_LABELS[family], "**Not reached**"]
    stock_seconds = STOCK_STEPS * results["stock"]["step"]["median"] / 1000
    speedup = stock_seconds / (budget["steps"] * results["fit"]["step seconds"])
    return [FAMILY_LABELS[family], f"**{speedup:.1f}×**"]


def publish_gpu_tables(resume: bool) -> None:
    results = gpu.run_stages(list(gpu.STAGES), gpu.DEFAULT_OUTPUT_PATH, resume)
    publish_section("gpu", *gpu.format_tables(results), page=PAGE)
    rows = [build_gpu_convergence_row(family, results) for family in FAMILY_LABELS]
    table = format_markdown_table(["Time to stock's held-out loss", "Faster than stock"], rows)
    publish_section("gpu-convergence", table, page=PAGE)


def publish_cpu_tables(resume: bool) -> None:
    dtype = find_fastest_dtype()
    if not resume:
        for family in FAMILY_LABELS:
            get_result_path(measure_family, family, dtype).unlink(missing_ok=True)
        for scale in INPUT_SCALES:
            get_result_path(measure_wall_times, scale).unlink(missing_ok=True)
    timings = {family: load_or_compute(measure_family, family, dtype) for family in FAMILY_LABELS}
    hardware = describe_hardware(dtype)
    publish_section(DEVICE, hardware, *format_cpu_tables(timings), page=PAGE)
    part_seconds = {name: round(seconds, 4) for name, seconds in timings["pi0"]["gpl"]["parts"].items()}
    LATENCY_PATH.write_text(json.dumps({"model": "pi0", "on": hardware, "seconds": part_seconds}, indent=2) + "\n")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the timings that were already measured")
    publish_tables = publish_gpu_tables if HAS_GPU else publish_cpu_tables
    publish_tables(parser.parse_args().resume)
