"""A training step in two parts, each of which can be a CUDA graph: the gradients, and the update."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpl.errors import summarize_error
from gpl.nn.cuda_graphs import GraphPool
from gpl.nn.runner import PassRunner

logger = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0

type Objective = Callable[..., dict[str, Tensor]]
"""Maps a batch to its named scalar losses, whose sum is minimized."""


class GradientPass:
    """Computes an objective's gradients into buffers with fixed addresses. It changes no weight.

    Args:
        objective: Computes the losses of a batch.
        weights: The weights to compute gradients for.
        runner: Runs the forward and backward passes. None calls `objective` directly.

    Attributes:
        gradients: The latest gradient of each weight, or None for one that no loss has depended on.
        loss_names: The keys of the latest result of `objective`.
    """

    def __init__(self, objective: Objective, weights: Sequence[nn.Parameter], runner: PassRunner | None = None) -> None:
        self.objective = objective
        self.weights = weights
        self.runner = runner
        self.gradients: list[Tensor | None] = [None] * len(weights)
        self.loss_names: list[str] = []

    def compute_gradients(self, *batch: Any) -> tuple[Tensor, Tensor]:
        """Fill `gradients`, and return the losses and the norm of each gradient."""
        if self.runner is None:
            return self._run_backward(*batch)
        return self.runner(self._run_backward, *batch)

    def compute_differentiable_loss(self, *batch: Any) -> Tensor:
        """Return the sum of the losses, for another library's loop to call `backward` on before the next batch."""
        losses, _ = self.compute_gradients(*batch)
        return _PrecomputedBackward.apply(losses.sum(), self.gradients, *self.weights)

    def _run_backward(self, *batch: Any) -> tuple[Tensor, Tensor]:
        losses = self.objective(*batch)
        self.loss_names = list(losses)
        loss_values = torch.stack(list(losses.values()))
        gradients = torch.autograd.grad(loss_values.sum(), list(self.weights), allow_unused=True)
        buffers = self._copy_to_buffers(gradients)
        return loss_values.detach(), torch.stack(torch._foreach_norm(buffers))

    def _copy_to_buffers(self, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """Return the updated buffers. A weight's buffer is allocated when it first has a gradient."""
        buffers = []
        sources = []
        for index, gradient in enumerate(gradients):
            buffer = self.gradients[index]
            if buffer is None and gradient is None:
                continue
            if buffer is None:
                buffer = torch.empty_like(self.weights[index])
                self.gradients[index] = buffer
            buffers.append(buffer)
            sources.append(torch.zeros_like(buffer) if gradient is None else gradient.contiguous())
        torch._foreach_copy_(buffers, sources)
        return buffers


class _PrecomputedBackward(torch.autograd.Function):
    """Attaches precomputed gradients to a loss."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor | None], *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (scale,) = output_gradients
        weight_gradients = [None if gradient is None else gradient * scale for gradient in context.gradients]
        return None, None, *weight_gradients


class WeightUpdate:
    """Clips the gradients and steps the optimizers.

    Args:
        weights: The weights, whose `grad` must keep its address from the first update on.
        optimizers: Their optimizers, each at its peak learning rate. To be captured, they must be fused.
        uses_graph: Whether to capture every update after the first as a CUDA graph.
    """

    def __init__(self, weights: Sequence[nn.Parameter], optimizers: Sequence[Optimizer], uses_graph: bool) -> None:
        self.weights = weights
        self.optimizers = optimizers
        self.uses_graph = uses_graph
        self.device = weights[0].device
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._peak_rates = [group["lr"] for group in self._groups]
        self._gradient_norm = torch.zeros((), device=self.device)
        self._replay: Callable[[], None] | None = None
        if uses_graph:
            for group in self._groups:
                group["lr"] = torch.zeros((), device=self.device)  # A graph would record a float as a constant.

    def apply_gradients(self, gradient_norm: Tensor, learning_rate_scale: float) -> None:
        """Update the weights, given the total norm of their gradients and the factor on the peak learning rates."""
        self._gradient_norm.copy_(gradient_norm)
        for group, peak_rate in zip(self._groups, self._peak_rates, strict=True):
            if self.uses_graph:
                group["lr"].fill_(peak_rate * learning_rate_scale)
            else:
                group["lr"] = peak_rate * learning_rate_scale
        if self._replay is not None:
            self._replay()
            return
        self._update_weights()  # This allocates the optimizers' state, which must not happen in a graph.
        self._replay = self._capture_update() if self.uses_graph else self._update_weights

    def _update_weights(self) -> None:
        nn.utils.clip_grads_with_norm_(self.weights, MAX_GRADIENT_NORM, self._gradient_norm)
        for optimizer in self.optimizers:
            optimizer.step()

    def _capture_update(self) -> Callable[[], None]:
        for group in self._groups:
            group["capturable"] = True
        try:
            return GraphPool(self.device).capture_function(self._update_weights)
        except RuntimeError as error:
            logger.warning("Capturing the weight update failed, so it runs eagerly: %s", summarize_error(error))
            return self._update_weights
