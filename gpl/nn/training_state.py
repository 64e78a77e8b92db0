"""The checkpoint of a training loop, as one safetensors file.

Its keys are `step`, `weights/NAME`, and `OPTIMIZER_INDEX/PARAMETER_INDEX/KEY` for the optimizers' state.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from gpl.utils.files import make_write_error, open_atomic_path


def save_training_state(
    path: Path,
    completed_steps: int,
    weights: dict[str, nn.Parameter],
    optimizers: Sequence[Optimizer],
) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The checkpoint file.
        completed_steps: The number of updates so far.
        weights: The trained weights, by name.
        optimizers: Their optimizers.

    Raises:
        StorageError: If writing fails. The previous checkpoint is kept.
    """
    tensors = {"step": torch.tensor(completed_steps)}
    for name, weight in weights.items():
        tensors[f"weights/{name}"] = weight.data.contiguous()
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, state in optimizer.state_dict()["state"].items():
            for key, value in state.items():
                tensors[f"{optimizer_index}/{parameter_index}/{key}"] = value.contiguous()
    # The state of a full action expert is too large to serialize in memory first.
    with open_atomic_path(path) as temporary_path:
        try:
            save_file(tensors, temporary_path)
        except SafetensorError as error:
            raise make_write_error(path, error) from error


def restore_training_state(path: Path, weights: dict[str, nn.Parameter], optimizers: Sequence[Optimizer]) -> int:
    """Load a checkpoint into `weights` and `optimizers`, in place.

    Args:
        path: A file that `save_training_state` wrote.
        weights: The trained weights, by name.
        optimizers: Their optimizers, in the order in which they were saved.

    Returns:
        The number of completed steps.
    """
    tensors = load_file(path)
    for name, weight in weights.items():
        weight.data.copy_(tensors[f"weights/{name}"])
    for optimizer_index, optimizer in enumerate(optimizers):
        state = _extract_optimizer_state(tensors, optimizer_index)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(tensors["step"])


def _extract_optimizer_state(tensors: dict[str, Tensor], optimizer_index: int) -> dict[int, dict[str, Tensor]]:
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if name.startswith(f"{optimizer_index}/"):
            _, parameter_index, key = name.split("/")
            state[int(parameter_index)][key] = tensor.clone()
    return state
