"""The executor: the base's action expert, fine-tuned to read a plan as soft tokens."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from gpl.backbone import Backbone, Context, Prefix
from gpl.config import ExecutorConfig, NewSceneConfig
from gpl.models.estimator import PlanEstimator
from gpl.nn import flow
from gpl.nn.mlp import build_mlp
from gpl.nn.runner import move_tensor

PROJECTOR_WIDTH = 128
PROJECTOR_DEPTH = 2
NEW_SCENE_PROJECTOR_DEPTH = 3
FEW_STEP_COUNT = 2  # the short denoising schedule, whose flow times `few_step_fraction` oversamples


@dataclass(frozen=True)
class ExecutorBatch:
    """Normalized training frames, with all the random numbers of their loss.

    Attributes:
        state: The state.
        plan: The plan. To compute a loss, it must be a result of `Executor.append_tracking`.
        actions: The demonstrated chunk, without padding dimensions.
        valid_mask: False for a chunk's steps after the end of its episode.
        noise: Standard normal noise for each sample.
        time: The flow time of each sample.
        sees_plan: False for the frames whose plan is dropped.
        sees_context: False for the frames whose prefix is dropped.
        sees_keypoints: False for the frames whose keypoints are dropped, as if their objects were occluded.
    """

    state: Float[Tensor, "batch state"]
    plan: Float[Tensor, "batch plan"]
    actions: Float[Tensor, "batch chunk action"]
    valid_mask: Bool[Tensor, "batch chunk"]
    noise: Float[Tensor, "batch sample chunk max_action"]
    time: Float[Tensor, "batch sample"]
    sees_plan: Bool[Tensor, "batch 1"]
    sees_context: Bool[Tensor, "batch"]
    sees_keypoints: Bool[Tensor, "batch"]

    def __getitem__(self, rows: slice) -> "ExecutorBatch":
        return ExecutorBatch(*(tensor[rows] for tensor in self.tensors))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The fields, in the order of the constructor's parameters."""
        return tuple(vars(self).values())


def flatten_inputs(prefix: Prefix, batch: ExecutorBatch) -> tuple[Tensor, ...]:
    """Return the tensors of a prefix and a batch, in the order in which `Executor.compute_loss` takes them."""
    return prefix.cache, prefix.context.tokens, prefix.context.mask, *batch.tensors


@dataclass(frozen=True)
class NewScene:
    """What an executor needs in a scene whose objects the base's features do not locate.

    Attributes:
        config: The training settings for such a scene.
        estimator: The source of the keypoints.
    """

    config: NewSceneConfig
    estimator: PlanEstimator

    @classmethod
    def from_estimator(cls, estimator: PlanEstimator | None, config: NewSceneConfig) -> Self | None:
        """Return None unless `estimator` was fitted in a new scene."""
        if estimator is None or not estimator.layout.is_new_scene:
            return None
        return cls(config, estimator)

    def sample_keypoint_mask(self, batch_size: int, generator: torch.Generator) -> Bool[Tensor, "batch"]:
        """Return False for the training frames whose keypoints are to be dropped."""
        return torch.rand(batch_size, generator=generator) >= self.config.keypoint_dropout

    def drop_keypoints(
        self,
        tracked_plans: Float[Tensor, "batch input"],
        modes: Int[Tensor, "batch"],
        sees_keypoints: Bool[Tensor, "batch"],
    ) -> Float[Tensor, "batch input"]:
        """Return a result of `Executor.append_tracking`, with no keypoint visible where `sees_keypoints` is false."""
        device = tracked_plans.device
        layout = self.estimator.layout
        plans = tracked_plans[:, : tracked_plans.shape[1] - layout.tracking_size]
        absent_keypoints = plans.new_zeros(len(plans), len(layout.keypoint_cameras), 3)
        tracking = self.estimator.compute_tracking(absent_keypoints, plans, move_tensor(modes, device))
        row_mask = move_tensor(sees_keypoints, device)[:, None]
        return torch.where(row_mask, tracked_plans, torch.cat([plans, tracking], dim=1))


