"""Strict loading: every weight of the model comes from the file, or nothing loads."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from gpl.errors import CheckpointError, summarize_error

WEIGHTS_FILE = "model.safetensors"

type WeightNameMapper = Callable[[Collection[str]], dict[str, str]]


def match_weight_names(
    model: nn.Module, stored_shapes: Mapping[str, Sequence[int]], map_names: WeightNameMapper, base_name: str
) -> dict[str, str]:
    """Return the name in a file of each of the model's weights.

    Args:
        model: The model.
        stored_shapes: The shape of each tensor in the file.
        map_names: The family's `map_weight_names`.
        base_name: The base's name, for error messages.

    Raises:
        CheckpointError: If a weight is missing, unexpected or of another shape.
    """
    stored_names = map_names(stored_shapes)
    actual = {name: list(stored_shapes[stored_name]) for name, stored_name in stored_names.items()}
    expected = {name: list(weight.shape) for name, weight in model.state_dict().items()}
    shared_names = expected.keys() & actual.keys()
    mismatches = {
        "missing": expected.keys() - shared_names,
        "unexpected": actual.keys() - shared_names,
        "of another shape": {name for name in shared_names if expected[name] != actual[name]},
    }
    descriptions = [f"{len(names)} {kind} (such as {min(names)})" for kind, names in mismatches.items() if names]
    if descriptions:
        raise CheckpointError(
            f"The base {base_name} has weights that do not match its config.json: {', '.join(descriptions)}. "
            "Use the config that was saved with them."
        )
    return stored_names


def load_weights(
    model: nn.Module, path: Path, device: torch.device, map_names: WeightNameMapper, base_name: str
) -> None:
    """Read the weights of a model on the meta device directly to `device`.

    The file is read and not memory-mapped, and the largest weights come first, so the peak memory is little more than
    the model's size.

    Args:
        model: The model, which is changed in place.
        path: A safetensors file.
        device: The destination.
        map_names: The family's `map_weight_names`.
        base_name: The base's name, for error messages.

    Raises:
        CheckpointError: If the file is damaged or does not match the model.
    """
    placeholders = sorted(model.state_dict().items(), key=lambda item: -item[1].numel())
    weights = {}
    try:
        with safe_open(path, "pt", backend="pread") as file:
            stored_shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            stored_names = match_weight_names(model, stored_shapes, map_names, base_name)
            for name, placeholder in placeholders:
                weights[name] = file.get_tensor(stored_names[name]).to(device, placeholder.dtype)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"The base {base_name} has a damaged or truncated {WEIGHTS_FILE} ({summarize_error(error)}). "
            "Download it again."
        ) from error
    model.load_state_dict(weights, assign=True)
    model.to(device)
