"""The π0, π0.5 and SmolVLA backbones against stock LeRobot, through LeRobot's saved checkpoint and processors."""

from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from lerobot.policies.common.vla_utils import pad_vector
from peft import LoraConfig, inject_adapter_in_model

from gpl.config import ExecutorConfig
from gpl.inference.denoising import ChunkSampler
from gpl.nn.compilation import ExecutionPath
from gpl.nn.rng import make_generator
from gpl.nn.runner import PassRunner
from lerobot_policy_gpl.backbones import linear
from support.parity import (
    BATCH_SIZE,
    CHUNK_SIZE,
    FAMILY_NAMES,
    PADDED_SIZE,
    ROBOT_SIZE,
    ParityCase,
    save_stock_checkpoint,
)

SCOPES = ["lora", "projections", "expert"]
SHORT_STEP_COUNT = 2  # for the tests that do not compare with the stock policy


@pytest.fixture(scope="module")
def make_case(tmp_path_factory):
    """Return a function that loads a new backbone. Each stock checkpoint is built once, so no test may change it."""

    @cache
    def get_stock_checkpoint(family, dtype):
        torch.manual_seed(0)
        return save_stock_checkpoint(family, tmp_path_factory.mktemp(family) / "base", dtype)

    def load_case(family, dtype=torch.float32):
        stock = get_stock_checkpoint(family, dtype)
        torch.manual_seed(1)  # The case is the same, whether or not this call built the checkpoint.
        return ParityCase(stock)

    return load_case


@pytest.fixture(params=FAMILY_NAMES)
def case(request, make_case):
    return make_case(request.param)


def compute_max_error(actual, expected):
    return (actual - expected).abs().max().item()


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def get_weight_dtypes(model):
    return {name: weight.dtype for name, weight in model.state_dict().items()}


def compute_total_loss(case, executor, actions):
    valid_mask = torch.ones(BATCH_SIZE, CHUNK_SIZE, dtype=torch.bool)
    batch = executor.make_batch(case.state, case.plan, actions, valid_mask, make_generator(0))
    return executor.compute_frame_losses(case.prefix, batch).sum()


def copy_lora_to_stock_model(executor, stock_model):
    """Return the weights that correspond to the executor's: the stock model's LoRA, and the shared projector."""
    lora_weights = {name: weight for name, weight in executor.weights.items() if "lora_" in name}
    layer_names = sorted({name.partition(".lora_")[0] for name in lora_weights})
    inject_adapter_in_model(LoraConfig(r=16, lora_alpha=16, target_modules=layer_names), stock_model)
    assert not stock_model.load_state_dict(lora_weights, strict=False).unexpected_keys
    stock_lora_weights = {name: stock_model.get_parameter(name) for name in lora_weights}
    return executor.weights | stock_lora_weights


def test_masked_plan_gives_the_stock_actions(case, record_property):
    assert all(weight.count_nonzero() == weight.numel() for weight in case.stock.policy.parameters())
    token_mask = case.prefix.context.mask
    assert not token_mask[0].all()
    assert token_mask[1].all()
    assert case.prefix.cache.shape[1] < 3 * 64  # The unused camera has no tokens.
    expected = case.predict_stock_actions()
    original_cache = case.prefix.cache.clone()
    executor = case.build_executor(randomize_lora=False)

    no_plan_error = compute_max_error(case.predict_actions(), expected)
    masked_plan_error = compute_max_error(case.predict_actions(executor, guidance=0), expected)
    plan_effect = compute_max_error(case.predict_actions(executor, guidance=1), expected)

    record_property("largest difference", masked_plan_error)
    assert no_plan_error < 1e-4
    assert masked_plan_error < 1e-4
    assert plan_effect > 1e-2
    assert torch.equal(case.prefix.cache, original_cache)


def test_loss_and_gradients_match_a_joint_pass(case, record_property):
    sample_count = 3
    targets = ExecutorConfig().lora_targets
    if case.stock.family != "pi05":
        targets = (*targets, "state_proj")
    executor = case.build_executor(noise_samples=sample_count, lora_targets=targets)
    case.stock = replace(case.stock, policy=deepcopy(case.stock.policy))
    stock_weights = copy_lora_to_stock_model(executor, case.stock.policy.model)
    actions = torch.randn(BATCH_SIZE, CHUNK_SIZE, ROBOT_SIZE)
    valid_mask = torch.arange(CHUNK_SIZE) < torch.tensor([[CHUNK_SIZE], [20]])
    batch = executor.make_batch(case.state, case.plan, actions, valid_mask, make_generator(0))
    batch = replace(batch, sees_plan=torch.tensor([[True], [False]]))

    clean_actions = pad_vector(actions, PADDED_SIZE)
    plan_tokens = executor.project_plan(case.plan, case.state)
    expected_loss = 0
    for noise, time in zip(batch.noise.unbind(1), batch.time.unbind(1), strict=True):
        noise_fraction = time[:, None, None]
        noisy_actions = noise_fraction * noise + (1 - noise_fraction) * clean_actions
        velocity = case.compute_joint_velocity(plan_tokens, batch.sees_plan, noisy_actions, time)
        errors = (velocity - (noise - clean_actions))[valid_mask][:, :ROBOT_SIZE]
        expected_loss = expected_loss + errors.square().mean() / sample_count
    loss = executor.compute_frame_losses(case.prefix, batch).sum() / valid_mask.sum()

    gradients = torch.autograd.grad(loss, list(executor.weights.values()))
    expected_gradients = torch.autograd.grad(expected_loss, list(stock_weights.values()))
    gradient_errors = list(map(compute_relative_error, gradients, expected_gradients))
    loss_error = compute_relative_error(loss, expected_loss)
    record_property("loss and gradient errors", (loss_error, max(gradient_errors)))
    assert loss_error <= 1e-5
    assert all(error < 1e-4 for error in gradient_errors)