class Executor:
    """Conditions the action expert on a plan.

    The constructor modifies `backbone`: it calls `Backbone.trainable`, which adds a new LoRA unless the whole expert is
    to be trained.

    Args:
        backbone: The base.
        config: What to train, and how training batches are sampled.
        plan_size: The number of dimensions of a normalized plan.
        state_size: The number of dimensions of the state.
        new_scene: If set, the projector also reads the current keypoints, and the base's features are dropped in the
            fraction `context_dropout` of the training frames. If that is 1, they are dropped at inference too.

    Attributes:
        projector: Maps a plan and the state to soft tokens.
        weights: The trainable weights of the projector and the expert, by the names that a run stores them under.
    """

    def __init__(
        self,
        backbone: Backbone,
        config: ExecutorConfig,
        plan_size: int,
        state_size: int,
        new_scene: NewScene | None = None,
    ) -> None:
        self.backbone = backbone
        self.config = config
        self.new_scene = new_scene
        self.context_dropout = new_scene.config.context_dropout if new_scene else 0
        self.projector = self._build_projector(plan_size + state_size).to(backbone.device)
        projector_weights = dict(self.projector.named_parameters(prefix="projector"))
        expert_weights = backbone.trainable(config.scope, config.lora_rank, config.lora_targets)
        self.weights = projector_weights | expert_weights

    def _build_projector(self, input_size: int) -> nn.Sequential:
        width = PROJECTOR_WIDTH
        depth = PROJECTOR_DEPTH
        if self.new_scene is not None:
            input_size += self.new_scene.estimator.layout.tracking_size
            width = self.new_scene.config.projector_width
            depth = NEW_SCENE_PROJECTOR_DEPTH
        token_count = self.config.plan_tokens
        mlp = build_mlp(input_size, width, token_count * self.backbone.token_width, depth)
        return nn.Sequential(mlp, nn.Unflatten(-1, (token_count, -1)))

    @torch.no_grad()
    def append_tracking(
        self,
        plans: Float[Tensor, "batch plan"],
        context: Context,
        modes: Int[Tensor, "batch"] | None,
        is_anchored: Bool[Tensor, "batch"] | None = None,
    ) -> Tensor:
        """Return the `plan` argument of the other methods: `plans`, followed in a new scene by the current keypoints.

        Args:
            plans: The normalized plans.
            context: The base's features of the current frames, not standardized.
            modes: The plans' modes. They are required only in a new scene.
            is_anchored: The rows whose plan is for a requested pixel, as in `PlanEstimator.detect_for_plans`.
        """
        if self.new_scene is None:
            return plans
        assert modes is not None
        estimator = self.new_scene.estimator
        plans = move_tensor(plans, self.backbone.device)
        modes = move_tensor(modes, self.backbone.device)
        keypoints = estimator.detect_for_plans(context, plans, modes, is_anchored)
        tracking = estimator.compute_tracking(keypoints, plans, modes)
        return torch.cat([plans, tracking], dim=1)

    def project_plan(self, plan: Tensor, state: Tensor) -> Float[Tensor, "batch token width"]:
        """Return the soft tokens. The state is an input, so that they can encode the plan relative to the robot."""
        device = self.backbone.device
        return self.projector(torch.cat([plan.to(device), state.to(device)], dim=-1))

    def make_batch(
        self,
        state: Tensor,
        plan: Tensor,
        actions: Tensor,
        valid_mask: Tensor,
        generator: torch.Generator,
        few_step_fraction: float | None = None,
    ) -> ExecutorBatch:
        """Sample the noise, the flow times and the dropout masks for some training frames, on the CPU.

        Args:
            state: The normalized states.
            plan: The normalized plans.
            actions: The normalized chunks.
            valid_mask: False for a chunk's steps after the end of its episode.
            generator: The source of all random numbers.
            few_step_fraction: Overrides `config.few_step_fraction`.
        """
        if few_step_fraction is None:
            few_step_fraction = self.config.few_step_fraction
        spec = self.backbone.spec
        batch_size = len(actions)
        sample_shape = (batch_size, self.config.noise_samples)
        noise = torch.randn(*sample_shape, spec.chunk, spec.max_action, generator=generator)
        uniform_samples = torch.rand(sample_shape, generator=generator)
        time = self._compute_flow_times(uniform_samples, few_step_fraction)
        sees_plan = torch.rand(batch_size, 1, generator=generator) >= self.config.plan_dropout
        sees_context = torch.ones(batch_size, dtype=torch.bool)
        if self.context_dropout:
            sees_context = torch.rand(batch_size, generator=generator) >= self.context_dropout
        sees_keypoints = torch.ones(batch_size, dtype=torch.bool)
        if self.new_scene is not None:
            sees_keypoints = self.new_scene.sample_keypoint_mask(batch_size, generator)
        return ExecutorBatch(state, plan, actions, valid_mask, noise, time, sees_plan, sees_context, sees_keypoints)

    def _compute_flow_times(self, uniform_samples: Tensor, fraction: float) -> Tensor:
        """Map samples in [0, 1) to flow times: `fraction` of them on the short schedule, the rest as in the base."""
        is_few_step = uniform_samples < fraction
        base_quantiles = (uniform_samples - fraction).clamp(min=0) / (1 - fraction)
        times = self.backbone.training_times(base_quantiles)
        step_indices = (uniform_samples[is_few_step] / fraction * FEW_STEP_COUNT).floor()
        times[is_few_step] = 1 - step_indices / FEW_STEP_COUNT
        return times

    def compute_frame_losses(self, prefix: Prefix, batch: ExecutorBatch) -> Float[Tensor, "batch"]:
        """Return each frame's flow loss: the mean over samples and action dimensions, summed over the valid steps."""
        device = self.backbone.device
        batch = ExecutorBatch(*(tensor.to(device) for tensor in batch.tensors))
        if self.context_dropout:
            prefix = self._mask_prefix(prefix, batch.sees_context)
        action_size = batch.actions.shape[-1]
        padding_size = self.backbone.spec.max_action - action_size
        padded_actions = pad(batch.actions, (0, padding_size))[:, None]
        uses_bf16 = prefix.cache.dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16):
            plan_tokens = self.project_plan(batch.plan, batch.state)
            velocity = self.backbone.denoiser(prefix, batch.state, plan_tokens, batch.sees_plan)
            errors = flow.compute_squared_error(velocity, padded_actions, batch.noise, batch.time)
        step_losses = errors[..., :action_size].mean(dim=(1, 3))
        return (step_losses * batch.valid_mask).sum(dim=1)

    def compute_loss(self, frame_weights: Float[Tensor, "batch"], *tensors: Tensor) -> dict[str, Tensor]:
        """Return the weighted sum of `compute_frame_losses`. It takes only tensors, so that a runner can capture it.

        Args:
            frame_weights: The weight of each frame's loss.
            tensors: The result of `flatten_inputs`.
        """
        cache, context_tokens, context_mask, *batch_tensors = tensors
        prefix = Prefix(cache, Context(context_tokens, context_mask))
        frame_losses = self.compute_frame_losses(prefix, ExecutorBatch(*batch_tensors))
        return {"action": (frame_losses * frame_weights).sum()}

    def make_velocity(
        self,
        prefix: Prefix,
        state: Tensor,
        plan: Tensor,
        guidance: float,
        step_count: int | None = None,
    ) -> flow.Velocity:
        """Return the velocity for inference, v = v(no plan) + w (v(plan) - v(no plan)).

        Args:
            prefix: The result of the VLM pass.
            state: The normalized state.
            plan: The result of `append_tracking`.
            guidance: The weight w. Unless it is 1, the two branches run as two samples of one batch, and the velocity
                takes only one noise sample for each row.
            step_count: If set, the velocity is valid only at multiples of 1 / step_count.
        """
        plan_tokens = self.project_plan(plan, state)
        batch_size = len(plan)
        device = plan_tokens.device
        if self.context_dropout == 1:
            sees_context = torch.zeros(batch_size, dtype=torch.bool, device=device)
            prefix = self._mask_prefix(prefix, sees_context)
        if guidance == 1:
            return self.backbone.denoiser(prefix, state, plan_tokens, None, step_count)
        # This is [False, True], without the copy from the host that a CUDA graph cannot capture.
        sees_plan = (torch.arange(2, device=device) > 0).expand(batch_size, 2)
        branch_velocity = self.backbone.denoiser(prefix, state, plan_tokens, sees_plan, step_count)

        def compute_guided_velocity(actions: Tensor, time: Tensor) -> Tensor:
            without_plan, with_plan = branch_velocity(actions, time).split(1, dim=1)
            return torch.lerp(without_plan, with_plan, guidance)

        return compute_guided_velocity

    def _mask_prefix(self, prefix: Prefix, sees_context: Bool[Tensor, "batch"]) -> Prefix:
        """Drop the prefix where `sees_context` is false. One token of zeros remains, as cross-attention needs a key."""
        token_count = 1 if self.context_dropout == 1 else None
        cache = prefix.cache[:, :token_count]
        tokens = prefix.context.tokens[:, :token_count]
        is_first_token = torch.arange(cache.shape[1], device=cache.device) == 0
        mask = prefix.context.mask[:, :token_count] & (sees_context[:, None] | is_first_token)
        trailing_shape = (1,) * (cache.ndim - 1)
        masked_cache = cache * sees_context.view(-1, *trailing_shape)
        masked_tokens = tokens * sees_context[:, None, None]
        return Prefix(masked_cache, Context(masked_tokens, mask))
