"""A stack of decoder layers, run on the weights of LeRobot's modules one block of tokens at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from gpl.nn.compilation import ExecutionPath, get_active_path
from lerobot_policy_gpl.backbones.decoder_layer import (
    BlockInputs,
    DecoderConfig,
    DecoderWeights,
    KeyValues,
    LayerNorms,
    LayerOutputs,
    Norm,
    Tokens,
    apply_norm,
    project_heads,
    run_decoder_layer,
)
from lerobot_policy_gpl.backbones.linear import build_linear_group, get_linear_weights
from lerobot_policy_gpl.backbones.token_block import TokenBlock

KEY_ALIGNMENT = 8  # A GPU's fastest matrix products need rows of a multiple of 16 bytes.


class DecoderTower:
    """The layers of a Gemma or Llama model. Build it again after any of the model's parameters is replaced.

    Args:
        model: A Transformers module with `layers`, `norm` and `config`.
        frequencies: The rotary angle of each pair of a head's channels, for each position.
        gain_offset: What the model adds to a norm's weight: 1 in Gemma and 0 in Llama.
        pack: Whether to concatenate the frozen weights that read the same input.
        cross_attention_layers: The indices of the layers that attend only to the past.
    """

    def __init__(
        self,
        model: Any,
        frequencies: Float[Tensor, "half_head"],
        gain_offset: float,
        pack: bool,
        cross_attention_layers: Sequence[int] = (),
    ) -> None:
        first_layer = model.layers[0]
        head_size = first_layer.self_attn.head_dim
        key_head_count = first_layer.self_attn.v_proj.out_features // head_size
        self.config = DecoderConfig(head_size, key_head_count, model.config.rms_norm_eps, first_layer.mlp.act_fn)
        self.gain_offset = gain_offset
        self.signed_frequencies = torch.cat([-frequencies, frequencies]).float()
        self.layers = [
            _collect_layer_weights(layer, pack, index in cross_attention_layers)
            for index, layer in enumerate(model.layers)
        ]
        self.dtype = self.layers[0].down.weight.dtype
        self.norm_modules = []
        for layer in model.layers:
            self.norm_modules += [layer.input_layernorm, layer.post_attention_layernorm]
        self.norm_modules.append(model.norm)

    def compute_plain_norms(self) -> list[Norm]:
        """Return the tower's norms in order, where those are not adaptive."""
        gains = torch.stack([norm.weight.float() for norm in self.norm_modules]) + self.gain_offset
        return [Norm(gain) for gain in gains[:, None, None]]

    def prepare_block(self, block: TokenBlock, past: Sequence[KeyValues] | None = None) -> list[BlockInputs]:
        """Return each layer's inputs for `block`, which serve any number of runs.

        Args:
            block: The tokens' positions and mask.
            past: Each layer's keys and values for the earlier blocks.
        """
        mask = block.mask
        if past is not None and mask.is_cuda:
            mask = pad(mask, (0, -len(block.groups) % KEY_ALIGNMENT))
        inputs = BlockInputs(*self._compute_rotations(block.positions), mask, block.groups, None)
        if past is None:
            return [inputs] * len(self.layers)

        layer_inputs = [inputs._replace(past=layer_past) for layer_past in past]
        cross_indices = [index for index, layer in enumerate(self.layers) if layer.is_cross_attention]
        if cross_indices:
            # In SmolVLA's cross-attention, the queries' positions start at 0.
            cos, sin = self._compute_rotations(block.positions - block.positions[:, :1])
            for index in cross_indices:
                past_mask = mask[..., : past[index].keys.shape[1]]
                layer_inputs[index] = BlockInputs(cos, sin, past_mask, block.groups, past[index])
        return layer_inputs

    def compute_features(self, tokens: Tokens, norms: Sequence[Norm], inputs: Sequence[BlockInputs]) -> Tokens:
        """Return the tokens after every layer and the final norm."""
        return self._run_layers(tokens, norms, inputs, len(self.layers))[0]

    def compute_key_values(self, tokens: Tokens, norms: Sequence[Norm], inputs: Sequence[BlockInputs]) -> list[Any]:
        """Return each layer's `KeyValues` for the tokens, or None for a cross-attention layer.

        Later blocks read nothing else, so the last layer's attention and MLP are skipped.
        """
        normalized, key_values = self._run_layers(tokens, norms, inputs, len(self.layers) - 1)
        _, last_key_values = project_heads(normalized, self.layers[-1].qkv, inputs[-1], self.config)
        return [*key_values, last_key_values]

    def _run_layers(
        self, residual: Tokens, norms: Sequence[Norm], inputs: Sequence[BlockInputs], layer_count: int
    ) -> tuple[Tokens, list[KeyValues | None]]:
        normalized = apply_norm(residual, norms[0], inputs[0].groups, self.config).to(self.dtype)
        key_values = []
        for index, weights in enumerate(self.layers[:layer_count]):
            run_layer = self._select_implementation(normalized, weights, inputs[index])
            layer_norms = LayerNorms(*norms[2 * index : 2 * index + 3])
            outputs = run_layer(residual, normalized, weights, layer_norms, inputs[index], self.config)
            residual = outputs.residual
            normalized = outputs.normalized
            key_values.append(outputs.key_values)
        return normalized, key_values

    def _select_implementation(
        self, normalized: Tokens, weights: DecoderWeights, block: BlockInputs
    ) -> Callable[..., LayerOutputs]:
        if get_active_path() is ExecutionPath.TRITON:
            from lerobot_policy_gpl.backbones import triton_layer  # Triton is installed only beside CUDA.

            if triton_layer.is_supported(normalized, weights, block, self.config):
                return triton_layer.run_decoder_layer
        return run_decoder_layer

    def _compute_rotations(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[..., None].float() * self.signed_frequencies
        return angles.cos(), angles.sin()


def _collect_layer_weights(layer: Any, pack: bool, is_cross_attention: bool) -> DecoderWeights:
    attention = layer.self_attn
    projections = [attention.q_proj] if is_cross_attention else [attention.q_proj, attention.k_proj, attention.v_proj]
    return DecoderWeights(
        qkv=build_linear_group(projections, pack),
        attention_output=get_linear_weights(attention.o_proj),
        gate_up=build_linear_group([layer.mlp.gate_proj, layer.mlp.up_proj], pack),
        down=get_linear_weights(layer.mlp.down_proj),
    )


def stack_cache(key_values: Sequence[KeyValues]) -> Float[Tensor, "batch token layer 2 width"]:
    """Return each layer's keys and values as one tensor."""
    tensors = [tensor for layer in key_values for tensor in layer]
    return torch.stack(tensors, 2).unflatten(2, (-1, 2))


def unstack_cache(cache: Float[Tensor, "batch token layer 2 width"]) -> list[KeyValues]:
    """Return views of each layer's keys and values."""
    return [KeyValues(*layer.unbind(2)) for layer in cache.unbind(2)]


def extend_past(past: Sequence[KeyValues], block: Sequence[KeyValues | None]) -> list[KeyValues]:
    """Return `past` with a block's keys and values appended, in the layers where the block has them."""
    extended = []
    for earlier, later in zip(past, block, strict=True):
        if later is not None:
            earlier = KeyValues(torch.cat([earlier.keys, later.keys], 1), torch.cat([earlier.values, later.values], 1))
        extended.append(earlier)
    return extended
