"""A trained meta-policy: a tanh MLP that is stored as a safetensors file, and needs only NumPy to run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gpl.errors import CheckpointError, summarize_error
from gpl.meta.mdp import HISTORY_LENGTH, DecisionHistory, compute_observation_size
from gpl.utils.files import write_atomically

FORMAT_VERSION = 1
METADATA_KEY = "meta_policy"
MAX_FILE_BYTES = 10_000_000


@dataclass(frozen=True, eq=False)
class MetaPolicy:
    """A deterministic policy over a system's options.

    Attributes:
        signals: The names of the system's signals.
        options: The names of its options.
        layers: One matrix of shape [inputs + 1, outputs] for each layer, with the bias as its last row.
    """

    signals: Sequence[str]
    options: Sequence[str]
    layers: Sequence[np.ndarray]

    def __call__(self, history: DecisionHistory, _: np.random.Generator | None = None) -> int:
        """Return the index of the option with the largest logit."""
        activations = history.build_observation(len(self.options))
        for layer_index, layer in enumerate(self.layers):
            if layer_index > 0:
                activations = np.tanh(activations)
            weight = layer[:-1]
            bias = layer[-1]
            activations = activations @ weight + bias
        return int(activations.argmax())

    def save(self, path: Path) -> None:
        """Write the policy to the safetensors file `path`, atomically."""
        metadata = {
            "format": FORMAT_VERSION,
            "signals": list(self.signals),
            "options": list(self.options),
        }
        tensors = {str(index): np.ascontiguousarray(layer) for index, layer in enumerate(self.layers)}
        content = save(tensors, {METADATA_KEY: json.dumps(metadata)})
        write_atomically(path, content)

    @classmethod
    def load(cls, path: Path, signals: Sequence[str], options: Sequence[str]) -> Self:
        """Read a policy that `save` wrote.

        Args:
            path: The safetensors file.
            signals: The names of the system's signals. The policy ignores those that it was not trained on.
            options: The names of the options that it must have been trained for, in order.

        Raises:
            CheckpointError: If the file is missing or damaged, or was trained for other signals or options.
        """
        try:
            metadata, layers = _read_policy_file(path)
            _check_metadata(metadata, signals, options)
            _check_layers(layers, len(metadata["signals"]), len(options))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, IndexError) as error:
            raise CheckpointError(f"Cannot use {path} as a meta-policy: {summarize_error(error)}.") from error
        first_layer = _arrange_inputs(layers[0], metadata["signals"], signals)
        return cls(signals, options, [first_layer, *layers[1:]])


def _arrange_inputs(layer: np.ndarray, trained_signals: Sequence[str], signals: Sequence[str]) -> np.ndarray:
    """Return a first layer that reads `signals`, with zero weights on those that are not in `trained_signals`."""
    output_size = layer.shape[1]
    decision_weights = layer[:-1].reshape(HISTORY_LENGTH, -1, output_size)
    signal_weights = np.zeros((HISTORY_LENGTH, len(signals), output_size), layer.dtype)
    for trained_index, name in enumerate(trained_signals):
        signal_weights[:, signals.index(name)] += decision_weights[:, trained_index]
    option_weights = decision_weights[:, len(trained_signals) :]
    weights = np.concatenate([signal_weights, option_weights], axis=1)
    return np.vstack([weights.reshape(-1, output_size), layer[-1]])


def _read_policy_file(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the metadata, and the tensors named "0", "1", and so on."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
    with safe_open(path, "np") as file:
        file_metadata = file.metadata() or {}
        if METADATA_KEY not in file_metadata:
            raise ValueError(f"it holds other weights, with no {METADATA_KEY!r} metadata")
        metadata = json.loads(file_metadata[METADATA_KEY])
        tensor_names = file.offset_keys()
        layers: list[np.ndarray] = []
        while str(len(layers)) in tensor_names:
            layers.append(file.get_tensor(str(len(layers))))
    return metadata, layers


def _check_metadata(metadata: dict[str, Any], signals: Sequence[str], options: Sequence[str]) -> None:
    version = metadata["format"]
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this version of GPL reads up to {FORMAT_VERSION}")
    if not set(metadata["signals"]).issubset(signals) or metadata["options"] != list(options):
        raise ValueError("it was trained for other signals or options")


def _check_layers(layers: Sequence[np.ndarray], signal_count: int, option_count: int) -> None:
    observation_size = compute_observation_size(signal_count, option_count)
    hidden_sizes = [layer.shape[-1] for layer in layers[:-1]]
    sizes = [observation_size, *hidden_sizes, option_count]
    expected_shapes = [(input_size + 1, output_size) for input_size, output_size in pairwise(sizes)]
    shapes = [layer.shape for layer in layers]
    if shapes != expected_shapes:
        raise ValueError(f"its weights are damaged, with the shapes {shapes} in place of {expected_shapes}")
    if not all(np.isfinite(layer).all() for layer in layers):
        raise ValueError("its weights are damaged, with values that are not finite")
