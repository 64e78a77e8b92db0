"""Benchmark full-size π0.5 with random weights against stock LeRobot, on one CUDA GPU and with no network.

Each stage is a process of its own, and its result is saved as soon as it ends. It needs 48 GB on the GPU and 16 GB of
temporary disk.
"""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "reproduce"))

import torch
from harness import BATCH_SIZE, HAS_GPU, BenchmarkConfig, run_stages_in_subprocesses
from headline import compute_action_difference

from common.tables import RESULTS_PAGE, publish_section
from gpl.report.markdown import format_markdown_table
from gpl.utils.files import write_atomically

PAGE = RESULTS_PAGE.with_name("performance.md")
DEFAULT_OUTPUT_PATH = Path("outputs/gpu-benchmark.json")
# The script and the function of each stage. The cold start comes first, while the compiler's cache is empty.
STAGES = {
    "cold start": ("gpu_inference", "measure_cold_start"),
    "inference": ("gpu_inference", "measure_inference"),
    "stock": ("lerobot_policy", "measure_gpu_latency"),
    "fit": ("gpu_training", "measure_fit"),
}
LATENCY_LABELS = {
    "plan held": "A chunk of 10 steps, with the plan held",
    "steered draw": "The same with a steered draw",
    "2 steps": "A chunk of 2 steps",
    "3 cameras": "Three cameras and 192 prompt tokens",
    "large images": "Images of 480×640",
    "guidance 2": "Guidance 2",
    "batch": "A batch of 16",
    "draw alone": "The draw alone",
}

type Results = dict[str, Any]


def run_stages(stage_names: Sequence[str], output_path: Path, resume: bool) -> Results:
    """Run the stages in order, and save the results to `output_path` after each.

    Args:
        stage_names: Keys of `STAGES`.
        output_path: A JSON file.
        resume: Whether to keep the stages that the file already holds.
    """
    results = json.loads(output_path.read_bytes()) if resume and output_path.exists() else {}
    hardware = f"One {torch.cuda.get_device_name()}, with torch {version('torch')} and LeRobot {version('lerobot')}."
    if results.setdefault("hardware", hardware) != hardware:
        sys.exit(f"{output_path} was measured on other hardware or versions: {results['hardware']}")
    pending_names = [name for name in stage_names if name not in results]
    if not pending_names:
        return results

    with TemporaryDirectory() as directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{directory}/inductor"
        os.environ["TRITON_CACHE_DIR"] = f"{directory}/triton"
        benchmark = BenchmarkConfig(directory, "pi05", "bfloat16", [2], is_brief=True)
        write_inputs(benchmark, needs_demos="fit" in pending_names)
        for name in pending_names:
            results[name] = run_stages_in_subprocesses(benchmark, *STAGES[name])
            write_atomically(output_path, json.dumps(results, indent=1).encode())
    return results


def write_inputs(benchmark: BenchmarkConfig, needs_demos: bool) -> None:
    with ThreadPoolExecutor(1) as pool:
        demos = (
            pool.submit(run_stages_in_subprocesses, benchmark, "gpu_training", "write_demos") if needs_demos else None
        )
        run_stages_in_subprocesses(benchmark, "harness", "write_base")
        run_stages_in_subprocesses(benchmark, "gpl_policy", "write_run")
        if demos is not None:
            demos.result()


def compute_fit_rates(fit: Results) -> dict[str, float]:
    """Return the executor's samples per second, over several spans of the fit."""
    seconds = fit["seconds"]
    return {
        "steady": BATCH_SIZE / fit["step seconds"],
        "with decoding": fit["samples"] / (seconds["video decoding"] + seconds["executor"]),
        "whole": fit["samples"] / sum(seconds.values()),
    }


def format_latency_table(results: Results) -> str:
    """Raises `SystemExit` unless GPL, with its plan masked, gave stock's actions."""
    inference, stock = results["inference"], results["stock"]
    difference = compute_action_difference(inference["actions"], stock["actions"], "bfloat16")
    latencies = {"Stock LeRobot's chunk of 10 steps": stock["chunk"]}
    latencies |= {label: inference["latencies"][name] for name, label in LATENCY_LABELS.items()}
    rows = [[label, f"{latency['median']:.1f}", f"{latency['p99']:.1f}"] for label, latency in latencies.items()]
    note = f"With the plan masked, the actions differ from stock's by {difference:.1e} of their norm."
    return f"{format_markdown_table(['Milliseconds', 'Median', '99th percentile'], rows)}\n\n{note}"


def format_start_table(results: Results) -> str:
    starts = {"Cold compile cache": results["cold start"], "Warm compile cache": results["inference"]}
    rows = [[label, *(f"{seconds:.1f}" for seconds in start["seconds"].values())] for label, start in starts.items()]
    return format_markdown_table(["Seconds from the process's start", "Imported", "Loaded", "First chunk"], rows)


def format_fit_tables(results: Results) -> str:
    fit = results["fit"]
    stock_rate = 1000 * BATCH_SIZE / results["stock"]["step"]["median"]
    labels = {
        "steady": "GPL's steps, with their encoding and JPEG decoding",
        "with decoding": "With the compilation and the decoding of the videos",
        "whole": "Over the whole `gpl fit`, plan head included",
    }
    rows = [["Stock LeRobot's LoRA step, on a batch in memory", f"{stock_rate:.0f}", ""]]
    for name, rate in compute_fit_rates(fit).items():
        rows.append([labels[name], f"{rate:.0f}", f"**{rate / stock_rate:.1f}×**"])
    phases = ", ".join(f"{name} {seconds:.0f}" for name, seconds in fit["seconds"].items())
    note = f"The fit reserved {fit['reserved GB']:.1f} GB. Its seconds: {phases}."
    return f"{format_markdown_table(['Fine-tuning at batch 8', 'Samples a second', 'Over stock'], rows)}\n\n{note}"


def format_tables(results: Results) -> list[str]:
    """Return the Markdown for every table whose stages have been measured."""
    formatters = {
        format_latency_table: {"inference", "stock"},
        format_start_table: {"cold start", "inference"},
        format_fit_tables: {"fit", "stock"},
    }
    tables = [formatter(results) for formatter, stages in formatters.items() if stages <= results.keys()]
    return [results["hardware"], *tables]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEFAULT_OUTPUT_PATH, help="default: %(default)s")
    parser.add_argument("--resume", action="store_true", help="keep the stages that --out already holds")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these stages")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables in docs/performance.md")
    arguments = parser.parse_args()
    if not HAS_GPU:
        sys.exit("This needs a CUDA GPU, and PyTorch finds none.")
    stage_results = run_stages(arguments.stage or list(STAGES), arguments.out, arguments.resume)
    if arguments.publish:
        publish_section("gpu", *format_tables(stage_results), page=PAGE)
    else:
        print("\n\n".join(format_tables(stage_results)))
