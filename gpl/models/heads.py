"""Plan heads: p(z | c), for a normalized plan z and a context c.

`PlanHead` is the contract, and `register_head` adds an implementation. Two of the bundled heads are rectified flows.
The other two are the paper's baselines, which predict one plan for a scene.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from gpl.backbone import Context
from gpl.config import HeadConfig
from gpl.models.layers import AttentionPooling, NoisyPlanNet
from gpl.nn import flow
from gpl.nn.mlp import build_mlp
from gpl.utils.registry import Registry

type Plans = Float[Tensor, "batch k plan"]
type Modes = Int[Tensor, "batch k"]
type VelocityTransform = Callable[[flow.Velocity], flow.Velocity]
"""Maps a flow's velocity field to a steered one."""

NOISE_SAMPLE_COUNT = 4  # for each frame of a training batch
ESTIMATE_NOISE_STD = 0.3  # Without it, the mode-first network would identify the training frames by their estimates.
MIN_HYPOTHESIS_COUNT = 8
WINNER_LOSS_WEIGHT = 0.1


@dataclass(frozen=True)
class HeadInputs:
    """What a head may read of a batch of scenes. All tensors are on the head's device.

    Attributes:
        context: The base's image and prompt tokens in float32, with each feature standardized over the demos. Ignore
            the tokens whose `mask` is false: their number varies, and they are not zero. `pixels` is None.
        estimates: A point estimate of each mode's normalized plan in each scene, which is fitted before the head. In
            training, every mode's entry holds the held-out estimate for the frame's true mode, so select an entry by
            `modes` and never compare entries.
    """

    context: Context
    estimates: Float[Tensor, "batch mode plan"]


class LossNoise(NamedTuple):
    """The random numbers of one training step. They are sampled on the host, so that the loss can be a CUDA graph.

    The shapes and distributions are those of the default `PlanHead.sample_noise`. A head may ignore any field.

    Attributes:
        plans: Standard normal noise, `NOISE_SAMPLE_COUNT` samples for each frame.
        times: A flow time for each of those samples, uniform in [0, 1).
        conditions: Standard normal noise to add to a network's conditioning input. By default it has a plan's size.
    """

    plans: Plans
    times: Float[Tensor, "batch k"]
    conditions: Float[Tensor, "batch 1 condition"]

    @classmethod
    def from_generator(cls, batch_size: int, plan_size: int, condition_size: int, generator: torch.Generator) -> Self:
        """Sample all fields from `generator`, on the CPU."""
        plans = torch.randn(batch_size, NOISE_SAMPLE_COUNT, plan_size, generator=generator)
        times = torch.rand(batch_size, NOISE_SAMPLE_COUNT, generator=generator)
        conditions = torch.randn(batch_size, 1, condition_size, generator=generator)
        return cls(plans, times, conditions)


