"""Fitting the executor. Each process takes a slice of one batch, so the process count does not change the update."""

import logging
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.fitting.executor_validation import ExecutorValidator
from gpl.fitting.frame_buffer import FrameBuffer, choose_window
from gpl.fitting.frame_sampler import FrameSampler
from gpl.fitting.training_data import KeypointFrames, TrainingData
from gpl.models.executor import Executor, NewScene, flatten_inputs
from gpl.nn import distributed
from gpl.nn.compilation import ExecutionPath
from gpl.nn.loop import MetricLogger, run_training
from gpl.utils.files import write_atomically

logger = logging.getLogger(__name__)

VALIDATION_COUNT = 10  # of the held-out loss, during a fit that has a `MetricLogger`


class ExecutorTrainer:
    """Fits an executor when it is called.

    Args:
        training_data: The labeled demos.
        plan_error: The planner's held-out error in each plan dimension, which sets the noise on the training plans.
        new_scene: The settings and the estimator for a new scene, or None in a known one.
        keypoint_frames: In a new scene, the frames to prime the projector on.
    """

    def __init__(
        self,
        training_data: TrainingData,
        plan_error: Float[Tensor, "plan"],
        new_scene: NewScene | None = None,
        keypoint_frames: KeypointFrames | None = None,
    ) -> None:
        self.training_data = training_data
        self.plan_error = plan_error
        self.new_scene = new_scene
        self.keypoint_frames = keypoint_frames

    @cached_property
    def executor(self) -> Executor:
        """The executor. The first access makes the backbone's expert trainable, and primes the projector."""
        held_out_episodes = self.held_out_episodes.tolist()
        return self.training_data.build_executor(
            self.plan_error, self.new_scene, self.keypoint_frames, held_out_episodes
        )

    @cached_property
    def sampler(self) -> FrameSampler:
        """The split of the episodes, and the sequence of training frames."""
        return FrameSampler.from_training_data(self.training_data)

    @property
    def held_out_episodes(self) -> Int[Tensor, "episode"]:
        """The episodes that the executor does not train on."""
        return self.sampler.held_out_episodes

    @property
    def held_out(self) -> Int[np.ndarray, "frame"]:
        """The rows on which the held-out metrics are computed."""
        return self.sampler.held_out_rows

    @cached_property
    def _validator(self) -> ExecutorValidator:
        return ExecutorValidator(self.training_data, self.executor, self.plan_error, self.held_out)

    def __call__(
        self,
        checkpoint: Path | None = None,
        log: MetricLogger | None = None,
    ) -> tuple[Executor, dict[str, float]]:
        """Train the executor.

        Args:
            checkpoint: A file to resume from and to keep up to date.
            log: Receives the losses. Either every process passes one or none does, since it enables validation.

        Returns:
            The executor, and its held-out losses. There are no losses if no episode is held out.
        """
        initial_losses = self._validator.compute_losses()
        self._train_executor(checkpoint, log)
        final_losses = self._validator.compute_losses()
        if log:
            log(final_losses, self.executor.config.steps)
        if not final_losses:
            return self.executor, {}

        initial_loss = initial_losses["held_out_loss"]
        final_loss = final_losses["held_out_loss"]
        loss_without_plan = final_losses["held_out_loss_without_plan"]
        logger.info(
            f"Held-out action loss: {initial_loss:.4f} before the fit, {final_loss:.4f} after, "
            f"{loss_without_plan:.4f} with no plan"
        )
        return self.executor, final_losses | {"held_out_loss_before": initial_loss}

    def compute_energy_scores(self) -> dict[str, float]:
        """Return the result of `ExecutorValidator.compute_energy_scores` for the executor's current weights."""
        return self._validator.compute_energy_scores()

    def _train_executor(self, checkpoint: Path | None, log: MetricLogger | None) -> None:
        executor = self.executor
        config = executor.config
        validation_interval = max(1, config.steps // VALIDATION_COUNT)

        def validate_step(completed_steps: int) -> dict[str, float]:
            is_scheduled = completed_steps % validation_interval == 0
            if log and is_scheduled and completed_steps < config.steps:
                return self._validator.compute_losses()
            return {}

        optimizer = torch.optim.AdamW(self._make_parameter_groups(), config.learning_rate, weight_decay=0, fused=True)
        with closing(self.create_buffer(checkpoint)) as buffer:
            run_training(
                executor.compute_loss,
                executor.weights,
                [optimizer],
                config.steps,
                "Fitting the executor",
                self.training_data.config.seed,
                checkpoint,
                log,
                split=True,
                sample_batch=partial(self._sample_batch, buffer),
                runner=self.training_data.backbone.runner.make_training_runner(ExecutionPath.COMPILED),
                validate=validate_step,
            )

    def _make_parameter_groups(self) -> list[dict[str, Any]]:
        """In a new scene the projector has a lower learning rate, or it would memorize each demo by its plan."""
        executor = self.executor
        if executor.new_scene is None:
            return [{"params": list(executor.weights.values())}]
        expert_weights = [weight for name, weight in executor.weights.items() if not name.startswith("projector.")]
        rate_scale = executor.new_scene.config.projector_rate_scale
        projector_group = {
            "params": list(executor.projector.parameters()),
            "lr": rate_scale * executor.config.learning_rate,
        }
        return [projector_group, {"params": expert_weights}]

    def _sample_batch(self, buffer: FrameBuffer, step: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        """Return this process's arguments for `Executor.compute_loss`. Noise, times and plans are new at each step."""
        training_data = self.training_data
        rows, prefix = buffer.sample_batch(step, generator)
        full_batch = training_data.make_batch(self.executor, rows, self.plan_error, generator)
        frame_weights = torch.ones(len(rows)) / full_batch.valid_mask.sum()

        rank_slice = distributed.get_rank_slice(len(rows))
        local_rows = rows[rank_slice]
        local_batch = training_data.append_tracking(self.executor, full_batch[rank_slice], local_rows, prefix.context)
        return frame_weights[rank_slice], *flatten_inputs(prefix, local_batch)

    def create_buffer(self, checkpoint: Path | None = None) -> FrameBuffer:
        """Return a frame buffer that is sized to the free memory.

        Args:
            checkpoint: The fit's checkpoint file. The window's size determines the batches, so it is stored beside
                that file, and a resumed fit keeps it.
        """
        config = self.executor.config
        cache = self.training_data.cache
        device = self.training_data.backbone.device
        sample_group = self.sampler.sample_group
        if config.reuse == 1:
            return FrameBuffer(cache, sample_group, config, window_size=1, device=device)

        trained_weight_count = sum(weight.numel() for weight in self.executor.weights.values())
        max_window_size, storage_device = choose_window(
            config, self._measure_frame_bytes(), trained_weight_count, device
        )
        window_size = _resolve_window_size(max_window_size, checkpoint, device)
        if window_size > max_window_size:
            storage_device = torch.device("cpu")
        buffer = FrameBuffer(cache, sample_group, config, window_size, storage_device)
        logger.info(f"Buffer: {buffer.window_size * config.batch} encoded frames on {storage_device}")
        return buffer

    def _measure_frame_bytes(self) -> int:
        """Return the size of one encoded frame of the first group."""
        rank_slice = distributed.get_rank_slice(self.executor.config.batch)
        views = self.sampler.sample_group(0)[rank_slice]
        frames = self.training_data.cache[views].split_frames()
        return frames[0].byte_count


def _resolve_window_size(default_size: int, checkpoint: Path | None, device: torch.device) -> int:
    """Return and store the minimum over all processes of the size stored beside `checkpoint`, or of `default_size`."""
    if checkpoint is None:
        return distributed.compute_minimum(default_size, device)
    size_path = checkpoint.with_suffix(".window")
    local_size = int(size_path.read_bytes()) if size_path.exists() else default_size
    size = distributed.compute_minimum(local_size, device)
    if distributed.get_rank() == 0:
        write_atomically(size_path, str(size).encode())
    return size
