"""The executor, on a backbone whose action expert is an `ActionHead`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpl.backbone import Context, Prefix
from gpl.config import EncoderConfig, ExecutorConfig, NewSceneConfig
from gpl.models.action_head import ActionHead
from gpl.models.executor import Executor, NewScene, flatten_inputs
from gpl.nn.rng import make_generator

BATCH_SIZE = 3
STATE_SIZE = 2
PLAN_SIZE = 2
CONFIG = ExecutorConfig(plan_tokens=2)


class SmallBackbone:
    """The members of `Backbone` that an executor uses."""

    spec = SimpleNamespace(slots=("front",), chunk=4, max_state=STATE_SIZE, max_action=3)
    device = torch.device("cpu")
    context_width = 6
    token_width = 8
    patches = 4

    def trainable(self, scope, rank, targets):
        plan_size = CONFIG.plan_tokens * self.token_width
        self.head = ActionHead(self.spec, EncoderConfig(width=16), self.context_width, self.patches, plan_size)
        return dict(self.head.named_parameters(prefix="head"))

    def denoiser(self, prefix, state, plan=None, sees_plan=None, step_count=None):
        return self.head.make_velocity(prefix.context, state, plan, sees_plan)

    def training_times(self, uniform):
        return uniform.clone()


def sample_prefix():
    tokens = torch.randn(BATCH_SIZE, SmallBackbone.patches + 1, SmallBackbone.context_width)
    mask = torch.ones(tokens.shape[:2], dtype=torch.bool)
    return Prefix(tokens, Context(tokens, mask))


@pytest.fixture
def executor():
    return Executor(SmallBackbone(), CONFIG, PLAN_SIZE, STATE_SIZE)


@pytest.fixture
def batch(executor):
    state = torch.randn(BATCH_SIZE, STATE_SIZE)
    plan = torch.randn(BATCH_SIZE, PLAN_SIZE)
    actions = torch.randn(BATCH_SIZE, SmallBackbone.spec.chunk, 2)
    valid_mask = torch.ones(actions.shape[:2], dtype=torch.bool)
    return executor.make_batch(state, plan, actions, valid_mask, make_generator(0))


def evaluate_velocity(velocity, batch):
    return velocity(batch.noise[:, :1], batch.time[:, :1])


def test_guidance_extrapolates_from_the_velocity_without_a_plan(executor, batch):
    prefix = sample_prefix()
    without_plan = evaluate_velocity(executor.backbone.denoiser(prefix, batch.state), batch)
    with_plan = evaluate_velocity(executor.make_velocity(prefix, batch.state, batch.plan, guidance=1), batch)
    guided = evaluate_velocity(executor.make_velocity(prefix, batch.state, batch.plan, guidance=3), batch)
    assert not torch.allclose(with_plan, without_plan)
    torch.testing.assert_close(guided, without_plan + 3 * (with_plan - without_plan), atol=1e-4, rtol=0)


def test_loss_is_the_weighted_sum_over_frames_and_excludes_invalid_steps(executor, batch):
    prefix = sample_prefix()
    batch.valid_mask[0] = False
    frame_losses = executor.compute_frame_losses(prefix, batch)
    frame_weights = torch.tensor([1.0, 2.0, 3.0])
    losses = executor.compute_loss(frame_weights, *flatten_inputs(prefix, batch))
    assert (frame_losses > 0).tolist() == [False, True, True]
    torch.testing.assert_close(losses["action"], frame_losses @ frame_weights)


def test_context_dropout_makes_a_frame_independent_of_its_prefix(batch):
    estimator = SimpleNamespace(layout=SimpleNamespace(tracking_size=0))
    new_scene = NewScene(NewSceneConfig(context_dropout=0.5), estimator)
    executor = Executor(SmallBackbone(), CONFIG, PLAN_SIZE, STATE_SIZE, new_scene)
    batch = replace(batch, sees_context=torch.tensor([True, False, True]))
    first_losses = executor.compute_frame_losses(sample_prefix(), batch)
    second_losses = executor.compute_frame_losses(sample_prefix(), batch)
    assert torch.equal(first_losses != second_losses, batch.sees_context)
