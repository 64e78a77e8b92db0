"""One decoder layer of Gemma or Llama as a function of its weights, for eager, compiled and training passes alike.

A layer ends with the norm that begins the next one, so that each residual addition and its norm fuse into one kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from gpl.nn.compilation import compile_layer
from lerobot_policy_gpl.backbones.linear import LinearGroup, LinearWeights, apply_linear, apply_linear_group

type Tokens = Float[Tensor, "batch token width"]


class DecoderConfig(NamedTuple):
    """What all layers of a tower share."""

    head_size: int
    key_head_count: int
    norm_epsilon: float
    activation: Callable[[Tensor], Tensor]


class DecoderWeights(NamedTuple):
    """The matrices of one layer. In a cross-attention layer, `qkv` has only the query projection."""

    qkv: LinearGroup
    attention_output: LinearWeights
    gate_up: LinearGroup
    down: LinearWeights

    @property
    def is_cross_attention(self) -> bool:
        return len(self.qkv.members) == 1


class Norm(NamedTuple):
    """An RMS norm in float32: gain * x / rms(x) + shift. `gate` scales the residual branch that reads its output.

    An adaptive norm has values for each group of tokens that share a flow time. A plain norm has only a gain.
    """

    gain: Float[Tensor, "#batch #group width"]
    shift: Float[Tensor, "#batch #group width"] | None = None
    gate: Float[Tensor, "#batch #group width"] | None = None


class LayerNorms(NamedTuple):
    """The norms before a layer's attention and its MLP, and the one after the layer."""

    attention: Norm
    mlp: Norm
    output: Norm


class KeyValues(NamedTuple):
    """One layer's rotated keys and its values."""

    keys: Float[Tensor, "batch token key_head*head"]
    values: Float[Tensor, "batch token key_head*head"]


class BlockInputs(NamedTuple):
    """What a layer needs to know of a block of tokens besides their features.

    Attributes:
        cos: The cosine of each token's rotary angles.
        sin: Their sine, negated in the first half of the head.
        mask: The keys that each token attends to: those of `past`, then the block's own, then any padding.
        groups: Each token's index along the group dimension of the norms.
        past: The layer's keys and values for earlier blocks, which are never changed.
    """

    cos: Float[Tensor, "batch token head"]
    sin: Float[Tensor, "batch token head"]
    mask: Bool[Tensor, "batch #token key"]
    groups: Int[Tensor, "token"]
    past: KeyValues | None


class LayerOutputs(NamedTuple):
    """The result of `run_decoder_layer`."""

    residual: Tokens
    normalized: Tokens  # by `LayerNorms.output`
    key_values: KeyValues | None  # None in a cross-attention layer


@compile_layer
def run_decoder_layer(
    residual: Tokens,
    normalized: Tokens,
    weights: DecoderWeights,
    norms: LayerNorms,
    block: BlockInputs,
    config: DecoderConfig,
) -> LayerOutputs:
    """Run attention and the gated MLP on one block of tokens.

    Args:
        residual: The residual stream.
        normalized: The residual stream after `norms.attention`. Its dtype is that of the returned `normalized`.
        weights: The layer's matrices.
        norms: The layer's norms.
        block: The tokens' positions, mask and past.
        config: The tower's hyperparameters.
    """
    dtype = normalized.dtype
    queries, key_values = project_heads(normalized, weights.qkv, block, config)
    sources = [source for source in (block.past, key_values) if source is not None]
    attended = _compute_attention(queries, sources, block.mask, config)
    branch = apply_linear(attended, weights.attention_output)
    residual = _add_branch(residual, branch, norms.attention, block.groups)

    normalized = apply_norm(residual, norms.mlp, block.groups, config).to(dtype)
    gate, up = apply_linear_group(normalized, weights.gate_up)
    branch = apply_linear(config.activation(gate) * up, weights.down)
    residual = _add_branch(residual, branch, norms.mlp, block.groups)

    normalized = apply_norm(residual, norms.output, block.groups, config).to(dtype)
    return LayerOutputs(residual, normalized, key_values)


