"""Linear layers as functions of their weights, with an optional LoRA."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

# On an x86 CPU, large float32 layers go through oneDNN where that is faster than PyTorch's default, MKL. On AMD's with
# AVX-512 it is twice as fast. With only AVX2, oneDNN is faster on a chunk's rows and MKL on a prefix's.
MIN_ONEDNN_WEIGHTS = 2**18  # more than any layer of a nano has
MAX_ONEDNN_ROWS = 0.0
if torch.backends.mkldnn.is_available():
    MAX_ONEDNN_ROWS = {"AVX512": inf, "AVX2": 256}.get(torch.backends.cpu.get_cpu_capability(), 0)


class LinearWeights(NamedTuple):
    """y = x weightᵀ + bias + x lora_downᵀ lora_upᵀ. The LoRA's alpha equals its rank, so it has no scale."""

    weight: Tensor
    bias: Tensor | None = None
    lora_down: Tensor | None = None
    lora_up: Tensor | None = None


class LinearGroup(NamedTuple):
    """Linear layers that read the same input. `packed` holds their weights concatenated, for a single product."""

    members: tuple[LinearWeights, ...]
    packed: LinearWeights | None


def get_linear_weights(module: Any) -> LinearWeights:
    """Return the parameters of an `nn.Linear`, or of one that PEFT has wrapped in a LoRA."""
    if not isinstance(module, LoraLinear):
        return LinearWeights(module.weight, module.bias)
    (lora_down,) = module.lora_A.parameters()
    (lora_up,) = module.lora_B.parameters()
    return LinearWeights(module.weight, module.bias, lora_down, lora_up)


def build_linear_group(modules: Sequence[Any], pack: bool) -> LinearGroup:
    """Group linear layers that read the same input.

    Args:
        modules: The layers, each with or without a LoRA.
        pack: Whether to concatenate their weights, if those are frozen. The modules' own parameters then become views
            of the result, so no memory is duplicated.
    """
    members = tuple(map(get_linear_weights, modules))
    if not pack or any(member.weight.requires_grad for member in members):
        return LinearGroup(members, None)
    weight = _pack_parameters([member.weight for member in members])
    biases = [member.bias for member in members if member.bias is not None]
    return LinearGroup(members, LinearWeights(weight, _pack_parameters(biases) if biases else None))


def _pack_parameters(parameters: list[Tensor]) -> nn.Parameter:
    packed = torch.cat(parameters)
    views = packed.split([len(parameter) for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return nn.Parameter(packed, requires_grad=False)


def apply_linear(inputs: Tensor, weights: LinearWeights) -> Tensor:
    """Return the output of one linear layer, in the dtype of its weight."""
    return _add_loras(inputs, [_multiply(inputs, weights)], [weights])[0]


def apply_linear_group(inputs: Tensor, group: LinearGroup) -> Sequence[Tensor]:
    """Return the output of each layer of the group."""
    if group.packed is None:
        outputs = [_multiply(inputs, member) for member in group.members]
    else:
        output_widths = [len(member.weight) for member in group.members]
        outputs = list(_multiply(inputs, group.packed).split(output_widths, -1))
    return _add_loras(inputs, outputs, group.members)


def _add_loras(inputs: Tensor, outputs: list[Tensor], members: Sequence[LinearWeights]) -> list[Tensor]:
    """Add each member's LoRA to its output. The down projections share one product."""
    down_weights = [member.lora_down for member in members if member.lora_down is not None]
    if not down_weights:
        return outputs
    down_weight = torch.cat(down_weights) if len(down_weights) > 1 else down_weights[0]
    low_rank_inputs = list(linear(inputs.to(down_weight.dtype), down_weight).chunk(len(down_weights), -1))
    adapted_outputs = []
    for output, member in zip(outputs, members, strict=True):
        if member.lora_up is not None:
            output = (output + linear(low_rank_inputs.pop(0), member.lora_up)).to(output.dtype)
        adapted_outputs.append(output)
    return adapted_outputs


def _multiply(inputs: Tensor, weights: LinearWeights) -> Tensor:
    inputs = inputs.to(weights.weight.dtype)
    if not _is_onednn_faster(inputs, weights.weight):
        return linear(inputs, weights.weight, weights.bias)
    rows = inputs.flatten(0, -2).to_mkldnn()
    return linear(rows, weights.weight, weights.bias).to_dense().unflatten(0, inputs.shape[:-1])


def _is_onednn_faster(inputs: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or weight.numel() < MIN_ONEDNN_WEIGHTS:
        return False
    is_cpu_float32 = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_cpu_float32 and inputs.shape[:-1].numel() <= MAX_ONEDNN_ROWS
