"""The training loop.

A step's random numbers depend only on the seed and the step's index, so resumed training equals uninterrupted training.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpl.errors import NumericalError
from gpl.nn import distributed
from gpl.nn.optimization import GradientPass, Objective, WeightUpdate
from gpl.nn.rng import make_generator
from gpl.nn.runner import PassRunner
from gpl.nn.training_state import restore_training_state, save_training_state
from gpl.utils.progress import track_progress

type BatchSampler = Callable[[int, torch.Generator], Sequence[Any]]
"""Maps a step's index and generator to the arguments of its objective."""
type MetricLogger = Callable[[dict[str, float], int], None]
"""Receives named metrics, and the number of completed steps."""

SECONDS_BETWEEN_CHECKPOINTS = 60.0
STEPS_BETWEEN_READS = 50  # of the losses, from a GPU
WARM_UP_FRACTION = 0.03
LOSS_WINDOW_STEPS = 100  # of the moving average in progress messages


def run_training(
    objective: Objective,
    weights: dict[str, nn.Parameter],
    optimizers: Sequence[Optimizer],
    steps: int,
    label: str,
    seed: int = 0,
    checkpoint: Path | None = None,
    log: MetricLogger | None = None,
    *,
    split: bool = False,
    sample_batch: BatchSampler = lambda step, generator: (step, generator),
    runner: PassRunner | None = None,
    validate: Callable[[int], dict[str, float]] = lambda completed_steps: {},
) -> None:
    """Minimize an objective, with the learning rate schedule of `compute_warm_up_cosine_scale`.

    Args:
        objective: Maps the result of `sample_batch` to the named losses.
        weights: The weights to train, by name.
        optimizers: Their optimizers, at the peak learning rates.
        steps: The number of updates.
        label: The name of this work in progress messages and errors.
        seed: With a step's index, it seeds the generator that `sample_batch` receives.
        checkpoint: A file to resume from if it exists, and to write periodically and after the last step.
        log: Receives each step's losses.
        split: Whether each process computes one term of the loss, to be summed. Otherwise all do the same work.
        sample_batch: The host's part of a step. By default, `objective` receives the step's index and generator.
        runner: Runs the device's part of a step, for which `sample_batch` must return only tensors.
        validate: Called after each update. The metrics that it returns are logged with that step.

    Raises:
        NumericalError: If a gradient is not finite. No checkpoint is written after that step.
    """
    start_step = 0
    if checkpoint and checkpoint.exists():
        start_step = restore_training_state(checkpoint, weights, optimizers)
    parameters = list(weights.values())
    gradient_pass = GradientPass(objective, parameters, runner)
    uses_graph = runner is not None and not runner.is_eager and runner.device.type == "cuda"
    update = WeightUpdate(parameters, optimizers, uses_graph)
    history = _LossHistory(label, log)
    last_checkpoint_time = time.monotonic()

    for step in track_progress(range(start_step, steps), label, get_status=history.format_status):
        batch = sample_batch(step, make_generator(seed, step))
        losses, gradient_norm = _set_gradients(gradient_pass, batch, split)
        update.apply_gradients(gradient_norm, compute_warm_up_cosine_scale(step, steps))
        completed_steps = step + 1
        metrics = validate(completed_steps)
        history.pending.append(_StepResult(step, gradient_pass.loss_names, losses, gradient_norm, metrics))

        elapsed_seconds = time.monotonic() - last_checkpoint_time
        should_checkpoint = completed_steps == steps or elapsed_seconds >= SECONDS_BETWEEN_CHECKPOINTS
        if should_checkpoint or not uses_graph or len(history.pending) >= STEPS_BETWEEN_READS:
            history.read_pending()
        if should_checkpoint:
            if checkpoint and distributed.get_rank() == 0:
                save_training_state(checkpoint, completed_steps, weights, optimizers)
            last_checkpoint_time = time.monotonic()
    for parameter in parameters:
        parameter.grad = None


def compute_warm_up_cosine_scale(step: int, step_count: int) -> float:
    """Return the factor on the peak learning rate: a linear warm-up times a cosine decay from 1 to 0.

    It depends only on the step's index, so a checkpoint needs no scheduler state.

    Args:
        step: The step's index, from 0.
        step_count: The total number of steps. The warm-up takes `WARM_UP_FRACTION` of them.
    """
    warm_up_scale = min(1, (step + 1) / (WARM_UP_FRACTION * step_count))
    decay_scale = (1 + math.cos(math.pi * step / step_count)) / 2
    return warm_up_scale * decay_scale


def _set_gradients(gradient_pass: GradientPass, batch: Sequence[Any], split: bool) -> tuple[Tensor, Tensor]:
    """Set each weight's `grad` for `batch`, and return the losses and the total norm of the gradients."""
    losses, gradient_norms = gradient_pass.compute_gradients(*batch)
    for weight, gradient in zip(gradient_pass.weights, gradient_pass.gradients, strict=True):
        weight.grad = gradient
    gradient_norm = gradient_norms.norm()
    if split and distributed.get_world_size() > 1:
        distributed.all_reduce_gradients(gradient_pass.weights)
        losses = distributed.all_reduce_sum(losses)
        gradients = [gradient for gradient in gradient_pass.gradients if gradient is not None]
        gradient_norm = nn.utils.get_total_norm(gradients)
    return losses, gradient_norm


class _StepResult(NamedTuple):
    step: int
    loss_names: list[str]
    losses: Tensor
    gradient_norm: Tensor
    metrics: dict[str, float]


class _LossHistory:
    """Reads the steps' results in bulk, because each read makes the host wait for the GPU."""

    def __init__(self, label: str, log: MetricLogger | None) -> None:
        self.label = label
        self.log = log
        self.pending: list[_StepResult] = []
        self.recent_losses: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=LOSS_WINDOW_STEPS))

    def read_pending(self) -> None:
        for result in self.pending:
            if not math.isfinite(result.gradient_norm):
                raise NumericalError(
                    f"{self.label} diverged at step {result.step}: the gradient is not finite. Lower its learning rate."
                )
            loss_metrics = {}
            for name, loss in zip(result.loss_names, result.losses.tolist(), strict=True):
                self.recent_losses[name].append(loss)
                loss_metrics[f"{name}_loss"] = loss
            if self.log:
                self.log(loss_metrics | result.metrics, result.step + 1)
        self.pending.clear()

    def format_status(self) -> str:
        return ", ".join(f"{name} loss {fmean(losses):.4f}" for name, losses in self.recent_losses.items())
