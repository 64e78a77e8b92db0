"""The contract of `PlanHead`, for every registered head and for one from outside the package."""

from copy import deepcopy

import pytest
import safetensors.torch
import torch
from torch.nn.functional import pad

from gpl.backbone import Context
from gpl.config import HeadConfig
from gpl.models.heads import HEADS, HeadInputs, LossNoise
from gpl.nn.rng import make_generator
from support.example_head import GaussianHead

CONFIG = HeadConfig(width=16, flow_steps=4)
BATCH_SIZE = 6
TOKEN_COUNT = 7
CONTEXT_WIDTH = 8
PLAN_SIZE = 2
MODE_COUNT = 3
DRAW_COUNT = 5


@pytest.fixture(params=[*HEADS.names, "example"])
def head(request):
    head_class = GaussianHead if request.param == "example" else HEADS.get(request.param)
    head = head_class(CONFIG, CONTEXT_WIDTH, PLAN_SIZE, MODE_COUNT)
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # Weights that start at zero would hide dependencies.
    return head


@pytest.fixture
def inputs():
    tokens = torch.randn(BATCH_SIZE, TOKEN_COUNT, CONTEXT_WIDTH)
    mask = torch.ones(BATCH_SIZE, TOKEN_COUNT, dtype=torch.bool)
    estimates = torch.randn(BATCH_SIZE, MODE_COUNT, PLAN_SIZE)
    return HeadInputs(Context(tokens, mask), estimates)


def map_inputs(transform, inputs):
    context = Context(transform(inputs.context.tokens), transform(inputs.context.mask))
    return HeadInputs(context, transform(inputs.estimates))


def compute_seeded_loss(head, inputs):
    generator = make_generator(1)
    device = inputs.estimates.device
    plans = torch.randn(BATCH_SIZE, 1, PLAN_SIZE, generator=generator)
    modes = torch.randint(MODE_COUNT, (BATCH_SIZE, 1), generator=generator)
    noise = LossNoise(*(tensor.to(device) for tensor in head.sample_noise(BATCH_SIZE, generator)))
    return head.compute_loss(inputs, plans.to(device), modes.to(device), noise)


@torch.no_grad()
def sample_seeded_plans(head, inputs, mode=0, guide=lambda velocity: velocity):
    row_count = len(inputs.estimates)
    device = inputs.estimates.device
    noise = torch.randn(BATCH_SIZE, DRAW_COUNT, PLAN_SIZE, generator=make_generator(2))
    modes = torch.full((row_count, DRAW_COUNT), mode, device=device)
    return head.sample_plans(inputs, modes, noise[:row_count].to(device), guide)


def test_noise_depends_only_on_the_generator_and_has_constant_shapes(head):
    noise = head.sample_noise(BATCH_SIZE, make_generator(1))
    repeated_noise = head.sample_noise(BATCH_SIZE, make_generator(1))
    other_noise = head.sample_noise(BATCH_SIZE, make_generator(2))
    assert isinstance(noise, LossNoise)
    torch.testing.assert_close(repeated_noise, noise, atol=0, rtol=0)
    assert [tensor.shape for tensor in other_noise] == [tensor.shape for tensor in noise]


def test_loss_is_a_scalar_that_a_gradient_step_reduces(head, inputs):
    loss = compute_seeded_loss(head, inputs)
    assert loss.shape == ()
    loss.backward()
    torch.optim.SGD(head.parameters(), lr=1e-3).step()
    assert compute_seeded_loss(head, inputs) < loss


def test_plans_are_finite_and_have_the_shape_of_the_noise(head, inputs):
    plans = sample_seeded_plans(head, inputs)
    assert plans.shape == (BATCH_SIZE, DRAW_COUNT, PLAN_SIZE)
    assert plans.isfinite().all()


@pytest.mark.parametrize("call_head", [compute_seeded_loss, sample_seeded_plans])
def test_calls_are_repeatable_and_have_no_side_effects(head, inputs, call_head):
    initial_state = deepcopy(head.state_dict())
    initial_rng_state = torch.get_rng_state()
    assert torch.equal(call_head(head, inputs), call_head(head, inputs))
    assert torch.equal(torch.get_rng_state(), initial_rng_state)
    torch.testing.assert_close(head.state_dict(), initial_state, atol=0, rtol=0)


@pytest.mark.parametrize("call_head", [compute_seeded_loss, sample_seeded_plans])
def test_masked_tokens_are_ignored(head, inputs, call_head):
    padded_tokens = pad(inputs.context.tokens, (0, 0, 0, 3), value=9.0)
    padded_mask = pad(inputs.context.mask, (0, 3), value=False)
    padded_inputs = HeadInputs(Context(padded_tokens, padded_mask), inputs.estimates)
    torch.testing.assert_close(call_head(head, padded_inputs), call_head(head, inputs))


@pytest.mark.parametrize("call_head", [compute_seeded_loss, sample_seeded_plans])
def test_calls_read_no_value_on_the_host(head, inputs, call_head):
    """A meta tensor has no values, so reading one raises an error, as it would during a CUDA graph's capture."""
    meta_inputs = map_inputs(lambda tensor: tensor.to("meta"), inputs)
    assert call_head(head.to("meta"), meta_inputs).is_meta


def test_plans_of_a_row_do_not_depend_on_other_rows(head, inputs):
    first_row = map_inputs(lambda tensor: tensor[:1], inputs)
    expected = sample_seeded_plans(head, inputs)[:1]
    torch.testing.assert_close(sample_seeded_plans(head, first_row), expected)


def test_plans_depend_on_modes_only_if_mode_conditioned(head, inputs):
    first_plans = sample_seeded_plans(head, inputs, mode=0)
    second_plans = sample_seeded_plans(head, inputs, mode=1)
    assert torch.equal(first_plans, second_plans) != head.is_mode_conditioned


def test_a_head_that_calls_guide_passes_a_differentiable_velocity_and_uses_the_result(head, inputs):
    velocities = []

    def shift_velocity(velocity):
        velocities.append(velocity)
        return lambda plans, time: velocity(plans, time) + 1

    guided_plans = sample_seeded_plans(head, inputs, guide=shift_velocity)
    is_flow = len(velocities) > 0
    assert torch.equal(guided_plans, sample_seeded_plans(head, inputs)) != is_flow
    for velocity in velocities:
        plans = torch.randn(BATCH_SIZE, DRAW_COUNT, PLAN_SIZE, requires_grad=True)
        result = velocity(plans, torch.ones(BATCH_SIZE, DRAW_COUNT))
        (gradient,) = torch.autograd.grad(result.sum(), plans)
        assert result.shape == plans.shape
        assert gradient.isfinite().all()


def test_a_new_instance_with_the_saved_state_samples_the_same_plans(head, inputs):
    content = safetensors.torch.save(head.state_dict())
    restored_head = type(head)(CONFIG, CONTEXT_WIDTH, PLAN_SIZE, MODE_COUNT)
    restored_head.load_state_dict(safetensors.torch.load(content))
    assert torch.equal(sample_seeded_plans(restored_head, inputs), sample_seeded_plans(head, inputs))
