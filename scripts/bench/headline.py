"""How many times faster GPL is than stock LeRobot, for a full-size π0 with two cameras in its three slots.

It runs on Linux, and needs 24 GB of memory and up to 17 GB of temporary disk. A GPU needs 48 GB.
"""

import json
import logging
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import DEVICE, HAS_GPU, BenchmarkConfig, run_stages_in_subprocesses, time_call

logger = logging.getLogger("gpl.scripts")

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # relative to the norm of the actions


def find_fastest_dtype() -> str:
    """Return the dtype in which LeRobot is fastest: bfloat16, unless the device emulates it."""
    size = 4096 if HAS_GPU else 1024

    def time_matrix_product(dtype: str) -> float:
        matrix = torch.ones(size, size, dtype=getattr(torch, dtype), device=DEVICE)
        return min(time_call(lambda: matrix @ matrix)[0] for _ in range(9))

    return min(TOLERANCES, key=time_matrix_product)


def measure_both_policies(
    family: str, dtype: str, camera_counts: Sequence[int], is_brief: bool, includes_training: bool = True
) -> dict[str, Any]:
    """Return GPL's results and stock's. It exits unless both give the same actions when GPL's plan is masked."""
    stage_names = ["measure_inference", "measure_training"] if includes_training else ["measure_inference"]
    with TemporaryDirectory() as directory:
        benchmark = BenchmarkConfig(directory, family, dtype, list(camera_counts), is_brief)
        run_stages_in_subprocesses(benchmark, "harness", "write_base")
        gpl = run_stages_in_subprocesses(benchmark, "gpl_policy", "write_run", *stage_names)
        stock = run_stages_in_subprocesses(benchmark, "lerobot_policy", *stage_names)
    difference = compute_action_difference(gpl.pop("actions"), stock.pop("actions"), dtype)
    return {"gpl": gpl, "stock": stock, "difference": difference}


def compute_action_difference(actions: Any, stock_actions: Any, dtype: str) -> float:
    """Return the difference relative to the norm of `stock_actions`, and exit if it is above the dtype's tolerance."""
    difference = float(np.linalg.norm(np.subtract(actions, stock_actions)) / np.linalg.norm(stock_actions))
    if not difference < TOLERANCES[dtype]:
        sys.exit(f"GPL's actions differ from stock's by {difference:.2g} of their norm.")
    return difference


def compute_speedups(gpl: dict[str, Any], stock: dict[str, Any]) -> dict[str, float]:
    speedups = {}
    if "step" in gpl:
        speedups["train_step"] = stock["step"]["2"]["seconds"] / gpl["step"]["2"]["seconds"]
    speedups["chunk"] = stock["chunk"]["2"] / gpl["chunk"]["2"]
    speedups["load"] = stock["load"]["seconds"] / gpl["load"]["seconds"]
    return {name: round(speedup, 2) for name, speedup in speedups.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print {train_step, chunk, load}")
    parser.add_argument("--family", choices=("pi0", "pi05"), default="pi0")
    parser.add_argument("--dtype", choices=TOLERANCES, help="default: whichever is faster on this machine")
    parser.add_argument("--no-step", action="store_true", help="skip the training step")
    arguments = parser.parse_args()
    dtype = arguments.dtype or find_fastest_dtype()
    results = measure_both_policies(
        arguments.family, dtype, [2], is_brief=True, includes_training=not arguments.no_step
    )
    logger.info(f"The actions differ by {results['difference']:.1e} of their norm. Other values are in seconds and GB.")
    speedups = compute_speedups(results["gpl"], results["stock"])
    if arguments.json:
        print(json.dumps(speedups))
    else:
        print("\n".join(f"{name}: {speedup}×" for name, speedup in speedups.items()))


if __name__ == "__main__":
    main()
