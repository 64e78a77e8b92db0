"""The demos as a fit trains on them: labeled, normalized, and weighted toward the frames where a plan matters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.backbone import Backbone, Context
from gpl.data.robot import RobotInterface
from gpl.fitting.labelling import Labelling
from gpl.fitting.mode_ambiguity import compute_mode_ambiguity
from gpl.fitting.prefix_cache import PrefixCache
from gpl.models.estimator import limit_group_memory
from gpl.models.executor import Executor, ExecutorBatch, NewScene
from gpl.nn.compilation import ExecutionPath
from gpl.nn.loop import run_training
from gpl.nn.rng import seed_initialization
from gpl.plans.space import PlanSpace

BASE_FRAME_WEIGHT = 0.25  # of a frame whose mode is unambiguous. An even choice between two modes adds 0.5.
PRIMING_BATCH_SIZE = 256
PRIMING_LEARNING_RATE = 1e-2
PRIMED_ACTION_SCALE = 0.3  # the magnitude of a normalized action in a plan token
# The fraction of a new scene's training plans that come from the first frame, as they do by default at inference.
HELD_PLAN_FRACTION = 0.7
MAX_NOISE_EPISODES = 512  # whose estimation errors give the covariance of a new scene's plan noise
MAX_PLAN_NOISE = 0.25  # in standard deviations of the plan. More would train the expert to ignore the plan.

type Rows = Int[np.ndarray, "batch"]
type Plans = Float[Tensor, "batch plan"]
type PrimingBatch = tuple[Tensor, Tensor, Tensor]
"""The projector's plan input, the normalized states and the target actions."""


@dataclass(frozen=True)
class KeypointFrames:
    """Some rows of the demos, with the keypoints in each."""

    rows: Int[np.ndarray, "frame"]
    keypoints: Float[Tensor, "frame keypoint 3"]


