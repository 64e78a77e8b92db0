"""GPL's side of the full-size benchmark. The run is untrained, with a 54-dimensional plan and two modes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import (
    ACTION_SIZE,
    BATCH_SIZE,
    CAMERA_KEYS,
    DEVICE,
    NOISE,
    STATE_SIZE,
    TASK_TEXT,
    BenchmarkConfig,
    make_float_observation,
    measure_cost,
    measure_loading,
    measure_seconds,
    run_requested_stage,
    update_weights,
)

from gpl.backbone import Backbone, EncodedObservations, Prefix
from gpl.config import FitConfig
from gpl.data.robot import RobotInterface
from gpl.inference.agent import Agent
from gpl.models.executor import Executor
from gpl.models.planner import Planner
from gpl.nn.normalization import Normalizer
from gpl.nn.rng import make_generator
from gpl.plans.space import PlanSpace
from gpl.runs.manifest import FitSpec
from gpl.runs.run import Run
from lerobot_policy_gpl.api.load import load
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint

PLAN_SIZE = 54
MODE_NAMES = ("a", "b")
OUTCOME_COUNT = 200
SHORT_CALL_REPEAT_COUNT = 20
RANDOM_ROWS = np.random.default_rng(0).uniform(-1, 1, (100, PLAN_SIZE)).astype(np.float32)


def build_interface(backbone: Backbone, camera_count: int) -> RobotInterface:
    states = RANDOM_ROWS[:, :STATE_SIZE]
    actions = RANDOM_ROWS[:, :ACTION_SIZE]
    return RobotInterface.from_demos(backbone.spec, CAMERA_KEYS[:camera_count], {}, states, actions)


def build_planner(backbone: Backbone, camera_count: int) -> Planner:
    space = PlanSpace(
        about="",
        names=tuple(map(str, range(PLAN_SIZE))),
        scale=Normalizer.from_values(RANDOM_ROWS),
        varying=tuple(range(PLAN_SIZE)),
        modes=MODE_NAMES,
        tasks=(TASK_TEXT,),
    )
    planner = Planner(FitConfig().head, space, backbone, build_interface(backbone, camera_count))
    planner.prior.fit_frequencies(np.zeros(len(MODE_NAMES), int), np.arange(len(MODE_NAMES)))
    return planner.to(backbone.device).requires_grad_(False)


def write_run(benchmark: BenchmarkConfig) -> None:
    backbone = Checkpoint(benchmark.base).load_backbone(DEVICE)
    executor = Executor(backbone, benchmark.recipe.executor, PLAN_SIZE, STATE_SIZE)
    fit_spec = FitSpec(base=backbone.identity, demos_sha256="", config=benchmark.recipe)
    directory = Path(benchmark.directory) / "run"
    Run.from_fit(directory, fit_spec, build_interface(backbone, 2), build_planner(backbone, 2), executor, {})


def measure_training(benchmark: BenchmarkConfig) -> dict[str, Any]:
    backbone = Checkpoint(benchmark.base).load_backbone(DEVICE)
    config = benchmark.recipe.executor
    executor = Executor(backbone, config, PLAN_SIZE, STATE_SIZE)
    optimizer = torch.optim.AdamW(executor.weights.values(), config.learning_rate, fused=True)

    def encode_batch(camera_count: int) -> Prefix:
        observations = [make_float_observation(camera_count)] * BATCH_SIZE
        return backbone.encode(build_interface(backbone, camera_count).read_observations(observations))

    def train_on_prefix(prefix: Prefix) -> None:
        row_count = len(prefix.cache)
        states = torch.ones(row_count, STATE_SIZE)
        plans = torch.ones(row_count, PLAN_SIZE)
        actions = torch.ones(row_count, backbone.spec.chunk, ACTION_SIZE)
        valid_mask = torch.ones(row_count, backbone.spec.chunk, dtype=torch.bool)
        batch = executor.make_batch(states, plans, actions, valid_mask, make_generator(0))
        update_weights(executor.compute_frame_losses(prefix, batch).sum() / valid_mask.sum(), optimizer)

    def take_step(camera_count: int) -> None:
        train_on_prefix(encode_batch(camera_count))

    results: dict[str, Any] = {
        "step": {count: measure_cost(partial(take_step, count)) for count in benchmark.camera_counts}
    }
    if not benchmark.is_brief:
        results["encoding"] = measure_seconds(partial(encode_batch, 2))
        prefix = Prefix.from_frames(encode_batch(2).split_frames()[:1] * config.batch)
        results["reused step"] = measure_seconds(partial(train_on_prefix, prefix), 3)
    return results


@torch.no_grad()
def predict_masked_actions(agent: Agent) -> list[list[float]]:
    """Return the chunk from `NOISE` with the plan masked, on the agent's own execution path."""
    batch = agent.interface.read_observations([make_float_observation(2)], agent.backbone.device)
    sampler = agent.variant(guidance=0).make_chunk_sampler()
    chunks = sampler.sample_chunks(agent.backbone.encode(batch), batch.state, NOISE[None], torch.zeros(1, PLAN_SIZE))
    return chunks[0, 0, :, :ACTION_SIZE].tolist()


