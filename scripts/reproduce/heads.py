"""The plan heads on `grasp-angle`: whether their samples are valid, cover both grasps, and can be steered."""

import numpy as np

from common.cache import FIRST_TEST_SEED, Episodes
from common.runs import (
    BASES,
    TASK_MODES,
    collect_over_seeds,
    fit_other_heads,
    load_default_run,
    make_task_factory,
    record_dataset,
    run_each_mode,
    tag_episodes,
)
from common.tables import (
    compute_rate,
    compute_steering_effect,
    estimate_mean,
    get_column,
    group_episodes,
    publish_section,
)
from gpl.inference.agent import Agent
from gpl.report.markdown import format_markdown_table
from gpl.rollout import add_task_text

TASK = "grasp-angle"
LAYOUT_COUNT = 200
EPISODES_PER_MODE = 34
MAX_POSITION_ERROR = 0.015  # meters, by which open fingers clear the block on each side
MAX_YAW_ERROR = np.radians(15)
PAPER_RESULTS = {"plain": "14, 100, +31", "winner-take-all": "3, 0, 0", "regression": "100, 0, 0"}
HEADER = ["Head", "Invalid samples", "Both grasps covered", "Steering effect", "Paper: invalid, covered, effect"]


def check_samples(agent: Agent, seed: int) -> Episodes:
    """Return, for each layout, the fraction of the sampled plans that are invalid, and whether both grasps occur."""
    names = agent.fitted.planner.space.names
    grasp_indices = [names.index(name if name in names else f"event1.{name}") for name in ("x", "y", "yaw")]
    first_seed = FIRST_TEST_SEED + LAYOUT_COUNT * seed
    results = []
    with make_task_factory(TASK)() as env:
        for scene in range(first_seed, first_seed + LAYOUT_COUNT):
            observation, _ = env.reset(seed=scene)
            plans = agent.draw(add_task_text(env, observation), seed=scene).plans
            true_grasps = [env.get_wrapper_attr("plan")(mode) for mode in TASK_MODES[TASK]]
            errors = plans[:, None, grasp_indices] - true_grasps
            is_near = np.linalg.norm(errors[..., :2], axis=-1) <= MAX_POSITION_ERROR
            is_valid = is_near & (np.abs(errors[..., 2]) <= MAX_YAW_ERROR)  # [sample, mode]
            invalid_fraction = 1 - is_valid.any(axis=1).mean()
            results.append({"scene": scene, "invalid": invalid_fraction, "covered": bool(is_valid.any(axis=0).all())})
    return results


def evaluate_head(agent: Agent, head: str, seed: int) -> Episodes:
    samples = tag_episodes(check_samples(agent, seed), head=head, part="samples")
    rollouts = tag_episodes(run_each_mode(agent, TASK, EPISODES_PER_MODE, seed), head=head, part="rollouts")
    return samples + rollouts


def evaluate_shared_head(base: str, seed: int) -> Episodes:
    return evaluate_head(load_default_run("shared", seed, base), f"mode-first, in the shared run on `{base}`", seed)


def evaluate_each_head(seed: int) -> Episodes:
    agent = load_default_run(TASK, seed)
    other_agents, _ = fit_other_heads(agent, record_dataset(TASK), PAPER_RESULTS)
    results = evaluate_head(agent, "mode-first", seed)
    for head, other_agent in other_agents.items():
        results += evaluate_head(other_agent, head, seed)
    return results


def main() -> None:
    results = []
    for base in BASES:
        results += collect_over_seeds(evaluate_shared_head, base)
    results += collect_over_seeds(evaluate_each_head)
    rows = []
    for head, head_results in group_episodes(results, "head").items():
        parts = group_episodes(head_results, "part")
        samples = parts["samples"]
        invalid_rate = estimate_mean(get_column(samples, "invalid"), get_column(samples, "scene"), ".1f")
        coverage = compute_rate(samples, lambda layout: layout["covered"])
        effect = compute_steering_effect(parts["rollouts"])
        rows.append([head, invalid_rate, coverage, effect, PAPER_RESULTS.get(head, "")])
    publish_section("heads", format_markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
