"""The reactive policy that is cloned from a planner."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from gpl.errors import ConfigError
from gpl.meta import ppo
from gpl.meta.ensemble import Ensemble
from gpl.meta.mdp import play
from gpl.meta.react_or_plan import demonstrate
from gpl_tasks.when_to_plan.world import STEP_LIMIT, World
from support.meta_systems import REACT, make_constant_policy, make_world, make_world_system

DEMOS_PER_TASK = 30
SCALAR_SPACE = gym.spaces.Box(0, 9, (1,))


def train_ensemble(env_name, task_count, step_count):
    """Return an ensemble that is cloned from the planner on the first `task_count` tasks."""
    env = make_world(env_name, range(task_count))
    ensemble = Ensemble(env.observation_space, env.action_space)
    seeds = range(DEMOS_PER_TASK * task_count)
    demonstrate(env, World.plan, ensemble.remember, seeds, STEP_LIMIT)
    ensemble.learn(step_count)
    return ensemble


@pytest.mark.parametrize("env_name", ["box-push", "fetch"])
def test_uncertainty_is_higher_on_held_out_tasks(env_name):
    ensemble = train_ensemble(env_name, task_count=3, step_count=800)
    env = make_world(env_name, range(6))
    seeds = np.arange(60)
    observations = [env.reset(seed=int(seed))[0] for seed in seeds]
    uncertainties = np.array([uncertainty for _, uncertainty in ensemble(observations)])
    is_held_out = seeds % 6 >= 3
    assert uncertainties[is_held_out].mean() > 2 * uncertainties[~is_held_out].mean()


def test_example_with_the_longest_lookahead_is_learned():
    ensemble = Ensemble(SCALAR_SPACE, gym.spaces.Discrete(3))
    observation = np.zeros(1)
    ensemble([observation])  # `learn` must invalidate this cached prediction.
    ensemble.remember(observation, action=0, lookahead_steps=2)
    ensemble.remember(observation, action=1, lookahead_steps=9)
    ensemble.remember(observation, action=2, lookahead_steps=5)
    ensemble.learn(100)
    [(action, _)] = ensemble([observation])
    assert action == 1


def test_examples_and_cached_predictions_are_bounded(monkeypatch):
    monkeypatch.setattr("gpl.meta.ensemble.MAX_BUFFER_BYTES", 1000)
    ensemble = Ensemble(SCALAR_SPACE, gym.spaces.Discrete(3))
    for observation in np.arange(9.0)[:, None]:
        ensemble.remember(observation, action=0)
        ensemble([observation])
    assert len(ensemble.examples) == 4
    assert len(ensemble.prediction_cache) <= 5


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (gym.spaces.Discrete(3), gym.spaces.Discrete(3), "observation space"),
        (SCALAR_SPACE, gym.spaces.Discrete(3, start=1), "action space"),
        (SCALAR_SPACE, gym.spaces.Box(0, 1, (2, 2)), "action space"),
    ],
)
def test_unsupported_space_raises(observation_space, action_space, message):
    with pytest.raises(ConfigError, match=message):
        Ensemble(observation_space, action_space)


@pytest.mark.long
def test_joint_training_replaces_planning_with_reactive_steps():
    ensemble = train_ensemble("door-key", task_count=2, step_count=300)
    make_env = partial(make_world, "door-key")
    with make_world_system(make_env, react=ensemble, teach=ensemble.remember) as system:
        initial_results = play(system, make_constant_policy(REACT), range(40))
        assert np.mean([result.success for result in initial_results]) < 0.7

        policy = ppo.train(system, 20_000, unit=20, after_round=lambda: ensemble.learn(30))
        episodes = [result.episode for result in play(system, policy, range(40))]

    step_counts = [episode.steps for episode in episodes]
    reactive_step_count = sum(episode.reactive_steps for episode in episodes)
    assert reactive_step_count > 0.9 * sum(step_counts)
    assert max(step_counts) < STEP_LIMIT
