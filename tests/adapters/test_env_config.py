"""A GPL task as one of LeRobot's envs."""

import gymnasium as gym

from lerobot_policy_gpl.env_config import GPLEnvConfig


def test_env_has_lerobot_keys_and_the_task_description():
    config = GPLEnvConfig(task="maze")
    with gym.make(config.gym_id, **config.gym_kwargs) as env:
        observation, _ = env.reset(seed=0)
        assert env.task_description == "go to the goal"
        assert observation in env.observation_space
    assert set(observation) == {"pixels", "agent_pos"}
    assert set(observation["pixels"]) == {"front"}


def test_sim_settings_have_the_frame_rate_and_dimension_names_of_the_task():
    settings = GPLEnvConfig(task="maze", fps=30).sim_settings()
    assert settings["fps"] == 10
    assert settings["state_names"] == ("x", "y", "z", "yaw", "gap")
    assert settings["action_names"] == ("dx", "dy", "dz", "dyaw", "close")
