"""The base class of the WidowX tasks that have several modes: objects on the Bridge table, and the experts' skills.

Positions are in meters in the frame of the robot's base: x is forward, y is to the camera's left, and the table is at
z = 0. Angles are in radians.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from gpl.task import STATE
from gpl_tasks.sims.base import StepResult
from gpl_tasks.sims.simpler.env import HEIGHT, OPENNESS, POSITION, YAW, Simpler
from gpl_tasks.sims.simpler.props import SceneObject, get_top_down_orientation

type Action = Float[np.ndarray, "7"]
type Vector = Sequence[float] | np.ndarray

HIDING_STEP = 2  # Under `hidden`, the first step whose image lacks the targets.

MAX_TRANSLATION = 0.03  # in one action of an expert
MAX_ROTATION = 0.3
TRANSLATION_GAIN = 0.8
MIN_GRIPPER_HEIGHT = 0.018

LIFT_TRANSLATION = np.array([0, 0, 0.08])
HOVER_HEIGHT = 0.045
# The hover height ramps up over this alignment error, starting at this fraction of it.
HOVER_RAMP_LENGTH = 0.025
HOVER_RAMP_START = 0.6
YAW_TOLERANCE = 0.15
YAW_ERROR_WEIGHT = 0.03  # meters of alignment error for each radian beyond `YAW_TOLERANCE`
START_CLOSING_TOLERANCE = 0.014
KEEP_CLOSING_TOLERANCE = 0.025
# Thresholds of the gripper's openness.
CLOSING_OPENNESS = 0.9
MIN_DESCENT_OPENNESS = 0.6
MISSED_GRASP_OPENNESS = 0.05

PUSH_STEP = 0.014
PUSH_DEPTH = 0.015  # of the gripper's target, past the object's surface
PUSH_STANDOFF = 0.03
PASS_HEIGHT = 0.075  # at which the fingers pass over an object
MAX_PUSH_YAW = 1.2
LOWERED_HEIGHT = 0.04
# The minimum distance behind the object and the maximum lateral error: to start a descent, and to stay lowered.
DESCENT_TOLERANCES = (0.012, 0.02)
PUSH_TOLERANCES = (-0.012, 0.03)


class WidowX(Simpler, ABC):
    """A task whose episodes end at their first success. Under `hidden`, its movable objects become invisible.

    Attributes:
        scene_objects: Every object that an episode may use, by name.
        executed: The mode that `judge` has detected in this episode, or None.
    """

    scene_objects: dict[str, SceneObject]
    plan_names: tuple[str, ...] = ("x", "y")
    jostle = np.array([0.004, 0.004, 0.003, 0.005, 0.005, 0.02, 0])
    terminates_on_success = True

    @abstractmethod
    def arrange(self) -> None:
        """Position the objects of a new episode with `place_object`, sampling from `self.np_random`."""

    @abstractmethod
    def judge(self) -> bool:
        """Update `self.executed`, and return whether the task has succeeded. Called after every step."""

    def step(self, action: np.ndarray) -> StepResult:
        if self.shift == "hidden" and self.steps + 1 == HIDING_STEP:
            self._hide_movable_objects()
        return super().step(action)

    @property
    def gripper_position(self) -> Float[np.ndarray, "3"]:
        """The gripper's position in the latest observation."""
        return self.seen[STATE][POSITION]

    def place_object(self, name: str, position: Vector, yaw: float = 0, height: float | None = None) -> None:
        """Set an object's initial pose.

        Args:
            name: The object's name.
            position: Its (x, y).
            yaw: Its rotation about z.
            height: Its z. By default it stands on the table.
        """
        from scipy.spatial.transform import Rotation

        if height is None:
            height = self.scene_objects[name].half_height
        self.initial_positions[name] = np.array([*position, height])
        quaternion = Rotation.from_euler("z", yaw).as_quat(scalar_first=True)
        self.world.set_object_pose(name, self.initial_positions[name], quaternion)

    def get_position(self, name: str) -> Float[np.ndarray, "3"]:
        """Return the current position of the object `name`."""
        position, _ = self._get_pose_in_base_frame(self.world.actors[name])
        return position

    def get_displacement(self, name: str) -> Float[np.ndarray, "3"]:
        """Return the current position of the object `name`, minus its initial position."""
        return self.get_position(name) - self.initial_positions[name]

    def is_grasped(self, name: str) -> bool:
        """Return whether the fingers are closed on the object `name`."""
        return self.is_closing and bool(self.world.agent.is_grasping(self.world.actors[name]))

    def move_toward(
        self, point: Vector, yaw: float = 0, close: bool = True, max_horizontal_step: float = MAX_TRANSLATION
    ) -> Action:
        """Return the action that moves the controller's target, which the arm lags behind, toward a top-down pose.

        Args:
            point: The pose's (x, y, z).
            yaw: Its rotation about z.
            close: Whether to close the fingers.
            max_horizontal_step: The maximum length of the translation in the table's plane.
        """
        from scipy.spatial.transform import Rotation

        controller_pose = self.world.agent.controller.controllers["arm"]._target_pose.sp
        translation = TRANSLATION_GAIN * (point - controller_pose.p)
        translation[:2] /= max(1, np.linalg.norm(translation[:2]) / max_horizontal_step)
        translation = translation.clip(-MAX_TRANSLATION, MAX_TRANSLATION)

        orientation = Rotation.from_quat(controller_pose.q, scalar_first=True)
        target_orientation = Rotation.from_euler("z", yaw) * get_top_down_orientation()
        euler_angles = (target_orientation * orientation.inv()).as_euler("xyz")
        euler_angles = euler_angles.clip(-MAX_ROTATION, MAX_ROTATION)
        gripper_command = 0 if close else 1
        return np.array([*translation, *euler_angles, gripper_command], np.float32)

    def pick_object(self, name: str, yaw: float = 0, grasp_point: np.ndarray | None = None) -> Action:
        """Return the next action to grasp an object from above and lift it.

        Args:
            name: The object's name.
            yaw: The gripper's rotation about z at the grasp.
            grasp_point: The gripper's (x, y, z) at the grasp. By default, the object's center.
        """
        if self.is_grasped(name):
            return self.move_toward(self.gripper_position + LIFT_TRANSLATION, yaw)
        if grasp_point is None:
            x, y, z = self.get_position(name)
            grasp_point = np.array([x, y, max(z, MIN_GRIPPER_HEIGHT)])

        state = self.seen[STATE]
        openness = state[OPENNESS]
        offset = grasp_point - self.gripper_position
        yaw_error = max(0, abs(yaw - state[YAW]) - YAW_TOLERANCE)
        alignment_error = np.linalg.norm(offset[:2]) + YAW_ERROR_WEIGHT * yaw_error
        tolerance = KEEP_CLOSING_TOLERANCE if openness < CLOSING_OPENNESS else START_CLOSING_TOLERANCE
        if openness > MISSED_GRASP_OPENNESS and max(alignment_error, abs(offset[2])) < tolerance:
            return self.move_toward(grasp_point, yaw, close=True)

        # The fingers stay above the object until they are open and aligned with it.
        if openness < MIN_DESCENT_OPENNESS:
            hover_fraction = 1.0
        else:
            hover_fraction = np.clip(alignment_error / HOVER_RAMP_LENGTH - HOVER_RAMP_START, 0, 1)
        hover_point = grasp_point + np.array([0, 0, HOVER_HEIGHT * hover_fraction])
        return self.move_toward(hover_point, yaw, close=False)

    def push_object(self, name: str, goal: np.ndarray) -> Action:
        """Return the next action to descend behind an object with closed fingers, and slide it to a goal.

        Args:
            name: The object's name.
            goal: The (x, y) to slide it to.
        """
        position = self.get_position(name)[:2]
        radius = self.scene_objects[name].half_length
        direction = (goal - position) / np.linalg.norm(goal - position)
        lateral_direction = np.array([direction[1], -direction[0]])
        offset = position - self.gripper_position[:2]
        distance_behind = offset @ direction - radius
        lateral_error = abs(offset @ lateral_direction)

        is_lowered = self.gripper_position[HEIGHT] < LOWERED_HEIGHT
        min_distance_behind, max_lateral_error = PUSH_TOLERANCES if is_lowered else DESCENT_TOLERANCES
        is_aligned = distance_behind > min_distance_behind and lateral_error < max_lateral_error
        surface_distance = -PUSH_DEPTH if is_aligned and is_lowered else PUSH_STANDOFF
        target = position - direction * (radius + surface_distance)
        target_height = MIN_GRIPPER_HEIGHT if is_aligned else PASS_HEIGHT
        yaw = np.arctan2(direction[1], direction[0]).clip(-MAX_PUSH_YAW, MAX_PUSH_YAW)
        max_step = PUSH_STEP if is_lowered else MAX_TRANSLATION
        return self.move_toward([*target, target_height], yaw, max_horizontal_step=max_step)

    def _build_scene(self) -> Any:
        from gpl_tasks.sims.simpler.maniskill import CustomObjectScene, make_scene

        return make_scene(CustomObjectScene, self.image_size, custom_objects=self.scene_objects)

    def _reset_scene(self, seed: int) -> dict[str, Any]:
        self.world.reset(seed=seed)
        self.scene_index = seed
        self.executed: str | None = None
        self.initial_positions: dict[str, np.ndarray] = {}
        for index, name in enumerate(self.world.actors):
            # The objects that `arrange` does not position stay outside the view, one meter apart.
            self.place_object(name, (-1 - index, 0), height=-1)
            self.world.set_object_visibility(name, True)
        self.arrange()
        return self.world.get_obs()

    def _evaluate_step(self, scene_info: dict[str, Any]) -> dict[str, Any]:
        is_success = bool(self.judge())
        return {"is_success": is_success, "executed_mode": self.executed}

    def _hide_movable_objects(self) -> None:
        movable_names = [name for name, scene_object in self.scene_objects.items() if scene_object.is_dynamic]
        for name in ("spoon", *movable_names):
            self.world.set_object_visibility(name, False)