@torch.no_grad()
@pytest.mark.parametrize("guidance", [1, 2])
def test_packed_weights_a_padded_prompt_and_one_block_give_the_eager_actions(case, guidance):
    backbone = case.backbone
    executor = case.build_executor()
    expected = case.predict_actions(executor, guidance, SHORT_STEP_COUNT)

    backbone.runner = PassRunner(backbone.device, ExecutionPath.CAPTURED)
    backbone.finish()
    prefix = backbone.encode(case.inputs)
    sampler = ChunkSampler(backbone, executor, guidance, SHORT_STEP_COUNT)
    chunks = sampler.sample_chunks(prefix, case.state, case.noise[:, None], case.plan)

    assert prefix.cache.shape[1] > case.prefix.cache.shape[1]
    assert backbone.expert_tower.layers[0].qkv.packed is not None
    assert {static_pass.path for static_pass in backbone.runner.passes.values()} == {ExecutionPath.CAPTURED}
    torch.testing.assert_close(case.decode_chunks(chunks), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_plan_guidance_extrapolates_from_no_plan_through_the_plan(case):
    executor = case.build_executor()
    actions = case.noise[:, None]
    time = torch.full((BATCH_SIZE, 1), 0.7)  # one of the schedule's times
    without_plan = case.backbone.denoiser(case.prefix, case.state)(actions, time)
    with_plan = executor.make_velocity(case.prefix, case.state, case.plan, 1)(actions, time)
    guided = executor.make_velocity(case.prefix, case.state, case.plan, 2)(actions, time)
    torch.testing.assert_close(guided, 2 * with_plan - without_plan, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"add_image_special_tokens": True},
        {"num_vlm_layers": 3},
        {"attention_mode": "self_attn"},
        {"self_attn_every_n_layers": 3},
    ],
)
def test_other_smolvla_layouts_give_the_stock_actions(options, tmp_path):
    case = ParityCase(save_stock_checkpoint("smolvla", tmp_path / "base", **options))
    prompt_length = case.stock_batch["observation.language.tokens"].shape[1]
    assert compute_max_error(case.predict_actions(), case.predict_stock_actions()) < 1e-4
    assert case.prefix.cache.shape[1] == 2 * case.backbone.patches + prompt_length


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_bfloat16_base_gives_the_stock_actions(family, make_case):
    case = make_case(family, torch.bfloat16)
    assert compute_relative_error(case.predict_actions(), case.predict_stock_actions()) < 0.02


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_bfloat16_base_has_float32_gradients_and_finite_guided_actions(family, scope, make_case):
    case = make_case(family, torch.bfloat16)
    executor = case.build_executor(scope=scope, plan_dropout=0)
    actions = torch.randn(BATCH_SIZE, CHUNK_SIZE, ROBOT_SIZE)
    compute_total_loss(case, executor, actions).backward()
    for weight in executor.weights.values():
        assert weight.grad.dtype == torch.float32
        assert weight.grad.abs().sum() > 0
    assert case.predict_actions(executor, guidance=2, step_count=SHORT_STEP_COUNT).isfinite().all()


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_finish_changes_neither_the_actions_nor_the_trained_weights(family, scope, dtype, tolerance, make_case):
    case = make_case(family, dtype)
    original_dtypes = get_weight_dtypes(case.backbone.model)
    executor = case.build_executor(scope=scope)
    trained_weights = {name: weight.clone() for name, weight in executor.weights.items()}
    expected = case.predict_actions(executor, step_count=SHORT_STEP_COUNT)

    case.backbone.finish()

    actual = case.predict_actions(executor, step_count=SHORT_STEP_COUNT)
    assert compute_relative_error(actual, expected) < tolerance
    assert all(torch.equal(weight, trained_weights[name]) for name, weight in executor.weights.items())
    assert get_weight_dtypes(case.backbone.model) == original_dtypes


@pytest.mark.skipif(not linear.MAX_ONEDNN_ROWS, reason="oneDNN is used only on x86")
def test_onednn_layers_give_the_same_actions_and_gradients(make_case, monkeypatch):
    def compute_actions_and_gradients():
        case = make_case("pi05")
        executor = case.build_executor(scope="projections")
        actions = case.predict_actions(executor, guidance=2, step_count=SHORT_STEP_COUNT)
        loss = compute_total_loss(case, executor, actions)
        gradients = torch.autograd.grad(loss, list(executor.weights.values()), materialize_grads=True)
        return [actions, *gradients]

    expected_tensors = compute_actions_and_gradients()
    monkeypatch.setattr(linear, "MIN_ONEDNN_WEIGHTS", 0)
    onednn_tensors = compute_actions_and_gradients()

    assert not torch.equal(onednn_tensors[0], expected_tensors[0])
    for actual, expected in zip(onednn_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_training_times_have_the_stock_distribution(case):
    sample_count = 20_000
    times = case.backbone.training_times(torch.rand(sample_count))
    stock_times = case.stock.policy.model.sample_time(sample_count, "cpu")
    assert compute_max_error(times.sort().values, stock_times.sort().values) < 0.03
