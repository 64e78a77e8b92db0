"""The contracts of the planner's and the executor's trainers, on very short fits."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from gpl.fitting.executor_trainer import ExecutorTrainer
from gpl.fitting.planner_trainer import PlannerTrainer
from gpl.models.heads import HEADS, PlanHead
from support.training_data import load_nano_training_data

CONFIG = {
    "held_out": 0.25,
    "held_out_frames": 4,
    "head": {"steps": 3, "frames": 16, "estimator": "ridge"},
    "executor": {"steps": 2, "batch": 4, "priming_steps": 2},
}


class ConstantHead(PlanHead):
    """A plugin's head, which defines only the abstract methods."""

    def __init__(self, config, context_width, plan_size, mode_count):
        super().__init__(config, context_width, plan_size, mode_count)
        self.constant = nn.Parameter(torch.ones(plan_size))

    def compute_loss(self, inputs, plans, modes, noise):
        return (self.constant - plans).square().mean()

    def sample_plans(self, inputs, modes, noise, transform_velocity):
        return self.constant.expand_as(noise)


@pytest.fixture
def training_data(tiny_dataset):
    return load_nano_training_data(tiny_dataset, CONFIG)


def test_planner_trainer_encodes_the_frames_only_in_its_first_call(training_data):
    cache = training_data.cache
    with patch.object(cache, "encode_contexts", wraps=cache.encode_contexts) as encode_contexts:
        trainer = PlannerTrainer(training_data)
        assert trainer.keypoint_frames is None
        encode_contexts.assert_not_called()
        first_planner = trainer(training_data.config.head)
        second_planner = trainer(training_data.config.head)
        encode_contexts.assert_called_once()
    torch.testing.assert_close(second_planner.state_dict(), first_planner.state_dict(), rtol=0, atol=0)
    assert len(trainer.frames.rows) == CONFIG["head"]["frames"]
    assert set(training_data.table.starts) <= set(trainer.frames.rows)


@pytest.mark.parametrize("is_mode_conditioned", [False, True])
def test_planner_trainer_trains_any_plan_head(training_data, is_mode_conditioned, monkeypatch):
    monkeypatch.setattr(ConstantHead, "is_mode_conditioned", is_mode_conditioned)
    with patch.object(HEADS, "get", return_value=ConstantHead):
        planner = PlannerTrainer(training_data)(training_data.config.head)
    assert (planner.head.constant < 1).all()
    assert not any(parameter.requires_grad for parameter in planner.parameters())


def test_executor_trainer_builds_the_executor_only_when_called(training_data):
    with patch.object(training_data, "build_executor", wraps=training_data.build_executor) as build_executor:
        trainer = ExecutorTrainer(training_data, plan_error=torch.zeros(1))
        assert len(trainer.held_out) == CONFIG["held_out_frames"]
        build_executor.assert_not_called()
        executor, losses = trainer()
        build_executor.assert_called_once()
    assert executor is trainer.executor
    assert list(losses) == ["held_out_loss", "held_out_loss_without_plan", "held_out_loss_before"]
    assert list(trainer.compute_energy_scores()) == ["energy_score", "energy_score_few_steps"]


def test_priming_reads_no_held_out_episode(training_data):
    trainer = ExecutorTrainer(training_data, plan_error=torch.zeros(1))
    with patch.object(training_data, "get_action_chunks", wraps=training_data.get_action_chunks) as get_action_chunks:
        assert trainer.executor is not None
    primed_rows = [row for call in get_action_chunks.call_args_list for row in call.args[0]]
    primed_episodes = set(training_data.table.episode[primed_rows].tolist())
    (held_out_episode,) = trainer.held_out_episodes.tolist()
    assert primed_episodes == set(range(4)) - {held_out_episode}
