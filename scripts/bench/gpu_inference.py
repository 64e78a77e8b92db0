"""The GPU benchmark's inference stages: start-up time and chunk latency, through the Python agent."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from gpl_policy import build_interface, build_planner, predict_masked_actions, select_plan
from harness import CAMERA_KEYS, STATE_SIZE, TASK_TEXT, BenchmarkConfig, measure_latency, run_requested_stage

import lerobot_policy_gpl as gpl
from gpl.inference.agent import Agent
from gpl.task import STATE, TASK

REPEAT_COUNT = 300
LONG_PROMPT_TOKENS = 192
SERVER_BATCH_SIZE = 16


def make_observation(camera_count: int, task: str = TASK_TEXT, size: tuple[int, int] = (224, 224)) -> dict[str, Any]:
    """Return an observation as a robot's client sends it: uint8 images, with their channels last."""
    random = np.random.default_rng(0)
    images = {slot: random.integers(256, size=(*size, 3), dtype=np.uint8) for slot in CAMERA_KEYS[:camera_count]}
    return images | {STATE: random.uniform(-1, 1, STATE_SIZE).astype(np.float32), TASK: task}


def load_and_predict(benchmark: BenchmarkConfig) -> tuple[Agent, dict[str, float]]:
    """Return the agent, and the seconds from the start of the process to each event up to the first action."""
    started_at = psutil.Process().create_time()
    seconds = {"imported": time.time() - started_at}
    agent = gpl.load(Path(benchmark.directory) / "run", steer="a")
    seconds["loaded"] = time.time() - started_at
    agent.episode(0).act(make_observation(2))
    seconds["first chunk"] = time.time() - started_at
    return agent, seconds


def measure_chunk(agent: Agent, observation: dict[str, Any], draws_plan: bool = False) -> dict[str, float]:
    episode = agent.episode(0)

    def predict_chunk() -> None:
        if draws_plan:
            episode.refresh()
        agent.predict_chunks([observation], [episode])
        episode.advance(episode.horizon)

    return measure_latency(predict_chunk, REPEAT_COUNT)


def measure_draw(agent: Agent, observation: dict[str, Any]) -> dict[str, float]:
    """Time 16 steered draws and the selection of one, on a context that is already encoded."""
    encoded = agent.engine.encode_observations([observation], [agent.episode(0).state])
    return measure_latency(partial(select_plan, agent, encoded), REPEAT_COUNT)


def make_long_task(agent: Agent) -> str:
    """Return a task whose prompt has `LONG_PROMPT_TOKENS` tokens."""
    encoder = agent.backbone.prompt_encoder  # type: ignore[attr-defined]
    task = TASK_TEXT
    while encoder.encode_prompts([task], torch.zeros(1, STATE_SIZE))[0].shape[1] < LONG_PROMPT_TOKENS:
        task += " cube"
    return task


def measure_cold_start(benchmark: BenchmarkConfig) -> dict[str, Any]:
    return {"seconds": load_and_predict(benchmark)[1]}


def measure_inference(benchmark: BenchmarkConfig) -> dict[str, Any]:
    """Return the start-up times, each case's latency, and the execution paths that the passes took."""
    agent, seconds = load_and_predict(benchmark)
    backbone = agent.backbone
    observation = make_observation(2)
    three_camera_run = replace(agent.fitted, planner=build_planner(backbone, 3))
    three_camera_agent = Agent(backbone, build_interface(backbone, 3), three_camera_run)
    latencies = {
        "plan held": measure_chunk(agent, observation),
        "steered draw": measure_chunk(agent, observation, draws_plan=True),
        "draw alone": measure_draw(agent, observation),
        "2 steps": measure_chunk(agent.variant("a", denoising_steps=2), observation),
        "large images": measure_chunk(agent, make_observation(2, size=(480, 640))),
        "guidance 2": measure_chunk(agent.variant("a", guidance=2), observation),
        "3 cameras": measure_chunk(three_camera_agent, make_observation(3, make_long_task(agent))),
    }
    episodes = [agent.episode(seed) for seed in range(SERVER_BATCH_SIZE)]
    predict_batch = partial(agent.predict_chunks, [observation] * SERVER_BATCH_SIZE, episodes)
    latencies["batch"] = measure_latency(predict_batch, REPEAT_COUNT // 10)
    actions = predict_masked_actions(agent)
    paths = sorted({static_pass.path.name for static_pass in backbone.runner.passes.values()})
    return {"seconds": seconds, "latencies": latencies, "actions": actions, "paths": paths}


if __name__ == "__main__":
    run_requested_stage(measure_cold_start, measure_inference)
