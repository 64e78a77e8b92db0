"""The registry of backbone families, and the construction of a model from a LeRobot config."""

from contextlib import redirect_stdout
from copy import copy
from io import StringIO
from typing import Any

import torch
from accelerate import init_empty_weights

from gpl.errors import ConfigError
from gpl.utils.registry import Registry
from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.multi_task_dit import MultiTaskDiT
from lerobot_policy_gpl.backbones.pi import Pi0, Pi0Nano, Pi05, Pi05Nano
from lerobot_policy_gpl.backbones.smolvla import SmolVLA

REQUIRED_CLASS_ATTRIBUTES = ("default_recipe", "weight_groups")

FAMILIES: Registry[type[LeRobotBackbone]] = Registry("backbone", "gpl.backbones")
"""The backbone class of each `type` that a checkpoint's config.json may have."""

register_backbone = FAMILIES.register

register_backbone("pi0")(Pi0)
register_backbone("pi05")(Pi05)
register_backbone("smolvla")(SmolVLA)
register_backbone("multi_task_dit")(MultiTaskDiT)
register_backbone("pi0_nano")(Pi0Nano)
register_backbone("pi05_nano")(Pi05Nano)


def get_family(policy_type: str) -> type[LeRobotBackbone]:
    """Return the backbone class that is registered for a LeRobot policy type.

    Raises:
        ConfigError: If there is none, it cannot be imported, or it lacks a required member.
    """
    family = FAMILIES.get(policy_type)
    if not (isinstance(family, type) and issubclass(family, LeRobotBackbone)):
        raise ConfigError(f"The backbone {policy_type!r} must be a subclass of LeRobotBackbone, not {family!r}.")
    missing_attributes = [name for name in REQUIRED_CLASS_ATTRIBUTES if not hasattr(family, name)]
    missing_members = missing_attributes + sorted(family.__abstractmethods__)
    if missing_members:
        raise ConfigError(f"The backbone {policy_type!r} ({family.__name__}) must define {', '.join(missing_members)}.")
    return family


def get_backbone_class(config: Any) -> type[LeRobotBackbone]:
    """Return the backbone class for a LeRobot policy config."""
    return get_family(config.type)


def build_model(config: Any, policy: bool = False) -> Any:
    """Return a model with random weights.

    Args:
        config: LeRobot's policy config.
        policy: Whether to return LeRobot's stock policy, in place of the module that a backbone uses.
    """
    family = get_backbone_class(config)
    with redirect_stdout(StringIO()):  # LeRobot's constructors print, and a command's output may be JSON.
        return family.build_policy(config) if policy else family.build_model(config)


def build_meta_device_model(config: Any, bf16: bool = False) -> Any:
    """Return the frozen model with its weights on the meta device, and without the modules that nothing reads.

    Args:
        config: LeRobot's policy config, which is not changed.
        bf16: Whether to use bfloat16 in place of `config.dtype`.
    """
    config = copy(config)
    if bf16:
        config.dtype = torch.bfloat16
    with init_empty_weights():
        model = build_model(config)
    get_backbone_class(config).prepare_model(model, config, bf16)
    return model.requires_grad_(False)
