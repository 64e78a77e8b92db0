"""The target disappears from the camera in mid-episode: keep the plan, resample it, or use none."""

from typing import Any

import lerobot_policy_gpl as library
from common.cache import Episodes
from common.runs import collect_over_seeds, load_default_run, run_test_episodes, tag_episodes
from common.tables import (
    Estimate,
    compute_success_difference,
    compute_success_rate,
    format_columns,
    group_episodes,
    publish_plot,
    publish_section,
)

TASKS = ("two-cubes", "grasp-angle")
BASE = "pi0-nano"
SCENE_COUNTS = {1: 17, 2: 50, 4: 17, None: 17}  # by the step after which the target is hidden
KEEP_PLAN = "Keep the plan"
STOCK_BASE = "Stock base"


def evaluate_conditions(task: str, occlusion_step: int | None, seed: int) -> Episodes:
    shared_agent = load_default_run("shared", seed)
    agents = {
        KEEP_PLAN: shared_agent,
        "Resample the plan": shared_agent.variant(replan="every:2"),
        "No plan": shared_agent.variant(guidance=0),
        STOCK_BASE: library.load(BASE),
        "Keep the plan, fitted with no occlusion": load_default_run(task, seed),
    }
    env_options: dict[str, Any] = {} if occlusion_step is None else {"shift": "hidden", "when": occlusion_step}
    episodes = []
    for condition, agent in agents.items():
        if occlusion_step == 1:  # The policy must take an observation at that step.
            agent = agent.variant(execute=1)
        results = run_test_episodes(agent, task, SCENE_COUNTS[occlusion_step], seed, **env_options)
        episodes += tag_episodes(results, condition=condition)
    return episodes


def main() -> None:
    columns = {}
    curves: dict[str, dict[str, Estimate]] = {}
    for occlusion_step in SCENE_COUNTS:
        label = str(occlusion_step or "never")
        episodes = []
        for task in TASKS:
            episodes += collect_over_seeds(evaluate_conditions, task, occlusion_step)
        groups = group_episodes(episodes, "condition")
        rates = {condition: compute_success_rate(groups[condition]) for condition in groups}
        for condition, rate in rates.items():
            curves.setdefault(condition, {})[label] = rate
        difference = compute_success_difference(groups[KEEP_PLAN], groups[STOCK_BASE])
        columns[label] = rates | {"**Keeping the plan minus stock**": difference}
    plot = publish_plot("occlusion", "Steps before the target is hidden", "Success", curves)
    publish_section("occlusion", plot, format_columns("Hidden after step", columns))


if __name__ == "__main__":
    main()