def measure_steered_chunk(agent: Agent, camera_count: int, guidance: float) -> float:
    """Return the seconds of an episode's first chunk, which includes sampling a plan."""
    run = replace(agent.fitted, planner=build_planner(agent.backbone, camera_count))
    interface = build_interface(agent.backbone, camera_count)
    steered_agent = Agent(agent.backbone, interface, run).variant("a", guidance=guidance)

    def predict_chunk() -> None:
        steered_agent.predict_chunks([make_float_observation(camera_count)], [steered_agent.episode(0)])

    return measure_seconds(predict_chunk)


def select_plan(agent: Agent, encoded: EncodedObservations) -> None:
    """Sample plans for a new episode and select one, on an observation that is already encoded."""
    update = agent.episode(0).state.begin_update(agent.request)
    update.task = TASK_TEXT
    agent.engine.make_plan_sampler().stage_sampled_plans(encoded.prefix.context, encoded.state, [update], [False])


@torch.no_grad()
def measure_parts(agent: Agent, outcome_path: Path) -> dict[str, dict[str, float]]:
    """Return the seconds of each part of a pass, and of planning under a request and under outcomes."""
    observation = make_float_observation(2)
    engine = agent.engine
    states = [agent.episode(0).state]
    encoded = engine.encode_observations([observation], states)
    plans, _ = engine.stack_plans(states)
    sample_chunk = partial(agent.make_chunk_sampler().sample_chunks, encoded.prefix, encoded.state, NOISE[None], plans)

    def measure_planning(planning_agent: Agent) -> float:
        return measure_seconds(partial(select_plan, planning_agent, encoded), SHORT_CALL_REPEAT_COUNT)

    parts = {
        "prefix": measure_seconds(partial(agent.backbone.encode, agent.interface.read_observations([observation]))),
        "denoising": measure_seconds(sample_chunk),
        "monitor": measure_seconds(partial(engine.compute_signals, encoded, states), SHORT_CALL_REPEAT_COUNT),
        "redraw": measure_planning(agent),
    }
    scene = agent.fitted.planner.summary.compress_features(encoded.prefix.context)[0].cpu().numpy()
    with agent.adapting(outcome_path) as store:
        for index in range(OUTCOME_COUNT):
            plan_id = store.add_plan(TASK_TEXT, MODE_NAMES[index % 2], RANDOM_ROWS[0].tolist(), scene)
            store.report(plan_id, index % 3 > 0)
        planning = {"steering": measure_planning(agent.variant("a")), "scoring": measure_planning(agent)}
    return {"parts": parts, "planning": planning}


def measure_inference(benchmark: BenchmarkConfig) -> dict[str, Any]:
    directory = Path(benchmark.directory)
    loading_cost, agent = measure_loading(partial(load, directory / "run", device=DEVICE), benchmark)
    backbone: Any = agent.backbone
    loading_cost["weights"] = sum(weight.nbytes for weight in backbone.model.parameters()) / 1e9
    results = {
        "load": loading_cost,
        "actions": predict_masked_actions(agent),
        "chunk": {count: measure_steered_chunk(agent, count, guidance=1) for count in benchmark.camera_counts},
    }
    if benchmark.is_brief:
        return results
    results["guided chunk"] = {
        count: measure_steered_chunk(agent, count, guidance=2) for count in benchmark.camera_counts
    }
    return results | measure_parts(agent, directory / "outcomes.db")


if __name__ == "__main__":
    run_requested_stage(write_run, measure_training, measure_inference)
