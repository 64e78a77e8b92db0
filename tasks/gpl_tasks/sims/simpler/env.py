"""SimplerEnv's WidowX scenes in ManiSkill 3, with the conventions of the policies trained on BridgeData."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from gpl.task import STATE
from gpl_tasks.sims.base import SimulatorEnv, StepResult
from gpl_tasks.sims.installation import disable_stdin
from gpl_tasks.sims.simpler.props import get_top_down_orientation

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

CAMERA = "observation.images.image_0"
SEED_LIMIT = 2**31
FINGER_POSITION_RANGE = (0.015, 0.037)  # meters, from closed to open
OPEN_COMMAND_THRESHOLD = 0.5
# Indices into the state and the action.
POSITION = slice(0, 3)
EULER_ANGLES = slice(3, 6)
HEIGHT = 2
YAW = 5
OPENNESS = 6


class Simpler(SimulatorEnv):
    """A stock task. Seeds cycle through its layouts. Success is judged at the last step, as in SimplerEnv.

    The state is the gripper's position in the base's frame, its roll, pitch and yaw from top-down, and its openness
    from 0 to 1. An action is a translation in meters, a rotation in Euler angles, and a gripper command that opens the
    fingers if it is above 0.5.

    Args:
        task: A key of `maniskill.STOCK_SCENES`.
        options: The arguments of `SimulatorEnv`.

    Attributes:
        world: The ManiSkill env, from the first reset on.
    """

    simulator = "simpler"
    fps = 5
    cameras = {CAMERA: (480, 640)}  # noqa: RUF012
    state_names = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")
    action_names = ("dx", "dy", "dz", "droll", "dpitch", "dyaw", "gripper")
    terminates_on_success = False

    def __init__(self, task: str = "", **options: Any) -> None:
        super().__init__(**options)
        self.task_name = task
        self.world: Any = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(SEED_LIMIT)) if seed is None else seed % SEED_LIMIT
        if self.world is None:
            with disable_stdin():
                self.world = self._build_scene()
        self.steps = 0
        self.is_closing = False
        raw_observation = self._reset_scene(seed)
        return self._convert_observation(raw_observation), {}

    def step(self, action: np.ndarray) -> StepResult:
        from scipy.spatial.transform import Rotation

        self.steps += 1
        self.is_closing = not action[OPENNESS] > OPEN_COMMAND_THRESHOLD
        rotation_vector = Rotation.from_euler("xyz", action[EULER_ANGLES]).as_rotvec()
        gripper_command = -1 if self.is_closing else 1
        scene_action = np.array([*action[POSITION], *rotation_vector, gripper_command], np.float32)
        raw_observation, *_, scene_info = self.world.step(scene_action)

        observation = self._convert_observation(raw_observation)
        info = self._evaluate_step(scene_info)
        info["scene"] = self.scene_index
        is_success = info["is_success"]
        terminated = is_success and self.terminates_on_success
        return observation, float(is_success), terminated, False, info

    def close(self) -> None:
        if self.world is not None:
            self.world.close()
        self.world = None

    def _build_scene(self) -> Any:
        from gpl_tasks.sims.simpler.maniskill import STOCK_SCENES, make_scene

        return make_scene(STOCK_SCENES[self.task_name], self.image_size)

    def _reset_scene(self, seed: int) -> dict[str, Any]:
        """Set `scene_index`, reset `world`, and return ManiSkill's observation."""
        layout_count = len(self.world.xyz_configs) * len(self.world.quat_configs)
        self.scene_index = seed % layout_count
        self.task_description = self.world.get_language_instruction()[0]
        raw_observation, _ = self.world.reset(seed=seed, options={"episode_id": self.scene_index})
        return raw_observation

    def _evaluate_step(self, scene_info: dict[str, Any]) -> dict[str, Any]:
        """Return the step's `is_success` and, if the task has a judge, `executed_mode`."""
        return {"is_success": bool(scene_info["success"])}

    def _convert_observation(self, raw_observation: dict[str, Any]) -> dict[str, np.ndarray]:
        robot = self.world.agent.robot
        position, orientation = self._get_pose_in_base_frame(robot.links_map["ee_gripper_link"])
        euler_angles = (orientation * get_top_down_orientation().inv()).as_euler("xyz")
        finger_position = float(robot.qpos[0, -2:].mean())
        openness = np.interp(finger_position, FINGER_POSITION_RANGE, (0, 1))
        state = np.array([*position, *euler_angles, openness], np.float32)

        images = raw_observation["sensor_data"]["3rd_view_camera"]["rgb"]
        image = images[0].cpu().numpy().copy()
        return self._store_observation({CAMERA: image, STATE: state})

    def _get_pose_in_base_frame(self, body: Any) -> tuple[Float[np.ndarray, "3"], "Rotation"]:
        """Return the position and orientation of a ManiSkill link or actor."""
        from scipy.spatial.transform import Rotation

        pose = self.world.agent.robot.pose.sp.inv() * body.pose.sp
        return pose.p.astype(float), Rotation.from_quat(pose.q, scalar_first=True)
