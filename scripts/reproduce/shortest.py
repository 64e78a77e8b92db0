"""Every order of the buttons succeeds, and some are shorter. The outcome is minus the gripper's path length.

The baseline gives the same critic the stock base's own samples of its first chunk, in place of plans.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, Episodes, load_or_compute
from common.runs import TASK_MODES, TRAINING_SEEDS, load_default_run, run_episodes
from common.tables import compute_success_rate, estimate_mean, get_column, publish_section
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.outcomes.critic import CandidatePlans, compute_critic_posterior
from gpl.outcomes.store import OutcomeStore
from gpl.report.markdown import format_markdown_table
from gpl.rollout import add_task_text
from recovery import DEPLOYMENT_COUNT, make_shuffled_score

TASK = "ordering"
ROUND_COUNT = 3
ROUND_SIZE = 80  # concurrent episodes
TEST_EPISODE_COUNT = 30
FIRST_TRAINING_SEED = FIRST_TEST_SEED + 1000
FAILURE_PATH_LENGTH = 0.6  # meters
CHUNK_SAMPLE_COUNT = 16
COMMITTED_ACTION_COUNT = 4  # of the selected sample


def compute_score(info: dict[str, Any]) -> float:
    return -info["path_length"] if info["is_success"] else -FAILURE_PATH_LENGTH


def load_agent(deployment: int) -> Agent:
    return load_default_run(TASK, TRAINING_SEEDS[deployment % len(TRAINING_SEEDS)])


def run_test(agent: Agent, deployment: int, **options: Any) -> Episodes:
    """All episodes start at once, so none learns from another."""
    first_seed = FIRST_TEST_SEED + TEST_EPISODE_COUNT * deployment
    return run_episodes(
        agent, TASK, {}, TEST_EPISODE_COUNT, first_seed, batch_size=TEST_EPISODE_COUNT, score=compute_score, **options
    )


def run_round(agent: Agent, deployment: int, round_index: int, **options: Any) -> Episodes:
    first_seed = FIRST_TRAINING_SEED + ROUND_SIZE * (ROUND_COUNT * deployment + round_index)
    return run_episodes(agent, TASK, {}, ROUND_SIZE, first_seed, batch_size=ROUND_SIZE, **options)


def evaluate_request(mode: str | None, deployment: int) -> Episodes:
    return run_test(load_agent(deployment).variant(mode), deployment)


def evaluate_adaptation(is_shuffled: bool, deployment: int) -> Episodes:
    agent = load_agent(deployment).variant()
    score: Callable[[dict[str, Any]], float] = compute_score
    if is_shuffled:
        score = make_shuffled_score(load_or_compute(evaluate_request, None, deployment), deployment)
    with agent.adapting(":memory:"):
        for round_index in range(ROUND_COUNT):
            run_round(agent, deployment, round_index, score=score)
        return run_test(agent, deployment)


def evaluate_reranking(deployment: int) -> Episodes:
    stock_agent = library.load("pi0-nano")
    feature_extractor = load_agent(deployment).fitted.planner.summary
    rng = np.random.default_rng(deployment)
    plan_ids: dict[int, str] = {}  # by the scene's seed

    def enqueue_best_sample(env: gym.Env, episode: Episode) -> None:
        task: Any = env.unwrapped
        if task.steps > 0:
            return
        observation = add_task_text(env, task.observe())
        context = stock_agent.backbone.encode(stock_agent.interface.read_observations([observation])).context
        scene = feature_extractor.compress_features(context)[0].numpy()
        sample_episodes = [stock_agent.episode(int(seed)) for seed in rng.integers(2**31, size=CHUNK_SAMPLE_COUNT)]
        chunks = stock_agent.predict_chunks([observation] * CHUNK_SAMPLE_COUNT, sample_episodes)
        samples = chunks[:, :COMMITTED_ACTION_COUNT]
        candidates = CandidatePlans(np.full(len(samples), "sample"), samples.reshape(len(samples), -1), scene)
        posterior = compute_critic_posterior(store.get_history(TASK), candidates)
        best_index = 0 if posterior is None else int(posterior.mean.argmax())
        plan_ids[task.np_random_seed] = store.add_plan(TASK, "sample", candidates.plans[best_index].tolist(), scene)
        episode.replace_actions(samples[best_index])

    with OutcomeStore(":memory:", "stock") as store:
        for round_index in range(ROUND_COUNT):
            for result in run_round(
                stock_agent, deployment, round_index, score=compute_score, operator=enqueue_best_sample
            ):
                store.report(plan_ids[result["seed"]], result["outcome"])
        return run_test(stock_agent, deployment, operator=enqueue_best_sample)


def collect_deployments(function: Callable[..., Episodes], *arguments: Any) -> Episodes:
    episodes = []
    for deployment in range(DEPLOYMENT_COUNT):
        episodes += load_or_compute(function, *arguments, deployment)
    return episodes


def main() -> None:
    mode_scores = [get_column(collect_deployments(evaluate_request, mode), "outcome") for mode in TASK_MODES[TASK]]
    best_scores = np.max(mode_scores, axis=0)
    conditions = {
        "No outcomes": collect_deployments(evaluate_request, None),
        "**Three rounds**": collect_deployments(evaluate_adaptation, False),
        "Shuffled outcomes": collect_deployments(evaluate_adaptation, True),
        f"The stock base, re-ranking {CHUNK_SAMPLE_COUNT} samples": collect_deployments(evaluate_reranking),
    }
    rows = []
    for label, episodes in conditions.items():
        excess_lengths = np.array(get_column(episodes, "outcome")) / best_scores - 1
        excess = estimate_mean(excess_lengths.tolist(), get_column(episodes, "scene"))
        rows.append([label, excess, compute_success_rate(episodes)])
    publish_section(
        "shortest", format_markdown_table(["Condition", "Path length over the shortest order's", "Success"], rows)
    )


if __name__ == "__main__":
    main()
