"""The WidowX tasks that have several modes. The first four follow the tabletop tasks of the same names.

Positions are in meters and angles in radians, in the frame that `widowx.py` describes.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from gpl.task import STATE
from gpl_tasks.sims.simpler.env import YAW
from gpl_tasks.sims.simpler.props import SceneObject
from gpl_tasks.sims.simpler.widowx import MIN_GRIPPER_HEIGHT, Action, WidowX

RED = (0.6, 0.02, 0.02)
GREEN = (0.02, 0.35, 0.05)
YELLOW = (0.7, 0.5, 0.01)
GRAY = (0.06, 0.07, 0.1)
TABLE_CENTER_Y = 0.02
DECAL_HALF_HEIGHT = 5e-4  # of a flat marking
SUCCESS_HEIGHT = 0.05  # of a lifted object, above its initial position
HEIGHT_TOLERANCE = 0.004  # of an object that rests on a surface

# two-cubes
SIDE_SIGNS = {"left": 1, "right": -1}
CUBE = SceneObject((0.016, 0.016, 0.016), RED)
CUBE_KINDS = {
    "normal": CUBE,
    "large": SceneObject((0.045, 0.045, 0.022), RED),
    "heavy": replace(CUBE, density=1e6),
}
# The minimum and maximum of (x, distance from `TABLE_CENTER_Y`, yaw).
CUBE_POSE_RANGE = ((0.25, 0.04, -0.3), (0.36, 0.11, 0.3))
LARGE_CUBE_POSE_RANGE = ((0.25, 0.075, -0.3), (0.36, 0.11, 0.3))
HEAVY_PROBABILITIES = {"left": 0.8, "right": 0.1}
REACH_DISTANCE = 0.04  # within which the gripper has reached a cube

# grasp-angle
GRASP_YAWS = {"clockwise": -np.pi / 4, "anticlockwise": np.pi / 4}
GRASP_YAW_TOLERANCE = np.pi / 8
BLOCK_POSE_RANGE = ((0.26, -0.06, -0.3), (0.35, 0.1, 0.3))  # of (x, y, yaw minus 45°)
WALL = SceneObject((0.016, 0.016, 0.022), GRAY, is_dynamic=False)
WALL_SIGNS = {"first wall": -1, "second wall": 1}
WALL_DISTANCE = 0.038  # between the centers of the block and a wall

# pick-or-push
CAN_REGION = ((0.245, -0.04), (0.27, 0.08))
SQUARE_REGION = ((0.355, -0.03), (0.38, 0.03))  # Its y is relative to the can's.
PLATFORM_HEIGHT = 0.016
MIN_LIFT_HEIGHT = 0.008  # Above it, the can is clear of the surface.
MIN_PUSH_DISTANCE = 0.02
POSITION_TOLERANCE = 0.026
CARRY_HEIGHT = 0.04
# The carry height ramps up from 0 at this distance from the square, over this length.
CARRY_RAMP_START = 0.015
CARRY_RAMP_LENGTH = 0.02
MAX_DRAG_DISTANCE = 0.04  # Nearer to the square, the can may move without being lifted.
RELEASE_DISTANCE = 0.02
RELEASE_HEIGHT = 0.012

# sweep
PUCK_REGION = ((0.24, -0.01), (0.275, 0.05))
CORNERS = {
    "left-corner": np.array([0.38, 0.11]),
    "right-corner": np.array([0.38, -0.07]),
}
CORNER_RADIUS = 0.04
CORNER_DISC = SceneObject((CORNER_RADIUS, DECAL_HALF_HEIGHT), GREEN, is_dynamic=False, has_collision=False)
LIP_X = 0.35
LIP_Y_DISTANCE = 0.068  # from `TABLE_CENTER_Y`
LIP_YAW = 0.65
MIN_PROGRESS = 0.02  # toward a corner, before that counts as the executed mode

# hidden-spoon
SPOON_POSE_RANGE = ((0.27, -0.06, -0.4), (0.34, 0.1, 0.4))  # of (x, y, yaw)
SPOON_HEIGHT = 0.01
SPOON_GRASP_OFFSETS = {"handle": 0.03, "neck": -0.005}  # along the spoon, from its origin
SPOON_GRASP_HEIGHT = MIN_GRIPPER_HEIGHT - 0.005


class TwoCubes(WidowX):
    """Lift either cube. A plan is the (x, y) of the cube to lift.

    Under `too-large`, one cube is wider than the open fingers. Under `left-unreliable`, a cube may be too heavy.
    """

    task_description = "pick up a cube"
    modes = tuple(SIDE_SIGNS)
    shifts = ("left-unreliable", "too-large", "hidden")
    scene_objects = {  # noqa: RUF012
        f"{side} {kind}": cube for side in SIDE_SIGNS for kind, cube in CUBE_KINDS.items()
    }

    def arrange(self) -> None:
        large_side = self.np_random.choice(self.modes) if self.shift == "too-large" else None
        self.cube_names = {}
        for side, sign in SIDE_SIGNS.items():
            is_large = side == large_side
            pose_range = LARGE_CUBE_POSE_RANGE if is_large else CUBE_POSE_RANGE
            x, y_distance, yaw = self.np_random.uniform(*pose_range)
            uniform_sample = self.np_random.random()
            if is_large:
                kind = "large"
            elif self.shift == "left-unreliable" and uniform_sample < HEAVY_PROBABILITIES[side]:
                kind = "heavy"
            else:
                kind = "normal"
            self.cube_names[side] = f"{side} {kind}"
            self.place_object(self.cube_names[side], (x, TABLE_CENTER_Y + sign * y_distance), yaw)

    def judge(self) -> bool:
        """The executed mode is the cube that was lifted or, if none was, the first that the gripper reached."""
        for side, name in self.cube_names.items():
            if self.get_displacement(name)[2] > SUCCESS_HEIGHT and self.is_grasped(name):
                self.executed = side
                return True
            distance = np.linalg.norm(self.get_position(name) - self.gripper_position)
            if self.executed is None and distance < REACH_DISTANCE:
                self.executed = side
        return False

    def expert(self, mode: str) -> Action:
        return self.pick_object(self.cube_names[mode])

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        return self.get_position(self.cube_names[mode])[:2].astype(np.float32)


class GraspAngle(WidowX):
    """Lift a block that is rotated by about 45°. A plan is the grasp's (x, y, yaw).

    Under `barrier`, a wall stands against each of the two sides of one grasp.
    """

    task_description = "pick up the block"
    modes = tuple(GRASP_YAWS)
    shifts = ("barrier", "hidden")
    plan_names = ("x", "y", "yaw")
    scene_objects = {  # noqa: RUF012
        "block": SceneObject((0.019, 0.019, 0.016), YELLOW),
        **dict.fromkeys(WALL_SIGNS, WALL),
    }

    def arrange(self) -> None:
        x, y, self.yaw_offset = self.np_random.uniform(*BLOCK_POSE_RANGE)
        position = np.array([x, y])
        self.place_object("block", position, self.yaw_offset + np.pi / 4)
        blocked_yaw = self._get_grasp_yaw(self.np_random.choice(self.modes))
        if self.shift == "barrier":
            grasp_axis = np.array([-np.sin(blocked_yaw), np.cos(blocked_yaw)])
            for name, sign in WALL_SIGNS.items():
                self.place_object(name, position + sign * WALL_DISTANCE * grasp_axis, blocked_yaw)

    def judge(self) -> bool:
        """The executed mode is the axis of the block's initial pose that the fingers closed on."""
        if not self.is_grasped("block"):
            return False
        if self.executed is None:
            self.executed = self._classify_grasp()
        return self.get_displacement("block")[2] > SUCCESS_HEIGHT

    def expert(self, mode: str) -> Action:
        return self.pick_object("block", self._get_grasp_yaw(mode))

    def plan(self, mode: str) -> Float[np.ndarray, "3"]:
        x, y, _ = self.get_position("block")
        return np.array([x, y, self._get_grasp_yaw(mode)], np.float32)

    def _get_grasp_yaw(self, mode: str) -> float:
        return self.yaw_offset + GRASP_YAWS[mode]

    def _classify_grasp(self) -> str | None:
        relative_yaw = self.seen[STATE][YAW] - self.yaw_offset
        for mode, grasp_yaw in GRASP_YAWS.items():
            if abs(relative_yaw - grasp_yaw) < GRASP_YAW_TOLERANCE:
                return mode
        return None


