"""A validating reader of LeRobot datasets in the formats v2.0, v2.1 and v3. docs/datasets.md describes its checks."""

from lerobot_policy_gpl.dataset.collection import DatasetCollection, load_table
from lerobot_policy_gpl.dataset.demos import LeRobotDemos

__all__ = ["DatasetCollection", "LeRobotDemos", "load_table"]
