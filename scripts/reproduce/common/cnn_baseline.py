"""The baseline for a new scene: a small keypoint CNN, cloned on the demos and told each demo's true mode."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from common.cache import FIRST_TEST_SEED, Episodes
from common.scene_data import read_true_modes
from gpl.data.table import FrameTable
from gpl.models.keypoints import make_axis
from gpl.nn.loop import run_training
from gpl.nn.mlp import build_mlp
from gpl.nn.normalization import Normalizer
from gpl.nn.rng import seed_initialization
from gpl.rollout import roll_out
from gpl.task import STATE
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory

KEYPOINT_COUNT = 16
STEP_COUNT = 2000
BATCH_SIZE = 32
LEARNING_RATE = 3e-3


class KeypointPolicy(nn.Module):
    """Three convolutions, a spatial softmax, and an MLP that also reads the state and the mode."""

    def __init__(self, table: FrameTable, mode_count: int) -> None:
        super().__init__()
        self.state_scale = Normalizer.from_values(table.state)
        self.action_scale = Normalizer.from_values(table.action)
        self.mode_count = mode_count
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, KEYPOINT_COUNT, 1),
        )
        self.head = build_mlp(2 * KEYPOINT_COUNT + len(self.state_scale) + mode_count, 176, len(self.action_scale))

    def forward(self, images: Tensor, states: Tensor, modes: Tensor) -> Tensor:
        """Return normalized actions for images in [0, 1]."""
        maps = self.convolutions((4 * (images - 0.5)).contiguous(memory_format=torch.channels_last))
        positions = torch.cartesian_prod(make_axis(maps.shape[2]), make_axis(maps.shape[3]))
        keypoints = maps.flatten(2).softmax(dim=-1) @ positions
        conditions = [self.state_scale.normalize(states), one_hot(modes, self.mode_count)]
        return self.head(torch.cat([4 * keypoints.flatten(1), *conditions], dim=1))


def train_policy(table: FrameTable, episode_modes: np.ndarray) -> KeypointPolicy:
    (images,) = table.demos.read_images(range(len(table)), table.demos.cameras[:1]).values()
    states = torch.from_numpy(table.state)
    modes = torch.from_numpy(episode_modes[table.episode])
    with seed_initialization(0):
        policy = KeypointPolicy(table, int(modes.max()) + 1)
    actions = policy.action_scale.normalize(torch.from_numpy(table.action))

    def compute_losses(_: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = torch.randint(len(table), (BATCH_SIZE,), generator=generator)
        return {"action": (policy(images[rows], states[rows], modes[rows]) - actions[rows]).abs().mean()}

    weights = dict(policy.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=0.05, fused=True)
    run_training(compute_losses, weights, [optimizer], STEP_COUNT, "Cloning the CNN")
    return policy.requires_grad_(False)


def evaluate_cnn(task: str, dataset: Path, episodes_per_mode: int) -> Episodes:
    """Train the policy, and ask it for each mode on the same scenes. It looks at every step."""
    table = FrameTable(LeRobotDemos(dataset))
    mode_names, episode_modes = np.unique(read_true_modes(dataset), return_inverse=True)
    policy = train_policy(table, episode_modes)
    camera = table.demos.cameras[0]

    def predict_actions(mode: int, observations: Any, _: Any) -> list[np.ndarray]:
        images = torch.from_numpy(np.stack([observation[camera] for observation in observations]))
        states = torch.from_numpy(np.stack([observation[STATE] for observation in observations]))
        actions = policy(images.permute(0, 3, 1, 2) / 255, states, torch.full((len(states),), mode))
        return list(policy.action_scale.unnormalize(actions).numpy())

    episodes = []
    seeds = range(FIRST_TEST_SEED, FIRST_TEST_SEED + episodes_per_mode)
    for mode, name in enumerate(mode_names.tolist()):
        for rollout in roll_out(make_env_factory(task), seeds, lambda *_: None, partial(predict_actions, mode), 16):
            outcome = {"success": rollout.success, "executed_mode": rollout.info["executed_mode"]}
            episodes.append(outcome | {"requested_mode": name, "scene": f"{task} {rollout.seed}"})
    return episodes