class PickOrPush(WidowX):
    """Leave a can on a square. A plan is the (x, y, z) of the can's center, or of its near side for a push.

    A can that is `wider` or `lying` does not fit between the fingers. A `raised` square blocks a push.
    """

    task_description = "move the can to the square"
    modes = ("pick", "push")
    shifts = ("wider", "raised", "lying", "hidden")
    plan_names = ("x", "y", "z")
    scene_objects = {  # noqa: RUF012
        "can": SceneObject((0.02, 0.018), RED),
        "wider": SceneObject((0.043, 0.018), RED),
        "lying": SceneObject((0.02, 0.045, 0.018), RED),
        "square": replace(CORNER_DISC, size=(0.035, 0.035, DECAL_HALF_HEIGHT)),
        "raised": SceneObject((0.035, 0.035, PLATFORM_HEIGHT / 2), GREEN, is_dynamic=False),
    }

    def arrange(self) -> None:
        is_raised = self.shift == "raised"
        self.can_name = self.shift if self.shift in ("wider", "lying") else "can"
        self.square_name = "raised" if is_raised else "square"
        self.square_height = PLATFORM_HEIGHT if is_raised else 0.0
        can_x, can_y = self.np_random.uniform(*CAN_REGION)
        square_x, square_y_offset = self.np_random.uniform(*SQUARE_REGION)
        self.place_object(self.can_name, (can_x, can_y))
        self.place_object(self.square_name, (square_x, can_y + square_y_offset))

    def judge(self) -> bool:
        """The executed mode is `pick` once the can has been lifted, and `push` if it has only slid."""
        forward_distance, _, height = self.get_displacement(self.can_name)
        is_grasped = self.is_grasped(self.can_name)
        if is_grasped and height > MIN_LIFT_HEIGHT:
            self.executed = "pick"
        elif self.executed is None and forward_distance > MIN_PUSH_DISTANCE:
            self.executed = "push"
        position_error = np.abs(self._get_offset_to_square()).max()
        height_error = abs(height - self.square_height)
        return position_error < POSITION_TOLERANCE and height_error < HEIGHT_TOLERANCE and not is_grasped

    def expert(self, mode: str) -> Action:
        if mode == "push":
            return self.push_object(self.can_name, self.get_position(self.square_name)[:2])
        if not self.is_grasped(self.can_name):
            return self.pick_object(self.can_name)
        return self._carry_can()

    def plan(self, mode: str) -> Float[np.ndarray, "3"]:
        position = self.get_position(self.can_name)
        if mode == "push":
            position[0] -= self.scene_objects[self.can_name].half_length
        return position.astype(np.float32)

    def _get_offset_to_square(self) -> Float[np.ndarray, "2"]:
        offset = self.get_position(self.square_name) - self.get_position(self.can_name)
        return offset[:2]

    def _carry_can(self) -> Action:
        """Return the next action to carry the grasped can to the square, lower it and release it."""
        offset = self._get_offset_to_square()
        distance = np.linalg.norm(offset)
        height = self.get_displacement(self.can_name)[2] - self.square_height
        target_height = CARRY_HEIGHT * np.clip((distance - CARRY_RAMP_START) / CARRY_RAMP_LENGTH, 0, 1)
        can_translate = height > MIN_LIFT_HEIGHT or distance < MAX_DRAG_DISTANCE
        translation = offset if can_translate else np.zeros(2)
        target = self.gripper_position + np.array([*translation, target_height - height])
        should_release = distance < RELEASE_DISTANCE and height < RELEASE_HEIGHT
        return self.move_toward(target, close=not should_release)


