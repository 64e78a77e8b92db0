"""GPL for LeRobot's π0, π0.5 and SmolVLA: `load`, and a function for each `gpl` command.

Every LeRobot command imports this package to register the `gpl` policy type, so the public names are imported on first
use. `__init__.pyi` lists them.
"""

import sys

import lazy_loader

from gpl.utils.osmesa import preload_triton

preload_triton()  # Importing LeRobot can load Triton.

from lerobot_policy_gpl import configuration_gpl, env_config  # noqa: E402, F401

if "lerobot.rollout" in sys.modules:  # Only `lerobot-rollout` needs the strategy, and it is slow to import.
    from lerobot_policy_gpl import rollout  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
