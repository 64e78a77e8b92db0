"""Training a meta-policy with Stable-Baselines3's PPO. A round is one rollout, followed by one update."""

from collections.abc import Callable, Collection, Generator
from contextlib import closing
from functools import partial
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

from gpl.meta.mdp import HISTORY_LENGTH, MetaEnv, System, step_envs
from gpl.meta.policy import MetaPolicy
from gpl.nn.training_state import restore_training_state, save_training_state
from gpl.utils.progress import track_progress
from gpl.utils.validation import check_minimum, match_choice

FIRST_TRAINING_SEED = 4_000_000  # Disjoint from the seeds of `gpl eval` and `gpl record`.
MIN_ROUND_DECISIONS = 512  # Summed over the envs.
MINIBATCH_COUNT = 4
EPOCH_COUNT = 6
GAE_LAMBDA = 0.8
INITIAL_LEARNING_RATE = 3e-3
MIN_REWARD_UNIT = 1e-9
SUCCESS_WINDOW = 500  # Episodes in the success rate that the progress bar shows.

# The inputs that `without` can name, besides the signals.
LAST_OPTION_INPUT = "last option"
HISTORY_INPUT = "history"

type InputMask = Float[np.ndarray, "observation"]


class _BatchedVecEnv(DummyVecEnv):
    """Envs that step in one call to their shared system. Rewards are divided by `reward_unit`."""

    envs: list[Any]

    def __init__(self, system: System, env_count: int, reward_unit: float) -> None:
        make_env = partial(MetaEnv, system, stride=env_count)
        super().__init__([make_env] * env_count)
        self.reward_unit = reward_unit

    def step_wait(self) -> VecEnvStepReturn:
        steps = step_envs(self.envs, self.actions.tolist(), auto_reset=True)
        observations = np.array([step.observation for step in steps])
        rewards = np.array([step.reward for step in steps], np.float32)
        dones = np.array([step.terminated for step in steps])
        infos = [step.info for step in steps]
        return observations, rewards / self.reward_unit, dones, infos


class _MaskedExtractor(FlattenExtractor):
    """Sets the excluded inputs to zero."""

    def __init__(self, observation_space: gym.Space, mask: InputMask) -> None:
        super().__init__(observation_space)
        self.mask = torch.from_numpy(mask)

    def forward(self, observations: Tensor) -> Tensor:
        return observations * self.mask


class _RoundCallback(BaseCallback):
    """Decays the learning rate and the entropy coefficient linearly to 0, shows progress and calls `after_round`.

    Stable-Baselines3 has no hook after an update, so a round ends when the next rollout starts or training ends.
    """

    model: PPO

    def __init__(
        self, round_count: int, initial_entropy: float, after_round: Callable[[], object], checkpoint: Path | None
    ) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.first_round = 0
        self.round_count = round_count
        self.initial_entropy = initial_entropy
        self.after_round = after_round
        self.remaining_fraction = 1.0  # At the start of the current round.
        self.round_indices = self._iter_round_indices()

    def get_learning_rate(self, _progress_remaining: float) -> float:
        """The argument is unused: it is measured after the rollout, which would give the last update a rate of 0."""
        return INITIAL_LEARNING_RATE * self.remaining_fraction

    def restore_checkpoint(self, model: PPO) -> None:
        """Load the checkpoint into `model` if it exists, and continue from its round."""
        if self.checkpoint is not None and self.checkpoint.exists():
            weights = dict(model.policy.named_parameters())
            self.first_round = restore_training_state(self.checkpoint, weights, [model.policy.optimizer])

    def _save_checkpoint(self, completed_rounds: int) -> None:
        if self.checkpoint is not None:
            policy = self.model.policy
            save_training_state(self.checkpoint, completed_rounds, dict(policy.named_parameters()), [policy.optimizer])

    def _on_rollout_start(self) -> None:
        round_index = next(self.round_indices)
        if round_index > self.first_round:
            self._save_checkpoint(round_index)
            self.after_round()
        self.remaining_fraction = 1 - round_index / self.round_count
        self.model.ent_coef = self.initial_entropy * self.remaining_fraction

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.after_round()
        next(self.round_indices, None)  # Counts the last round in the progress bar.

    def _iter_round_indices(self) -> Generator[int, None, None]:
        yield from track_progress(
            range(self.first_round, self.round_count),
            "Training the meta-policy",
            get_status=self._format_status,
        )

    def _format_status(self) -> str:
        success_rate = fmean(self.model.ep_success_buffer or [0])
        return f"success {success_rate:.0%}"