class Sweep(WidowX):
    """Slide a puck onto either green disc. A plan is the (x, y) of the puck, and then that of the disc.

    Under `lip`, a ridge blocks the path to one disc.
    """

    task_description = "sweep the puck to a corner"
    modes = tuple(CORNERS)
    shifts = ("lip", "hidden")
    plan_names = ("puck.x", "puck.y", "corner.x", "corner.y")
    scene_objects = {  # noqa: RUF012
        "puck": SceneObject((0.024, 0.014), YELLOW),
        "lip": SceneObject((0.004, 0.06, 0.012), GRAY, is_dynamic=False),
        **dict.fromkeys(CORNERS, CORNER_DISC),
    }

    def arrange(self) -> None:
        self.place_object("puck", self.np_random.uniform(*PUCK_REGION))
        for name, position in CORNERS.items():
            self.place_object(name, position)
        if self.shift == "lip":
            sign = self.np_random.choice([-1, 1])
            self.place_object("lip", (LIP_X, TABLE_CENTER_Y + sign * LIP_Y_DISTANCE), sign * LIP_YAW)

    def judge(self) -> bool:
        """The executed mode is the corner nearest to the puck, once the puck has approached it by `MIN_PROGRESS`."""
        position = self.get_position("puck")[:2]
        distances = {name: float(np.linalg.norm(position - corner)) for name, corner in CORNERS.items()}
        nearest_corner = min(distances, key=distances.__getitem__)
        distance = distances[nearest_corner]
        initial_distance = np.linalg.norm(self.initial_positions["puck"][:2] - CORNERS[nearest_corner])
        if distance < initial_distance - MIN_PROGRESS:
            self.executed = nearest_corner
        return distance < CORNER_RADIUS and self.get_displacement("puck")[2] < HEIGHT_TOLERANCE

    def expert(self, mode: str) -> Action:
        return self.push_object("puck", CORNERS[mode])

    def plan(self, mode: str) -> Float[np.ndarray, "4"]:
        return np.array([*self.get_position("puck")[:2], *CORNERS[mode]], np.float32)


