"""Variants of `two-cubes` for the studies of fitting without labels."""

from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gpl.task import STATE
from gpl_tasks.tabletop import CAMERA, MAX_GAP, MAX_STEP, OFFSCREEN_DISTANCE
from gpl_tasks.two_cubes import TwoCubes

ONE_CUBE_X_RANGE = (-0.12, 0.12)  # meters

OTHER_CAMERA = "observation.images.overhead"
OTHER_AXES = 1000 * np.array([[0, 0, 1], [0, -1, 0], [1, 0, 0]])  # from (x, y, z) in meters to (z, -y, x) in mm
OTHER_ORIGIN = np.array([20, 150, 400])  # millimeters
OTHER_WRIST_ANGLE = 90
OTHER_STATE_LIMIT = 1e3
OTHER_ACTION_LOW = np.array([0, -1, -20, -20, -20], np.float32)
OTHER_ACTION_HIGH = np.array([100, 1, 20, 20, 20], np.float32)
CLOSED_GRIP = 100
HALF_GRIP = 50


class OneSide(TwoCubes):
    """Only one of the two cubes is on the table, so the scene determines the mode.

    Attributes:
        present: The mode whose cube is on the table.
    """

    def arrange(self) -> None:
        super().arrange()
        self.present, absent = self.np_random.permutation(self.modes)
        self.bodies[absent].pos[0] = OFFSCREEN_DISTANCE


class OneCube(TwoCubes):
    """One cube anywhere on the table: a single mode that covers the area of two."""

    instructions = {"left": "pick up the cube"}  # noqa: RUF012

    def arrange(self) -> None:
        super().arrange()
        self.bodies["left"].pos[0] = self.np_random.uniform(*ONE_CUBE_X_RANGE)


class OtherRobot(TwoCubes):
    """The same table with a robot that no bundled base was trained on: unnamed dimensions and another camera key.

    Its state is the grip from 0 (open) to 100, then z, -y and x in millimeters from another origin, then a constant
    wrist angle. Its action is the grip as 0 or 100, an unused wrist command, and a translation along those axes.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.feature_names = {}
        image_space = self.observation_space[CAMERA]  # type: ignore[index]
        state_space = gym.spaces.Box(-OTHER_STATE_LIMIT, OTHER_STATE_LIMIT, (5,))
        self.observation_space = gym.spaces.Dict({OTHER_CAMERA: image_space, STATE: state_space})
        self.action_space = gym.spaces.Box(OTHER_ACTION_LOW, OTHER_ACTION_HIGH)

    def observe(self) -> dict[str, np.ndarray]:
        grip = CLOSED_GRIP * (1 - self.gap / MAX_GAP)
        position = OTHER_AXES @ self.gripper + OTHER_ORIGIN
        state = np.array([grip, *position, OTHER_WRIST_ANGLE], np.float32)
        return {OTHER_CAMERA: self.render(), STATE: state}

    def step(self, action: np.ndarray) -> tuple:
        translation = np.linalg.solve(OTHER_AXES, action[2:]) / MAX_STEP[:3]
        finger_command = action[0] - HALF_GRIP
        return super().step(np.array([*translation, 0, finger_command]))

    def expert(self, mode: str) -> Float[np.ndarray, "5"]:
        tabletop_action = super().expert(mode)
        grip = HALF_GRIP + HALF_GRIP * tabletop_action[4]
        translation = OTHER_AXES @ (MAX_STEP[:3] * tabletop_action[:3])
        return np.array([grip, 0, *translation], np.float32)