class PlanHead(nn.Module, ABC):
    """A trainable distribution over plans, given a scene.

    To add one, implement `compute_loss` and `sample_plans`. Then decorate the class with `@register_head("name")`, or
    declare it in the entry-point group `gpl.heads`, and fit with the config key `head.kind: name`. A process that loads
    the run needs the same registration.

    Units: every plan is normalized. It has only the dimensions that vary in the demos, each with zero mean and about
    unit variance. A mode is an index below `mode_count`.

    State: the constructor runs on the CPU with the global generator seeded, both to fit and to load a run. Its
    arguments alone must determine the names and shapes in `state_dict`, which the run stores, and no two entries may
    share memory. The parameters are trained with AdamW, and a resumed fit restores only those. `eval` is never called.

    Purity: `compute_loss` and `sample_plans` may be called repeatedly on the same input. They must change no state and
    take all random numbers from `noise`, which rules out dropout and batch normalization. A row's plans must not depend
    on the other rows, which may be padding or belong to other episodes.

    CUDA graphs: on a GPU both methods are captured. They must not read a tensor's value on the host (`item`, `tolist`,
    `if tensor`), index with a boolean mask, or create a tensor from Python data. A method that does still works, but
    runs eagerly after a warning.

    Args:
        config: The `head` section of the fit's config. `width`, `reading` and `flow_steps` are for the head to use.
        context_width: The number of features of a context token.
        plan_size: The number of dimensions of a normalized plan.
        mode_count: The number of modes, which is at least 1.

    Attributes:
        is_mode_conditioned: Whether `sample_plans` returns plans in the `modes` that it receives. If true, the planner
            labels the plans with those modes, and training oversamples the episodes' first frames. If false, a
            classifier labels the plans, and a request takes effect only through `guide` and the selection of a plan.
    """

    is_mode_conditioned = False

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__()
        self.config = config
        self.plan_size = plan_size
        self.mode_count = mode_count

    def sample_noise(self, batch_size: int, generator: torch.Generator) -> LossNoise:
        """Sample the `noise` of one call to `compute_loss`, on the CPU.

        An override may change the shapes and distributions. It must return a `LossNoise` of three tensors, whose shapes
        are the same in every step.

        Args:
            batch_size: The number of frames.
            generator: The only source of random numbers, so that a fit is reproducible.
        """
        return LossNoise.from_generator(batch_size, self.plan_size, self.plan_size, generator)

    @abstractmethod
    def compute_loss(self, inputs: HeadInputs, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        """Return the scalar loss of a batch of training frames, as a mean over the batch.

        Args:
            inputs: The frames' scenes.
            plans: Each frame's demonstrated plan, of shape [batch, 1, plan_size].
            modes: Each frame's mode, of shape [batch, 1].
            noise: The result of `sample_noise`, on the head's device.
        """

    @abstractmethod
    def sample_plans(self, inputs: HeadInputs, modes: Modes, noise: Plans, guide: VelocityTransform) -> Plans:
        """Return k plans for each scene, with the shape of `noise`. It is called with gradients disabled.

        Args:
            inputs: The scenes.
            modes: A mode for each plan, of shape [batch, k], sampled from the mode prior within the request. Ignore
                it unless `is_mode_conditioned` is true.
            noise: Standard normal samples of shape [batch, k, plan_size].
            guide: Applies the request. A flow integrates `guide(velocity)` in place of `velocity`, for instance with
                `gpl.nn.flow.integrate_velocity`, and any other head ignores it. `velocity` maps noisy plans and times
                [batch, k] to dz/dt, with noise at t = 1. It must be differentiable with respect to the plans, and on a
                GPU it is compiled with `torch.compile`.
        """


HEADS: Registry[type[PlanHead]] = Registry("plan head", "gpl.heads")
register_head = HEADS.register


@register_head("mode-first")
class ModeFirstFlow(PlanHead):
    """p(z | c, m). Since it receives the mode, the head has no reason to memorize each training scene's mode.

    The scene enters through the mode's estimate μ, and a network models the distribution around it. The predicted clean
    plan is ẑ = μ + net(z_t - (1 - t) μ, t, μ, m), so that v = (z_t - ẑ) / t.
    """

    is_mode_conditioned = True

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__(config, context_width, plan_size, mode_count)
        condition_size = plan_size + mode_count
        self.net = NoisyPlanNet(plan_size, condition_size, config.width, plan_size)

    def compute_loss(self, inputs: HeadInputs, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        predict_clean_plans = self._make_denoiser(inputs, modes, ESTIMATE_NOISE_STD * noise.conditions)
        noisy_plans = flow.add_noise(plans, noise.plans, noise.times)
        plan_errors = predict_clean_plans(noisy_plans, noise.times) - plans
        min_time = 1 / self.config.flow_steps  # No Euler step starts at a lower time.
        velocity_errors = plan_errors / noise.times[..., None].clamp(min=min_time)
        return velocity_errors.square().mean()

    def sample_plans(self, inputs: HeadInputs, modes: Modes, noise: Plans, guide: VelocityTransform) -> Plans:
        predict_clean_plans = self._make_denoiser(inputs, modes)

        def compute_velocity(plans: Plans, time: Tensor) -> Plans:
            return (plans - predict_clean_plans(plans, time)) / time[..., None]

        return flow.integrate_velocity(guide(compute_velocity), noise, self.config.flow_steps)

    def _make_denoiser(
        self, inputs: HeadInputs, modes: Modes, estimate_noise: Tensor | float = 0
    ) -> Callable[[Plans, Tensor], Plans]:
        one_hot_modes = one_hot(modes, self.mode_count).float()
        estimates = one_hot_modes @ inputs.estimates
        condition = torch.cat([estimates + estimate_noise, one_hot_modes], dim=-1)

        def predict_clean_plans(noisy_plans: Plans, time: Tensor) -> Plans:
            centered_plans = noisy_plans - (1 - time[..., None]) * estimates
            return estimates + self.net(centered_plans, time, condition)

        return predict_clean_plans


@register_head("plain")
class PlainFlow(PlanHead):
    """The paper's head: one flow over the plans of all modes."""

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__(config, context_width, plan_size, mode_count)
        condition_size = mode_count * config.reading
        self.reader = AttentionPooling(context_width, condition_size)
        self.net = NoisyPlanNet(plan_size, condition_size, config.width, plan_size)

    def compute_loss(self, inputs: HeadInputs, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        velocity = self._make_velocity(inputs)
        return flow.compute_squared_error(velocity, plans, noise.plans, noise.times).mean()

    def sample_plans(self, inputs: HeadInputs, modes: Modes, noise: Plans, guide: VelocityTransform) -> Plans:
        velocity = guide(self._make_velocity(inputs))
        return flow.integrate_velocity(velocity, noise, self.config.flow_steps)

    def _make_velocity(self, inputs: HeadInputs) -> flow.Velocity:
        condition = self.reader(inputs.context)[:, None]
        return lambda plans, time: self.net(plans, time, condition)


@register_head("regression")
class Regression(PlanHead):
    """Least-squares regression, which averages the valid plans."""

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__(config, context_width, plan_size, mode_count)
        self.net = _build_context_regressor(config, context_width, mode_count, plan_size)

    def compute_loss(self, inputs: HeadInputs, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        return mse_loss(self.net(inputs.context)[:, None], plans)

    def sample_plans(self, inputs: HeadInputs, modes: Modes, noise: Plans, guide: VelocityTransform) -> Plans:
        return self.net(inputs.context)[:, None].expand_as(noise)


@register_head("winner-take-all")
class WinnerTakeAll(PlanHead):
    """Several hypotheses, of which a demo trains only the nearest. It predicts the one most likely to be nearest."""

    def __init__(self, config: HeadConfig, context_width: int, plan_size: int, mode_count: int) -> None:
        super().__init__(config, context_width, plan_size, mode_count)
        hypothesis_count = max(MIN_HYPOTHESIS_COUNT, mode_count)
        output_size = hypothesis_count * (plan_size + 1)  # a plan and a logit for each
        self.net = _build_context_regressor(config, context_width, mode_count, output_size)

    def compute_loss(self, inputs: HeadInputs, plans: Plans, modes: Modes, noise: LossNoise) -> Tensor:
        hypotheses, logits = self._predict_hypotheses(inputs)
        errors = (hypotheses - plans).square().mean(dim=-1)
        winner_errors, winner_indices = errors.min(dim=1)
        return winner_errors.mean() + WINNER_LOSS_WEIGHT * cross_entropy(logits, winner_indices)

    def sample_plans(self, inputs: HeadInputs, modes: Modes, noise: Plans, guide: VelocityTransform) -> Plans:
        hypotheses, logits = self._predict_hypotheses(inputs)
        best_indices = logits.argmax(dim=1)[:, None, None]
        return hypotheses.take_along_dim(best_indices, dim=1).expand_as(noise)

    def _predict_hypotheses(self, inputs: HeadInputs) -> tuple[Plans, Float[Tensor, "batch k"]]:
        """Return the hypotheses and their logits."""
        outputs = self.net(inputs.context).unflatten(1, (-1, self.plan_size + 1))
        return outputs[..., :-1], outputs[..., -1]


def _build_context_regressor(config: HeadConfig, context_width: int, mode_count: int, output_size: int) -> nn.Module:
    pooled_size = mode_count * config.reading
    pooling = AttentionPooling(context_width, pooled_size)
    return nn.Sequential(pooling, build_mlp(pooled_size, config.width, output_size))
