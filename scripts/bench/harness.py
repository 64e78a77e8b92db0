"""What both sides of a full-size benchmark share: the base with its random weights, the inputs, and the timers."""

import json
import logging
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from safetensors.torch import save_file

from gpl.config import FitConfig, merge_configs
from gpl.nn.rng import make_generator
from gpl.task import ACTION, STATE, TASK
from lerobot_policy_gpl.backbones.build import build_meta_device_model
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE
from lerobot_policy_gpl.fit_job import get_recipe_paths

logger = logging.getLogger("gpl.scripts")

CAMERA_KEYS = [f"observation.images.{name}" for name in ("front", "left_wrist", "right_wrist")]
IMAGE_SHAPE = (3, 224, 224)
TASK_TEXT = "pick up the red cube, then push the blue can to the left"
STATE_SIZE = 8
ACTION_SIZE = 7
NOISE = torch.randn(1, 50, 32, generator=make_generator(0))

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
BATCH_SIZE = 8 if HAS_GPU else 1
REPEAT_COUNT = 21 if HAS_GPU else 2
WARM_UP_COUNT = 3
RANDOM_VALUE_COUNT = 100_003  # a prime, so that no row of a weight repeats another


@dataclass(frozen=True)
class BenchmarkConfig:
    """What a stage is to measure. Its process gets this as JSON, and prints its results as JSON."""

    directory: str
    family: str
    dtype: str
    camera_counts: list[int]
    is_brief: bool  # whether to measure only what the headline needs

    @property
    def base(self) -> Path:
        return Path(self.directory) / "base"

    @property
    def recipe(self) -> FitConfig:
        return merge_configs(*get_recipe_paths(self.family, new_robot=False), {"precision": "base"})


def run_stages_in_subprocesses(benchmark: BenchmarkConfig, script: str, *stage_names: str) -> dict[str, Any]:
    """Run functions of a script in turn, each in its own process so that its peak memory is its own."""
    script_path = Path(__file__).with_name(f"{script}.py")
    results: dict[str, Any] = {}
    for stage_name in stage_names:
        command = [sys.executable, str(script_path), stage_name, json.dumps(asdict(benchmark))]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{script} {stage_name} exited with status {process.returncode}:\n{process.stderr[-3000:]}")
        for warning in re.findall(r".*(?:falls back|runs eagerly).*", process.stderr):
            logger.warning(warning)
        results |= json.loads(process.stdout.splitlines()[-1]) or {}
        summary = {key: value for key, value in results.items() if key != "actions"}
        logger.info(f"{benchmark.family} in {benchmark.dtype}, {script} {stage_name}: {summary}")
    return results


def run_requested_stage(*stages: Callable[[BenchmarkConfig], Any]) -> None:
    """The subprocess's side of `run_stages_in_subprocesses`."""
    stage_name, config_json = sys.argv[1:]
    stages_by_name = {stage.__name__: stage for stage in stages}
    benchmark = BenchmarkConfig(**json.loads(config_json))
    print(json.dumps(stages_by_name[stage_name](benchmark)))


def write_base(benchmark: BenchmarkConfig) -> None:
    """Save a checkpoint as LeRobot does. The tokenizer is the nano's, since PaliGemma's is gated."""
    image_features = dict.fromkeys(CAMERA_KEYS, PolicyFeature(FeatureType.VISUAL, IMAGE_SHAPE))
    config: Any = make_policy_config(
        benchmark.family,
        device="cpu",
        dtype=getattr(torch, benchmark.dtype),
        input_features=image_features | {STATE: PolicyFeature(FeatureType.STATE, (STATE_SIZE,))},
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (ACTION_SIZE,))},
        text_tokenizer_name=str(BUNDLED_BASE_PATHS[f"{benchmark.family}-nano"] / "tokenizer"),
    )
    statistics = {STATE: _make_unit_statistics(STATE_SIZE), ACTION: _make_unit_statistics(ACTION_SIZE)}
    for component in (config, *make_pre_post_processors(config, dataset_stats=statistics)):
        component.save_pretrained(benchmark.base)

    templates = build_meta_device_model(config).state_dict(prefix="model.")
    prefix = "model.paligemma_with_expert."
    embedding = templates.pop(f"{prefix}paligemma.model.language_model.embed_tokens.weight")
    expert_width = len(templates["model.action_in_proj.bias"])
    templates[f"{prefix}paligemma.lm_head.weight"] = embedding
    templates[f"{prefix}gemma_expert.lm_head.weight"] = embedding[:, :expert_width]
    weights = {name: _make_random_weight(templates[name], seed) for seed, name in enumerate(templates)}
    save_file(weights, benchmark.base / WEIGHTS_FILE)


def _make_unit_statistics(size: int) -> dict[str, torch.Tensor]:
    return {"mean": torch.zeros(size), "std": torch.ones(size), "q01": -torch.ones(size), "q99": torch.ones(size)}


def _make_random_weight(template: torch.Tensor, seed: int) -> torch.Tensor:
    """Repeat a block of random values, because sampling four billion would take a minute."""
    element_count = template.numel()
    block = 0.02 * torch.randn(min(element_count, RANDOM_VALUE_COUNT), generator=make_generator(seed))
    values = block.to(template.dtype).repeat(math.ceil(element_count / len(block)))
    return values[:element_count].view(template.shape)


def make_float_observation(camera_count: int) -> dict[str, Any]:
    """Return an observation as a LeRobot dataset gives it: float images with their channels first."""
    rng = np.random.default_rng(0)
    state = rng.uniform(-1, 1, STATE_SIZE).astype(np.float32)
    images = {key: rng.random(IMAGE_SHAPE, np.float32) for key in CAMERA_KEYS[:camera_count]}
    return {STATE: state, TASK: TASK_TEXT} | images


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the wall seconds of one call, including its GPU kernels, and its result."""
    started_at = time.perf_counter()
    result = function()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started_at, result


def measure_seconds(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    """Return the lower median. On a GPU, untimed calls come first, which compile and capture."""
    for _ in range(WARM_UP_COUNT if HAS_GPU else 0):
        function()
    return median_low(time_call(function)[0] for _ in range(repeat_count))


def measure_latency(function: Callable[[], object], repeat_count: int) -> dict[str, float]:
    """Return the median and the 99th percentile of the wall time in milliseconds, after untimed calls."""
    for _ in range(WARM_UP_COUNT):
        time_call(function)
    durations = [1000 * time_call(function)[0] for _ in range(repeat_count)]
    return {"median": float(np.median(durations)), "p99": float(np.percentile(durations, 99))}


def measure_cost(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> dict[str, float]:
    """Return the seconds of a call, and the peak memory in GB."""
    _reset_peak_memory()
    return {"seconds": measure_seconds(function, repeat_count), "peak": _get_peak_gigabytes()}


def measure_loading[T](load: Callable[[], T], benchmark: BenchmarkConfig) -> tuple[dict[str, float], T]:
    """Return the cost and the result of `load`. The weights are read first, so that they are in the page cache."""
    with (benchmark.base / WEIGHTS_FILE).open("rb") as file:
        while file.read(2**24):
            pass
    _reset_peak_memory()
    seconds, result = time_call(load)
    return {"seconds": seconds, "peak": _get_peak_gigabytes()}, result


def _reset_peak_memory() -> None:
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _get_peak_gigabytes() -> float:
    """Return the GPU's peak, or the whole process's, with Python and its libraries."""
    if HAS_GPU:
        return torch.cuda.max_memory_allocated() / 1e9
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9


def update_weights(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    run_requested_stage(write_base)
