"""The action expert's velocity, with the plan, state and action tokens of every noise sample in one block."""

from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from gpl.nn.compilation import ExecutionPath, get_active_path
from lerobot_policy_gpl.backbones.decoder import DecoderTower, extend_past
from lerobot_policy_gpl.backbones.decoder_layer import BlockInputs, KeyValues, Norm, Tokens
from lerobot_policy_gpl.backbones.token_block import ExpertLayout, build_expert_block


class ActionExpert(Protocol):
    """What differs between the action experts of the backbones."""

    has_causal_actions: bool

    @property
    def expert_tower(self) -> DecoderTower: ...

    def embed_times(self, times: Float[Tensor, "batch group"], step_count: int | None) -> Tensor:
        """Return [batch, group, ...]: every tensor that depends only on the flow time."""

    def get_expert_norms(self, time_embeddings: Tensor) -> list[Norm]:
        """Return the tower's norms in order, for the result of `embed_times`."""

    def embed_actions(
        self, actions: Float[Tensor, "batch sample chunk action"], time_embeddings: Tensor
    ) -> Float[Tensor, "batch sample chunk width"]:
        """Return a token for each noisy action."""

    def project_actions(self, features: Tensor) -> Tensor:
        """Return the velocity of each action, from the tower's last features."""


@dataclass(frozen=True)
class ExpertContext:
    """What stays fixed while a chunk is denoised.

    Attributes:
        past: Each expert layer's keys and values for the prefix.
        past_mask: The tokens of the prefix that are not padding.
        state_tokens: The tokens that precede each sample's actions, if any.
        plan_tokens: The soft tokens of the plan, if any.
        sees_plan: The samples that attend to the plan. None selects all.
    """

    past: list[KeyValues]
    past_mask: Bool[Tensor, "batch key"]
    state_tokens: Tokens | None
    plan_tokens: Tokens | None
    sees_plan: Bool[Tensor, "batch #sample"] | None


class ExpertVelocity:
    """A `flow.Velocity` for chunks [batch, sample, chunk, action] at times [batch, sample].

    Args:
        expert: The backbone's action expert.
        context: The prefix, the state and the plan.
        step_count: If given, every time must be one of `flow.iter_flow_times(step_count)`.
    """

    def __init__(self, expert: ActionExpert, context: ExpertContext, step_count: int | None) -> None:
        self.expert = expert
        self.context = context
        self.step_count = step_count
        # In a graph or a training step, the cost is the number of kernels, so the plan shares the actions' block.
        # In eager inference it is the number of tokens, so the plan's keys and values are computed once.
        shares_block = torch.is_grad_enabled() or get_active_path() is not ExecutionPath.EAGER
        self.has_plan_rows = context.plan_tokens is not None and shares_block
        self._block_inputs: dict[ExpertLayout, list[BlockInputs]] = {}

    def __call__(self, actions: Tensor, time: Tensor) -> Tensor:
        context = self.context
        batch_size, sample_count, chunk_size, _ = actions.shape
        if context.sees_plan is not None:
            sample_count = max(sample_count, context.sees_plan.shape[1])
        layout = ExpertLayout(
            plan_token_count=0 if context.plan_tokens is None else context.plan_tokens.shape[1],
            state_token_count=0 if context.state_tokens is None else context.state_tokens.shape[1],
            chunk_size=chunk_size,
            sample_count=sample_count,
            has_causal_actions=self.expert.has_causal_actions,
        )
        if layout not in self._block_inputs:
            self._block_inputs[layout] = self._prepare_block(layout)

        group_times = time.expand(batch_size, sample_count)
        if self.has_plan_rows:
            group_times = pad(group_times, (1, 0))  # The plan is clean, so its flow time is 0.
        time_embeddings = self.expert.embed_times(group_times, self.step_count)
        sample_actions = actions.expand(-1, sample_count, -1, -1)
        tokens = self._join_tokens(self.expert.embed_actions(sample_actions, time_embeddings[:, -sample_count:]))
        norms = self.expert.get_expert_norms(time_embeddings)
        features = self.expert.expert_tower.compute_features(tokens, norms, self._block_inputs[layout])

        sample_length = layout.state_token_count + chunk_size
        sample_features = features[:, -sample_count * sample_length :].unflatten(1, (sample_count, sample_length))
        return self.expert.project_actions(sample_features[:, :, -chunk_size:])

    def _join_tokens(self, action_tokens: Float[Tensor, "batch sample chunk width"]) -> Tokens:
        """Return the block's tokens in the order of `ExpertLayout`, as a float32 residual stream."""
        context = self.context
        parts = []
        if self.has_plan_rows and context.plan_tokens is not None:
            parts.append(context.plan_tokens)
        for sample_tokens in action_tokens.unbind(1):
            if context.state_tokens is not None:
                parts.append(context.state_tokens)
            parts.append(sample_tokens)
        return torch.cat([part.float() for part in parts], 1)

    def _prepare_block(self, layout: ExpertLayout) -> list[BlockInputs]:
        context = self.context
        tower = self.expert.expert_tower
        block = build_expert_block(layout, context.past_mask, context.sees_plan)
        if self.has_plan_rows:
            return tower.prepare_block(block, context.past)

        past = context.past
        plan_block, action_block = block.split_plan(layout.plan_token_count)
        if context.plan_tokens is not None:
            plan_time = torch.zeros(1, 1, device=context.plan_tokens.device)
            norms = self.expert.get_expert_norms(self.expert.embed_times(plan_time, self.step_count))
            plan_inputs = tower.prepare_block(plan_block, past)
            past = extend_past(past, tower.compute_key_values(context.plan_tokens.float(), norms, plan_inputs))
        return tower.prepare_block(action_block, past)
