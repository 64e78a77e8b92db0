"""The executor's metrics on held-out frames. Each process computes its slice, so all must call these together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.backbone import Prefix
from gpl.fitting.denoising_check import SAMPLE_COUNT, compute_energy_score
from gpl.fitting.prefix_cache import RECORDED_VIEW
from gpl.fitting.random_streams import RandomStream
from gpl.fitting.training_data import TrainingData
from gpl.models.executor import FEW_STEP_COUNT, Executor
from gpl.nn import distributed, flow
from gpl.nn.rng import make_generator

LOSS_SEES_PLAN = {"held_out_loss": True, "held_out_loss_without_plan": False}
UNIT_GUIDANCE = 1  # the plan-conditioned velocity, unchanged

type Chunks = Float[Tensor, "frame sample chunk max_action"]


@dataclass(frozen=True)
class ExecutorValidator:
    """Computes an executor's metrics, with the same noise at every call. With no `rows`, there are no metrics.

    Attributes:
        training_data: The labeled demos.
        executor: The executor to validate.
        plan_error: The held-out error of each plan dimension.
        rows: The held-out frames.
    """

    training_data: TrainingData
    executor: Executor
    plan_error: Float[Tensor, "plan"]
    rows: Int[np.ndarray, "frame"]

    @torch.no_grad()
    def compute_losses(self) -> dict[str, float]:
        """Return the action loss at the base's flow times, with the plan and without it."""
        if len(self.rows) == 0:
            return {}
        training_data = self.training_data
        generator = make_generator(training_data.config.seed, 0, RandomStream.HELD_OUT_LOSS)
        full_batch = training_data.make_batch(self.executor, self.rows, self.plan_error, generator, few_step_fraction=0)

        loss_sums = torch.zeros(len(LOSS_SEES_PLAN), device=training_data.backbone.device)
        for batch_slice, prefix in self._iter_batches():
            rows = self.rows[batch_slice]
            batch = training_data.append_tracking(self.executor, full_batch[batch_slice], rows, prefix.context)
            for index, sees_plan in enumerate(LOSS_SEES_PLAN.values()):
                plan_mask = torch.full_like(batch.sees_plan, sees_plan)
                frame_losses = self.executor.compute_frame_losses(prefix, replace(batch, sees_plan=plan_mask))
                loss_sums[index] += frame_losses.sum()
        loss_sums = distributed.all_reduce_sum(loss_sums).cpu()
        losses = loss_sums / full_batch.valid_mask.sum()
        return dict(zip(LOSS_SEES_PLAN, losses.tolist(), strict=True))

    @torch.no_grad()
    def compute_energy_scores(self) -> dict[str, float]:
        """Return the energy score of sampled chunks, with the base's denoising steps and with `FEW_STEP_COUNT`."""
        if len(self.rows) == 0:
            return {}
        backbone = self.training_data.backbone
        spec = backbone.spec
        step_counts = {
            "energy_score": spec.denoising_steps,
            "energy_score_few_steps": FEW_STEP_COUNT,
        }
        generator = make_generator(self.training_data.config.seed, 0, RandomStream.ENERGY_SCORE)
        noise_shape = (len(self.rows), SAMPLE_COUNT, spec.chunk, spec.max_action)
        noise = torch.randn(noise_shape, generator=generator)

        # Each process fills its slice of the frames, so the sum over the processes has them all.
        samples = torch.zeros(len(step_counts), *noise_shape, device=backbone.device)
        for batch_slice, prefix in self._iter_batches():
            rows = self.rows[batch_slice]
            for index, step_count in enumerate(step_counts.values()):
                samples[index, batch_slice] = self._sample_chunks(rows, prefix, noise[batch_slice], step_count)
        samples = distributed.all_reduce_sum(samples)

        expected_actions, valid_mask = self.training_data.get_action_chunks(self.rows, spec.chunk)
        action_size = expected_actions.shape[-1]
        scores = {}
        for name, chunks in zip(step_counts, samples, strict=True):
            scores[name] = compute_energy_score(chunks[..., :action_size], expected_actions, valid_mask)
        return scores

    def _sample_chunks(self, rows: np.ndarray, prefix: Prefix, noise: Chunks, step_count: int) -> Chunks:
        """Denoise `noise`, given the demonstrated plans."""
        training_data = self.training_data
        states = training_data.get_states(rows)
        modes = training_data.get_modes(rows)
        plans = self.executor.append_tracking(training_data.get_plans(rows), prefix.context, modes)
        velocity = self.executor.make_velocity(prefix, states, plans, UNIT_GUIDANCE, step_count)
        return flow.integrate_velocity(velocity, noise.to(training_data.backbone.device), step_count)

    def _iter_batches(self) -> Iterator[tuple[slice, Prefix]]:
        """Yield this process's frames in batches: a slice of `rows`, and its prefix."""
        frame_count = len(self.rows)
        local_indices = range(frame_count)[distributed.get_rank_slice(frame_count)]
        batch_slices = []
        view_batches = []
        for indices in batched(local_indices, self.executor.config.batch):
            batch_slice = slice(indices[0], indices[-1] + 1)
            batch_slices.append(batch_slice)
            view_batches.append([(int(row), RECORDED_VIEW) for row in self.rows[batch_slice]])

        cache = self.training_data.cache
        encoded_batches = cache.iter_batches(view_batches)
        for batch_slice, frames in zip(batch_slices, encoded_batches, strict=True):
            yield batch_slice, cache.stack_frames(frames)
