"""`run_decoder_layer` in eight Triton kernels, for the action expert of π0 and π0.5 at small batch sizes."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import GELUTanh
from triton import cdiv, next_power_of_2

from lerobot_policy_gpl.backbones import kernels
from lerobot_policy_gpl.backbones.decoder_layer import (
    BlockInputs,
    DecoderConfig,
    DecoderWeights,
    KeyValues,
    LayerNorms,
    LayerOutputs,
    Norm,
    Tokens,
)

MAX_ROWS = 256  # batch size times tokens
MIN_WIDTH = 1024  # Every tile divides a power of two of this size.
HEAD_SIZE = 256


class Tile(NamedTuple):
    """A kernel's launch configuration. `scripts/bench/tune_kernels.py` searches for the fastest.

    Attributes:
        rows: The tokens, or in attention the queries, of one program.
        columns: Its output columns, or in attention its keys.
        depth: The inner dimension of one iteration, or in attention the value channels of one program.
        warp_count: The warps of one program.
        stage_count: The iterations whose loads are in flight, if the GPU's shared memory holds that many.
        split_count: The programs that share the inner dimension.
    """

    rows: int = 64
    columns: int = 64
    depth: int = 128
    warp_count: int = 4
    stage_count: int = 4
    split_count: int = 1


TILES = {
    "qkv": Tile(columns=32, stage_count=6),
    "attend": Tile(depth=256),
    "merge": Tile(rows=2),
    "attention_output": Tile(split_count=8, stage_count=3),
    "attention_norm": Tile(warp_count=8),
    "gate_up": Tile(stage_count=6),
    "down": Tile(split_count=8),
    "mlp_norm": Tile(warp_count=8),
}


class DeviceFeatures(NamedTuple):
    """The properties of a GPU that the launch options depend on."""

    is_hopper: bool  # or later
    shared_memory_bytes: int  # for one program


@cache
def get_device_features(device: torch.device) -> DeviceFeatures:
    """Return what the kernels adapt to. A CPU runs them in Triton's interpreter."""
    if device.type != "cuda":
        return DeviceFeatures(False, 0)
    properties = torch.cuda.get_device_properties(device)
    return DeviceFeatures(properties.major >= 9, properties.shared_memory_per_block_optin)


def is_supported(normalized: Tokens, weights: DecoderWeights, block: BlockInputs, config: DecoderConfig) -> bool:
    """Return whether the kernels implement this layer: inference in a Gemma layer of full size, with a merged LoRA."""
    if weights.qkv.packed is None or weights.gate_up.packed is None or block.past is None:
        return False
    linears = *weights.qkv.members, weights.attention_output, *weights.gate_up.members, weights.down
    widths = *weights.attention_output.weight.shape, *weights.down.weight.shape
    return (
        not torch.is_grad_enabled()
        and normalized.shape[0] * normalized.shape[1] <= MAX_ROWS
        and normalized.dtype == block.past.keys.dtype == torch.bfloat16
        and (config.key_head_count, config.head_size) == (1, HEAD_SIZE)
        and isinstance(config.activation, GELUTanh)
        and all(linear.bias is None and linear.lora_down is None for linear in linears)
        and all(width >= MIN_WIDTH and width == next_power_of_2(width) for width in widths)
    )


def run_decoder_layer(
    residual: Tokens,
    normalized: Tokens,
    weights: DecoderWeights,
    norms: LayerNorms,
    block: BlockInputs,
    config: DecoderConfig,
) -> LayerOutputs:
    """Run a layer that `is_supported` accepts, with the contract of `decoder_layer.run_decoder_layer`."""
    # Some kernels read these before they wait for their predecessor, so any copy must come before the first launch.
    residual = residual.contiguous()
    mask = block.mask.expand(*residual.shape[:2], -1).contiguous()
    launcher = _LayerLauncher(normalized, weights, block._replace(mask=mask), config)
    heads = launcher.project_heads(normalized.contiguous())
    attended = launcher.compute_attention(heads)
    branch = launcher.project_branch("attention_output", attended)
    residual, normalized = launcher.add_branch("attention_norm", residual, branch, norms.attention, norms.mlp)
    hidden = launcher.project_hidden(normalized)
    branch = launcher.project_branch("down", hidden)
    residual, normalized = launcher.add_branch("mlp_norm", residual, branch, norms.mlp, norms.output)
    return LayerOutputs(residual, normalized, KeyValues(heads[:, :, -2], heads[:, :, -1]))


