"""A can that may be carried or slid to its goal. Lengths are in meters."""

import mujoco
import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import GRASP_DEPTH, Action, move_toward, pick, push, top
from gpl_tasks.tabletop import DECAL_HALF_HEIGHT, DISTURBED, GREEN, MIN_HEIGHT, RED, VISUAL_ONLY, Tabletop

CAN_REGION = ((-0.08, -0.055), (0.08, -0.015))
CAN_RADIUS = 0.02
WIDE_CAN_RADIUS = 0.043
CAN_HALF_HEIGHT = 0.042
CAN_MASS = 0.1  # kilograms
CAN_INERTIA = (5e-5, 5e-5, 3e-5)
CENTER_OF_MASS_DEPTH = 0.034  # below the can's center, so that a light contact does not topple it
LYING_ROLLING_FRICTION = 0.005
ROLLING_CONTACT_DIMENSIONS = 6  # MuJoCo's `condim` for contacts with rolling friction

SQUARE_HALF_WIDTH = 0.032
MAX_SQUARE_X_OFFSET = 0.04  # from the can
SQUARE_Y_RANGE = (0.06, 0.09)
PLATFORM_HEIGHT = 0.016

MIN_LIFT_HEIGHT = 0.008  # Above it, the can is clear of the surface.
MIN_PUSH_DISTANCE = 0.02
POSITION_TOLERANCE = SQUARE_HALF_WIDTH - 0.008
HEIGHT_TOLERANCE = 0.003

CARRY_HEIGHT = 0.03
# The carry height ramps up from 0 at this distance from the square, over this length.
CARRY_RAMP_START = 0.012
CARRY_RAMP_LENGTH = 0.015
MAX_DRAG_DISTANCE = 0.03  # Nearer to the square, the can may move without being lifted.
RELEASE_DISTANCE = 0.016

SHAPE_LANDMARKS: dict[str | None, float] = {"wider": 0.05, "lying": -0.05}
RISE_LANDMARK_SCALE = 2
PLATFORM_LANDMARK_SCALE = 3


class PickOrPush(Tabletop):
    """Leave the can on the green square. A plan is the (x, y, z) at which the fingers first touch the can.

    A can that is `wider`, or `lying` on its side, does not fit between the fingers. A `raised` square blocks a push.
    """

    task_description = "move the can to the square"
    instructions = {mode: f"{mode} the can to the square" for mode in ("pick", "push")}  # noqa: RUF012
    shifts = ("wider", "raised", "lying", *DISTURBED)
    plan_names = ("x", "y", "z")
    home = (0.0, -0.02, 0.13)

    def arrange(self) -> None:
        can_x = self._add_can().pos[0]
        min_y, max_y = SQUARE_Y_RANGE
        position = self.np_random.uniform([can_x - MAX_SQUARE_X_OFFSET, min_y], [can_x + MAX_SQUARE_X_OFFSET, max_y])
        footprint = (SQUARE_HALF_WIDTH, SQUARE_HALF_WIDTH)
        if self.shift == "raised":
            self.square_height = PLATFORM_HEIGHT
            self.add("square", position, (*footprint, PLATFORM_HEIGHT / 2), GREEN)
        else:
            self.square_height = 0.0
            self.add("square", position, (*footprint, DECAL_HALF_HEIGHT), GREEN, **VISUAL_ONLY)

    def judge(self) -> bool:
        """The executed mode is `pick` once the can has been lifted, and `push` if it has only slid."""
        is_grasped = self.is_grasped("can")
        initial_y = self.model.body("can").pos[1]
        if is_grasped and self.rise("can") > MIN_LIFT_HEIGHT:
            self.executed = "pick"
        elif self.executed is None and self.place("can")[1] > initial_y + MIN_PUSH_DISTANCE:
            self.executed = "push"
        position_error = np.abs(self.place("can") - self.place("square")).max()
        height_error = abs(self.rise("can") - self.square_height)
        return position_error < POSITION_TOLERANCE and height_error < HEIGHT_TOLERANCE and not is_grasped

    def expert(self, mode: str) -> Action:
        if mode == "push":
            return push(self, "can", self.place("square"))
        if not self.is_grasped("can"):
            return pick(self, "can")
        return self._carry_can()

    def plan(self, mode: str) -> Float[np.ndarray, "3"]:
        x, y = self.place("can")
        if mode == "pick":
            return np.array([x, y, top(self, "can") - GRASP_DEPTH], np.float32)
        return np.array([x, y - CAN_RADIUS, MIN_HEIGHT], np.float32)

    def landmarks(self) -> list[float]:
        return [
            *self.place("can"),
            *self.place("square"),
            0,
            0,
            RISE_LANDMARK_SCALE * self.rise("can"),
            SHAPE_LANDMARKS.get(self.shift, 0.0),
            PLATFORM_LANDMARK_SCALE * self.square_height,
        ]

    def _add_can(self) -> mujoco.MjsBody:
        radius = WIDE_CAN_RADIUS if self.shift == "wider" else CAN_RADIUS
        can = self.add_target("can", CAN_REGION, (radius, CAN_HALF_HEIGHT), RED)
        can.explicitinertial = True
        can.mass = CAN_MASS
        can.inertia = list(CAN_INERTIA)
        can.ipos = [0, 0, -CENTER_OF_MASS_DEPTH]
        if self.shift == "lying":
            can.pos[2] = CAN_RADIUS
            can.alt.euler = [0, 90, 0]
            can.ipos = [CAN_RADIUS / 2, 0, 0]
            can.geoms[0].condim = ROLLING_CONTACT_DIMENSIONS
            can.geoms[0].friction[2] = LYING_ROLLING_FRICTION
        return can

    def _carry_can(self) -> Action:
        """Return the next action to carry the grasped can to the square, lower it and release it."""
        offset = self.place("square") - self.place("can")
        distance = np.linalg.norm(offset)
        height = self.rise("can") - self.square_height
        if distance < RELEASE_DISTANCE and height < MIN_LIFT_HEIGHT:
            return move_toward(self, self.gripper, close=False)
        target_height = CARRY_HEIGHT * np.clip((distance - CARRY_RAMP_START) / CARRY_RAMP_LENGTH, 0, 1)
        can_translate = height > MIN_LIFT_HEIGHT or distance < MAX_DRAG_DISTANCE
        translation = offset if can_translate else np.zeros(2)
        return move_toward(self, self.gripper + np.array([*translation, target_height - height]))
