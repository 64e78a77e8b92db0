"""The PEFT adapter that `lerobot-train` saves in place of a policy's weights, and its merging into the base model."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from gpl.errors import CheckpointError, Refusal, summarize_error
from lerobot_policy_gpl.backbones.hashing import compute_files_sha256
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE, check_weight_shapes, fetch_weights_file
from lerobot_policy_gpl.hub import ArtifactSource

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
BASE_MODEL_FIELD = "base_model_name_or_path"
LOCATION_FIELDS = (BASE_MODEL_FIELD, "revision")  # They are not hashed, so the base model may move.
LANGUAGE_HEAD_MARKER = ".lm_head."  # The backbones remove these layers, which no action depends on.


class PeftAdapter:
    """An unmerged adapter. The constructor reads its config, and no weights.

    Args:
        location: The checkpoint that has the adapter.
        base_model: The location of the model that it modifies, in place of the one in its config.

    Raises:
        CheckpointError: If its config is unreadable or names no base model.
    """

    def __init__(self, location: ArtifactSource, base_model: str | None = None) -> None:
        self.location = location
        config_path = location.fetch_files(ADAPTER_CONFIG_FILE) / ADAPTER_CONFIG_FILE
        try:
            fields = dict(json.loads(config_path.read_bytes()))
            self.options = {name: value for name, value in fields.items() if name not in LOCATION_FIELDS}
            self.config = PeftConfig.from_peft_type(**self.options)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"PEFT cannot read {ADAPTER_CONFIG_FILE} of the base {location.name} ({summarize_error(error)}). "
                "Download or copy it again."
            ) from error
        if fields.get("megatron_config"):  # PEFT would import a module that the file names.
            raise CheckpointError(f"The adapter {location.name} sets megatron_config, which GPL does not support.")

        source = base_model or fields.get(BASE_MODEL_FIELD)
        revision = None if base_model else fields.get("revision")
        if not isinstance(source, str) or not source:
            raise self._make_base_model_error("Its config names none.")
        try:
            self.base_location = ArtifactSource(source, revision, kind="model")
        except Refusal as error:
            raise self._make_base_model_error(str(error)) from error

    def _make_base_model_error(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The PEFT adapter {self.location.name} needs the model that it was trained on. {cause}\n"
            f"Set {BASE_MODEL_FIELD} in its {ADAPTER_CONFIG_FILE} to that model's directory or Hub id."
        )

    @cached_property
    def weights_path(self) -> Path:
        """The adapter's weights file. The first access downloads it."""
        return fetch_weights_file(self.location, ADAPTER_WEIGHTS_FILE)

    def fetch_base_weights(self) -> Path:
        """Return the weights file of the base model, after any download of it and of the adapter's weights."""
        _ = self.weights_path  # The smaller file is checked first.
        try:
            return fetch_weights_file(self.base_location, WEIGHTS_FILE)
        except CheckpointError as error:
            raise self._make_base_model_error(str(error)) from error

    def get_pinned_base_model(self) -> str | None:
        """Return the base model as OWNER/NAME@COMMIT after `fetch_base_weights`, or None if it is a directory."""
        if self.base_location.directory:
            return None
        return f"{self.base_location.name}@{self.base_location.revision}"

    def compute_sha256(self, base_sha256: str) -> str:
        """Return a hash of the base model's weights, the adapter's weights and the adapter's options."""
        parts = [base_sha256, compute_files_sha256([self.weights_path]), self.options]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def merge_into(self, policy: nn.Module) -> None:
        """Add the adapter to the weights of `policy`, whose modules have the names of the stock policy's.

        Raises:
            CheckpointError: If the adapter is damaged, does not match the model, or cannot be merged.
        """
        try:
            stored_weights = load_file(self.weights_path)
            weights = {name: weight for name, weight in stored_weights.items() if LANGUAGE_HEAD_MARKER not in name}
            with torch.random.fork_rng(devices=[]):  # PEFT initializes its layers at random.
                peft_model = get_peft_model(policy, self.config)
            expected_weights = get_peft_model_state_dict(peft_model, save_embedding_layers=False)
            check_weight_shapes(
                actual={name: list(weight.shape) for name, weight in weights.items()},
                expected={name: list(weight.shape) for name, weight in expected_weights.items()},
                base_name=self.location.name,
                config_filename=ADAPTER_CONFIG_FILE,
            )
            set_peft_model_state_dict(peft_model, weights)
            peft_model.merge_and_unload()
        except CheckpointError:
            raise
        except (SafetensorError, OSError, ValueError, AttributeError, NotImplementedError) as error:
            raise CheckpointError(
                f"Cannot merge the PEFT adapter {self.location.name} into its model ({summarize_error(error)}). "
                f"Check that {ADAPTER_WEIGHTS_FILE} is complete, and that PEFT can merge its method."
            ) from error


def find_adapter(location: ArtifactSource, use_peft: bool, base_model: str | None = None) -> PeftAdapter | None:
    """Return a checkpoint's adapter, or None if its weights file is the whole model.

    Args:
        location: The checkpoint.
        use_peft: That field of its config. It stays true in a checkpoint whose adapter was merged.
        base_model: As in `PeftAdapter`.
    """
    if use_peft and (location.fetch_files(ADAPTER_CONFIG_FILE) / ADAPTER_CONFIG_FILE).exists():
        return PeftAdapter(location, base_model)
    return None