class _LayerLauncher:
    """Allocates each kernel's outputs and launches it."""

    def __init__(self, normalized: Tokens, weights: DecoderWeights, block: BlockInputs, config: DecoderConfig) -> None:
        assert weights.qkv.packed is not None and weights.gate_up.packed is not None
        self.block = block
        self.config = config
        self.dtype = normalized.dtype
        self.device = normalized.device
        self.batch_size, self.token_count, self.width = normalized.shape
        self.row_count = self.batch_size * self.token_count
        self.head_count = weights.attention_output.weight.shape[1] // config.head_size
        self.is_hopper, self.shared_memory_bytes = get_device_features(self.device)
        self.matrices = {
            "qkv": weights.qkv.packed.weight,
            "attention_output": weights.attention_output.weight,
            "gate_up": weights.gate_up.packed.weight,
            "down": weights.down.weight,
        }

    def project_heads(self, normalized: Tensor) -> Tensor:
        tile = TILES["qkv"]
        weight = self.matrices["qkv"]
        heads = self._allocate_output(self.head_count + 2, self.config.head_size)
        grid = len(weight) // tile.columns, cdiv(self.row_count, tile.rows)
        kernels.project_rotated_heads[grid](
            normalized,
            weight,
            self.block.cos.contiguous(),
            self.block.sin.contiguous(),
            heads,
            self.row_count,
            WIDTH=self.width,
            HEAD_COUNT=self.head_count,
            HEAD_SIZE=self.config.head_size,
            **self._get_product_options(tile),
        )
        return heads

    def compute_attention(self, heads: Tensor) -> Tensor:
        """Split the keys into blocks, because a chunk has too few queries to occupy a GPU."""
        tile = TILES["attend"]
        past = self.block.past
        assert past is not None and past.keys.stride() == past.values.stride()
        head_size = self.config.head_size
        past_count = past.keys.shape[1]
        block_count = cdiv(past_count, tile.columns) + cdiv(self.token_count, tile.columns)
        block_outputs = self._allocate_output(self.head_count, block_count, head_size)
        block_log_sums = self._allocate_output(self.head_count, block_count, dtype=torch.float32)
        mask = self.block.mask
        query_tile_count = cdiv(self.token_count * self.head_count, tile.rows)
        kernels.attend_key_block[block_count * head_size // tile.depth, query_tile_count, self.batch_size](
            heads,
            past.keys,
            past.values,
            mask,
            block_outputs,
            block_log_sums,
            self.token_count,
            past_count,
            *past.keys.stride()[:2],
            mask.shape[-1],
            HEAD_COUNT=self.head_count,
            HEAD_SIZE=head_size,
            **self._get_product_options(tile),
        )

        tile = TILES["merge"]
        attended = self._allocate_output(self.head_count * head_size)
        kernels.merge_key_blocks[(self.row_count * self.head_count // tile.rows,)](
            block_outputs,
            block_log_sums,
            attended,
            block_count,
            HEAD_SIZE=head_size,
            MAX_BLOCKS=next_power_of_2(block_count),
            BLOCK_ROWS=tile.rows,
            **self._get_launch_options(tile),
        )
        return attended

    def project_hidden(self, normalized: Tensor) -> Tensor:
        tile = TILES["gate_up"]
        weight = self.matrices["gate_up"]
        hidden = self._allocate_output(len(weight) // 2)
        grid = len(weight) // tile.columns, cdiv(self.row_count, tile.rows)
        kernels.project_gated_mlp[grid](
            normalized,
            weight,
            hidden,
            self.row_count,
            WIDTH=self.width,
            HIDDEN_WIDTH=hidden.shape[-1],
            **self._get_product_options(tile),
        )
        return hidden

    def project_branch(self, name: str, inputs: Tensor) -> Tensor:
        """Return a residual branch as partial sums [batch, token, split, width]."""
        tile = TILES[name]
        partial_sums = self._allocate_output(tile.split_count, self.width, dtype=torch.float32)
        grid = self.width // tile.columns, cdiv(self.row_count, tile.rows), tile.split_count
        kernels.project_partial_sums[grid](
            inputs,
            self.matrices[name],
            partial_sums,
            self.row_count,
            INPUT_WIDTH=inputs.shape[-1],
            WIDTH=self.width,
            SPLIT_COUNT=tile.split_count,
            **self._get_product_options(tile),
        )
        return partial_sums

    def add_branch(
        self, name: str, residual: Tensor, partial_sums: Tensor, branch_norm: Norm, next_norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Return the residual with the branch added, before and after `next_norm`."""
        new_residual = self._allocate_output(self.width, dtype=residual.dtype)
        normalized = self._allocate_output(self.width)
        # All norms of a tower are slices of one tensor, so they share these strides.
        batch_count, group_count, _ = next_norm.gain.shape
        batch_stride = next_norm.gain.stride(0) if batch_count > 1 else 0
        group_stride = next_norm.gain.stride(1) if group_count > 1 else 0
        kernels.add_and_normalize[(self.row_count,)](
            partial_sums,
            residual,
            branch_norm.gate,
            next_norm.gain,
            next_norm.shift,
            self.block.groups,
            new_residual,
            normalized,
            self.token_count,
            batch_stride,
            group_stride,
            self.config.norm_epsilon,
            WIDTH=self.width,
            SPLIT_COUNT=partial_sums.shape[2],
            **self._get_launch_options(TILES[name]),
        )
        return new_residual, normalized

    def _allocate_output(self, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(self.batch_size, self.token_count, *row_shape, dtype=dtype or self.dtype, device=self.device)

    def _get_launch_options(self, tile: Tile) -> dict[str, Any]:
        return {
            "IS_HOPPER": self.is_hopper,
            "launch_pdl": self.is_hopper,
            "num_warps": tile.warp_count,
            "num_stages": tile.stage_count,
        }

    def _get_product_options(self, tile: Tile) -> dict[str, Any]:
        sizes = {"BLOCK_ROWS": tile.rows, "BLOCK_COLUMNS": tile.columns, "BLOCK_DEPTH": tile.depth}
        stage_bytes = (tile.rows + tile.columns) * tile.depth * self.dtype.itemsize
        stage_count = min(tile.stage_count, max(1, self.shared_memory_bytes // stage_bytes))
        return sizes | self._get_launch_options(tile._replace(stage_count=stage_count))
