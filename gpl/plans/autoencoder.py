"""The learned plan: the latent code of an autoencoder over the remaining path of an episode.

The decoder also receives the pose at which the path starts, so the code holds only what that pose does not determine.
It must reconstruct the path from any later frame of the episode too, so a held plan keeps its meaning.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.nn.loop import run_training
from gpl.nn.mlp import build_mlp
from gpl.nn.rng import seed_initialization
from gpl.plans.arms import Arm, compute_arc_lengths
from gpl.plans.formats import Format, register_plan_format

LEARNED_FORMAT = "learned"
POINT_COUNT = 12
HIDDEN_WIDTH = 128
STEP_COUNT = 1500
BATCH_SIZE = 256
ENCODING_BATCH_SIZE = 4096
LEARNING_RATE = 3e-3
NOISE_STD = 0.1  # Noise on the code makes similar codes decode to similar paths.
CODE_PENALTY_WEIGHT = 0.01
MIN_STEP_LENGTH = 1e-6  # Added for each frame, so that the arc length strictly increases during a pause.

type Rows = Int[np.ndarray, "batch"]


class _PathDataset:
    """The scaled poses of all arms, and the remaining path from each frame."""

    def __init__(self, table: FrameTable, arms: Sequence[Arm]) -> None:
        self.poses = np.column_stack([arm.scaled_pose for arm in arms])
        self.episode_ends = table.ends[table.episode]
        arc_lengths = compute_arc_lengths(self.poses.astype(float))
        self.arc_lengths = arc_lengths + MIN_STEP_LENGTH * np.arange(len(table))

    def __len__(self) -> int:
        return len(self.poses)

    def get_poses(self, rows: Rows) -> Float[Tensor, "batch pose"]:
        return torch.from_numpy(self.poses[rows]).float()

    def compute_remaining_paths(self, rows: Rows) -> Float[Tensor, "batch point*pose"]:
        """Return `POINT_COUNT` poses, evenly spaced in arc length from each row to the end of its episode."""
        start_lengths = self.arc_lengths[rows, None]
        end_lengths = self.arc_lengths[self.episode_ends[rows] - 1, None]
        fractions = np.linspace(0, 1, POINT_COUNT + 1)[1:]
        point_lengths = start_lengths + (end_lengths - start_lengths) * fractions
        point_lengths = np.minimum(point_lengths, end_lengths)

        next_rows = np.searchsorted(self.arc_lengths, point_lengths).clip(1)
        previous_rows = next_rows - 1
        step_lengths = self.arc_lengths[next_rows] - self.arc_lengths[previous_rows]
        previous_weights = (self.arc_lengths[next_rows] - point_lengths) / step_lengths
        backward_steps = self.poses[previous_rows] - self.poses[next_rows]
        points = self.poses[next_rows] + previous_weights[..., None] * backward_steps
        return torch.from_numpy(points).float().flatten(1)

    def sample_later_rows(self, rows: Rows, generator: torch.Generator) -> Rows:
        """Sample a row between each of `rows` and the end of its episode, with a bias toward small offsets."""
        remaining_counts = self.episode_ends[rows] - rows
        fractions = torch.rand(len(rows), generator=generator).square().numpy()
        offsets = (fractions * remaining_counts).astype(int)
        return rows + offsets.clip(max=remaining_counts - 1)


class PathAutoencoder(nn.Module):
    """Encodes a path of `POINT_COUNT` scaled poses, and decodes it from the code and a start pose."""

    def __init__(self, pose_size: int, code_size: int) -> None:
        super().__init__()
        path_size = POINT_COUNT * pose_size
        self.encoder = build_mlp(path_size, HIDDEN_WIDTH, code_size)
        self.decoder = build_mlp(code_size + pose_size, HIDDEN_WIDTH, path_size)

    def decode_paths(
        self, codes: Float[Tensor, "batch plan"], start_poses: Float[Tensor, "batch pose"]
    ) -> Float[Tensor, "batch point*pose"]:
        return self.decoder(torch.cat([codes, start_poses], 1))


class AutoencoderFormat(Format):
    """The codes of a trained autoencoder. `train_autoencoder_format` creates it.

    Args:
        model: The trained autoencoder.
        arms: The arms whose paths it encodes.
        plans: The code of each frame.
    """

    is_reproducible = False  # The demos and the config determine the codes only up to rounding errors.

    def __init__(self, model: PathAutoencoder, arms: Sequence[Arm], plans: Float[np.ndarray, "frame plan"]) -> None:
        plan_size = plans.shape[1]
        self.model = model
        self.arms = arms
        self.plans = plans
        self.about = f"a {plan_size}-D learned plan"
        self.names = [f"code[{index}]" for index in range(plan_size)]

    @cached_property
    def _scaled_poses(self) -> Float[np.ndarray, "frame pose"]:
        return np.column_stack([arm.scaled_pose for arm in self.arms])

    @torch.no_grad()
    def waypoints(self, row: int) -> list[Float[np.ndarray, "point pose"]]:
        code = torch.from_numpy(self.plans[[row]])
        start_pose = torch.from_numpy(self._scaled_poses[[row]]).float()
        path = self.model.decode_paths(code, start_pose).reshape(POINT_COUNT, -1).numpy()
        arm_ends = np.cumsum([len(arm.names) for arm in self.arms])
        arm_paths = np.split(path, arm_ends[:-1], 1)
        return [arm_path * arm.scale + arm.pose.mean(0) for arm, arm_path in zip(self.arms, arm_paths, strict=True)]


@register_plan_format(LEARNED_FORMAT)
def train_autoencoder_format(table: FrameTable, arms: Sequence[Arm], config: FitConfig) -> AutoencoderFormat:
    """Train an autoencoder on the arms' paths, and encode every frame.

    Args:
        table: The demos.
        arms: The arms that move in them.
        config: Its `plan_size` is the size of the code, and its `seed` seeds the training.
    """
    dataset = _PathDataset(table, arms)
    with seed_initialization(config.seed):
        model = PathAutoencoder(dataset.poses.shape[1], config.plan_size)

    weights = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, fused=True)
    objective = partial(_compute_losses, model, dataset)
    run_training(objective, weights, [optimizer], STEP_COUNT, "Learning the plans", config.seed)
    return AutoencoderFormat(model, arms, _encode_frames(model, dataset))


def _compute_losses(
    model: PathAutoencoder, dataset: _PathDataset, step: int, generator: torch.Generator
) -> dict[str, Tensor]:
    rows = torch.randint(len(dataset), (BATCH_SIZE,), generator=generator).numpy()
    later_rows = dataset.sample_later_rows(rows, generator)
    codes = model.encoder(dataset.compute_remaining_paths(rows))
    noisy_codes = codes + NOISE_STD * torch.randn(codes.shape, generator=generator)
    decoded_paths = model.decode_paths(noisy_codes, dataset.get_poses(later_rows))
    reconstruction_loss = mse_loss(decoded_paths, dataset.compute_remaining_paths(later_rows))
    return {"path": reconstruction_loss + CODE_PENALTY_WEIGHT * codes.square().mean()}


@torch.no_grad()
def _encode_frames(model: PathAutoencoder, dataset: _PathDataset) -> Float[np.ndarray, "frame plan"]:
    batch_count = len(dataset) // ENCODING_BATCH_SIZE + 1
    batches = np.array_split(np.arange(len(dataset)), batch_count)
    codes = [model.encoder(dataset.compute_remaining_paths(rows)) for rows in batches]
    return torch.cat(codes).numpy()
