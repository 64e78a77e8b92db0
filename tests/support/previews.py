"""Episodes whose outcome is judged from the selected plan, so that no action is executed."""

import numpy as np

from gpl.rollout import add_task_text

PLAN_SHIFT = np.array([0.0, 0.04])
PLAN_TOLERANCE = 0.022


def is_near_shifted_cube(task, episode):
    """Judge a plan of `two-cubes` as if each cube were `PLAN_SHIFT` from where the policy sees it."""
    return bool(np.linalg.norm(episode.plan - task.plan(episode.mode) - PLAN_SHIFT) < PLAN_TOLERANCE)


def preview_episodes(agent, env, seeds, judge):
    """Select a plan in each seed's scene and report `judge(task, episode)`. Return the episodes and their outcomes."""
    episodes = []
    outcomes = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        episode = agent.episode(seed)
        episode.preview(add_task_text(env, observation))
        outcomes.append(judge(env.unwrapped, episode))
        episode.report(outcomes[-1])
        episodes.append(episode)
    return episodes, outcomes