def project_heads(
    normalized: Tokens, qkv: LinearGroup, block: BlockInputs, config: DecoderConfig
) -> tuple[Float[Tensor, "batch token head_count*head"], KeyValues | None]:
    """Return the rotated queries, and the rotated keys with the values if `qkv` has their projections."""
    queries, *keys_and_values = apply_linear_group(normalized, qkv)
    queries = _rotate_heads(queries, block, config)
    if not keys_and_values:
        return queries, None
    keys, values = keys_and_values
    return queries, KeyValues(_rotate_heads(keys, block, config), values.contiguous())


def apply_norm(residual: Tokens, norm: Norm, groups: Int[Tensor, "token"], config: DecoderConfig) -> Tokens:
    """Return the normalized tokens in float32."""
    normalized = rms_norm(residual.float(), residual.shape[-1:], eps=config.norm_epsilon)
    gain = _select_groups(norm.gain, groups)
    if norm.shift is None:
        return normalized * gain
    return torch.addcmul(_select_groups(norm.shift, groups), normalized, gain)


def _add_branch(residual: Tokens, branch: Tokens, norm: Norm, groups: Tensor) -> Tokens:
    if norm.gate is not None:
        branch = branch * _select_groups(norm.gate, groups)
    return (residual + branch).to(residual.dtype)


def _select_groups(
    values: Float[Tensor, "#batch #group width"], groups: Int[Tensor, "token"]
) -> Float[Tensor, "#batch #token width"]:
    """Equivalent to `values[:, groups]`, whose backward pass would need atomic additions on a GPU."""
    selected = values[:, :1]
    for group in range(1, values.shape[1]):
        selected = torch.where(groups[:, None] == group, values[:, group : group + 1], selected)
    return selected


def _rotate_heads(features: Tensor, block: BlockInputs, config: DecoderConfig) -> Tensor:
    heads = features.unflatten(-1, (-1, config.head_size))
    swapped_halves = heads.roll(config.head_size // 2, -1)
    rotated = torch.addcmul(heads * block.cos[:, :, None], swapped_halves, block.sin[:, :, None])
    return rotated.flatten(-2).to(features.dtype)


def _compute_attention(queries: Tensor, sources: list[KeyValues], mask: Tensor, config: DecoderConfig) -> Tensor:
    """Attend over the keys of all `sources` without concatenating them, so the past is not copied or differentiated.

    Two matrix products are faster here than a fused kernel, which splits its work by query alone.
    """
    token_count = queries.shape[1]
    key_counts = [source.keys.shape[1] for source in sources]
    padding = mask.shape[-1] - sum(key_counts)
    if padding:
        keys, values = (pad(tensor, (0, 0, 0, padding)) for tensor in sources[-1])
        sources = [*sources[:-1], KeyValues(keys, values)]
        key_counts[-1] += padding

    def split_key_heads(features: Tensor) -> Float[Tensor, "batch key_head row head"]:
        """The query heads that share a key head become consecutive rows."""
        heads = features.unflatten(-1, (config.key_head_count, -1, config.head_size))
        return heads.transpose(1, 2).flatten(2, 3).to(queries.dtype)

    query_rows = split_key_heads(queries)
    scores = torch.cat([query_rows @ split_key_heads(source.keys).mT for source in sources], -1)
    scores = scores.unflatten(2, (token_count, -1)).float() * config.head_size**-0.5
    probabilities = scores.where(mask[:, None, :, None], -torch.inf).softmax(-1)
    source_probabilities = probabilities.flatten(2, 3).to(queries.dtype).split(key_counts, -1)

    attended = source_probabilities[0] @ split_key_heads(sources[0].values)
    for index in range(1, len(sources)):
        attended = attended + source_probabilities[index] @ split_key_heads(sources[index].values)
    return attended.unflatten(2, (token_count, -1)).transpose(1, 2).flatten(2)
