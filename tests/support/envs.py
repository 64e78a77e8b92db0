"""Envs and callbacks that commands in other processes load, as `support.envs:NAME`."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from gpl.task import ACTION, STATE
from gpl_tasks.scara import JOINT_NAMES, Scara
from gpl_tasks.tabletop import MAX_STEP
from gpl_tasks.two_cubes import TwoCubes
from support.constants import CAMERA

NOISE_CAMERA = "observation.images.noise"
BLACK_CAMERA = "observation.images.black"
PADDED_STATE_SIZE = 40
MAX_EPISODE_STEPS = 20


class LoggedStep(NamedTuple):
    seed: int
    action: list[float]
    pose: list[float]  # the gripper's x, y, z and yaw before the action


def read_robot_log(path):
    """Return the steps that `FastClockEnv` has logged."""
    return [LoggedStep(*json.loads(line)) for line in path.read_text().splitlines()]


class FastClockEnv(TwoCubes):
    """Runs at 50 frames a second, and appends each step to the file that the variable ROBOT_LOG names."""

    def __init__(self, **options):
        super().__init__(**options)
        self.metadata = self.metadata | {"render_fps": 50}

    @property
    def pose(self):
        return self.data.qpos[:4]

    def step(self, action):
        log_path = os.environ.get("ROBOT_LOG")
        if log_path:
            logged_step = LoggedStep(self.np_random_seed, action.tolist(), self.pose.tolist())
            with Path(log_path).open("a") as log:
                print(json.dumps(logged_step), file=log)
        return super().step(self.convert_action(action))

    def convert_action(self, action):
        """Return `action` as the delta action of `TwoCubes`."""
        return action


class LeftFailsEnv(FastClockEnv):
    """Lifting the left cube never counts as a success."""

    def judge(self):
        return super().judge() and self.executed != "left"


class UnlimitedEnv(FastClockEnv):
    """Never succeeds, so only an operator or an alarm ends its episodes."""

    def judge(self):
        return False


class FrozenCameraEnv(FastClockEnv):
    """The camera's image is constant."""

    def observe(self):
        constant_image = np.full((64, 64, 3), 200, np.uint8)
        return super().observe() | {CAMERA: constant_image}


class PositionControlEnv(FastClockEnv):
    """Its actions are target positions, as on a real arm."""

    def __init__(self, **options):
        super().__init__(**options)
        position_names = ["x.pos", "y.pos", "z.pos", "yaw.pos"]
        self.feature_names[STATE] = [*position_names, "gripper.gap"]
        self.feature_names[ACTION] = [*position_names, "gripper.close"]
        self.jostle = np.zeros(5)

    def convert_action(self, action):
        delta = (action[:4] - self.pose) / MAX_STEP
        return np.append(delta, action[4])

    def expert(self, mode):
        delta_action = super().expert(mode)
        target = self.pose + MAX_STEP * delta_action[:4]
        return np.append(target, delta_action[4]).astype(np.float32)


class ThreeCameraScara(Scara):
    """The SCARA arm with two uninformative cameras before the real one, and a zero-padded state."""

    def __init__(self, **options):
        super().__init__(**options)
        image_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
        state_space = gym.spaces.Box(-200, 200, (PADDED_STATE_SIZE,))
        spaces = [
            (NOISE_CAMERA, image_space),
            (BLACK_CAMERA, image_space),
            *self.observation_space.items(),
            (STATE, state_space),
        ]
        self.observation_space = gym.spaces.Dict(spaces)
        padding_names = [f"unused{index}" for index in range(PADDED_STATE_SIZE - len(JOINT_NAMES))]
        self.feature_names[STATE] = [*JOINT_NAMES, *padding_names]

    def _get_observation(self):
        observation = super()._get_observation()
        coarse_noise = self.np_random.integers(256, size=(6, 6, 3), dtype=np.uint8)
        noise = coarse_noise.repeat(8, axis=0).repeat(8, axis=1)
        state = np.pad(observation[STATE], (0, PADDED_STATE_SIZE - len(JOINT_NAMES)))
        return {NOISE_CAMERA: noise, BLACK_CAMERA: np.zeros_like(noise), **observation, STATE: state}


def report_failure(observation):
    """An outcome source for `--strategy.mark`."""
    return False


def report_success(observation):
    """An outcome source for `--strategy.mark`."""
    return True


def log_reset(robot):
    """A hook for `--strategy.reset_hook`."""
    print(f"reset hook on {robot.name}", flush=True)


for env_class in (FastClockEnv, LeftFailsEnv, FrozenCameraEnv, PositionControlEnv):
    gym.register(env_class.__name__, env_class, max_episode_steps=MAX_EPISODE_STEPS)
gym.register("UnlimitedEnv", UnlimitedEnv, max_episode_steps=100_000)
gym.register("three-camera-scara", ThreeCameraScara, max_episode_steps=50)
