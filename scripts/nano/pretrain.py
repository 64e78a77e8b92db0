"""Pretrain a nano base on the output of `corpus.py`, on one CPU core with a C++ compiler. Repeat the command to resume.

    python scripts/nano/pretrain.py pi0 CORPUS --out adapters/lerobot_policy_gpl/backbones/checkpoints/pi0-nano

The action loss alone does not teach so small a model to locate objects. So the prompt tokens' attention values also
regress the positions of the objects and the gripper, as a substitute for a real VLM's web pretraining. The base gets no
plan.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from corpus import ANGLE_LANDMARK_INDEX, NAMING_COLUMN, Corpus
from jaxtyping import Float, Int
from metadata import STATE_BIN_TOKENS, VARIANTS, write_metadata
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import pad, smooth_l1_loss

from gpl.backbone import CheckpointId, ObservationBatch, Prefix
from gpl.nn import flow
from gpl.nn.compilation import ExecutionPath, use_path
from gpl.nn.loop import run_training
from gpl.task import STATE, TASK
from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.build import build_model, get_backbone_class
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE

DEFAULT_STEP_COUNT = 20_000
DEFAULT_ACTION_HORIZON = 2
BATCH_SIZE = 96
NOISE_SAMPLE_COUNT = 2  # for each frame
NAMING_PROBABILITY = 0.5  # that a frame's instruction names the mode
LEARNING_RATE = 2e-3
MUON_WEIGHT_DECAY = 0.02
ADAM_BETAS = (0.9, 0.98)
POSITION_PHASE_DIVISOR = 10  # The first tenth of the steps have no action loss.

# From the last layer backward. The plan head reads the last, and the one before lets the expert use the positions.
PROBE_LOSS_WEIGHTS = (2, 0.5)
CACHE_VALUE_INDEX = 1  # The keys are at 0.
MAX_POSITION = 5
SMOOTH_L1_BETA = 0.03
LAST_ACTION_WEIGHT = 0.3  # A chunk's weights fall linearly from 1 to this.
# Perturbed steps and padding stay in the loss. Untrained, they would give the model arbitrary inputs as it denoises.
BASE_ACTION_WEIGHT = 0.03
PADDING_LOSS_WEIGHT = 0.1

PATCH_EMBEDDING_SCALE = 0.5
STATE_BIN_EMBEDDING_SCALE = 0.05
LOG_FREQUENCY_RANGE = (-0.3, 0.9)


class PretrainingObjective:
    """The position losses and the action loss on a random batch.

    Args:
        backbone: The model to train.
        corpus: The frames to sample.
        probes: For each of `PROBE_LOSS_WEIGHTS`, a linear map from a token's attention value to the positions.
        first_action_step: The first training step that has the action loss.
    """

    def __init__(
        self, backbone: LeRobotBackbone, corpus: Corpus, probes: nn.ModuleList, first_action_step: int
    ) -> None:
        self.backbone = backbone
        self.corpus = corpus
        self.probes = probes
        self.first_action_step = first_action_step
        self.positions = torch.from_numpy(corpus.positions).clamp(-MAX_POSITION, MAX_POSITION)
        self.angle_mask = torch.from_numpy(corpus.angle_mask)
        self.cumulative_weights = torch.from_numpy(corpus.sampling_weights).float().cumsum(dim=0)

    def __call__(self, step: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = self._sample_rows(generator)
        observations = self._build_observations(rows, generator)
        with torch.autocast("cpu", torch.bfloat16):
            prefix = self.backbone.run_vlm(observations)
        losses = self._compute_position_losses(prefix, rows)
        if step >= self.first_action_step:
            losses["actions"] = self._compute_action_loss(prefix, observations.state, rows, generator)
        return losses

    def _sample_rows(self, generator: torch.Generator) -> Int[np.ndarray, "batch"]:
        thresholds = self.cumulative_weights[-1] * torch.rand(BATCH_SIZE, generator=generator)
        return torch.searchsorted(self.cumulative_weights, thresholds).numpy()

    def _build_observations(self, rows: Int[np.ndarray, "batch"], generator: torch.Generator) -> ObservationBatch:
        columns = self.corpus.columns
        camera = self.corpus.camera
        state_normalizer = self.backbone.spec.state_scale
        assert state_normalizer is not None
        names_mode = torch.rand(BATCH_SIZE, generator=generator).numpy() < NAMING_PROBABILITY
        instructions = np.where(names_mode, columns[NAMING_COLUMN][rows], columns[TASK][rows])
        images = torch.from_numpy(columns[camera][rows]).permute(0, 3, 1, 2) / 255
        state = state_normalizer.normalize(torch.from_numpy(columns[STATE][rows]))
        return ObservationBatch({camera: images}, state, instructions.tolist())

    def _compute_position_losses(self, prefix: Prefix, rows: Int[np.ndarray, "batch"]) -> dict[str, Tensor]:
        """Return each probe's error over the prompt tokens: on all the positions, and on the angle alone."""
        patch_count = self.backbone.patches
        targets = self.positions[rows, None]
        prompt_mask = prefix.context.mask[:, patch_count:, None]
        valid_mask = prompt_mask & targets.isfinite()
        angle_mask = valid_mask[..., ANGLE_LANDMARK_INDEX] & self.angle_mask[rows, None]
        losses = {}
        for depth, (probe, weight) in enumerate(zip(self.probes, PROBE_LOSS_WEIGHTS, strict=True), start=1):
            values = prefix.cache[:, patch_count:, -depth, CACHE_VALUE_INDEX]
            predictions = probe(values.float())
            token_targets = targets.nan_to_num().expand_as(predictions)
            errors = smooth_l1_loss(predictions, token_targets, reduction="none", beta=SMOOTH_L1_BETA)
            losses[f"positions {depth}"] = weight * (errors * valid_mask).sum() / valid_mask.sum()
            angle_errors = errors[..., ANGLE_LANDMARK_INDEX] * angle_mask
            losses[f"angle {depth}"] = weight * angle_errors.sum() / angle_mask.sum().clamp(min=1)
        return losses

    def _compute_action_loss(
        self, prefix: Prefix, state: Tensor, rows: Int[np.ndarray, "batch"], generator: torch.Generator
    ) -> Tensor:
        """Return the flow-matching loss on the action chunks that start at `rows`."""
        spec = self.backbone.spec
        assert spec.action_scale is not None
        chunks, valid_mask = self.corpus.get_action_chunks(rows, spec.chunk)
        action_size = chunks.shape[-1]
        actions = spec.action_scale.normalize(torch.from_numpy(chunks))
        padded_actions = pad(actions, (0, spec.max_action - action_size))
        noise = torch.randn(BATCH_SIZE, NOISE_SAMPLE_COUNT, *padded_actions.shape[1:], generator=generator)
        uniform_samples = torch.rand(BATCH_SIZE, NOISE_SAMPLE_COUNT, generator=generator)
        times = self.backbone.training_times(uniform_samples)
        with torch.autocast("cpu", torch.bfloat16):
            denoiser = self.backbone.denoiser(prefix, state)
            errors = flow.compute_squared_error(denoiser, padded_actions[:, None].expand_as(noise), noise, times)

        step_weights = torch.from_numpy(valid_mask) * torch.linspace(1, LAST_ACTION_WEIGHT, spec.chunk)
        step_errors = errors[..., :action_size].mean(dim=(1, 3))
        action_loss = (step_errors * (step_weights + BASE_ACTION_WEIGHT)).sum() / step_weights.sum()
        padding_loss = errors[..., action_size:].mean()
        return action_loss + PADDING_LOSS_WEIGHT * padding_loss


