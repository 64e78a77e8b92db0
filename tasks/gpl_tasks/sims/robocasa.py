"""RoboCasa, as a client of LeRobot's env server: its stock tasks, and a choice of two drawers.

Lengths are in meters, in the frame of the robot's base, whose x axis points at the drawers.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from jaxtyping import Float

from gpl.errors import Refusal, SimulatorConnectionError, SimulatorError, summarize_error
from gpl.task import STATE
from gpl_tasks.sims.base import SimulatorEnv, StepResult, compute_osc_action
from gpl_tasks.sims.robocasa_server import RoboCasaServer

CAMERA_NAMES = ("robot0_agentview_left", "robot0_eye_in_hand", "robot0_agentview_right")
POSE_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw")
BASE_ACTION_NAMES = ("base.x", "base.y", "base.yaw", "torso", "mode")
BASE_ACTION_SIZE = len(BASE_ACTION_NAMES)
SEED_LIMIT = 2**32
SETUP_TIMEOUT_SECONDS = 300
# Indices into the state.
GRIPPER_POSITION = slice(7, 10)
GRIPPER_QUATERNION = slice(10, 14)
FINGER_POSITIONS = slice(14, 16)

DRAWER_STATES_KEY = "observation.environment_state"
DRAWER_TRAVEL = 0.33
MIN_OPENING_FRACTION = 0.1  # for a drawer to count as opened
REACH_DISTANCE = 0.06  # within which the gripper has reached a handle

GRASP_OFFSET = np.array([-0.012, 0, 0])  # from a handle's center, so that the fingertips do not hit the drawer
# The fingers point forward and 30° down, one above the other. The wrist rolls in the direction that avoids its limits.
GRASP_ANGLES = {"left": (180, 90, -60), "right": (180, -90, -60)}  # degrees about x, z and y
ROTATION_TOLERANCE = 0.3  # radians
ROTATION_ERROR_WEIGHT = 0.05  # meters of alignment error for each radian beyond `ROTATION_TOLERANCE`
START_CLOSING_TOLERANCE = 0.02
KEEP_CLOSING_TOLERANCE = 0.04
PULL_STEP = 0.05
PRESS_DEPTH = 0.01
STANDOFF = 0.06  # in front of a handle
# The standoff ramps up over this alignment error, starting at this fraction of it.
STANDOFF_RAMP_LENGTH = 0.04
STANDOFF_RAMP_START = 0.5
# Higher than this above the handle, the standoff grows by this slope.
DESCENT_MARGIN = 0.05
DESCENT_SLOPE = 0.25
# Thresholds of the finger gap.
CLOSING_GAP = 0.07
MIN_APPROACH_GAP = 0.05
MAX_GRASP_GAP = 0.04
MISSED_GRASP_GAP = 0.005


class RoboCasa(SimulatorEnv):
    """A stock task. An env starts a server on first use, unless `ROBOCASA_SERVER` holds the endpoint of one.

    Args:
        task: The task's class name in RoboCasa.
        options: The arguments of `SimulatorEnv`.

    Attributes:
        step_limit: The episode's maximum length, or None for RoboCasa's limit for the task.
        served: The options that the server constructs its env with.
        server: The server that this env started, if any.
    """

    simulator = "robocasa"
    fps = 20
    cameras = {f"observation.images.{name}": (256, 256) for name in CAMERA_NAMES}  # noqa: RUF012
    state_names = (*(f"base.{name}" for name in POSE_NAMES), *POSE_NAMES, "gripper.left", "gripper.right")
    action_names = (*BASE_ACTION_NAMES, "dx", "dy", "dz", "drx", "dry", "drz", "gripper")
    step_limit: int | None = None

    def __init__(self, task: str = "TwoDrawers", **options: Any) -> None:
        super().__init__(**options)
        stuck_side = None if self.shift is None else self.shift.removesuffix("-stuck")
        self.served = {"name": task, "small": self.image_size, "stuck": stuck_side, "steps": self.step_limit}
        self.server: RoboCasaServer | None = None
        self._remote_env: Any = None

    @property
    def _max_episode_steps(self) -> int:
        """The step limit, under the name that LeRobot reads."""
        with self._translate_connection_errors():
            return self.step_limit or self._get_remote_env().descriptor.max_episode_steps

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(SEED_LIMIT)) if seed is None else seed % SEED_LIMIT
        with self._translate_connection_errors():
            observations, infos = self._get_remote_env().reset(seed=seed)
        self.task_description = infos["task"][0]
        return self._convert_observation(observations), {}

    def step(self, action: np.ndarray) -> StepResult:
        with self._translate_connection_errors():
            observations, rewards, terminations, truncations, infos = self._remote_env.step(np.asarray(action)[None])
        observation = self._convert_observation(observations)
        info = {"is_success": bool(infos["is_success"][0])}
        return observation, float(rewards[0]), bool(terminations[0]), bool(truncations[0]), info

    def close(self) -> None:
        if self._remote_env is not None:
            self._remote_env.close()
        if self.server is not None:
            self.server.stop()
        self._remote_env = None
        self.server = None

    def _get_remote_env(self) -> Any:
        """Return the vector env of size 1 on the server, and connect on the first call."""
        if self._remote_env is None:
            self._remote_env = self._connect_to_server()
        return self._remote_env

    def _connect_to_server(self) -> Any:
        from lerobot.env_server import EnvClient, RemoteVectorEnv

        endpoint = os.environ.get("ROBOCASA_SERVER")
        if endpoint is None:
            self.server = RoboCasaServer(self.served, self.fps)
            endpoint = self.server.endpoint
        remote_env = RemoteVectorEnv(EnvClient(endpoint, setup_timeout_s=SETUP_TIMEOUT_SECONDS))
        server_options = remote_env.descriptor.config.get("kwargs", {}).get("gym_kwargs")
        if server_options != self.served:
            remote_env.close()
            raise SimulatorError(
                f"The server at {endpoint} runs {server_options}, not {self.served}. "
                "Start one for this task with `gpl sims serve`."
            )
        return remote_env

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # Zenoh defines its own exception types.
            has_died = self.server is not None and self.server.has_exited()
            cause = "died" if has_died else f"failed ({summarize_error(error)})"
            raise SimulatorConnectionError(f"RoboCasa's env server {cause}. `gpl doctor` checks its setup.") from error

    def _convert_observation(self, observations: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._server_observation = {key: np.array(batch[0]) for key, batch in observations.items()}
        return self._store_observation(self._server_observation)


class TwoDrawers(RoboCasa):
    """Open the drawer to the robot's left or right. A plan is the (x, y) of its handle when it is closed.

    A stuck drawer opens by only 5 mm, with no visible difference.
    """

    modes = ("left", "right")
    shifts = ("left-stuck", "right-stuck")
    plan_names = ("x", "y")
    step_limit = 150
    jostle = np.array([0] * BASE_ACTION_SIZE + [0.2, 0.2, 0.2, 0.04, 0.04, 0.04, 0])

    def reset(self, **options: Any) -> tuple[dict, dict[str, Any]]:
        self._first_reached_mode: str | None = None
        return super().reset(**options)

    def step(self, action: np.ndarray) -> StepResult:
        observation, reward, terminated, truncated, info = super().step(action)
        info["executed_mode"] = self._detect_executed_mode()
        return observation, reward, terminated, truncated, info

    def expert(self, mode: str) -> Float[np.ndarray, "12"]:
        """Return the next action to grasp the handle of `mode` and pull it. The base does not move."""
        from scipy.spatial.transform import Rotation

        orientation = Rotation.from_quat(self.seen[STATE][GRIPPER_QUATERNION])
        grasp_orientation = Rotation.from_euler("xzy", GRASP_ANGLES[mode], degrees=True)
        rotation_error = (grasp_orientation * orientation.inv()).magnitude()
        translation, should_close = self._compute_expert_motion(mode, rotation_error)
        arm_action = compute_osc_action(translation, orientation, grasp_orientation)
        return np.array([*np.zeros(BASE_ACTION_SIZE), *arm_action, should_close], np.float32)

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        """Return the (x, y) that the handle of `mode` has when its drawer is closed."""
        x, y, _ = self._get_handle_position(mode)
        closed_x = x + DRAWER_TRAVEL * self._get_opening_fraction(mode)
        return np.array([closed_x, y], np.float32)

    def _detect_executed_mode(self) -> str | None:
        """Return the drawer that is furthest open or, while both are closed, the first that the gripper reached."""
        gripper_position = self.seen[STATE][GRIPPER_POSITION]
        for mode in self.modes:
            distance = np.linalg.norm(self._get_handle_position(mode) - gripper_position)
            if self._first_reached_mode is None and distance < REACH_DISTANCE:
                self._first_reached_mode = mode
        most_open_mode = max(self.modes, key=self._get_opening_fraction)
        if self._get_opening_fraction(most_open_mode) > MIN_OPENING_FRACTION:
            return most_open_mode
        return self._first_reached_mode

    def _compute_expert_motion(self, mode: str, rotation_error: float) -> tuple[Float[np.ndarray, "3"], bool]:
        """Return the gripper's translation, and whether to close the fingers."""
        state = self.seen[STATE]
        left_finger, right_finger = state[FINGER_POSITIONS]
        gap = left_finger - right_finger
        translation = self._get_handle_position(mode) + GRASP_OFFSET - state[GRIPPER_POSITION]
        tolerance = KEEP_CLOSING_TOLERANCE if gap < CLOSING_GAP else START_CLOSING_TOLERANCE
        should_close = bool(np.linalg.norm(translation) < tolerance and gap > MISSED_GRASP_GAP)
        if should_close and gap < MAX_GRASP_GAP:
            translation[0] = -PULL_STEP
        elif should_close:
            translation[0] += PRESS_DEPTH  # The fingers advance as they close, or the bar may slip from their tips.
        else:
            translation[0] -= _compute_standoff(translation, rotation_error, gap)
        return translation, should_close

    def _get_drawer_state(self, mode: str) -> Float[np.ndarray, "4"]:
        drawer_states = self._server_observation[DRAWER_STATES_KEY].reshape(len(self.modes), -1)
        return drawer_states[self.modes.index(mode)]

    def _get_handle_position(self, mode: str) -> Float[np.ndarray, "3"]:
        return self._get_drawer_state(mode)[:3]

    def _get_opening_fraction(self, mode: str) -> float:
        return self._get_drawer_state(mode)[3]


def _compute_standoff(translation: Float[np.ndarray, "3"], rotation_error: float, gap: float) -> float:
    """Return the distance to keep in front of the handle, which is 0 once the fingers are open and aligned with it."""
    if gap < MIN_APPROACH_GAP:
        standoff_fraction = 1.0
    else:
        excess_rotation = max(0, rotation_error - ROTATION_TOLERANCE)
        alignment_error = np.linalg.norm(translation[1:]) + ROTATION_ERROR_WEIGHT * excess_rotation
        standoff_fraction = np.clip(alignment_error / STANDOFF_RAMP_LENGTH - STANDOFF_RAMP_START, 0, 1)
    excess_height = max(0, -translation[2] - DESCENT_MARGIN)
    return STANDOFF * standoff_fraction + DESCENT_SLOPE * excess_height
