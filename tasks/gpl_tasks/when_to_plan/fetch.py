"""Fetch: Gymnasium-Robotics' FetchReach arm, under joint control, reaches past two walls on the table.

The model is kinematic: the joints reach their targets in one step. Only the gripper collides with the walls, since the
planner searches the gripper's Cartesian space.
"""

from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium_robotics.envs.fetch.reach import MujocoFetchReachEnv
from jaxtyping import Float, Int

from gpl_tasks.when_to_plan.lattice import LatticeTask, Point

# The lattice covers the space above the table. Its axes are x (away from the robot), y (across the table) and z (up).
LATTICE_SHAPE = (8, 15, 7)
LATTICE_ORIGIN = np.array([1.14, 0.47, 0.46])  # Meters.
CELL_SIZE = 0.04  # Meters.

# Half-open ranges of the random layout, in cells.
WALL_X_RANGE = (0, 4)
WALL_Y_RANGES = ((3, 6), (9, 12))  # One for each wall.
WALL_LENGTH_RANGE = (3, 6)
WALL_HEIGHT_RANGE = (3, LATTICE_SHAPE[2])
ENDPOINT_X_RANGE = (1, LATTICE_SHAPE[0] - 1)
ENDPOINT_Z_RANGE = (0, 3)
START_Y_RANGE = (0, 2)
GOAL_Y_RANGE = (LATTICE_SHAPE[1] - 2, LATTICE_SHAPE[1])

MAX_JOINT_DELTA = 0.2  # Radians per step.
IK_DAMPING = 0.1
START_IK_STEPS = 12  # From the home pose to the start cell.
JOINT_NAMES = (
    "shoulder_pan",
    "shoulder_lift",
    "upperarm_roll",
    "elbow_flex",
    "forearm_roll",
    "wrist_flex",
    "wrist_roll",
)

type JointAngles = Float[np.ndarray, "7"]


class Pose(NamedTuple):
    """The arm's joint angles in radians, and the resulting position of the gripper in cells."""

    joint_angles: JointAngles
    gripper_position: Point


class _ArmKinematics:
    """Forward and differential inverse kinematics on MuJoCo's model of the arm."""

    def __init__(self) -> None:
        env: Any = MujocoFetchReachEnv()
        self.model = env.model
        self.data = env.data
        self.gripper_site_id = self.model.site("robot0:grip").id
        joints = [self.model.joint(f"robot0:{name}_joint") for name in JOINT_NAMES]
        # The model has no free body, so these index both qpos and qvel.
        self.joint_indices = np.array([joint.qposadr[0] for joint in joints])
        joint_ranges = [joint.range if joint.limited else (-np.pi, np.pi) for joint in joints]
        self.min_angles, self.max_angles = np.transpose(joint_ranges)
        self.home_angles = self.data.qpos[self.joint_indices]
        self._jacobian_buffer = np.zeros((3, self.model.nv))

    def compute_pose(self, joint_angles: JointAngles) -> Pose:
        """Clip the angles to the joint limits, write them to `self.data`, and return the pose."""
        joint_angles = np.minimum(np.maximum(joint_angles, self.min_angles), self.max_angles)
        self.data.qpos[self.joint_indices] = joint_angles
        mujoco.mj_kinematics(self.model, self.data)
        world_position = self.data.site_xpos[self.gripper_site_id]
        return Pose(joint_angles, (world_position - LATTICE_ORIGIN) / CELL_SIZE)

    def compute_joint_deltas(self, joint_angles: JointAngles, offset: Point) -> JointAngles:
        """Return the damped least squares step Jᵀ (J Jᵀ + λ I)⁻¹ offset, which moves the gripper by about `offset`."""
        self.compute_pose(joint_angles)
        mujoco.mj_comPos(self.model, self.data)
        mujoco.mj_jacSite(self.model, self.data, self._jacobian_buffer, None, self.gripper_site_id)
        jacobian = self._jacobian_buffer[:, self.joint_indices] / CELL_SIZE
        damped_gram_matrix = jacobian @ jacobian.T + IK_DAMPING * np.eye(3)
        return np.linalg.solve(damped_gram_matrix, offset) @ jacobian


@cache  # All tasks share one MuJoCo model.
def _load_kinematics() -> _ArmKinematics:
    return _ArmKinematics()


class Fetch(LatticeTask[Pose]):
    """An action is the change of each joint angle, in units of `MAX_JOINT_DELTA`."""

    action_space = gym.spaces.Box(-1, 1, (len(JOINT_NAMES),))

    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        blocked = np.zeros(LATTICE_SHAPE, bool)
        wall_parameters = []
        for y_range in WALL_Y_RANGES:
            x, y, length, height = _sample_integers(rng, WALL_X_RANGE, y_range, WALL_LENGTH_RANGE, WALL_HEIGHT_RANGE)
            blocked[x : x + length, y, :height] = True
            wall_parameters += [x, y - y_range[0], length, height]
        start = _sample_integers(rng, ENDPOINT_X_RANGE, START_Y_RANGE, ENDPOINT_Z_RANGE)
        goal = _sample_integers(rng, ENDPOINT_X_RANGE, GOAL_Y_RANGE, ENDPOINT_Z_RANGE)
        super().__init__(blocked, tuple(goal.tolist()))

        # The features are scaled and shifted to a magnitude of about 1.
        goal_features = goal / LATTICE_SHAPE * 2 - 1
        wall_features = np.divide(wall_parameters, 2) - 1
        self.layout_features = np.concatenate([goal_features, wall_features])
        self.kinematics = _load_kinematics()
        self.start_state = self._solve_pose(start)

    def get_position(self, state: Pose) -> Point:
        return state.gripper_position

    def apply_unobstructed(self, state: Pose, action: np.ndarray) -> Pose:
        joint_angles = state.joint_angles + MAX_JOINT_DELTA * action
        return self.kinematics.compute_pose(joint_angles)

    def compute_action(self, state: Pose, offset: Point) -> np.ndarray:
        joint_deltas = self.kinematics.compute_joint_deltas(state.joint_angles, offset)
        action = joint_deltas / MAX_JOINT_DELTA
        return action / max(1, np.abs(action).max())

    def build_observation(self, state: Pose) -> np.ndarray:
        """Return the joint angles, the gripper's position, the goal, and each wall's position and size."""
        joint_features = state.joint_angles - self.kinematics.home_angles
        gripper_features = state.gripper_position / 2 - 2
        return np.concatenate([joint_features, gripper_features, self.layout_features], dtype=np.float32)

    def _solve_pose(self, cell: Int[np.ndarray, "3"]) -> Pose:
        """Return a pose with the gripper at `cell`, by iterating from the home pose and ignoring the walls."""
        pose = self.kinematics.compute_pose(self.kinematics.home_angles)
        for _ in range(START_IK_STEPS):
            action = self.compute_action(pose, cell - pose.gripper_position)
            pose = self.apply_unobstructed(pose, action)
        return pose


def _sample_integers(rng: np.random.Generator, *ranges: tuple[int, int]) -> Int[np.ndarray, "range"]:
    """Sample one integer from each half-open range."""
    lows, highs = np.transpose(ranges)
    return rng.integers(lows, highs, size=len(ranges))
