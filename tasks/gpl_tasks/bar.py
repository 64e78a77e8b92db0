"""A bar that must be lifted level. Lengths are in meters and angles in radians."""

import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, pick
from gpl_tasks.tabletop import CAMERA_BUMPED, RED, Tabletop

BAR_HALF_SIZES = (0.014, 0.05, 0.016)
BAR_REGION = ((-0.1, -0.06), (0.1, 0.06))
MAX_BAR_YAW = 0.2
WEIGHT_MASS = 0.4  # kilograms
WEIGHT_HALF_SIZES = (0.008, 0.008, 0.008)
WEIGHT_DISTANCE = 0.041  # from the bar's center
SUCCESS_HEIGHT = 0.054
MAX_TILT = np.radians(20)


class Bar(Tabletop):
    """Lift a bar, and keep it level. A plan is the (x, y) of its center of mass.

    Under `heavy-end`, a weight is hidden in one end, so the bar pivots between the fingers unless they hold that end.
    It is the end that `shift_direction` points to, which by default is the far one.
    """

    task_description = "pick up the block"
    instructions = {"lift": task_description}  # noqa: RUF012
    shifts = ("heavy-end", CAMERA_BUMPED)

    def arrange(self) -> None:
        self.bar_yaw = self.np_random.uniform(-MAX_BAR_YAW, MAX_BAR_YAW)
        bar = self.add_target("bar", BAR_REGION, BAR_HALF_SIZES, RED, self.bar_yaw)
        if self.shift == "heavy-end":
            weight_y = np.copysign(WEIGHT_DISTANCE, np.sin(self.shift_direction))
            # A separate body, since `mj_multiRay` misses part of a body whose center of mass is off center.
            weight = bar.add_body(pos=[0, weight_y, 0])
            weight.add_geom(size=WEIGHT_HALF_SIZES, mass=WEIGHT_MASS, contype=0, conaffinity=0)

    def place(self, name: str) -> Float[np.ndarray, "2"]:
        """Return the (x, y) of the center of mass, which is where the expert grasps."""
        return self.data.body(name).subtree_com[:2]

    def judge(self) -> bool:
        if not self.is_grasped("bar"):
            return False
        self.executed = "lift"
        tilt_cosine = self.data.body("bar").xmat[-1]
        return self.rise("bar") > SUCCESS_HEIGHT and tilt_cosine > np.cos(MAX_TILT)

    def expert(self, mode: str) -> Action:
        return pick(self, "bar", self.bar_yaw)

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        return self.place("bar").astype(np.float32)

    def landmarks(self) -> list[float]:
        return list(self.place("bar"))
