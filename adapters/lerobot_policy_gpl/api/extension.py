"""The base classes and decorators of the extension points, which `lerobot_policy_gpl` exports."""

from gpl.models.heads import PlanHead, register_head
from gpl.outcomes.scorers import Scorer, register_scorer
from gpl.plans.formats import Format, register_plan_format
from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.build import register_backbone
from lerobot_policy_gpl.backbones.lora import WeightGroups

__all__ = [
    "Format",
    "LeRobotBackbone",
    "PlanHead",
    "Scorer",
    "WeightGroups",
    "register_backbone",
    "register_head",
    "register_plan_format",
    "register_scorer",
]
