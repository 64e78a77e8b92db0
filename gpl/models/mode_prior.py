"""p(m | c): the probability of each mode at the start of an episode.

    log p(m | c) = log frequency(m | task) + β (probe(m | c) - frequency(m | task)) + constant

The probe is a ridge regression onto one-hot modes. A task's β is 0 unless a larger value is significantly better on
held-out episodes, so the prior equals the demos' frequencies unless the scene determines the mode.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import one_hot

from gpl.models.ridge import fit_ridge

SHARPNESS_CANDIDATES = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32.0])  # values of β
MIN_PROBE_EPISODES = 8  # of a task, for a β above 0
MIN_IMPROVEMENT_STANDARD_ERRORS = 2
MIN_SUPPORTED_PROBABILITY = 0.02  # of a mode in a scene, for uniform sampling to include it
MAX_QUANTILE = 1 - 1e-6


class ModePrior(nn.Module):
    """Predicts the mode from the task and the scene.

    Args:
        feature_count: The size of a context's summary.
        task_count: The number of tasks in the demos.
        mode_count: The number of modes.

    Attributes:
        weight: The probe's weights.
        bias: The probe's bias.
        sharpness: Each task's β. The last row is for a task that is not in the demos, whose index is -1.
        shares: The frequency of each mode in each task. The last row has the frequencies over all tasks.
    """

    def __init__(self, feature_count: int, task_count: int, mode_count: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(feature_count, mode_count))
        self.bias = nn.Buffer(torch.zeros(mode_count))
        self.sharpness = nn.Buffer(torch.zeros(task_count + 1, 1))
        self.shares = nn.Buffer(torch.zeros(task_count + 1, mode_count))

    def forward(
        self,
        features: Float[Tensor, "batch feature"],
        tasks: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch mode"]:
        """Return the modes' probabilities. An unknown task takes the frequencies nearest to the probe's output."""
        scores = features @ self.weight + self.bias
        nearest_tasks = torch.cdist(scores, self.shares[:-1]).argmin(dim=1)
        is_unknown_task = tasks[:, None] < 0
        frequencies = torch.where(is_unknown_task, self.shares[nearest_tasks], self.shares[tasks])
        return _compute_log_probabilities(frequencies, scores, self.sharpness[tasks]).exp()

    def fit_frequencies(self, tasks: Int[np.ndarray, "episode"], modes: Int[np.ndarray, "episode"]) -> None:
        """Set `shares` from each episode's task index and mode index."""
        counts = np.zeros(self.shares.shape, np.float32)
        np.add.at(counts, (tasks, modes), 1)
        counts[-1] = counts.sum(axis=0)
        totals = counts.sum(axis=1, keepdims=True).clip(min=1)
        self.shares.copy_(torch.from_numpy(counts / totals))

    def fit_probe(
        self,
        features: Float[Tensor, "episode feature"],
        tasks: Int[np.ndarray, "episode"],
        modes: Int[np.ndarray, "episode"],
        blocks: Sequence[int],
    ) -> Float[np.ndarray, "episode"]:
        """Fit the probe and each task's β. Call `fit_frequencies` first.

        Args:
            features: The summary of each episode's first frame.
            tasks: Each episode's task index.
            modes: Each episode's mode index.
            blocks: The sizes of the blocks of features.

        Returns:
            Each episode's held-out negative log-likelihood, -ln p(m | c).
        """
        # Folds are assigned in this order, so they are stratified by task and mode.
        episode_ranks = np.lexsort((modes, tasks)).argsort()
        targets = one_hot(torch.from_numpy(modes), len(self.bias)).float()
        probe = fit_ridge(features, targets, episode_ranks, blocks)
        self.weight[:] = probe.weight
        self.bias[:] = probe.bias

        candidates = SHARPNESS_CANDIDATES[:, None, None]
        log_probabilities = _compute_log_probabilities(self.shares[tasks], probe.held_out, candidates)
        episode_indices = range(len(modes))
        losses = -log_probabilities[:, episode_indices, modes]
        candidate_indices = torch.zeros(len(self.sharpness), dtype=torch.long)
        for task in np.unique(tasks):
            candidate_indices[task] = _select_sharpness(losses[:, tasks == task])
        self.sharpness[:, 0] = SHARPNESS_CANDIDATES[candidate_indices]
        return losses[candidate_indices[tasks], episode_indices].numpy()


def sample_quantiles(draw_count: int, generator: torch.Generator) -> Float[Tensor, "draw"]:
    """Return evenly spaced quantiles in random order, so that every mode likelier than 1 / draw_count is sampled."""
    strata = torch.randperm(draw_count, generator=generator)
    offset = torch.rand(1, generator=generator)
    quantiles = (strata + offset) / draw_count
    return quantiles.clamp(max=MAX_QUANTILE)


def select_modes(
    probabilities: Float[Tensor, "batch mode"],
    is_uniform: Bool[Tensor, "batch"],
    quantiles: Float[Tensor, "batch draw"],
) -> Int[Tensor, "batch draw"]:
    """Return the mode at each quantile.

    Args:
        probabilities: Each row's unnormalized probabilities.
        is_uniform: The rows in which all modes above `MIN_SUPPORTED_PROBABILITY` are equally likely, so that costs or
            outcomes can select among them.
        quantiles: Values in [0, 1).
    """
    totals = probabilities.sum(dim=1, keepdim=True)
    maxima = probabilities.amax(dim=1, keepdim=True)
    thresholds = torch.minimum(MIN_SUPPORTED_PROBABILITY * totals, maxima)
    weights = torch.where(is_uniform[:, None], probabilities >= thresholds, probabilities)
    cumulative_weights = weights.double().cumsum(dim=1)
    upper_bounds = cumulative_weights / cumulative_weights[:, -1:]
    return (quantiles[:, :, None] >= upper_bounds[:, None]).sum(dim=2)


def _select_sharpness(losses: Float[Tensor, "candidate episode"]) -> int:
    """Return the index of the candidate with the lowest mean loss if it significantly beats β = 0, and otherwise 0."""
    episode_count = losses.shape[1]
    if episode_count < MIN_PROBE_EPISODES:
        return 0
    best_index = int(losses.mean(dim=1).argmin())
    improvements = losses[0] - losses[best_index]
    standard_error = improvements.std() / episode_count**0.5
    is_significant = improvements.mean() > MIN_IMPROVEMENT_STANDARD_ERRORS * standard_error
    return best_index if is_significant else 0


def _compute_log_probabilities(frequencies: Tensor, scores: Tensor, sharpness: Tensor) -> Tensor:
    """Return log p(m | c). A mode that does not occur in a task's demos has probability 0 in that task."""
    logits = frequencies.log() + sharpness * (scores - frequencies)
    return logits.log_softmax(dim=-1)
