"""The time that `EpisodeRecorder` adds to a control step, with two cameras of 480 × 640 at 30 frames per second.

The loop is paced in real time. It runs a fixed computation in Python and PyTorch at each step, so that contention with
the recorder's thread is measured too. Episodes with and without recording alternate. The images pan over a texture,
with sensor noise.

python scripts/bench/recording.py
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

import lerobot_policy_gpl as gpl
from gpl.inference.agent import Agent
from gpl.task import STATE, TASK, Observation
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.dataset.recorder import EpisodeRecording

FPS = 30
HEIGHT = 480
WIDTH = 640
CAMERAS = ("observation.images.front", "observation.images.wrist")
DISTINCT_FRAME_COUNT = 30
NOISE_STD = 3


def load_two_camera_agent() -> Agent:
    """Return the stock nano with two cameras. The recorder reads its interface, and no backbone pass is run."""
    agent = gpl.load("pi0-nano", device="cpu")
    interface = agent.interface.model_copy(update={"cameras": {key: key for key in CAMERAS}})
    return Agent(agent.backbone, interface)


def make_observations(state_size: int) -> list[Observation]:
    """Return consecutive observations, which the loop repeats."""
    rng = np.random.default_rng(0)
    coarse_texture = rng.uniform(20, 235, (30, 40, 3)).astype(np.float32)
    texture = cv2.resize(coarse_texture, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    observations: list[Observation] = []
    for index in range(DISTINCT_FRAME_COUNT):
        scene = np.roll(texture, 4 * index, axis=1)
        images = {key: rng.normal(scene, NOISE_STD).clip(0, 255).astype(np.uint8) for key in CAMERAS}
        observations.append({**images, STATE: np.zeros(state_size, np.float32), TASK: "pick up a cube"})
    return observations


def time_episode(
    observations: list[Observation], action_size: int, step_count: int, recording: EpisodeRecording | None
) -> list[float]:
    """Return the duration of each control step in milliseconds."""
    durations = []
    deadline = time.perf_counter()
    for step in range(step_count):
        deadline += 1 / FPS
        start_time = time.perf_counter()
        action = torch.zeros(action_size)
        for _ in range(20):
            action = action.tanh()
        if recording is not None:
            recording.add_frame(observations[step % len(observations)], action.numpy())
        durations.append(1000 * (time.perf_counter() - start_time))
        time.sleep(max(0, deadline - time.perf_counter()))
    return durations


def measure_recording(episode_count: int, step_count: int) -> None:
    """Print the percentiles of a step's duration, the time that a commit takes and the dataset's size."""
    agent = load_two_camera_agent()
    action_size = len(agent.interface.action)
    observations = make_observations(len(agent.interface.state))
    durations: dict[str, list[float]] = {"Without recording": [], "With recording": []}
    commit_seconds = []
    with TemporaryDirectory() as directory:
        with gpl.EpisodeRecorder(directory, agent, FPS) as recorder:
            for _ in range(episode_count):
                durations["Without recording"] += time_episode(observations, action_size, step_count, None)
                recording = recorder.start_episode(agent.episode())
                durations["With recording"] += time_episode(observations, action_size, step_count, recording)
                start_time = time.perf_counter()
                recording.finish()
                recorder.flush()
                commit_seconds.append(time.perf_counter() - start_time)
        frame_count = len(LeRobotDemos(directory).get_column("frame_index"))
        byte_count = sum(path.stat().st_size for path in Path(directory).rglob("*"))

    for label, values in durations.items():
        median, high = np.percentile(values, [50, 99])
        print(f"{label}: mean {np.mean(values):.2f} ms, median {median:.2f} ms, 99th percentile {high:.2f} ms")
    print(f"From an episode's end to its commit: at most {max(commit_seconds):.2f} s")
    print(f"{frame_count} of {episode_count * step_count} frames, {byte_count / frame_count / 1000:.0f} kB each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    measure_recording(options.episodes, options.steps)
