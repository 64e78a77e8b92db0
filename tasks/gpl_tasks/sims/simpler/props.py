"""The definitions that the envs and their ManiSkill scenes share. This module does not import ManiSkill."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation


@dataclass(frozen=True)
class SceneObject:
    """A box or an upright cylinder that a task adds to the Bridge table.

    Attributes:
        size: A box's three half sizes, or a cylinder's radius and half height, in meters.
        color: Its RGB color.
        is_dynamic: Whether forces move it.
        has_collision: Whether it collides with other objects.
        friction: Its static and dynamic friction coefficient.
        density: In kilograms per cubic meter.
    """

    size: tuple[float, ...]
    color: tuple[float, float, float]
    is_dynamic: bool = True
    has_collision: bool = True
    friction: float = 0.5
    density: float = 500

    @property
    def is_cylinder(self) -> bool:
        """Whether `size` describes a cylinder."""
        return len(self.size) == 2

    @property
    def half_length(self) -> float:
        """Its radius, or its half size along x."""
        return self.size[0]

    @property
    def half_height(self) -> float:
        """The height of its center when it stands on the table."""
        return self.size[-1]


@cache
def get_top_down_orientation() -> "Rotation":
    """Return the gripper's orientation when it points straight down."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_euler("y", np.pi / 2)
