"""The number of denoising steps: the setting, and a run's default."""

import json

import numpy as np
import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.config import ExecutorConfig
from gpl.models.executor import Executor
from gpl.nn.rng import make_generator
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.fit_job import FitJob
from support.agents import predict_first_chunk
from support.constants import QUICK_FIT_CONFIG


def count_expert_calls(agent, observation, guide=None):
    calls = []
    output_layer = agent.backbone.model.action_out_proj
    with output_layer.register_forward_hook(lambda *_: calls.append(None)):
        agent.predict_chunks([observation], [agent.episode(0)], guide=guide)
    return len(calls)


def test_run_that_passes_the_check_uses_two_steps_only_under_default_settings(agent, make_observation):
    observation = make_observation()
    metrics = agent.run.manifest.metrics
    assert 0 < metrics["energy_score_few_steps"] <= 1.25 * metrics["energy_score"]
    assert count_expert_calls(agent, observation) == 2
    assert count_expert_calls(agent.variant(denoising_steps=7), observation) == 7
    assert count_expert_calls(agent.variant(guidance=0), observation) == 10
    assert count_expert_calls(agent, observation, guide=lambda velocity: velocity) == 10


@pytest.mark.parametrize("base", ["pi0-nano", "pi05-nano"])
def test_stock_base_converges_as_the_step_count_increases(base, make_observation):
    agent = gpl.load(base)
    observation = make_observation()
    chunks = {}
    for step_count in (1, 30, 100):
        chunks[step_count] = predict_first_chunk(agent.variant(denoising_steps=step_count), observation)
    coarse_error = np.linalg.norm(chunks[1] - chunks[100])
    fine_error = np.linalg.norm(chunks[30] - chunks[100])
    assert count_expert_calls(agent, observation) == 10
    assert 0 < fine_error < coarse_error / 3


@pytest.mark.parametrize(
    ("base", "few_step_score", "expected"),
    [
        ("pi0-nano", 1.1, 2),
        ("pi0-nano", 1.5, None),
        ("pi0-nano", float("nan"), None),
        ("pi05-nano", 1.1, None),
    ],
)
def test_two_steps_require_a_passed_check_and_a_validated_base(base, few_step_score, expected, tiny_dataset):
    job = FitJob(Checkpoint(base), tiny_dataset)
    metrics = {"energy_score": 1.0, "energy_score_few_steps": few_step_score}
    assert job.choose_denoising_steps(metrics) == expected


def test_fit_without_held_out_episodes_keeps_the_base_step_count(tiny_dataset, tmp_path):
    config = QUICK_FIT_CONFIG | {"held_out": 0}
    gpl.fit("pi0-nano", tiny_dataset, tmp_path, config=config)
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert manifest["denoising_steps"] is None


def test_few_step_fraction_of_the_flow_times_is_on_the_short_schedule():
    backbone = Checkpoint("pi0-nano").load_backbone("cpu")
    config = ExecutorConfig(few_step_fraction=0.4, noise_samples=1)
    executor = Executor(backbone, config, 1, 1)
    placeholder = torch.zeros(5000, 1)
    times = executor.make_batch(placeholder, placeholder, placeholder, placeholder, make_generator(0)).time
    is_first_step = times == 1
    is_second_step = times == 0.5
    other_times = times[~is_first_step & ~is_second_step]
    assert is_first_step.float().mean() == pytest.approx(0.2, abs=0.02)
    assert is_second_step.float().mean() == pytest.approx(0.2, abs=0.02)
    assert other_times.mean() == pytest.approx(0.6, abs=0.02)  # the mean of Beta(1.5, 1)
