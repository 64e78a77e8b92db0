"""Two sweeps over the mixture of `two-cubes` demos: their ambiguity, and how much the scene predicts the mode.

In the first, a fraction of the demos take the left cube. In the second, a fraction follow a habit: the cube on the
side where the gripper starts. Each fit has 120 demos and about a third of the default steps.
"""

from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import lerobot_policy_gpl as library
from common.cache import Episodes, load_or_compute
from common.runs import (
    TRAINING_SEEDS,
    collect_over_seeds,
    fit_other_heads,
    load_or_fit,
    record_dataset,
    run_each_mode,
    run_test_episodes,
    tag_episodes,
)
from common.tables import (
    Estimate,
    compute_follow_rate,
    compute_steering_effect,
    compute_success_difference,
    compute_success_rate,
    group_episodes,
    publish_plot,
    publish_section,
)
from gpl.inference.agent import Agent
from gpl.report.markdown import format_markdown_table

TASK = "two-cubes"
DEMO_COUNT = 120
SCENE_COUNT = 34
MAJORITY_FRACTIONS = (1, 0.85, 0.5)
SHORT_FIT_CONFIG = {"head": {"steps": 700}, "executor": {"steps": 250, "priming_steps": 500}}


def select_demos(rule: str, fraction: float, seed: int) -> dict[str, Any]:
    """Return a fit config whose demos follow the rule, `left` or `habit`, in this fraction of the episodes."""
    demos = library.examples(record_dataset(TASK)).values()
    starts_on_left = np.array([demo.states[0, 0] < 0 for demo in demos])
    takes_left = np.arange(len(starts_on_left)) % 2 == 0  # The modes are recorded in turn.
    follows_rule = takes_left if rule == "left" else takes_left == starts_on_left
    rng = np.random.default_rng(seed)
    majority_count = round(fraction * DEMO_COUNT)
    majority = rng.choice(np.flatnonzero(follows_rule), majority_count, replace=False)
    minority = rng.choice(np.flatnonzero(~follows_rule), DEMO_COUNT - majority_count, replace=False)
    return {"episodes": sorted([*majority.tolist(), *minority.tolist()]), "seed": seed}


def fit_two_heads(rule: str, fraction: float, seed: int, other_kind: str) -> dict[str, Agent]:
    dataset = record_dataset(TASK)
    config = select_demos(rule, fraction, seed) | SHORT_FIT_CONFIG
    agent = load_or_fit("pi0-nano", dataset, f"{rule} {fraction} {seed}", config=config)
    other_agents, _ = fit_other_heads(agent, dataset, [other_kind])
    return {"mode-first": agent} | other_agents


def evaluate_ambiguity(fraction: float, seed: int) -> Episodes:
    agents = fit_two_heads("left", fraction, seed, "regression")
    agents["no plan"] = agents["mode-first"].variant(guidance=0)
    episodes = []
    for head, agent in agents.items():
        episodes += tag_episodes(run_test_episodes(agent, TASK, SCENE_COUNT, seed), head=head)
    return episodes


def evaluate_habit(fraction: float, seed: int) -> Episodes:
    episodes = []
    for head, agent in fit_two_heads("habit", fraction, seed, "plain").items():
        episodes += tag_episodes(run_each_mode(agent, TASK, SCENE_COUNT, seed), head=head)
    return episodes


def measure_redundancy(fraction: float, seed: int) -> float | None:
    config = select_demos("habit", fraction, seed)
    return library.inspect(record_dataset(TASK), base="pi0-nano", config=config).redundancy


def publish_ambiguity() -> None:
    rows = []
    for fraction in MAJORITY_FRACTIONS:
        groups = group_episodes(collect_over_seeds(evaluate_ambiguity, fraction), "head")
        episodes = groups["mode-first"]
        ambiguity = 1 - abs(2 * fraction - 1)
        differences = [compute_success_difference(episodes, groups[head]) for head in ("regression", "no plan")]
        rows.append([f"{ambiguity:.1f}", compute_success_rate(episodes), *differences])
    header = ["Ambiguity", "Success", "Gain over a regression head", "Gain over no plan"]
    publish_section("ambiguity", format_markdown_table(header, rows))


def publish_redundancy() -> None:
    redundancies = []
    rows: list[list[Any]] = []
    effects: dict[str, list[float]] = {"mode-first": [], "plain": []}
    curves: dict[str, dict[float, Estimate]] = {f"{head} head": {} for head in effects}
    for fraction in MAJORITY_FRACTIONS:
        redundancy = fmean(load_or_compute(measure_redundancy, fraction, seed) for seed in TRAINING_SEEDS)
        redundancies.append(redundancy)
        row: list[Any] = [f"{fraction:.0%}", f"{redundancy:.2f}"]
        for head, episodes in group_episodes(collect_over_seeds(evaluate_habit, fraction), "head").items():
            effect = compute_steering_effect(episodes)
            row.append(effect)
            effects[head].append(effect.value)
            curves[f"{head} head"][redundancy] = compute_follow_rate(episodes)
        rows.append(row)
    correlations = [spearmanr(redundancies, head_effects).statistic for head_effects in effects.values()]
    rows.append(["Spearman ρ", "", *(f"{correlation:+.2f}" for correlation in correlations)])
    header = ["Demos that follow the habit", "Redundancy", *(f"Steering effect, {head} head" for head in effects)]
    plot = publish_plot("redundancy", "Redundancy", "Followed and succeeded", curves)
    publish_section("redundancy", plot, format_markdown_table(header, rows))


if __name__ == "__main__":
    publish_ambiguity()
    publish_redundancy()
