"""Training the plan head and the mode classifier. A head is used only through the `PlanHead` base class."""

from itertools import batched
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from gpl.backbone import Context, stack_contexts
from gpl.config import HeadConfig
from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.training_data import TrainingData
from gpl.models.heads import HeadInputs, LossNoise
from gpl.models.planner import Planner
from gpl.nn.compilation import ExecutionPath
from gpl.nn.loop import MetricLogger, run_training

# The weight added to the first frames of a mode-conditioned head, as a multiple of the total weight of all frames.
# Most plans are sampled at the start of an episode. Later frames, in which the target may be occluded, would increase
# the variance of those samples.
FIRST_FRAME_WEIGHT = 6


def train_head(
    planner: Planner,
    config: HeadConfig,
    training_data: TrainingData,
    frames: EncodedFrames,
    estimates: Float[Tensor, "frame plan"],
    checkpoint: Path | None = None,
    log: MetricLogger | None = None,
) -> None:
    """Train the parameters of `planner` that require gradients, which are those of its head and its classifier.

    The frames stay on the backbone's device, so a step transfers only indices and noise.

    Args:
        planner: A planner on the backbone's device, whose feature statistics are fitted.
        config: The head's settings.
        training_data: The labeled demos.
        frames: The frames to train on.
        estimates: Each frame's held-out plan estimate. The flow is trained around those, so its variance is that of
            an unseen scene and not of a memorized one.
        checkpoint: A file to resume from and to keep up to date.
        log: Receives each step's losses.
    """
    backbone = training_data.backbone
    frame_weights = training_data.weights[frames.rows]
    if planner.head.is_mode_conditioned:
        frame_weights = _add_first_frame_weight(frame_weights, frames)
    frame_tensors = _stack_frame_tensors(frames, estimates, len(planner.space.modes))
    device_tensors = [tensor.to(backbone.device) for tensor in frame_tensors]

    def sample_batch(step: int, generator: torch.Generator) -> list[Tensor]:
        indices = torch.multinomial(frame_weights, config.batch, replacement=True, generator=generator)
        head_noise = planner.head.sample_noise(config.batch, generator)
        classifier_noise = planner.classifier.sample_noise(config.batch, generator)
        return [indices, *head_noise, *classifier_noise]  # A runner takes a flat list of tensors.

    def compute_losses(indices: Tensor, *noise_tensors: Tensor) -> dict[str, Tensor]:
        batch_tensors = [tensor.index_select(0, indices) for tensor in device_tensors]
        tokens, mask, plans, modes, mode_estimates = batch_tensors
        head_noise, classifier_noise = batched(noise_tensors, len(LossNoise._fields))
        context = planner.summary.standardize_context(Context(tokens, mask))
        head_inputs = HeadInputs(context, mode_estimates)
        return {
            "head": planner.head.compute_loss(head_inputs, plans, modes, LossNoise(*head_noise)),
            "classifier": planner.classifier.compute_loss(context, plans, modes, LossNoise(*classifier_noise)),
        }

    weights = {name: weight for name, weight in planner.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(
        weights.values(),
        config.learning_rate,
        weight_decay=config.weight_decay,
        fused=True,
    )
    run_training(
        compute_losses,
        weights,
        [optimizer],
        config.steps,
        "Fitting the plan head",
        training_data.config.seed,
        checkpoint,
        log,
        sample_batch=sample_batch,
        runner=backbone.runner.make_training_runner(ExecutionPath.CAPTURED),
    )


def _add_first_frame_weight(weights: Float[Tensor, "frame"], frames: EncodedFrames) -> Float[Tensor, "frame"]:
    is_first_frame = torch.from_numpy(frames.is_first_frame)
    added_weight = FIRST_FRAME_WEIGHT * weights.sum()
    weight_per_frame = added_weight / len(frames.first_indices)
    return torch.where(is_first_frame, weights + weight_per_frame, weights)


def _stack_frame_tensors(frames: EncodedFrames, estimates: Tensor, mode_count: int) -> list[Tensor]:
    """Return the frames' tokens, token mask, plans, modes and estimates, in the shapes that a head takes."""
    context = stack_contexts(frames.tokens)
    plans = frames.plans[:, None]
    modes = torch.from_numpy(frames.modes[:, None])
    # `HeadInputs` has an estimate for each mode, but only that of a frame's labeled mode is held out.
    mode_estimates = estimates[:, None].expand(-1, mode_count, -1)
    return [context.tokens, context.mask, plans, modes, mode_estimates]
