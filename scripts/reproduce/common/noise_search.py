"""A baseline that adapts to outcomes by searching for a constant initial noise of the action flow."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.backbone import Prefix
from gpl.inference.agent import Agent
from gpl.inference.denoising import ChunkSampler
from gpl.inference.episode import Episode
from gpl.task import Observation

PRIOR_COUNTS = (1, 1)  # Of successes and failures, for each noise.
ACCEPTED_SUCCESS_RATE = 0.6
MUTATION_PROBABILITY = 0.5
MUTATION_STD = 0.5  # Relative to the noise's standard deviation.

type Noise = Float[np.ndarray, "#chunk max_action"]


@dataclass
class _Candidate:
    noise: Noise
    success_count: int = 0
    failure_count: int = 0

    @property
    def success_rate(self) -> float:
        prior_successes, prior_failures = PRIOR_COUNTS
        successes = self.success_count + prior_successes
        return successes / (successes + self.failure_count + prior_failures)


@dataclass
class NoiseSearch:
    """Random search with local mutation. It repeats the best noise for as long as that usually succeeds.

    Attributes:
        shape: The shape of a noise. With one row, every step of a chunk has the same noise, as in DSRL.
        std: The standard deviation of a new noise.
        rng: The source of new noises.
    """

    shape: tuple[int, int]
    std: float
    rng: np.random.Generator
    _candidates: list[_Candidate] = field(default_factory=list)
    _current_index: int = 0

    def select_noise(self) -> Noise:
        """Return the noise for every pass of the next episode."""
        best = max(self._candidates, key=lambda candidate: candidate.success_rate, default=None)
        if best is not None and best.success_rate >= ACCEPTED_SUCCESS_RATE:
            self._current_index = [candidate is best for candidate in self._candidates].index(True)
            return best.noise
        noise = self.std * self.rng.normal(size=self.shape)
        if best is not None and best.success_count > 0 and self.rng.random() < MUTATION_PROBABILITY:
            noise = best.noise + MUTATION_STD * noise
        self._current_index = len(self._candidates)
        self._candidates.append(_Candidate(noise))
        return noise

    def report_outcome(self, is_success: bool) -> None:
        """Count an outcome of the latest selected noise."""
        candidate = self._candidates[self._current_index]
        candidate.success_count += is_success
        candidate.failure_count += not is_success


@dataclass(frozen=True)
class _FixedNoiseSampler:
    sampler: ChunkSampler
    noises: Float[Tensor, "batch 1 #chunk max_action"]

    def sample_chunks(self, prefix: Prefix, state: Tensor, noise: Tensor, *arguments: Any) -> Tensor:
        return self.sampler.sample_chunks(prefix, state, self.noises.expand_as(noise).contiguous(), *arguments)


def select_actions_with_noises(
    agent: Agent, observations: list[Observation], episodes: list[Episode], noises: list[Noise]
) -> list[np.ndarray]:
    """Return `agent.act(observations, episodes)`, with each episode's flow starting at its entry of `noises`."""
    pass_noises = [noise for noise, episode in zip(noises, episodes, strict=True) if not episode.has_next_action()]
    sampler = _FixedNoiseSampler(agent.make_chunk_sampler(), torch.tensor(np.array(pass_noises)).float()[:, None])
    variant = agent.variant()
    variant.engine.make_chunk_sampler = lambda is_guided=False: sampler  # type: ignore[method-assign, assignment, return-value]
    return variant.act(observations, episodes)
