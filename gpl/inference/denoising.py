"""Sampling of normalized action chunks."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.backbone import Backbone, Context, Prefix
from gpl.models.executor import Executor
from gpl.models.heads import VelocityTransform
from gpl.nn import flow


@dataclass(frozen=True)
class ChunkSampler:
    """Integrates the action expert's flow. Equal samplers share their CUDA graphs.

    Attributes:
        backbone: The frozen base.
        executor: The run's executor, or None for the stock policy.
        guidance: The weight of plan guidance.
        step_count: The number of Euler steps.
    """

    backbone: Backbone
    executor: Executor | None
    guidance: float
    step_count: int

    def sample_chunks(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        noise: Float[Tensor, "batch sample chunk max_action"],
        plans: Float[Tensor, "batch plan"] | None,
        modes: Int[Tensor, "batch"] | None = None,
        guide: VelocityTransform | None = None,
        is_anchored: Bool[Tensor, "batch"] | None = None,
    ) -> Float[Tensor, "batch sample chunk max_action"]:
        """Return one normalized chunk for each noise sample, on the backbone's device.

        Args:
            prefix: The VLM's output.
            state: The normalized state.
            noise: The initial value of the flow.
            plans: The normalized plans, or None for the stock policy.
            modes: The plans' modes, which an executor that tracks keypoints needs.
            guide: A transformation of the velocity. It is arbitrary Python code, so it runs on the eager path.
            is_anchored: The rows whose plan is for a requested pixel, or None if there are none.
        """
        runner = self.backbone.runner
        run_pass = runner if guide is None else runner.run_eager
        context = prefix.context
        prefix_tensors = (prefix.cache, context.tokens, context.mask, context.pixels)
        if self.executor is None or self.executor.new_scene is None:
            is_anchored = None
        elif is_anchored is None and not runner.is_eager:  # One graph serves both cases, so a request compiles nothing.
            is_anchored = torch.zeros(len(state), dtype=torch.bool)
        conditions = (plans, modes, is_anchored)
        # Bound methods compare their objects by identity, so `self` is passed as an argument.
        return run_pass(ChunkSampler._integrate_flow, self, *prefix_tensors, state, noise, *conditions, guide)

    def _integrate_flow(
        self,
        cache: Tensor,
        context_tokens: Tensor,
        mask: Bool[Tensor, "batch token"],
        pixels: Tensor | None,
        state: Tensor,
        noise: Tensor,
        plans: Tensor | None,
        modes: Tensor | None,
        is_anchored: Tensor | None,
        guide: VelocityTransform | None,
    ) -> Tensor:
        prefix = Prefix(cache, Context(context_tokens, mask, pixels))
        if self.executor is None or plans is None:
            velocity = self.backbone.denoiser(prefix, state, None, None, self.step_count)
        else:
            conditions = self.executor.append_tracking(plans, prefix.context, modes, is_anchored)
            velocity = self.executor.make_velocity(prefix, state, conditions, self.guidance, self.step_count)
        if guide is not None:
            velocity = guide(velocity)
        return flow.integrate_velocity(velocity, noise, self.step_count)
