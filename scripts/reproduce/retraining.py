"""Scoring frozen samples against retraining the planner, on the same outcomes of `two-cubes` under `left-unreliable`.

Every method has the paper's plain head. Continued BC trains it on the plans that succeeded, and AWR on all of them,
weighted by exp(advantage / 0.3).
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from common.cache import FIRST_TEST_SEED, Episodes
from common.runs import (
    collect_over_seeds,
    fit_other_heads,
    load_default_run,
    record_dataset,
    run_episodes,
    tag_episodes,
)
from common.tables import compute_success_rate, get_column, group_episodes, publish_section
from gpl.backbone import Context
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.models.heads import HeadInputs
from gpl.nn.loop import run_training
from gpl.outcomes.critic import KERNEL_SCALES
from gpl.report.markdown import format_markdown_table
from gpl.rollout import add_task_text

TASK = "two-cubes"
ENV_OPTIONS = {"shift": "left-unreliable"}
EPISODE_COUNT = 100  # to adapt on, and as many to test on
RETRAINING_STEPS = 500
RETRAINING_BATCH_SIZE = 64
LEARNING_RATE = 1e-3
AWR_TEMPERATURE = 0.3
PAPER_RESULTS = {
    "No adaptation": "51",
    "`table`": "84, at 0",
    "`critic`": "84, at 2.6e10",
    "`auto`": "",
    "Continued BC": "84, at 1.0e13",
    "AWR": "84, at 1.0e13",
}


def retrain_head(agent: Agent, raw_context: Context, plans: Tensor, sample_weights: Tensor) -> tuple[Agent, int]:
    """Return an agent whose head is trained further on weighted normalized plans, and the training's FLOPs."""
    planner = deepcopy(agent.fitted.planner)
    context = planner.summary.standardize_context(raw_context)
    weights = dict(planner.head.requires_grad_().named_parameters())

    def compute_losses(step: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = torch.multinomial(sample_weights, RETRAINING_BATCH_SIZE, replacement=True, generator=generator)
        inputs = HeadInputs(Context(context.tokens[rows], context.mask[rows]), plans[:0])
        noise = planner.head.sample_noise(len(rows), generator)
        # The plain head reads neither estimates nor modes, so those arguments are placeholders.
        return {"head": planner.head.compute_loss(inputs, plans[rows, None], rows[:, None], noise)}

    with FlopCounterMode(display=False) as counter:
        compute_losses(0, torch.Generator())["head"].backward()
    planner.zero_grad()
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE)
    run_training(compute_losses, weights, [optimizer], RETRAINING_STEPS, "Retraining")
    run = replace(agent.fitted, planner=planner.requires_grad_(False))
    return Agent(agent.backbone, agent.interface, run), RETRAINING_STEPS * counter.get_total_flops()


def estimate_critic_flops(feature_count: int) -> float:
    """Count the kernel's products and one Cholesky factorization for each strength, for every test episode."""
    kernel_flops = 2 * EPISODE_COUNT**2 * feature_count
    factorization_flops = len(KERNEL_SCALES) * EPISODE_COUNT**3 / 3
    return EPISODE_COUNT * (kernel_flops + factorization_flops)


def evaluate_methods(seed: int) -> Episodes:
    agents, _ = fit_other_heads(load_default_run(TASK, seed), record_dataset(TASK), ["plain"])
    agent = agents["plain"]
    planner = agent.fitted.planner
    first_seed = FIRST_TEST_SEED + 2 * EPISODE_COUNT * seed
    first_observations: dict[Episode, Any] = {}

    def record_first_observation(env: gym.Env, episode: Episode) -> None:
        if episode not in first_observations:
            first_observations[episode] = add_task_text(env, env.get_wrapper_attr("observe")())

    def evaluate_method(method: str, policy: Agent, flops: float) -> Episodes:
        test_seed = first_seed + EPISODE_COUNT
        results = run_episodes(policy, TASK, ENV_OPTIONS, EPISODE_COUNT, test_seed, batch_size=EPISODE_COUNT)
        return tag_episodes(results, method=method, flops=flops)

    options = {"batch_size": EPISODE_COUNT, "operator": record_first_observation}
    experience = run_episodes(agent, TASK, ENV_OPTIONS, EPISODE_COUNT, first_seed, **options)
    outcomes = torch.tensor(get_column(experience, "outcome"))
    batch = agent.interface.read_observations(list(first_observations.values()))
    context = agent.backbone.encode(batch).context
    plans = torch.tensor(np.array([episode.plan for episode in first_observations]))
    scenes = planner.summary.compress_features(context).numpy()

    episodes = evaluate_method("No adaptation", agent, 0)
    critic_flops = estimate_critic_flops(scenes.shape[1] + plans.shape[1])
    for scorer, flops in {"table": 0, "critic": critic_flops, "auto": critic_flops}.items():
        policy = agent.variant(scorer=scorer)
        with policy.adapting(":memory:") as store:
            for index, episode in enumerate(first_observations):
                plan_id = store.add_plan(episode.task, str(episode.mode), plans[index].tolist(), scenes[index])
                store.report(plan_id, outcomes[index].item())
            episodes += evaluate_method(f"`{scorer}`", policy, flops)

    normalized_plans = planner.space.normalize_plans(plans)
    advantages = outcomes - outcomes.mean()
    for method, sample_weights in {"Continued BC": outcomes, "AWR": (advantages / AWR_TEMPERATURE).exp()}.items():
        policy, flops = retrain_head(agent, context, normalized_plans, sample_weights)
        episodes += evaluate_method(method, policy, flops)
    return episodes


def main() -> None:
    rows = []
    for method, episodes in group_episodes(collect_over_seeds(evaluate_methods), "method").items():
        rows.append([method, compute_success_rate(episodes), f"{episodes[0]['flops']:.1e}", PAPER_RESULTS[method]])
    publish_section("retraining", format_markdown_table(["Method", "Success", "FLOPs", "Paper"], rows))


if __name__ == "__main__":
    main()
