"""Arguments for one decoder layer at the width of π0's action expert, and the contract of its implementations.

Run as a program, it checks the Triton kernels without a GPU: `layer_cases.py interpret`, or `layer_cases.py compile`.
"""

import json
import sys
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import nn
from transformers.activations import GELUTanh

from lerobot_policy_gpl.backbones.decoder_layer import (
    BlockInputs,
    DecoderConfig,
    DecoderWeights,
    KeyValues,
    LayerNorms,
    Norm,
    run_decoder_layer,
)
from lerobot_policy_gpl.backbones.linear import build_linear_group, get_linear_weights

WIDTH = 1024
HEAD_COUNT = 8
HEAD_SIZE = 256
HIDDEN_WIDTH = 4096
# The shared memory that one program may use, by compute capability.
SHARED_MEMORY_BYTES = {80: 166_912, 89: 101_376, 90: 232_448}


@dataclass(frozen=True)
class LayerCase:
    batch_size: int
    token_count: int
    past_count: int
    group_count: int  # of adaptive norms; 0 selects plain ones


CASES = {
    "pi05": LayerCase(batch_size=1, token_count=58, past_count=128, group_count=2),
    "pi0 with a partial key block": LayerCase(batch_size=1, token_count=9, past_count=83, group_count=0),
    "batch with guidance": LayerCase(batch_size=2, token_count=67, past_count=70, group_count=3),
}


def make_arguments(case, device, dtype):
    """Return the seeded random arguments of `run_decoder_layer` for a `LayerCase`."""
    torch.manual_seed(0)

    def make_linear(input_width, output_width):
        return nn.Linear(input_width, output_width, bias=False).to(device, dtype).requires_grad_(False)

    def sample_normal(*shape):
        return torch.randn(shape).to(device)

    qkv = [make_linear(WIDTH, head_count * HEAD_SIZE) for head_count in (HEAD_COUNT, 1, 1)]
    weights = DecoderWeights(
        build_linear_group(qkv, pack=True),
        get_linear_weights(make_linear(HEAD_COUNT * HEAD_SIZE, WIDTH)),
        build_linear_group([make_linear(WIDTH, HIDDEN_WIDTH), make_linear(WIDTH, HIDDEN_WIDTH)], pack=True),
        get_linear_weights(make_linear(HIDDEN_WIDTH, WIDTH)),
    )
    if case.group_count:
        modulations = sample_normal(case.batch_size, case.group_count, 3, 3, WIDTH)
        norms = [Norm(*norm.unbind(2)) for norm in modulations.unbind(2)]
    else:
        norms = [Norm(gain) for gain in sample_normal(3, 1, 1, WIDTH)]

    token_shape = case.batch_size, case.token_count
    angles = sample_normal(*token_shape, HEAD_SIZE // 2)
    signed_angles = torch.cat([-angles, angles], -1)
    mask = sample_normal(*token_shape, case.past_count + case.token_count + 3) > -1
    mask[..., -3:] = False  # padding
    mask[:, 0, : case.past_count] = False  # Whole blocks of keys are masked for this token.
    groups = torch.arange(case.token_count, device=device) % max(case.group_count, 1)
    cache = sample_normal(case.batch_size, case.past_count, 2, 2, HEAD_SIZE).to(dtype)
    past = KeyValues(*cache[:, :, 1].unbind(2))
    block = BlockInputs(signed_angles.cos(), signed_angles.sin(), mask, groups, past)
    # A small residual keeps it from hiding an error in a branch, and large inputs make the softmax selective.
    residual = 0.01 * sample_normal(*token_shape, WIDTH)
    normalized = 3 * sample_normal(*token_shape, WIDTH).to(dtype)
    config = DecoderConfig(HEAD_SIZE, 1, 1e-6, GELUTanh())
    return residual, normalized, weights, LayerNorms(*norms), block, config


@torch.no_grad()
def compute_contract_error(run_layer, case, device="cpu", dtype=torch.float32):
    """Return the largest relative error of any output of `run_layer`, against the eager layer in float32."""
    expected = run_decoder_layer(*make_arguments(case, device, torch.float32))
    actual = run_layer(*make_arguments(case, device, dtype))
    assert [tensor.dtype for tensor in _flatten_outputs(actual)] == [torch.float32, dtype, dtype, dtype]
    pairs = zip(_flatten_outputs(actual), _flatten_outputs(expected), strict=True)
    errors = torch.stack([(output - reference).norm() / reference.norm() for output, reference in pairs])
    return errors.max().item()


def _flatten_outputs(outputs):
    return outputs.residual, outputs.normalized, *outputs.key_values


def compile_kernels(capability):
    """Return the shared memory of each kernel that a layer launches, compiled for `capability` with no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from lerobot_policy_gpl.backbones import triton_layer

    class MockDriver:
        def get_current_device(self):
            return capability  # Triton caches its compiler for each device.

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    shared_memory_sizes = []

    def make_launcher(kernel, grid):
        def compile_kernel(*arguments, **options):
            shared_memory_sizes.append(kernel.warmup(*arguments, grid=grid, **options).metadata.shared)

        return compile_kernel

    driver.set_active(MockDriver())
    features = triton_layer.DeviceFeatures(capability >= 90, SHARED_MEMORY_BYTES[capability])
    with (
        patch.object(JITFunction, "__getitem__", make_launcher),
        patch.object(triton_layer, "get_device_features", return_value=features),
    ):
        triton_layer.run_decoder_layer(*make_arguments(CASES["pi05"], "cpu", torch.bfloat16))
    return shared_memory_sizes


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        print(json.dumps({capability: compile_kernels(capability) for capability in SHARED_MEMORY_BYTES}))
    else:
        from lerobot_policy_gpl.backbones.triton_layer import run_decoder_layer as run_triton_layer

        print(json.dumps({name: compute_contract_error(run_triton_layer, case) for name, case in CASES.items()}))
