"""Episodes of a task's scripted expert."""

from gpl.rollout import roll_out
from lerobot_policy_gpl.envs import make_env_factory


def run_expert(env, mode, seed):
    """Run one episode in `env`, and return its observations and its final `info`."""
    observation, _ = env.reset(seed=seed)
    observations = [observation]
    while True:
        action = env.unwrapped.expert(mode)
        observation, _, terminated, truncated, info = env.step(action)
        observations.append(observation)
        if terminated or truncated:
            return observations, info


def collect_expert_rollouts(task, mode, episode_count, shift=None):
    """Return the rollouts of the seeds from 0 to `episode_count` - 1."""

    def get_unwrapped_env(env, seed):
        return env.unwrapped

    def select_actions(observations, envs):
        return [env.expert(mode) for env in envs]

    make_env = make_env_factory(task, shift)
    return list(roll_out(make_env, range(episode_count), get_unwrapped_env, select_actions))
