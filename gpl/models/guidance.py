"""Steering: guidance of the plan flow toward a request.

A flow's velocity and its score are related by v = -(z_t + t ∇log p(z_t)) / (1 - t). So multiplying the density by
p(m | z_t)^w, for a classifier of noisy plans, changes the velocity to

    v - w · t / (1 - t) · ∇log p(m | z_t, t, c)

For a limit or a cost, its value at the predicted clean plan ẑ = z_t - t v replaces -log p.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gpl.backbone import Context
from gpl.config import HeadConfig
from gpl.models.heads import LossNoise, Modes, Plans, VelocityTransform
from gpl.models.layers import AttentionPooling, NoisyPlanNet
from gpl.nn import flow
from gpl.plans.space import PlanSpace
from gpl.requests.constraint import PlanConstraint, compute_inverse_std

MAX_GUIDANCE_SCALE = 10.0  # on t / (1 - t), which has a pole at pure noise
CONTEXT_PENALTY_WEIGHT = 0.1
COST_GUIDANCE_SCALE = 0.25  # the shift of the samples for each unit of weight, in standard deviations of a penalty
MAX_COST_GRADIENT_NORM = 1.0  # in standard deviations of the plan

type ModeMask = Bool[Tensor, "batch mode"]
type ModeLogits = Float[Tensor, "batch k mode"]


class ModeClassifier(nn.Module):
    """p(m | z_t, t, c). The context features are scaled by 1 - t, so that pure noise has no mode in any scene.

    Every context that its methods take is standardized, and every plan is normalized.

    Args:
        config: The plan head's config, which also sets the sizes of this network.
        context_width: The number of features of a token.
        plan_size: The number of dimensions of a plan.
        mode_count: The number of modes.
    """

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__()
        self.plan_size = plan_size
        self.condition_size = config.reading
        self.reader = AttentionPooling(context_width, self.condition_size)
        self.net = NoisyPlanNet(plan_size, self.condition_size, config.width // 2 + 1, mode_count)

    def forward(self, plans: Plans, time: Tensor, context_features: Float[Tensor, "batch condition"]) -> ModeLogits:
        condition = (1 - time[..., None]) * context_features[:, None]
        return self.net(plans, time, condition)

    def sample_noise(self, batch_size: int, generator: torch.Generator) -> LossNoise:
        """Sample the `noise` of one call to `compute_loss`, on the CPU."""
        return LossNoise.from_generator(batch_size, self.plan_size, self.condition_size, generator)

    def compute_loss(self, context: Context, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        """Return the cross-entropy on noisy plans, for `plans` and `modes` with k = 1.

        The context features get noise and an L2 penalty. Otherwise they would identify each training scene's mode.
        """
        context_features = self.reader(context)
        noisy_plans = flow.add_noise(plans, noise.plans, noise.times)
        noisy_features = context_features + noise.conditions[:, 0]
        logits = self(noisy_plans, noise.times, noisy_features)
        classification_loss = cross_entropy(logits.mT, modes.expand_as(noise.times))
        context_penalty = context_features.square().sum(dim=1).mean()
        return classification_loss + CONTEXT_PENALTY_WEIGHT * context_penalty

    def predict_modes(self, context: Context, plans: Plans, task_mask: ModeMask) -> Modes:
        """Return the most likely mode of each clean plan, among the modes in `task_mask`."""
        time = plans.new_zeros(plans.shape[:2])
        logits = self(plans, time, self.reader(context))
        return _mask_logits(logits, task_mask).argmax(dim=-1)

    def make_guidance(
        self,
        context: Context,
        task_mask: ModeMask,
        allowed_mask: ModeMask,
        weight: Tensor | float,
    ) -> VelocityTransform:
        """Return a transform that adds classifier guidance to a velocity.

        Args:
            context: The scenes.
            task_mask: The modes of each row's task, over which the probabilities are normalized.
            allowed_mask: The modes to steer each row toward.
            weight: The guidance weight w, as a scalar or with the shape [batch, 1, 1].
        """
        context_features = self.reader(context)

        def compute_negative_log_likelihood(plans: Plans, time: Tensor) -> Tensor:
            logits = _mask_logits(self(plans, time, context_features), task_mask)
            allowed_log_probabilities = _mask_logits(logits.log_softmax(dim=-1), allowed_mask)
            return -allowed_log_probabilities.logsumexp(dim=-1).sum()

        def compute_correction(plans: Plans, time: Tensor) -> Plans:
            scale = weight * _compute_guidance_scale(time)
            return scale * torch.func.grad(compute_negative_log_likelihood)(plans, time)

        def add_guidance(velocity: flow.Velocity) -> flow.Velocity:
            return lambda plans, time: velocity(plans, time) + compute_correction(plans, time)

        return add_guidance


def make_cost_guidance(
    constraints: Sequence[PlanConstraint],
    space: PlanSpace,
    unguided_plans: Plans,
    weight: float,
) -> VelocityTransform:
    """Return a transform that steers a velocity toward lower values of the limits and costs.

    Each penalty is divided by its standard deviation over `unguided_plans`. So the samples stay within the head's
    distribution, and a request outside of it is left unsatisfied.

    Args:
        constraints: Each row's request.
        space: The run's plan space. Penalties are computed in the dataset's units, on the CPU.
        unguided_plans: Normalized samples without this guidance.
        weight: The guidance weight w.
    """
    penalty_scales = {}
    for row, constraint in enumerate(constraints):
        if constraint.has_penalties:
            row_plans = space.unnormalize_plans(unguided_plans[row].cpu())
            penalty_scales[row] = compute_inverse_std(constraint.compute_penalties(row_plans))

    def compute_total_penalty(normalized_plans: Plans) -> Tensor:
        plans = space.unnormalize_plans(normalized_plans.cpu())
        row_penalties = []
        for row, scales in penalty_scales.items():
            penalties = constraints[row].compute_penalties(plans[row])
            row_penalties.append((penalties * scales).sum())
        # The zero term keeps the result in the autograd graph if no cost has a gradient.
        return sum(row_penalties) + 0 * plans.sum()

    def add_guidance(velocity: flow.Velocity) -> flow.Velocity:
        def compute_guided_velocity(plans: Plans, time: Tensor) -> Plans:
            with torch.enable_grad():
                plans = plans.detach().requires_grad_()
                unguided_velocity = velocity(plans, time)
                clean_plans = plans - time[..., None] * unguided_velocity
                (gradient,) = torch.autograd.grad(compute_total_penalty(clean_plans), plans)
            finite_gradient = gradient.nan_to_num(nan=0, posinf=0, neginf=0)
            correction = _clip_norms(COST_GUIDANCE_SCALE * weight * finite_gradient)
            return unguided_velocity.detach() + _compute_guidance_scale(time) * correction

        return compute_guided_velocity

    return add_guidance


def _mask_logits(logits: ModeLogits, mask: ModeMask) -> ModeLogits:
    return logits.masked_fill(~mask[:, None], -torch.inf)


def _compute_guidance_scale(time: Float[Tensor, "batch k"]) -> Float[Tensor, "batch k 1"]:
    scale = time / (1 - time)
    return scale.clamp(max=MAX_GUIDANCE_SCALE)[..., None]


def _clip_norms(gradients: Plans) -> Plans:
    """Limit the norm of each sample's gradient to `MAX_COST_GRADIENT_NORM`."""
    clipped_gradients = gradients.flatten(0, 1).renorm(p=2, dim=0, maxnorm=MAX_COST_GRADIENT_NORM)
    return clipped_gradients.view_as(gradients)
