"""The measurements of the *When to Plan* study: a meta-policy and each fixed strategy, in one env at one seed."""

from collections.abc import Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import gymnasium as gym

from common.cache import FIRST_TEST_SEED
from gpl.meta import ppo
from gpl.meta.ensemble import Ensemble
from gpl.meta.mdp import OptionPolicy, play
from gpl.meta.react_or_plan import ReactOrPlan, demonstrate
from gpl_tasks.when_to_plan.world import STEP_LIMIT, World

TASK_COUNT = 20
TEST_EPISODE_COUNT = 300
DEMOS_PER_TASK = 100
CLONING_STEPS = 6000
CLONING_STEPS_PER_ROUND = 30  # in joint training
DECISION_COUNT = 150_000
RETURN_SCALE = 20
# `share` is the fraction of the tasks that the ensemble is cloned on, and `without` an input that is masked.
DEFAULT_CONDITIONS: dict[str, Any] = {"share": 0.5, "alpha": 0.5, "noise": 0.0, "without": None}

type Metrics = dict[str, float]


def measure_strategies(env_name: str, seed: int, key: str = "without", value: Any = None) -> dict[str, Any]:
    """Train a meta-policy with one condition changed, and return each strategy's metrics.

    They are under the key `trained`. With no condition changed, `unseen` has them with new tasks in place of those
    that are out of distribution.
    """
    conditions = DEFAULT_CONDITIONS | {key: value}
    task_ids = _get_task_ids(seed)
    ensemble = _load_frozen_ensemble(env_name, seed, conditions["share"])
    system = _make_system(env_name, task_ids, ensemble, conditions["noise"], alpha=conditions["alpha"])
    masked_inputs = [conditions["without"]] if conditions["without"] else []
    policy = ppo.train(system, DECISION_COUNT, seed=seed, without=masked_inputs, unit=RETURN_SCALE)
    results = {"trained": _compare_strategies(system, policy)}
    if value is None:
        cloned_count = round(conditions["share"] * TASK_COUNT)
        new_task_ids = [task_id + TASK_COUNT for task_id in task_ids[cloned_count:]]
        unseen_system = _make_system(env_name, [*task_ids[:cloned_count], *new_task_ids], ensemble)
        results["unseen"] = _compare_strategies(unseen_system, policy)
    return results


def measure_joint_training(env_name: str, seed: int) -> dict[str, Metrics]:
    """Train the ensemble on the planned steps after each round. It does not train on the test episodes."""
    task_ids = _get_task_ids(seed)
    ensemble = _clone_planner(env_name, seed, DEFAULT_CONDITIONS["share"])
    system = _make_system(env_name, task_ids, ensemble, teach=ensemble.remember)
    train_ensemble = partial(ensemble.learn, CLONING_STEPS_PER_ROUND)
    policy = ppo.train(system, 2 * DECISION_COUNT, seed=seed, unit=RETURN_SCALE, after_round=train_ensemble)
    return _compare_strategies(_make_system(env_name, task_ids, ensemble), policy)


def _get_task_ids(seed: int) -> range:
    """Each seed has tasks of its own, followed by as many that nothing trains on. Tuning used seed 100."""
    first_task_id = 2 * TASK_COUNT * seed
    return range(first_task_id, first_task_id + TASK_COUNT)


def _make_env(env_name: str, task_ids: Sequence[int], noise: float = 0) -> gym.Env:
    return gym.make(f"gpl-when-to-plan/{env_name}", tasks=task_ids, noise=noise).unwrapped


def _clone_planner(env_name: str, seed: int, task_fraction: float) -> Ensemble:
    task_ids = _get_task_ids(seed)[: round(task_fraction * TASK_COUNT)]
    env = _make_env(env_name, task_ids)
    ensemble = Ensemble(env.observation_space, env.action_space, seed)
    demo_seeds = range(DEMOS_PER_TASK * len(task_ids))
    demonstrate(env, World.plan, ensemble.remember, demo_seeds, STEP_LIMIT)
    ensemble.learn(CLONING_STEPS)
    return ensemble


_load_frozen_ensemble = cache(_clone_planner)


def _make_system(
    env_name: str, task_ids: Sequence[int], ensemble: Ensemble, noise: float = 0, **options: Any
) -> ReactOrPlan:
    make_env = partial(_make_env, env_name, task_ids, noise)
    return ReactOrPlan(make_env, ensemble, World.plan, World.distance, **options)


def _compare_strategies(system: ReactOrPlan, meta_policy: OptionPolicy) -> dict[str, Metrics]:
    policies = {"meta": meta_policy}
    for index, option in enumerate(system.options):
        policies[option.name] = _make_constant_policy(index)
    return {name: _evaluate_policy(system, policy) for name, policy in policies.items()}


def _make_constant_policy(option_index: int) -> OptionPolicy:
    return lambda history, rng: option_index


def _evaluate_policy(system: ReactOrPlan, policy: OptionPolicy) -> Metrics:
    """`reactive` is a fraction of the env's steps, and `long plans` a fraction of the decisions."""
    results = list(play(system, policy, range(FIRST_TEST_SEED, FIRST_TEST_SEED + TEST_EPISODE_COUNT)))
    step_counts = [result.episode.steps for result in results]
    reactive_step_count = sum(result.episode.reactive_steps for result in results)
    option_indices = [index for result in results for index in result.history.taken]
    longest_plan_index = len(system.options) - 1
    return {
        "return": fmean(result.total for result in results),
        "success": fmean(result.success for result in results),
        "steps": fmean(step_counts),
        "reactive": reactive_step_count / sum(step_counts),
        "long plans": fmean(index == longest_plan_index for index in option_indices),
    }
