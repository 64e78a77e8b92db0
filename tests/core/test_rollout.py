"""The rollout loop, on an env whose seed is its episode's length."""

import gymnasium as gym
import numpy as np
import pytest

from gpl.rollout import roll_out
from gpl.task import TASK


class CountdownEnv(gym.Env):
    task_description = "count down"
    is_closed = False

    def reset(self, *, seed=None, options=None):
        self.remaining_steps = seed
        return {}, {}

    def step(self, action):
        self.remaining_steps -= 1
        is_success = self.remaining_steps == 0
        return {}, 0.0, is_success, False, {"is_success": is_success}

    def close(self):
        self.is_closed = True


def get_env(env, seed):
    return env


def make_zero_actions(observations, states):
    return [np.zeros(1)] * len(observations)


def test_episodes_are_yielded_as_they_end_and_envs_are_reused():
    rollouts = list(roll_out(CountdownEnv, [5, 1, 2], get_env, make_zero_actions, batch_size=2))
    assert [rollout.seed for rollout in rollouts] == [1, 2, 5]
    assert [rollout.steps for rollout in rollouts] == [1, 2, 5]
    assert all(rollout.success for rollout in rollouts)
    assert all(rollout.observation[TASK] == "count down" for rollout in rollouts)
    envs = {rollout.state for rollout in rollouts}
    assert len(envs) == 2
    assert all(env.is_closed for env in envs)


def test_next_seed_is_not_consumed_before_the_episode_is_yielded():
    seeds = iter([1, 2, 3])
    rollouts = roll_out(CountdownEnv, seeds, get_env, make_zero_actions)
    assert next(rollouts).seed == 1
    assert list(seeds) == [2, 3]


def test_envs_are_closed_when_the_actor_raises():
    env = CountdownEnv()

    def raise_error(observations, states):
        raise RuntimeError("actor failed")

    with pytest.raises(RuntimeError, match="actor failed"):
        list(roll_out(lambda: env, [1], get_env, raise_error))
    assert env.is_closed
