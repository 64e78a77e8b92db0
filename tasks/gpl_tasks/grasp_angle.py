"""A square block that can be grasped across either pair of its sides. Lengths are in meters and angles in radians."""

import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, pick
from gpl_tasks.tabletop import (
    CAMERA_BUMPED,
    DECAL_HALF_HEIGHT,
    DISTURBED,
    GREEN,
    GREY,
    RED,
    VISUAL_ONLY,
    YELLOW,
    Tabletop,
)

BLOCK_HALF_WIDTH = 0.025
BLOCK_HALF_HEIGHT = 0.016
BLOCK_REGION = ((-0.1, -0.07), (0.1, 0.07))
MAX_YAW_OFFSET = 0.3
MARKER_OFFSET = 0.016  # from the block's center, along each of its horizontal axes
MARKER_HALF_WIDTH = 0.009
WALL_HALF_SIZES = (0.016, 0.02, 0.018)
WALL_DISTANCE = BLOCK_HALF_WIDTH + 0.019  # between the centers of the block and a wall
GRASP_YAWS = {"clockwise": -np.pi / 4, "anticlockwise": np.pi / 4}
GRASP_YAW_TOLERANCE = np.pi / 8  # A grasp that is further than this from both axes is neither mode.
LIFTOFF_HEIGHT = 0.005
SUCCESS_HEIGHT = 0.054
# Meters for each radian, which bring angles to the scale of the other landmarks.
YAW_LANDMARK_SCALE = 0.1
BARRIER_LANDMARK_SCALE = 0.06


class GraspAngle(Tabletop):
    """Lift a block that is rotated by about 45°, so that the wrist must turn. A plan is the grasp's (x, y, yaw).

    Under `barrier`, a wall stands against each of the two sides of one grasp.

    Attributes:
        yaw_offset: The block's initial yaw, minus 45°.
        barred: The value in `GRASP_YAWS` of the grasp that the walls block, or 0.
    """

    task_description = "pick up the block"
    instructions = {mode: f"pick up the block {mode}" for mode in GRASP_YAWS}  # noqa: RUF012
    shifts = ("barrier", CAMERA_BUMPED, *DISTURBED)
    plan_names = ("x", "y", "yaw")

    def arrange(self) -> None:
        self.yaw_offset = self.np_random.uniform(-MAX_YAW_OFFSET, MAX_YAW_OFFSET)
        half_sizes = (BLOCK_HALF_WIDTH, BLOCK_HALF_WIDTH, BLOCK_HALF_HEIGHT)
        block = self.add_target("block", BLOCK_REGION, half_sizes, YELLOW, self.yaw_offset + np.pi / 4)
        # At 64 pixels, the yaw of a block with no markers is barely visible.
        for offset, color in ((-MARKER_OFFSET, RED), (MARKER_OFFSET, GREEN)):
            block.add_geom(
                pos=[offset, offset, BLOCK_HALF_HEIGHT],
                size=[MARKER_HALF_WIDTH, MARKER_HALF_WIDTH, DECAL_HALF_HEIGHT],
                rgba=color,
                **VISUAL_ONLY,
            )

        self.barred = 0.0
        if self.shift == "barrier":
            self.barred = GRASP_YAWS[self.np_random.choice(self.modes)]
            self._add_walls(block.pos[:2], self.yaw_offset + self.barred)

    def judge(self) -> bool:
        """The executed mode is the axis of the block's initial pose that the fingers were on at liftoff."""
        if not self.is_grasped("block"):
            return False
        if self.rise("block") < LIFTOFF_HEIGHT:
            self.executed = self._classify_grasp()
        return self.rise("block") > SUCCESS_HEIGHT

    def expert(self, mode: str) -> Action:
        return pick(self, "block", self._get_grasp_yaw(mode))

    def plan(self, mode: str) -> Float[np.ndarray, "3"]:
        return np.array([*self.place("block"), self._get_grasp_yaw(mode)], np.float32)

    def landmarks(self) -> list[float]:
        yaw_landmark = YAW_LANDMARK_SCALE * self.yaw_offset
        barrier_landmark = BARRIER_LANDMARK_SCALE * self.barred
        return [*self.place("block"), 0, 0, 0, 0, yaw_landmark, barrier_landmark]

    def _add_walls(self, block_position: np.ndarray, yaw: float) -> None:
        grasp_axis = np.array([np.cos(yaw), np.sin(yaw)])
        for sign in (-1, 1):
            position = block_position + sign * WALL_DISTANCE * grasp_axis
            self.add(f"wall{sign}", position, WALL_HALF_SIZES, GREY, yaw)

    def _get_grasp_yaw(self, mode: str) -> float:
        return self.yaw_offset + GRASP_YAWS[mode]

    def _classify_grasp(self) -> str | None:
        relative_yaw = self.yaw - self.yaw_offset
        for mode, grasp_yaw in GRASP_YAWS.items():
            if abs(relative_yaw - grasp_yaw) < GRASP_YAW_TOLERANCE:
                return mode
        return None