class TrainingData:
    """Normalized states, actions and plans by row, and the batches that the executor trains on.

    Args:
        backbone: The frozen base.
        labelling: The demos, with each frame's plan and mode.
        interface: The conversion between the demos' robot and the base.

    Attributes:
        segments: The task and the mode of each segment, which is a run of an episode's frames that share both.
        space: The plan space of the run.
        cache: The encoder of the frames.
    """

    def __init__(self, backbone: Backbone, labelling: Labelling, interface: RobotInterface) -> None:
        self.backbone = backbone
        self.labelling = labelling
        self.interface = interface
        self.table = labelling.table
        self.config = labelling.config
        frame_labels = np.column_stack([self.table.task, labelling.mode])
        self.segments = frame_labels[np.unique(labelling.segment_starts)]
        space = PlanSpace.from_format(labelling.format, labelling.modes.names, self.table.tasks, self.segments)
        self.space = limit_group_memory(space, backbone, len(interface.used_cameras))
        self.cache = PrefixCache(backbone, self.table, interface, self.config.cache_gb)
        self._estimate_errors: Tensor | None = None

    @cached_property
    def weights(self) -> Float[Tensor, "frame"]:
        """Each frame's sampling weight, which increases with the ambiguity of its mode."""
        ambiguity = compute_mode_ambiguity(self.table, self.labelling.mode)
        return torch.from_numpy(BASE_FRAME_WEIGHT + ambiguity).float()

    def get_states(self, rows: Rows) -> Float[Tensor, "batch state"]:
        """Return the normalized states at `rows`."""
        states = torch.from_numpy(self.table.state[rows])
        return self.interface.state.normalize(states)

    def get_action_chunks(
        self, rows: Rows, length: int
    ) -> tuple[Float[Tensor, "batch chunk action"], Bool[Tensor, "batch chunk"]]:
        """Return the result of `FrameTable.get_action_chunks`, with the actions in the model's units."""
        chunks, valid_mask = self.table.get_action_chunks(rows, length)
        states = torch.from_numpy(self.table.state[rows])
        return self.interface.encode_actions(chunks, states), valid_mask

    def get_plans(self, rows: Rows) -> Plans:
        """Return the normalized plans at `rows`."""
        plans = torch.from_numpy(self.labelling.plans[rows])
        return self.space.normalize_plans(plans)

    def get_modes(self, rows: Rows) -> Int[Tensor, "batch"]:
        """Return the mode indices at `rows`."""
        return torch.from_numpy(self.labelling.mode[rows])

    def sample_noisy_plans(self, rows: Rows, plan_error: Tensor, generator: torch.Generator) -> Plans:
        """Sample training plans with the age and error that plans have at inference.

        Args:
            rows: Frame indices. Each takes the plan of a uniformly sampled frame from its segment's start to itself.
            plan_error: The held-out error of each plan dimension. It is the noise's standard deviation, up to
                `MAX_PLAN_NOISE`.
            generator: The source of the ages and the noise.

        Returns:
            The normalized plans.
        """
        uniform_samples = torch.rand(len(rows), generator=generator, dtype=torch.float64)
        candidate_counts = rows - self.labelling.segment_starts[rows] + 1
        ages = (uniform_samples.numpy() * candidate_counts).astype(int)
        plans = self.get_plans(rows - ages)
        noise_std = plan_error.cpu().clamp(max=MAX_PLAN_NOISE)
        noise = torch.randn(plans.shape, generator=generator)
        return plans + noise_std * noise

    def make_batch(
        self,
        executor: Executor,
        rows: Rows,
        plan_error: Tensor,
        generator: torch.Generator,
        few_step_fraction: float | None = None,
    ) -> ExecutorBatch:
        """Return the executor's training batch, to which `append_tracking` must still be applied.

        Args:
            executor: The executor to train.
            rows: The batch's frames.
            plan_error: The held-out error of each plan dimension.
            generator: The source of the plans' noise, the flow's noise and times, and the dropout masks.
            few_step_fraction: Overrides `ExecutorConfig.few_step_fraction`.
        """
        if executor.new_scene is None:
            plans = self.sample_noisy_plans(rows, plan_error, generator)
        else:
            plans = self._sample_new_scene_plans(executor.new_scene, rows, plan_error, generator)
        states = self.get_states(rows)
        actions, valid_mask = self.get_action_chunks(rows, self.backbone.spec.chunk)
        return executor.make_batch(states, plans, actions, valid_mask, generator, few_step_fraction)

    def append_tracking(self, executor: Executor, batch: ExecutorBatch, rows: Rows, context: Context) -> ExecutorBatch:
        """Return `batch` with `Executor.append_tracking` applied to its plans.

        Args:
            executor: The executor to train.
            batch: The result of `make_batch`.
            rows: The batch's frames.
            context: The base's features of those frames.
        """
        modes = self.get_modes(rows)
        plans = executor.append_tracking(batch.plan, context, modes)
        if executor.new_scene is not None:
            plans = executor.new_scene.drop_keypoints(plans, modes, batch.sees_keypoints)
        return replace(batch, plan=plans)

    def _sample_new_scene_plans(
        self, new_scene: NewScene, rows: Rows, plan_error: Tensor, generator: torch.Generator
    ) -> Plans:
        """Return `sample_noisy_plans`, plus noise with the covariance of the estimator's errors in each row's mode.

        With independent noise alone, the executor would average the dimensions that repeat one position, and rely on
        the result more than on its keypoints.
        """
        uniform_samples = torch.rand(len(rows), generator=generator).numpy()
        is_held = uniform_samples < HELD_PLAN_FRACTION
        plan_rows = np.where(is_held, self.labelling.segment_starts[rows], rows)
        plans = self.sample_noisy_plans(plan_rows, plan_error, generator)

        if self._estimate_errors is None:  # It is read once, since a read from a GPU waits for the last step.
            record = new_scene.estimator.record
            errors = record.estimates - record.plans
            self._estimate_errors = errors[:MAX_NOISE_EPISODES].cpu()
        episode_modes = self.get_modes(self.table.starts[:MAX_NOISE_EPISODES])
        is_same_mode = self.get_modes(rows)[:, None] == episode_modes
        episode_counts = is_same_mode.sum(dim=1, keepdim=True).clamp(min=1)
        coefficients = torch.randn(is_same_mode.shape, generator=generator) * is_same_mode
        coefficients /= episode_counts.sqrt()
        noise = (new_scene.config.plan_noise * coefficients) @ self._estimate_errors
        return plans + noise

    @torch.enable_grad()
    def build_executor(
        self,
        plan_error: Tensor,
        new_scene: NewScene | None = None,
        keypoint_frames: KeypointFrames | None = None,
        held_out_episodes: Sequence[int] = (),
    ) -> Executor:
        """Create an executor on the backbone, and prime its projector.

        Priming trains the projector to write into each plan token the action that the plan and the state determine.
        It needs no backbone pass. Trained by the action loss alone, the expert relies on the images instead, and
        fails when they do not show the target.

        Args:
            plan_error: The held-out error of each plan dimension.
            new_scene: The settings and the estimator for a new scene, or None in a known one.
            keypoint_frames: In a new scene, the frames to prime on. The projector then also reads their keypoints,
                and token i holds action i of the chunk.
            held_out_episodes: The episodes to exclude from priming.
        """
        executor_config = self.config.executor
        priming_steps = executor_config.priming_steps
        if new_scene is not None:
            priming_steps = new_scene.config.priming_steps
            if new_scene.config.steps:
                executor_config = executor_config.model_copy(update={"steps": new_scene.config.steps})
        state_size = len(self.interface.state)
        with seed_initialization(self.config.seed):
            executor = Executor(self.backbone, executor_config, self.space.size, state_size, new_scene)

        training_rows = np.flatnonzero(~np.isin(self.table.episode, held_out_episodes))
        if keypoint_frames is not None:
            indices = np.flatnonzero(np.isin(keypoint_frames.rows, training_rows)).tolist()
            keypoint_frames = KeypointFrames(keypoint_frames.rows[indices], keypoint_frames.keypoints[indices])

        def sample_batch(step: int, generator: torch.Generator) -> PrimingBatch:
            if new_scene is None or keypoint_frames is None:
                return self._sample_priming_batch(training_rows, plan_error, generator)
            return self._sample_keypoint_priming_batch(new_scene, keypoint_frames, plan_error, generator)

        weights = dict(executor.projector.named_parameters())
        optimizer = torch.optim.AdamW(weights.values(), PRIMING_LEARNING_RATE, weight_decay=0, fused=True)
        run_training(
            partial(_compute_priming_losses, executor),
            weights,
            [optimizer],
            priming_steps,
            "Priming the projector",
            self.config.seed,
            sample_batch=sample_batch,
            runner=self.backbone.runner.make_training_runner(ExecutionPath.CAPTURED),
        )
        return executor

    def _sample_priming_batch(
        self, candidate_rows: Rows, plan_error: Tensor, generator: torch.Generator
    ) -> PrimingBatch:
        indices = torch.randint(len(candidate_rows), (PRIMING_BATCH_SIZE,), generator=generator)
        rows = candidate_rows[indices.numpy()]
        plans = self.sample_noisy_plans(rows, plan_error, generator)
        actions, _ = self.get_action_chunks(rows, 1)
        return plans, self.get_states(rows), actions

    def _sample_keypoint_priming_batch(
        self,
        new_scene: NewScene,
        frames: KeypointFrames,
        plan_error: Tensor,
        generator: torch.Generator,
    ) -> PrimingBatch:
        device = self.backbone.device
        indices = torch.randint(len(frames.rows), (PRIMING_BATCH_SIZE,), generator=generator)
        rows = frames.rows[indices.numpy()]
        plans = self._sample_new_scene_plans(new_scene, rows, plan_error, generator).to(device)
        keypoints = frames.keypoints[indices].to(device)
        modes = self.get_modes(rows).to(device)
        tracking = new_scene.estimator.compute_tracking(keypoints, plans, modes)
        sees_keypoints = new_scene.sample_keypoint_mask(len(rows), generator)
        plan_inputs = new_scene.drop_keypoints(torch.cat([plans, tracking], dim=1), modes, sees_keypoints)
        actions, _ = self.get_action_chunks(rows, self.config.executor.plan_tokens)
        return plan_inputs, self.get_states(rows), actions


def _compute_priming_losses(executor: Executor, plans: Tensor, states: Tensor, actions: Tensor) -> dict[str, Tensor]:
    tokens = executor.project_plan(plans, states)
    action_size = actions.shape[-1]
    predicted_actions = tokens[..., :action_size] / PRIMED_ACTION_SCALE
    return {"projector": (predicted_actions - actions).square().mean()}
