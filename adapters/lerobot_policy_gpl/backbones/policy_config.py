"""The parsing and validation of a LeRobot checkpoint's config.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import draccus
from lerobot.configs import PreTrainedConfig

from gpl.errors import CheckpointError, summarize_error
from lerobot_policy_gpl.backbones.build import FAMILIES, get_family
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE

# These fields describe the machine that trained the base, and must not affect how it runs.
RUNTIME_OVERRIDES = {"device": "cpu", "compile_model": False, "trust_remote_code": False}


def read_policy_config(path: Path, base_name: str) -> Any:
    """Return LeRobot's policy config from a config.json.

    The file's `type` is only looked up in `FAMILIES`, so a checkpoint cannot cause the import of a module it names.

    Args:
        path: The file.
        base_name: The base's name, for error messages.

    Raises:
        CheckpointError: If the file is unreadable, or has a policy type or an option that is not supported.
    """
    fields = _read_fields(path, base_name)
    _check_policy_type(fields, base_name)
    family = get_family(fields["type"])  # A plugin's module registers its config class with LeRobot.
    family.check_config_fields(fields, base_name)
    if fields.get("use_peft"):
        raise CheckpointError(
            f"The base {base_name} sets use_peft, which GPL does not support. Merge the adapter into its base."
        )

    config = _decode_fields(fields, base_name)
    for option, required_value in family.required_options.items():
        value = getattr(config, option)
        if value != required_value:
            raise CheckpointError(
                f"The base {base_name} sets {option}={value!r}, which GPL does not support. "
                f"Use a base that was trained with {option}={required_value!r}."
            )
    return config


def _read_fields(path: Path, base_name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"The base {base_name} has no readable config.json: {summarize_error(error)}") from error


def _check_policy_type(fields: dict[str, Any], base_name: str) -> None:
    if "type" not in fields and "action_horizon" in fields:
        raise CheckpointError(
            f"The base {base_name} is in openpi's PyTorch format. Convert it: keep its {WEIGHTS_FILE}, "
            "take config.json and policy_*processor.json from lerobot/pi05_base (or pi0_base), "
            f"and set chunk_size and n_action_steps to {fields['action_horizon']}."
        )
    policy_type = fields.get("type")
    if policy_type not in FAMILIES.names:
        raise CheckpointError(
            f"The base {base_name} is a policy of type {policy_type!r}. GPL attaches to {', '.join(FAMILIES.names)}.\n"
            f"For another type, install a package that has it in the entry-point group {FAMILIES.entry_point_group}."
        )


def _decode_fields(fields: dict[str, Any], base_name: str) -> Any:
    config_class = PreTrainedConfig.get_known_choices().get(fields["type"])
    if config_class is None:
        raise CheckpointError(
            f"LeRobot has no config class for the type {fields['type']!r} of the base {base_name}. "
            "The backbone's module must import the module that registers it."
        )
    field_names = {field.name for field in dataclasses.fields(config_class)}
    overrides = {name: value for name, value in RUNTIME_OVERRIDES.items() if name in field_names}
    fields = fields | overrides
    fields.pop("gradient_checkpointing", None)
    try:
        return draccus.decode(PreTrainedConfig, fields)
    except (draccus.utils.DraccusException, ValueError) as error:
        cause = summarize_error(error)
        raise CheckpointError(f"LeRobot cannot read config.json of the base {base_name}: {cause}") from error
