"""The GPU benchmark's training stages: a video dataset, and a whole `gpl.fit` on it with the default recipe."""

import io
import logging
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import ACTION_SIZE, CAMERA_KEYS, STATE_SIZE, TASK_TEXT, BenchmarkConfig, run_requested_stage
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.aggregate import aggregate_datasets
from scipy.ndimage import zoom

import lerobot_policy_gpl as gpl
from gpl.task import ACTION, STATE, TASK
from gpl.utils.logs import LOGGER_NAMES

EPISODE_COUNT = 50
FRAME_COUNT = 300  # of an episode
FPS = 30
HEIGHT, WIDTH = 480, 640


def write_demos(benchmark: BenchmarkConfig) -> None:
    """Write one episode of a panning random texture with LeRobot's default codec, and repeat it as a dataset."""
    random = np.random.default_rng(0)
    sizes = {STATE: STATE_SIZE, ACTION: ACTION_SIZE, "plan": 54}
    features: dict[str, Any] = {
        key: {"dtype": "float32", "shape": (size,), "names": None} for key, size in sizes.items()
    }
    video = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    root = Path(benchmark.directory) / "episode"
    features |= dict.fromkeys(CAMERA_KEYS[:2], video)
    dataset = LeRobotDataset.create("local/episode", FPS, features, root, image_writer_threads=8)
    coarse_texture = random.integers(256, size=(HEIGHT // 8, (WIDTH + FRAME_COUNT) // 8 + 1, 3), dtype=np.uint8)
    texture = zoom(coarse_texture, (8, 8, 1), order=1)
    for index in range(FRAME_COUNT):
        vectors = {key: random.uniform(-1, 1, size).astype(np.float32) for key, size in sizes.items()}
        images = dict.fromkeys(CAMERA_KEYS[:2], texture[:, index : index + WIDTH])
        dataset.add_frame(vectors | images | {TASK: TASK_TEXT})
    dataset.save_episode()
    dataset.finalize()
    output_root = Path(benchmark.directory) / "demos"
    names = ["local/episode"] * EPISODE_COUNT
    aggregate_datasets(names, "local/demos", [root] * EPISODE_COUNT, output_root, concatenate_videos=False)


class TimestampedLog(io.StringIO):
    """Records when each line of a fit's progress was printed."""

    def __init__(self) -> None:
        super().__init__()
        self.started_at = time.perf_counter()
        self.lines: list[tuple[float, str]] = []

    def write(self, text: str) -> int:
        self.lines.append((time.perf_counter() - self.started_at, text))
        print(f"{self.lines[-1][0]:.1f} {text}", end="", file=sys.stderr)
        return len(text)

    def find_time(self, prefix: str) -> float:
        return next(seconds for seconds, text in self.lines if text.startswith(prefix))

    def compute_step_seconds(self) -> float:
        """Return the time of an executor's step between the first and the last progress line that count them."""
        matches = [(seconds, re.match(r"Fitting the executor: (\d+)/", text)) for seconds, text in self.lines]
        points = [(seconds, int(match[1])) for seconds, match in matches if match]
        (first_time, first_step), (last_time, last_step) = points[0], points[-1]
        return (last_time - first_time) / (last_step - first_step)


def measure_fit(benchmark: BenchmarkConfig) -> dict[str, Any]:
    """Return the seconds of each phase of a fit, and the GB that PyTorch reserved on the GPU."""
    directory = Path(benchmark.directory)
    labels = {episode: "ab"[episode % 2] for episode in range(EPISODE_COUNT)}
    log = TimestampedLog()
    for name in LOGGER_NAMES:
        logging.getLogger(name).addHandler(logging.StreamHandler(log))
    agent = gpl.fit(benchmark.base, directory / "demos", directory / "fitted", plan="plan", labels=labels)
    log.write("Finished")
    phase_starts = {
        "checks and loading": 0.0,
        "video decoding": log.find_time("Decoding the videos"),
        "plan head's frames": log.find_time("Encoding the demos"),
        "plan head and monitor": log.find_time("Fitting the monitor"),
        "priming": log.find_time("Priming the projector"),
        "executor": log.find_time("Fitting the executor"),
        "saving": log.find_time("Held-out action loss"),
    }
    phase_ends = [*list(phase_starts.values())[1:], log.find_time("Finished")]
    config = agent.fitted.manifest.config.executor
    return {
        "seconds": {name: end - start for (name, start), end in zip(phase_starts.items(), phase_ends, strict=True)},
        "step seconds": log.compute_step_seconds(),
        "samples": config.steps * config.batch,
        "reserved GB": torch.cuda.max_memory_reserved() / 1e9,
        "log": [f"{seconds:.1f} {text.strip()}" for seconds, text in log.lines],
    }


if __name__ == "__main__":
    run_requested_stage(write_demos, measure_fit)