def train(
    system: System,
    decisions: int,
    count: int = 64,
    seed: int = 0,
    first_scene: int = FIRST_TRAINING_SEED,
    without: Collection[str] = (),
    unit: float = 1,
    entropy: float = 0.15,
    after_round: Callable[[], object] = lambda: None,
    checkpoint: Path | None = None,
) -> MetaPolicy:
    """Train a meta-policy for a system, on the CPU.

    Args:
        system: The system to control.
        decisions: The number of decisions to train on. It is rounded up to a whole number of rounds.
        count: The number of concurrent episodes.
        seed: PPO's seed.
        first_scene: The seed of the first episode. Later episodes have higher seeds.
        without: The inputs to exclude: names of signals, "last option" or "history".
        unit: The magnitude of a typical return. Rewards are divided by it.
        entropy: The initial entropy coefficient. With a much smaller one, the policy can collapse to always planning.
        after_round: Called after each update, for example to train the reactive policy jointly.
        checkpoint: A file to resume from if it exists, and to rewrite after each round. It must come from a call with
            the same arguments. A resumed training starts new episodes, on seeds that it has not used.

    Returns:
        The deterministic policy of the trained actor.

    Raises:
        ConfigError: If a number is out of range, or `without` names an unknown input.
    """
    check_minimum(1, decisions=decisions, count=count)
    check_minimum(MIN_REWARD_UNIT, unit=unit)
    mask = _build_input_mask(system, without)
    envs = _BatchedVecEnv(system, count, unit)

    # A multiple of `MINIBATCH_COUNT`, so that the minibatches have equal sizes.
    steps_per_env = MINIBATCH_COUNT * ceil(MIN_ROUND_DECISIONS / (MINIBATCH_COUNT * count))
    round_decisions = count * steps_per_env
    round_count = ceil(decisions / round_decisions)
    callback = _RoundCallback(round_count, entropy, after_round, checkpoint)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=callback.get_learning_rate,
        n_steps=steps_per_env,
        batch_size=round_decisions // MINIBATCH_COUNT,
        n_epochs=EPOCH_COUNT,
        gamma=1,
        gae_lambda=GAE_LAMBDA,
        stats_window_size=SUCCESS_WINDOW,
        policy_kwargs={
            "features_extractor_class": _MaskedExtractor,
            "features_extractor_kwargs": {"mask": mask},
        },
        seed=seed,
        device="cpu",
    )
    model.set_logger(Logger(None, []))  # The default logger creates a temporary directory.
    callback.restore_checkpoint(model)
    completed_decisions = callback.first_round * round_decisions
    used_seed_count = completed_decisions + count if completed_decisions else 0  # An episode has at least one decision.
    envs.seed(first_scene + used_seed_count)  # After the constructor, which seeds the envs with `seed`.
    with closing(callback.round_indices):  # Closes the progress bar after an error too.
        model.learn(round_count * round_decisions - completed_decisions, callback)

    option_names = [option.name for option in system.options]
    return MetaPolicy(system.signals, option_names, _extract_actor_layers(model, mask))


def _build_input_mask(system: System, excluded_names: Collection[str]) -> InputMask:
    """Return 0 for each element of an observation that belongs to an excluded input, and 1 for the others."""
    input_names = [*system.signals, LAST_OPTION_INPUT, HISTORY_INPUT]
    excluded = {match_choice(name, input_names, "input") for name in excluded_names}
    column_names = [*system.signals] + [LAST_OPTION_INPUT] * len(system.options)
    decision_mask = np.array([name not in excluded for name in column_names], np.float32)
    mask = np.tile(decision_mask, (HISTORY_LENGTH, 1))
    if HISTORY_INPUT in excluded:
        mask[1:] = 0
    return mask.ravel()


def _extract_actor_layers(model: PPO, mask: InputMask) -> list[np.ndarray]:
    """Return the actor's weights in the layout of `MetaPolicy.layers`, with `mask` folded into the first layer."""
    policy = model.policy
    layers = []
    for module in [*policy.mlp_extractor.policy_net, policy.action_net]:
        if isinstance(module, nn.Linear):
            layer = torch.vstack([module.weight.T, module.bias])
            layers.append(layer.detach().numpy())
    layers[0][:-1] *= mask[:, None]
    return layers
