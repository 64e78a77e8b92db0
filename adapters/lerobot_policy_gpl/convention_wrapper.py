"""A simulator's task, with the observations and actions of a policy's convention."""

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from gpl.task import ACTION, STATE, EnvFactory, get_camera_keys, get_feature_names
from lerobot_policy_gpl.conventions import PAD, Convention


class ConventionWrapper(gym.ObservationWrapper):
    """Converts a task's observations to a convention, and actions from it.

    Args:
        env: A task of the convention's simulator.
        convention: A result of `select_convention` for that task.
    """

    def __init__(self, env: gym.Env, convention: Convention) -> None:
        super().__init__(env)
        self.convention = convention
        feature_names = get_feature_names(env)
        padded_state_names = [*feature_names[STATE], PAD]
        policy_state_names = convention.state_names or feature_names[STATE]
        self._state_indices = [padded_state_names.index(name) for name in policy_state_names]
        policy_action_names = convention.action_names or feature_names[ACTION]
        self._action_indices = [policy_action_names.index(name) for name in feature_names[ACTION]]
        self.observation_space = self._build_observation_space()

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        converted = {}
        for key in get_camera_keys(observation):
            policy_key = self.convention.camera_renames.get(key, key)
            converted[policy_key] = self._resize_image(observation[key])
        first_image = next(iter(converted.values()))
        for key in self.convention.blank_cameras:
            converted[key] = np.zeros_like(first_image)
        padded_state = np.pad(observation[STATE], (0, 1))
        converted[STATE] = padded_state[self._state_indices]
        return converted

    def step(self, action: Any) -> Any:
        return super().step(np.asarray(action)[self._action_indices])

    def _resize_image(self, image: np.ndarray) -> np.ndarray:
        if self.convention.image_shape is None:
            return image
        height, width = self.convention.image_shape
        return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))

    def _build_observation_space(self) -> gym.spaces.Dict:
        task_spaces = dict(self.env.observation_space)  # type: ignore[call-overload]
        example = self.observation({key: np.zeros(space.shape, space.dtype) for key, space in task_spaces.items()})
        image_spaces = [(key, gym.spaces.Box(0, 255, example[key].shape, np.uint8)) for key in get_camera_keys(example)]
        state_space = gym.spaces.Box(-np.inf, np.inf, example[STATE].shape)
        return gym.spaces.Dict([*image_spaces, (STATE, state_space)])


def add_convention(make_env: EnvFactory, convention: Convention | None) -> EnvFactory:
    """Return a factory of envs that follow `convention`, or `make_env` itself if that is None."""
    if convention is None:
        return make_env
    return lambda: ConventionWrapper(make_env(), convention)
