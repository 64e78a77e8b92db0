"""The optional members of an env, and their defaults."""

import gymnasium as gym
import numpy as np

from gpl.task import (
    DEFAULT_BATCH_SIZE,
    STATE,
    get_action_noise_std,
    get_batch_size,
    get_camera_keys,
    get_feature_names,
    get_habit,
)


class MinimalEnv(gym.Env):
    action_space = gym.spaces.Box(np.float32([-1, 0]), np.float32([1, 100]))


class CustomizedEnv(MinimalEnv):
    batch_size = 3
    jostle = np.array([0.5, 0])
    feature_names = {STATE: ["x"]}  # noqa: RUF012

    def habit(self):
        return "left"


def test_absent_members_have_defaults():
    env = MinimalEnv()
    assert get_feature_names(env) == {}
    assert get_batch_size(env) == DEFAULT_BATCH_SIZE
    assert get_habit(env) is None
    np.testing.assert_allclose(get_action_noise_std(env), [0.15, 7.5], rtol=1e-6)


def test_members_are_read_through_wrappers():
    env = gym.wrappers.TimeLimit(CustomizedEnv(), max_episode_steps=5)
    assert get_feature_names(env) == {STATE: ["x"]}
    assert get_batch_size(env) == 3
    assert get_habit(env)() == "left"
    np.testing.assert_array_equal(get_action_noise_std(env), [0.5, 0])


def test_camera_keys_keep_the_observation_order():
    observation = dict.fromkeys(["observation.images.wrist", STATE, "observation.image", "task"])
    assert get_camera_keys(observation) == ["observation.images.wrist", "observation.image"]
