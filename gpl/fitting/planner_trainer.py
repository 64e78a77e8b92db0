"""Fitting a planner: its trajectory classifier, plan estimates, mode prior, monitor and plan head, in that order."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.config import HeadConfig
from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.estimator_trainer import EstimatorFit, EstimatorTrainer, GroupEstimates
from gpl.fitting.head_trainer import train_head
from gpl.fitting.monitor_trainer import fit_monitor
from gpl.fitting.training_data import KeypointFrames, TrainingData
from gpl.models.episode_record import EpisodeRecord, hash_episodes
from gpl.models.planner import Planner
from gpl.models.ridge import fit_ridge
from gpl.nn.loop import MetricLogger
from gpl.nn.normalization import Normalizer
from gpl.nn.rng import seed_initialization

logger = logging.getLogger(__name__)

MAD_TO_STD = 1.4826  # a normal distribution's standard deviation over its median absolute deviation
MAX_TRACES_PER_GROUP = 2000

type Summaries = Float[Tensor, "frame feature"]
type Estimates = Float[Tensor, "frame plan"]


class PlannerTrainer:
    """Fits a planner each time it is called. The first call encodes the frames and fits the estimator for all calls.

    Args:
        training_data: The labeled demos. Its config sets `head.frames` and `head.estimator`.

    Attributes:
        estimator_fit: The estimator and its held-out results, or None before the first call.
    """

    def __init__(self, training_data: TrainingData) -> None:
        self.training_data = training_data
        self.estimator_fit: EstimatorFit | None = None

    @cached_property
    def frames(self) -> EncodedFrames:
        """The frames that a planner trains on. The first access samples and encodes them."""
        return EncodedFrames.from_training_data(self.training_data)

    @property
    def keypoint_frames(self) -> KeypointFrames | None:
        """The held-out keypoints of `frames`, or None before the first call."""
        if self.estimator_fit is None:
            return None
        return KeypointFrames(self.frames.rows, self.estimator_fit.keypoints)

    def __call__(
        self,
        config: HeadConfig,
        checkpoint: Path | None = None,
        log: MetricLogger | None = None,
    ) -> Planner:
        """Fit a new planner.

        Args:
            config: The head's kind, sizes and training settings.
            checkpoint: A file from which the head's training resumes, and which it keeps up to date.
            log: Receives the losses of each of the head's steps.

        Returns:
            The planner, frozen and on the backbone's device.
        """
        training_data = self.training_data
        backbone = training_data.backbone
        frames = self.frames
        with seed_initialization(training_data.config.seed):
            planner = Planner(config, training_data.space, backbone, training_data.interface)

        self._fit_trajectory_classifier(planner)
        summaries = planner.summary.fit_statistics(frames.tokens)
        estimates = self._fit_estimates(planner, summaries)
        self._fit_mode_prior(planner, summaries)
        monitor_steps = config.steps // 2 + 1
        fit_monitor(planner, training_data, frames, summaries, estimates, monitor_steps)

        planner.to(backbone.device)
        train_head(planner, config, training_data, frames, estimates, checkpoint, log)
        return planner.requires_grad_(False).eval()

    def _fit_trajectory_classifier(self, planner: Planner) -> None:
        training_data = self.training_data
        states = training_data.table.state
        classifier = planner.recogniser
        classifier.spread[:] = torch.tensor(Normalizer.from_values(states).spread)

        segment_starts = np.unique(training_data.labelling.segment_starts)
        segment_states = np.split(states, segment_starts[1:])
        traces = torch.stack([classifier.compute_trace(segment) for segment in segment_states])
        tasks, modes = training_data.segments.T
        for group_index, group in enumerate(planner.space.groups):
            indices = _find_group_members(group, tasks, modes)[:MAX_TRACES_PER_GROUP]
            plans = training_data.get_plans(segment_starts[indices])
            classifier.fit_group(group_index, traces[indices], plans)

    def _fit_estimates(self, planner: Planner, summaries: Summaries) -> Estimates:
        """Fit the planner's plan estimates. Return each frame's estimate from a fit that excludes its episode."""
        frames = self.frames
        ridge_estimates = self._fit_ridges(planner, summaries)
        if self.estimator_fit is None:
            logger.info("Searching for keypoints")
            trainer = EstimatorTrainer(self.training_data, frames, summaries, planner.summary.blocks)
            self.estimator_fit = trainer.fit_estimator(ridge_estimates)
        planner.estimator = self.estimator_fit.estimator

        estimates, blind_estimates = self._select_groups(planner, ridge_estimates, self.estimator_fit)
        self._fill_record(planner.estimator.record, estimates, blind_estimates)
        first_errors = (estimates - frames.plans)[frames.first_indices]
        median_errors = first_errors.abs().median(dim=0).values
        planner.held_out_error[:] = MAD_TO_STD * median_errors
        return estimates

    def _fit_ridges(self, planner: Planner, summaries: Summaries) -> list[GroupEstimates]:
        """Fit a ridge regression from the summary to the plan, for each group that has frames."""
        frames = self.frames
        ridge_estimates = []
        for group_index, group in enumerate(planner.space.groups):
            indices = _find_group_members(group, frames.tasks, frames.modes)
            if len(indices) == 0:
                continue
            ridge = fit_ridge(
                summaries[indices],
                frames.plans[indices],
                frames.episodes[indices],
                planner.summary.blocks,
            )
            planner.slopes[group_index] = ridge.weight
            planner.offsets[group_index] = ridge.bias
            ridge_estimates.append(GroupEstimates(group_index, indices, ridge.held_out))
        return ridge_estimates

    def _select_groups(
        self, planner: Planner, groups: Sequence[GroupEstimates], estimator_fit: EstimatorFit
    ) -> tuple[Estimates, Estimates]:
        """Set `planner.estimate_of`. A task's group replaces its mode's shared one if its held-out error is lower.

        Returns:
            Each frame's estimate and image-blind estimate, from its selected group.
        """
        plans = self.frames.plans
        estimates = torch.full_like(plans, torch.inf)
        blind_estimates = torch.zeros_like(plans)
        for index, group in enumerate(groups):
            group_plans = plans[group.indices]
            group_estimates = estimator_fit.estimates[index]
            group_error = (group_estimates - group_plans).abs().sum()
            current_error = (estimates[group.indices] - group_plans).abs().sum()
            if group_error < current_error:
                task, mode = planner.space.groups[group.group_index]
                task_selection = slice(None) if task is None else task
                planner.estimate_of[task_selection, mode] = group.group_index
                estimates[group.indices] = group_estimates
                blind_estimates[group.indices] = estimator_fit.blind_estimates[index]
        return estimates, blind_estimates

    def _fill_record(self, record: EpisodeRecord, estimates: Estimates, blind_estimates: Estimates) -> None:
        """Record the first frames. An episode that `head.frames` excludes gets no hash, so no lookup matches it."""
        table = self.training_data.table
        record.modes[:] = self.training_data.get_modes(table.starts)
        record.plans[:] = self.training_data.get_plans(table.starts)
        record.estimates[:] = record.plans

        first_indices = self.frames.first_indices
        episodes = self.frames.episodes[first_indices]
        hashes = hash_episodes(table)
        record.hashes[episodes] = hashes[episodes].to(record.hashes)
        record.estimates[episodes] = estimates[first_indices].to(record.estimates)
        record.blind_estimates[episodes] = blind_estimates[first_indices].to(record.estimates)

    def _fit_mode_prior(self, planner: Planner, summaries: Summaries) -> None:
        segment_tasks, segment_modes = self.training_data.segments.T
        planner.prior.fit_frequencies(segment_tasks, segment_modes)
        first_indices = self.frames.first_indices
        planner.prior.fit_probe(
            summaries[first_indices],
            self.frames.tasks[first_indices],
            self.frames.modes[first_indices],
            planner.summary.blocks,
        )


def _find_group_members(group: tuple[int | None, int], tasks: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """Return the indices at which `tasks` and `modes` match one of `PlanSpace.groups`. A task of None matches all."""
    task, mode = group
    is_member = modes == mode
    if task is not None:
        is_member &= tasks == task
    return np.flatnonzero(is_member)
