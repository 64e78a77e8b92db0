"""A reactive policy with an uncertainty estimate: an ensemble of MLPs, trained by behavior cloning of a planner.

discrete actions      a = argmax p̄      u = -Σ p̄ ln p̄      p̄ is the mean of the members' distributions
continuous actions    a = mean μ        u = Σ Var μ        over the members' outputs μ, summed over dimensions
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from gpl.errors import ConfigError
from gpl.nn.rng import make_generator

MEMBER_COUNT = 4
HIDDEN_SIZE = 64
BATCH_SIZE = 64  # For each member.
LEARNING_RATE = 5e-3
MAX_BUFFER_BYTES = 200_000_000  # For the training examples, and again for the cached predictions.
ENTRY_OVERHEAD_BYTES = 200  # Of the Python objects in one entry of either.
MAX_PIXEL_VALUE = 255


class _Example(NamedTuple):
    observation: np.ndarray
    action: Any
    lookahead_steps: float


class Ensemble:
    """An ensemble that serves as the `react` argument of `ReactOrPlan`.

    Args:
        observations: The observation space, a `Box`. Observations are flattened. They should have values of magnitude
            about 1, or be uint8 images.
        actions: The action space: a `Discrete` that starts at 0, or a space of vectors.
        seed: The seed of the initial weights and of the training batches.

    Raises:
        ConfigError: If a space is not supported.
    """

    def __init__(self, observations: gym.Space, actions: gym.Space, seed: int = 0) -> None:
        if not isinstance(observations, gym.spaces.Box):
            raise ConfigError(f"An ensemble's observation space must be a Box, not {observations}.")
        self.is_discrete = isinstance(actions, gym.spaces.Discrete) and actions.start == 0
        is_vector = len(actions.shape or ()) == 1
        if not self.is_discrete and not is_vector:
            raise ConfigError(f"An ensemble's action space must be a Discrete from 0 or a vector, not {actions}.")

        self.generator = make_generator(seed)
        self.input_scale = MAX_PIXEL_VALUE if observations.dtype == np.uint8 else 1
        self.weights = []
        self.biases = []
        observation_size = gym.spaces.flatdim(observations)
        action_size = gym.spaces.flatdim(actions)
        for input_size, output_size in pairwise([observation_size, HIDDEN_SIZE, HIDDEN_SIZE, action_size]):
            he_std = (2 / input_size) ** 0.5
            noise = torch.randn(MEMBER_COUNT, input_size, output_size, generator=self.generator)
            self.weights.append(nn.Parameter(noise * he_std))
            self.biases.append(nn.Parameter(torch.zeros(MEMBER_COUNT, 1, output_size)))
        self.optimizer = torch.optim.Adam([*self.weights, *self.biases], LEARNING_RATE, fused=True)

        # Both dictionaries are keyed by an observation's bytes.
        self.capacity = MAX_BUFFER_BYTES // (observations.low.nbytes + ENTRY_OVERHEAD_BYTES)
        self.examples: dict[bytes, _Example] = {}
        self.prediction_cache: dict[bytes, tuple[Any, float]] = {}

    def __call__(self, observations: Sequence[np.ndarray]) -> list[tuple[Any, float]]:
        """Return an `(action, uncertainty)` pair for each observation. Pairs are cached until the next `learn`."""
        cache = self.prediction_cache
        if len(cache) > self.capacity:
            cache.clear()
        keys = [observation.tobytes() for observation in observations]
        uncached = {}
        for key, observation in zip(keys, observations, strict=True):
            if key not in cache:
                uncached[key] = observation
        if uncached:
            batch = np.stack(list(uncached.values()))
            actions, uncertainties = self._predict_actions(batch)
            predictions = zip(actions.numpy(), uncertainties.tolist(), strict=True)
            cache.update(zip(uncached, predictions, strict=True))
        return [cache[key] for key in keys]

    def remember(self, observation: np.ndarray, action: Any, lookahead_steps: float = inf) -> None:
        """Add a training example. Beyond `MAX_BUFFER_BYTES`, the oldest example is dropped.

        Args:
            observation: The input.
            action: The planner's action for it.
            lookahead_steps: The number of steps that the plan looked ahead. An example replaces an earlier one with
                the same observation only if this is larger.
        """
        key = observation.tobytes()
        previous = self.examples.get(key)
        if previous is None or lookahead_steps > previous.lookahead_steps:
            self.examples[key] = _Example(observation.copy(), action, lookahead_steps)
        if len(self.examples) > self.capacity:
            oldest_key = next(iter(self.examples))
            del self.examples[oldest_key]

    def learn(self, steps: int) -> None:
        """Train on the stored examples, if there are any. Each member samples its own batches.

        Args:
            steps: The number of gradient steps, over which the learning rate decays linearly to 0.
        """
        self.prediction_cache.clear()
        examples = list(self.examples.values())
        if not examples:
            return
        for step in range(steps):
            self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            indices = torch.randint(len(examples), (MEMBER_COUNT * BATCH_SIZE,), generator=self.generator)
            batch = [examples[index] for index in indices.tolist()]
            self._compute_loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _compute_loss(self, batch: Sequence[_Example]) -> Float[Tensor, ""]:
        """Return the mean loss, with `BATCH_SIZE` consecutive examples of `batch` for each member."""
        observations = np.array([example.observation for example in batch])
        actions = np.array([example.action for example in batch])
        member_batches = observations.reshape(MEMBER_COUNT, BATCH_SIZE, -1)
        outputs = self._compute_outputs(member_batches).flatten(0, 1)
        targets = torch.from_numpy(actions)
        if self.is_discrete:
            return cross_entropy(outputs, targets.long())
        return mse_loss(outputs, targets.float())

    @torch.no_grad()
    def _predict_actions(
        self, observations: Shaped[np.ndarray, "batch ..."]
    ) -> tuple[Shaped[Tensor, "batch ..."], Float[Tensor, "batch"]]:
        """Return the actions a and the uncertainties u."""
        outputs = self._compute_outputs(observations[None])
        if not self.is_discrete:
            variances = outputs.var(dim=0)
            return outputs.mean(dim=0), variances.sum(dim=1)
        probabilities = outputs.softmax(dim=-1).mean(dim=0)
        entropies = torch.special.entr(probabilities).sum(dim=1)
        return probabilities.argmax(dim=1), entropies

    def _compute_outputs(
        self, observations: Shaped[np.ndarray, "#member batch ..."]
    ) -> Float[Tensor, "member batch output"]:
        inputs = torch.from_numpy(observations).reshape(*observations.shape[:2], -1)
        activations = inputs.float() / self.input_scale
        for layer_index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer_index > 0:
                activations = activations.relu()
            activations = activations @ weight + bias
        return activations
