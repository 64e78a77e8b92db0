"""Fitting the monitor, on the frames that the planner trains on."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.random_streams import RandomStream
from gpl.fitting.training_data import TrainingData
from gpl.models.monitor import MEMBER_COUNT, MonitorInputs
from gpl.models.planner import Planner
from gpl.nn.loop import run_training
from gpl.nn.rng import make_generator

BATCH_SIZE = 256
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.1
MIN_DISAGREEMENT_STD = 0.1

type FrameIndices = Int[np.ndarray, "batch"]


def fit_monitor(
    planner: Planner,
    training_data: TrainingData,
    frames: EncodedFrames,
    summaries: Float[Tensor, "frame feature"],
    estimates: Float[Tensor, "frame plan"],
    step_count: int,
) -> None:
    """Train and freeze `planner.monitor`, and standardize its disagreement signal over `frames`.

    Args:
        planner: A planner whose estimates are fitted.
        training_data: The labeled demos.
        frames: The frames to train on.
        summaries: Each frame's summary.
        estimates: Each frame's held-out plan estimate, which has the error that an estimate has in an unseen scene.
        step_count: The number of updates.
    """
    monitor = planner.monitor
    seed = training_data.config.seed
    objective = _MonitorObjective(planner, training_data, frames, summaries, estimates)
    weights = dict(monitor.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    run_training(objective.compute_losses, weights, [optimizer], step_count, "Fitting the monitor", seed)
    monitor.requires_grad_(False)

    generator = make_generator(seed, 0, RandomStream.MONITOR_STATISTICS)
    all_indices = np.arange(len(frames.rows))
    signals = monitor(objective.sample_inputs(all_indices, generator))
    disagreements = signals[:, 0]
    disagreement_std = disagreements.std(correction=0).clamp(min=MIN_DISAGREEMENT_STD)
    monitor.usual[:] = torch.stack([disagreements.mean(), disagreement_std])


class _MonitorObjective:
    """The monitor's inputs and targets in each frame, and its losses on random batches of them."""

    def __init__(
        self,
        planner: Planner,
        training_data: TrainingData,
        frames: EncodedFrames,
        summaries: Tensor,
        estimates: Tensor,
    ) -> None:
        self.planner = planner
        self.training_data = training_data
        self.rows = frames.rows
        self.estimates = estimates
        self.states = training_data.get_states(frames.rows)
        self.prompt_features = planner.summary.get_prompt_features(summaries)
        self.groups = planner.estimate_of[frames.tasks, frames.modes]

        chunks, _ = training_data.get_action_chunks(frames.rows, 1)
        self.actions = chunks[:, 0]
        progress = training_data.table.compute_progress(frames.rows)
        self.progress = torch.from_numpy(progress).float()
        self.member_weights = _sample_bootstrap_weights(training_data)[:, frames.episodes]
        labels = frames.tasks * len(planner.space.modes) + frames.modes
        self.peer_sampler = _PeerSampler(labels)

    def compute_losses(self, step: int, generator: torch.Generator) -> dict[str, Tensor]:
        indices = torch.randint(len(self.rows), (BATCH_SIZE,), generator=generator).numpy()
        peer_indices = self.peer_sampler.sample_peers(indices, generator)
        negative_plans = self._sample_plans(peer_indices, generator)
        return self.planner.monitor.compute_losses(
            self.sample_inputs(indices, generator),
            self.actions[indices],
            self.progress[indices],
            negative_plans,
            self.member_weights[:, indices],
        )

    def sample_inputs(self, indices: FrameIndices, generator: torch.Generator) -> MonitorInputs:
        return MonitorInputs(
            self.states[indices],
            self._sample_plans(indices, generator),
            self.estimates[indices],
            self.prompt_features[indices],
            self.groups[indices],
        )

    def _sample_plans(self, indices: FrameIndices, generator: torch.Generator) -> Tensor:
        plan_error = self.planner.held_out_error
        return self.training_data.sample_noisy_plans(self.rows[indices], plan_error, generator)


class _PeerSampler:
    """For each of some frames, samples a frame uniformly among those with the same label."""

    def __init__(self, labels: Int[np.ndarray, "frame"]) -> None:
        self.sorted_indices = np.argsort(labels, kind="stable")
        sorted_labels = labels[self.sorted_indices]
        # Each frame's peers are a contiguous range of `sorted_indices`.
        self.range_starts = np.searchsorted(sorted_labels, labels, side="left")
        range_ends = np.searchsorted(sorted_labels, labels, side="right")
        self.range_lengths = range_ends - self.range_starts

    def sample_peers(self, indices: FrameIndices, generator: torch.Generator) -> FrameIndices:
        uniform_samples = torch.rand(len(indices), generator=generator, dtype=torch.float64)
        offsets = uniform_samples.numpy() * self.range_lengths[indices]
        positions = self.range_starts[indices] + offsets.astype(int)
        return self.sorted_indices[positions]


def _sample_bootstrap_weights(training_data: TrainingData) -> Float[Tensor, "member episode"]:
    """Return a Bayesian bootstrap of the episodes for each member of the ensemble."""
    generator = make_generator(training_data.config.seed, 0, RandomStream.MONITOR_BOOTSTRAP)
    episode_count = len(training_data.table.starts)
    weights = torch.empty(MEMBER_COUNT, episode_count)
    return weights.exponential_(generator=generator)
