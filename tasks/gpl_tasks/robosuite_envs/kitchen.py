"""The env that LeRobot's env server runs: any RoboCasa task, through LeRobot's backend."""

from typing import Any

import gymnasium as gym
import numpy as np
from lerobot.sim.integrations.robocasa import DEFAULT_CAMERAS, RoboCasaEnv

from .rendering import make_context_current, reduce_render_quality, release_renderer
from .two_drawers import DRAWER_STATE_SIZE, SIDES, TwoDrawers

FULL_IMAGE_SIZE = 256
DRAWER_STATES_KEY = "environment_state"
STUCK_DRAWER_TRAVEL = 0.005  # meters


class RoboCasaServerEnv(gym.Env):
    """A RoboCasa task. The observations of `TwoDrawers` also hold the drawers' states, as `environment_state`.

    Args:
        name: The task's class name in RoboCasa.
        small: The image size of a single camera at reduced quality, or 0 for the benchmark's cameras.
        stuck: The side of the drawer that cannot open, or None.
        steps: The step limit, or None for RoboCasa's.
    """

    def __init__(self, name: str, small: int, stuck: str | None, steps: int | None) -> None:
        self.reduced_image_size = small
        self.stuck_side = stuck
        self.has_drawer_states = name == TwoDrawers.__name__
        image_size = small or FULL_IMAGE_SIZE
        self.backend = RoboCasaEnv(
            name,
            DEFAULT_CAMERAS[:1] if small else DEFAULT_CAMERAS,
            observation_width=image_size,
            observation_height=image_size,
            episode_length=steps,
        )
        spaces = dict(self.backend.observation_space)
        if self.has_drawer_states:
            spaces[DRAWER_STATES_KEY] = gym.spaces.Box(-np.inf, np.inf, (len(SIDES) * DRAWER_STATE_SIZE,))
        self.observation_space = gym.spaces.Dict(spaces)
        self.action_space = self.backend.action_space
        self._max_episode_steps = self.backend._max_episode_steps

    @property
    def world(self) -> Any:
        """The robosuite env."""
        return self.backend._env.env

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        self.backend._ensure_env()
        if self.world.hard_reset:
            release_renderer(self.world)
        else:
            make_context_current(self.world)
        self.world.robots[0].rng = np.random.default_rng(seed)
        np.random.seed(seed)  # Parts of robosuite sample from the global generator.
        observation, info = self.backend.reset(seed)
        self.task_description = self.backend.task_description
        if self.stuck_side:
            self._limit_drawer_travel(self.stuck_side)
        if self.reduced_image_size:
            reduce_render_quality(self.world, DEFAULT_CAMERAS[0], self.reduced_image_size)
            observation = self._render_observation()
        return self._add_drawer_states(observation), info

    def step(self, action: np.ndarray) -> Any:
        make_context_current(self.world)
        observation, reward, terminated, truncated, info = self.backend.step(action)
        return self._add_drawer_states(observation), reward, terminated, truncated, info

    def close(self) -> None:
        if self.backend._env is not None:
            release_renderer(self.world)
            self.backend.close()

    def _limit_drawer_travel(self, side: str) -> None:
        drawer = self.world.drawers[SIDES.index(side)]
        joint = self.world.sim.model._model.joint(f"{drawer.name}_slidejoint")
        joint.range[0] = -STUCK_DRAWER_TRAVEL

    def _render_observation(self) -> dict[str, Any]:
        robosuite_observation = self.world._get_observations(force_update=True)
        raw_observation = self.backend._env.get_observation(robosuite_observation)
        return self.backend._format_raw_obs(raw_observation)

    def _add_drawer_states(self, observation: dict[str, Any]) -> dict[str, Any]:
        if not self.has_drawer_states:
            return observation
        return observation | {DRAWER_STATES_KEY: self.world.get_drawer_states()}
