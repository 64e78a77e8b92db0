"""The positions and the attention mask of a block of tokens.

These models are block-causal: images and prompt, then the plan, then the state, then the actions. A token attends to
its own segment and to earlier ones only, so the prefix is computed once and shared by everything after it.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

PLAN_GROUP = 0  # Sample i of an expert block is group i + 1.


@dataclass(frozen=True)
class TokenBlock:
    """Tokens that pass through a tower together.

    Attributes:
        positions: Each token's rotary position.
        mask: The keys that each token attends to: those of earlier blocks, then the block's own.
        groups: The index of each token's flow time.
    """

    positions: Int[Tensor, "batch token"]
    mask: Bool[Tensor, "batch #token key"]
    groups: Int[Tensor, "token"]

    @classmethod
    def from_mask(cls, mask: Bool[Tensor, "batch key"], token_count: int) -> Self:
        """Return the last `token_count` tokens of a padded sequence, each attending to every token of `mask`."""
        positions = mask.cumsum(1)[:, -token_count:] - 1
        return cls(positions, mask[:, None], positions.new_zeros(token_count))

    def split_plan(self, plan_token_count: int) -> tuple["TokenBlock", "TokenBlock"]:
        """Return the plan tokens of an expert block and its other tokens, with each block's groups counted from 0."""
        plan = slice(plan_token_count)
        rest = slice(plan_token_count, None)
        plan_key_count = self.mask.shape[2] - len(self.groups) + plan_token_count
        plan_block = TokenBlock(self.positions[:, plan], self.mask[:, plan, :plan_key_count], self.groups[plan])
        return plan_block, TokenBlock(self.positions[:, rest], self.mask[:, rest], self.groups[rest] - 1)


@dataclass(frozen=True)
class ExpertLayout:
    """The action expert's tokens: the plan's, and then for each noise sample its state token and its actions."""

    plan_token_count: int
    state_token_count: int
    chunk_size: int
    sample_count: int
    has_causal_actions: bool


def build_expert_block(
    layout: ExpertLayout, past_mask: Bool[Tensor, "batch key"], sees_plan: Bool[Tensor, "batch #sample"] | None
) -> TokenBlock:
    """Return the block of all of the expert's tokens. No sample attends to another.

    Args:
        layout: The number of tokens of each kind.
        past_mask: The tokens of the prefix that are not padding.
        sees_plan: The samples that attend to the plan tokens. None selects all.
    """
    offsets, groups, block_mask = _build_layout_tensors(layout, past_mask.device)
    batch_size = len(past_mask)
    block_mask = block_mask.expand(batch_size, -1, -1)
    if sees_plan is not None:
        group_sees_plan = pad(sees_plan.expand(-1, layout.sample_count), (1, 0), value=True)
        token_sees_plan = group_sees_plan.index_select(1, groups)
        block_mask = block_mask & (token_sees_plan[:, :, None] | (groups != PLAN_GROUP))
    mask = torch.cat([past_mask[:, None].expand(-1, len(groups), -1), block_mask], -1)
    return TokenBlock(past_mask.sum(1, keepdim=True) + offsets, mask, groups)


@cache  # CUDA graphs read these tensors, so none may be evicted.
@torch.inference_mode(False)
def _build_layout_tensors(layout: ExpertLayout, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's position after the prefix, its group, and the mask of the block's own keys."""
    sample_length = layout.state_token_count + layout.chunk_size
    sample_offsets = torch.arange(sample_length).repeat(layout.sample_count)
    sample_groups = torch.arange(1, layout.sample_count + 1).repeat_interleave(sample_length)
    # A token attends to the tokens whose segment is at most its own.
    sample_segments = sample_offsets + 1
    if not layout.has_causal_actions:
        sample_segments = sample_segments.clamp(max=layout.state_token_count + 1)

    # The plan tokens all take the first free position, so every other token keeps its stock position.
    plan_padding = layout.plan_token_count, 0
    offsets = pad(sample_offsets, plan_padding)
    groups = pad(sample_groups, plan_padding, value=PLAN_GROUP)
    segments = pad(sample_segments, plan_padding)
    is_same_sample = (groups[:, None] == groups) | (groups == PLAN_GROUP)
    mask = is_same_sample & (segments <= segments[:, None])
    return offsets.to(device), groups.to(device), mask.to(device)