class HiddenSpoon(WidowX):
    """Lift SimplerEnv's spoon by its handle or its neck. It always becomes invisible at the second step.

    A plan is the grasp's (x, y).
    """

    task_description = "pick up the spoon"
    modes = tuple(SPOON_GRASP_OFFSETS)
    scene_objects = {}  # noqa: RUF012

    def arrange(self) -> None:
        self.shift = "hidden"
        x, y, self.spoon_yaw = self.np_random.uniform(*SPOON_POSE_RANGE)
        self.place_object("spoon", (x, y), self.spoon_yaw, SPOON_HEIGHT)

    def judge(self) -> bool:
        """The executed mode is the grasp point that was nearest to the fingers when they closed on the spoon."""
        if not self.is_grasped("spoon"):
            return False
        if self.executed is None:
            self.executed = min(self.modes, key=self._compute_grasp_distance)
        return self.get_displacement("spoon")[2] > SUCCESS_HEIGHT

    def expert(self, mode: str) -> Action:
        return self.pick_object("spoon", self.spoon_yaw, self._get_grasp_point(mode))

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        return self._get_grasp_point(mode)[:2].astype(np.float32)

    def _get_grasp_point(self, mode: str) -> Float[np.ndarray, "3"]:
        position, orientation = self._get_pose_in_base_frame(self.world.actors["spoon"])
        x, y, _ = position + orientation.apply([SPOON_GRASP_OFFSETS[mode], 0, 0])
        return np.array([x, y, SPOON_GRASP_HEIGHT])

    def _compute_grasp_distance(self, mode: str) -> float:
        return float(np.linalg.norm(self._get_grasp_point(mode) - self.gripper_position))
