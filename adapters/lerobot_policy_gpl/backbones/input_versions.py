"""The version of LeRobot whose input preprocessing a base was trained with."""

import json
from pathlib import Path
from typing import Final

from gpl.backbone import BackboneSpec

TRAIN_CONFIG_FILE = "train_config.json"
LEROBOT_04: Final = "lerobot-0.4"
FIELD_ADDED_AFTER_04 = "cudnn_deterministic"


def is_trained_by_lerobot_04(directory: Path) -> bool:
    """Return whether the checkpoint in `directory` has a training config in the schema of LeRobot 0.4.

    A checkpoint records no version. One that was converted from openpi has no training config, and openpi's inputs
    are those of the current LeRobot.
    """
    try:
        fields = dict(json.loads((directory / TRAIN_CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    return "policy" in fields and FIELD_ADDED_AFTER_04 not in fields


def format_input_line(spec: BackboneSpec, is_from_lerobot_04: bool) -> str:
    """Return the line that says which version's inputs `spec` has, and how to select the other's.

    Args:
        spec: The spec that is used.
        is_from_lerobot_04: The result of `is_trained_by_lerobot_04` for the base.
    """
    differences = []
    if spec.image_padding:
        differences.append(f"images padded with {2 * spec.image_padding - 1:g}")
    if spec.prompt_state_size:
        differences.append(f"the prompt's state padded to {spec.prompt_state_size} values")
    version = f"LeRobot 0.4 ({', '.join(differences)})" if differences else "the installed LeRobot"
    evidence = f". The base's {TRAIN_CONFIG_FILE} has the fields of 0.4" if is_from_lerobot_04 else ""
    other_choice = "current" if differences else LEROBOT_04
    return f"Inputs: as in {version}{evidence}. To change that, set base_inputs to {other_choice}"
