"""The executor's split of the episodes, and the fixed sequence of frames that it trains on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.constants import golden_ratio
from torch import Tensor

from gpl.config import FitConfig
from gpl.fitting.prefix_cache import View
from gpl.fitting.random_streams import RandomStream
from gpl.fitting.training_data import TrainingData
from gpl.nn.rng import make_generator

MAX_HELD_OUT_EPISODES = 20
ROUNDING_OFFSET = 0.01  # so that half an episode rounds up


@dataclass(frozen=True)
class FrameSampler:
    """Samples the training frames. Every process has the same sampler.

    Attributes:
        config: The fit's settings.
        held_out_episodes: The episodes that are excluded from training.
        held_out_rows: A sample of up to `config.held_out_frames` rows of those episodes.
        cumulative_weights: The cumulative sum of the rows' sampling weights, which are zero in held-out episodes.
        first_quantile: The start of the sequence of quantiles.
    """

    config: FitConfig
    held_out_episodes: Int[Tensor, "episode"]
    held_out_rows: Int[np.ndarray, "frame"]
    cumulative_weights: Float[Tensor, "row"]
    first_quantile: Float[Tensor, ""]

    @classmethod
    def from_training_data(cls, training_data: TrainingData, is_trained: np.ndarray | None = None) -> Self:
        """Hold out the fraction `config.held_out` of the demos at random, but no episode that `is_trained`."""
        table = training_data.table
        config = training_data.config
        generator = make_generator(config.seed, 0, RandomStream.HELD_OUT_SPLIT)

        episode_count = len(table.starts)
        is_demo = ~table.is_rollout  # A policy predicts its own rollouts too well.
        is_candidate = torch.from_numpy(is_demo if is_trained is None else is_demo & ~is_trained)
        requested_count = round(config.held_out * is_demo.sum() + ROUNDING_OFFSET)
        held_out_count = min(requested_count, MAX_HELD_OUT_EPISODES, episode_count - 1)
        shuffled_episodes = torch.randperm(episode_count, generator=generator)
        held_out_episodes = shuffled_episodes[is_candidate[shuffled_episodes]][:held_out_count]
        is_held_out = np.isin(table.episode, held_out_episodes)

        candidate_rows = np.flatnonzero(is_held_out)
        permutation = torch.randperm(len(candidate_rows), generator=generator).numpy()
        weights = training_data.weights.double().masked_fill(torch.from_numpy(is_held_out), 0)
        return cls(
            config=config,
            held_out_episodes=held_out_episodes,
            held_out_rows=candidate_rows[permutation[: config.held_out_frames]],
            cumulative_weights=weights.cumsum(dim=0),
            first_quantile=torch.rand((), generator=generator, dtype=torch.float64),
        )

    def sample_group(self, group_index: int) -> list[View]:
        """Return one batch of views, sampled by weight. The result depends only on the seed and `group_index`.

        The groups' quantiles form a low-discrepancy sequence, so a frame seldom recurs before the others are sampled.
        """
        batch_size = self.config.executor.batch
        batch_indices = torch.arange(batch_size, dtype=torch.float64)
        sequence_indices = group_index * batch_size + batch_indices
        quantiles = (self.first_quantile + sequence_indices * golden_ratio) % 1
        total_weight = self.cumulative_weights[-1]
        rows = torch.searchsorted(self.cumulative_weights, quantiles * total_weight, right=True)

        generator = make_generator(self.config.seed, group_index, RandomStream.GROUP_VIEWS)
        view_indices = torch.randint(self.config.views, rows.shape, generator=generator)
        return list(zip(rows.tolist(), view_indices.tolist(), strict=True))
