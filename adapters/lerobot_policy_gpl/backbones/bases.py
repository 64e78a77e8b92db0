"""Access to a base of either kind: a LeRobot policy, or a Transformers encoder."""

import json
from pathlib import Path

from lerobot_policy_gpl.backbones.build import FAMILIES, get_family
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint, resolve_source
from lerobot_policy_gpl.backbones.encoder_checkpoint import EncoderCheckpoint
from lerobot_policy_gpl.backbones.family import BackboneFamily
from lerobot_policy_gpl.backbones.protocol import Base, LicenseTerms


def open_base(source: str | Path, revision: str | None = None) -> Base:
    """Read a base's configuration files, and none of its weights.

    Args:
        source: A bundled name, a directory or a Hub id.
        revision: The Hub revision.

    Raises:
        Refusal: If there is no such base, or GPL does not support it.
    """
    location = resolve_source(source, revision)
    config_path = location.fetch_files("config.json") / "config.json"
    if _is_transformers_config(config_path):
        return EncoderCheckpoint(location)
    return Checkpoint(source, location.revision)


def _is_transformers_config(path: Path) -> bool:
    try:
        fields = json.loads(path.read_bytes())
        return "model_type" in fields and "type" not in fields
    except (OSError, ValueError, TypeError):
        return False  # `Checkpoint` reports the error in the file.


def get_kind_class(kind: str) -> type[BackboneFamily] | type[EncoderCheckpoint]:
    """Return the class that has the recipes and the license terms of the bases of a `CheckpointId.kind`.

    Raises:
        ConfigError: If `kind` is neither "encoder" nor a registered policy type.
    """
    return EncoderCheckpoint if kind == EncoderCheckpoint.kind else get_family(kind)


def get_license_terms(kind: str) -> LicenseTerms:
    """Return the terms of the bases of a `CheckpointId.kind`, or generic ones if its plugin is not installed."""
    if kind == EncoderCheckpoint.kind or kind in FAMILIES:
        return get_kind_class(kind).license_terms
    return BackboneFamily.license_terms
