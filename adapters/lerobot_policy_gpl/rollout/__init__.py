"""`--strategy.type=gpl` in `lerobot-rollout`: runs steerable episodes on a robot, and records their outcomes."""

from lerobot_policy_gpl.rollout.config import GPLStrategyConfig
from lerobot_policy_gpl.rollout.strategy import GPLStrategy

__all__ = ["GPLStrategy", "GPLStrategyConfig"]