def pretrain_nano(
    variant: str,
    corpus: Corpus,
    output_directory: Path,
    step_count: int,
    initial_checkpoint: Path | None = None,
    action_horizon: int = DEFAULT_ACTION_HORIZON,
) -> None:
    """Train a nano base and write its checkpoint. An interrupted call resumes from `output_directory`.

    Args:
        variant: A key of `VARIANTS`.
        corpus: The frames to train on.
        output_directory: The checkpoint's directory.
        step_count: The number of training steps.
        initial_checkpoint: The directory of a nano to start from. By default, the weights are random.
        action_horizon: The number of each chunk's actions that the base executes.
    """
    _configure_torch()
    write_metadata(variant, corpus.columns, output_directory, action_horizon)
    base = Checkpoint(output_directory)
    policy = build_model(base.config, policy=True)
    vlm = policy.model.paligemma_with_expert.paligemma.model
    if initial_checkpoint is None:
        _initialize_embeddings(vlm, base.tokenizer)
    else:
        policy.load_state_dict(load_file(initial_checkpoint / WEIGHTS_FILE))
    checkpoint_id = CheckpointId(kind=base.config.type, source=variant, revision=None, sha256="")
    backbone_class = get_backbone_class(base.config)
    backbone = backbone_class(policy.model, base.tokenizer, base.spec, checkpoint_id)

    position_count = corpus.positions.shape[1]
    probes = nn.ModuleList(nn.Linear(backbone.context_width, position_count) for _ in PROBE_LOSS_WEIGHTS)
    objective = PretrainingObjective(backbone, corpus, probes, step_count // POSITION_PHASE_DIVISOR)
    parameters = dict(policy.named_parameters()) | dict(probes.named_parameters("probes"))
    optimizers = _make_optimizers(parameters)

    resume_directory = output_directory / "resume"
    label = f"Pretraining {variant}-nano"
    patch_embedding = vlm.vision_tower.embeddings.patch_embedding
    background_color = _estimate_background_color(corpus)
    with (
        _subtract_background(patch_embedding, background_color, is_pretrained=initial_checkpoint is not None),
        use_path(ExecutionPath.COMPILED),
    ):
        state_path = resume_directory / "state.safetensors"
        run_training(objective, parameters, optimizers, step_count, label, checkpoint=state_path)
    _save_weights(policy, output_directory / WEIGHTS_FILE)
    shutil.rmtree(resume_directory)


def _configure_torch() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # On a CPU, the fused attention kernel's bfloat16 backward pass is several times slower than the unfused one.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    torch.set_flush_denormal(True)


def _initialize_embeddings(vlm: Any, tokenizer: Any) -> None:
    """Initialize each patch's embedding from its coordinates, and each state bin's from its value."""
    patch_embeddings = vlm.vision_tower.embeddings.position_embedding.weight
    patch_count, patch_width = patch_embeddings.shape
    axis_coordinates = torch.linspace(-1, 1, round(patch_count**0.5))
    patch_coordinates = torch.cartesian_prod(axis_coordinates, axis_coordinates)
    patch_embeddings.data = PATCH_EMBEDDING_SCALE * _encode_sinusoidal(patch_coordinates, patch_width)

    token_embeddings = vlm.language_model.embed_tokens.weight
    bin_token_ids = tokenizer.convert_tokens_to_ids(STATE_BIN_TOKENS)
    bin_values = torch.linspace(-1, 1, len(bin_token_ids))[:, None]
    bin_encodings = _encode_sinusoidal(bin_values, token_embeddings.shape[1])
    token_embeddings.data[bin_token_ids] = STATE_BIN_EMBEDDING_SCALE * bin_encodings


def _encode_sinusoidal(points: Float[Tensor, "point axis"], width: int) -> Float[Tensor, "point width"]:
    frequency_count = width // 2 // points.shape[1]
    frequencies = torch.logspace(*LOG_FREQUENCY_RANGE, frequency_count)
    angles = (points[:, :, None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _make_optimizers(parameters: dict[str, nn.Parameter]) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of the transformer layers, and AdamW for the other parameters."""
    layer_matrices = []
    other_parameters = []
    for name, parameter in parameters.items():
        if ".layers." in name and parameter.ndim == 2:
            layer_matrices.append(parameter)
        else:
            other_parameters.append(parameter)
    muon = torch.optim.Muon(
        layer_matrices, lr=LEARNING_RATE, weight_decay=MUON_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
    )
    adamw = torch.optim.AdamW(other_parameters, lr=LEARNING_RATE, betas=ADAM_BETAS, weight_decay=0, fused=True)
    return [muon, adamw]


def _estimate_background_color(corpus: Corpus) -> Float[Tensor, "3"]:
    """Return the median color of the first image, scaled to [-1, 1] like the model's input."""
    first_image = corpus.columns[corpus.camera][0]
    median_color = np.median(first_image, axis=(0, 1))
    return torch.from_numpy(median_color / 127.5 - 1).float()


@contextmanager
def _subtract_background(
    patch_embedding: nn.Conv2d, background_color: Float[Tensor, "3"], is_pretrained: bool
) -> Iterator[None]:
    """Subtract `background_color` from the images, which conditions training far better, then fold it into the bias.

    If `is_pretrained`, the bias first compensates for the subtraction, so that the layer's output is unchanged.
    """

    def compute_background_response() -> Tensor:
        return patch_embedding.weight.data.sum(dim=(2, 3)) @ background_color

    def subtract_color(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (images,) = inputs
        return images - background_color[:, None, None]

    assert patch_embedding.bias is not None
    if is_pretrained:
        patch_embedding.bias.data += compute_background_response()
    with patch_embedding.register_forward_pre_hook(subtract_color):
        yield
    patch_embedding.bias.data -= compute_background_response()


def _save_weights(policy: nn.Module, path: Path) -> None:
    """Save the matrices in bfloat16, the precision that training used them in."""
    tensors = {name: tensor.bfloat16() if tensor.ndim == 2 else tensor for name, tensor in policy.state_dict().items()}
    save_file(tensors, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variant", choices=VARIANTS, help="the architecture")
    parser.add_argument("corpus", type=Path, help="the directory that corpus.py wrote")
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint's directory")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEP_COUNT, help="the number of training steps")
    args = parser.parse_args()
    pretrain_nano(args.variant, Corpus.from_directory(args.corpus), args.out, args.steps)


if __name__ == "__main__":
    main()
