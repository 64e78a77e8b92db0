"""Each mode of each task on request, through the shared run and the maze's, and success without a request."""

import lerobot_policy_gpl as library
from common.cache import Episodes
from common.runs import BASES, SHARED_TASKS, collect_over_seeds, load_run_for_task, run_each_mode, run_test_episodes
from common.tables import (
    Estimate,
    compute_follow_rate,
    compute_success_difference,
    compute_success_rate,
    format_columns,
    group_episodes,
    publish_section,
)

TASKS = (*SHARED_TASKS, "maze")
EPISODES_PER_MODE = 100
PAIRED_SCENE_COUNT = 67  # of each task, for each training seed


def evaluate_requests(base: str, task: str, seed: int) -> Episodes:
    return run_each_mode(load_run_for_task(task, seed, base), task, EPISODES_PER_MODE, seed)


def evaluate_unsteered(base: str, task: str, is_stock: bool, seed: int) -> Episodes:
    agent = library.load(base) if is_stock else load_run_for_task(task, seed, base)
    return run_test_episodes(agent, task, PAIRED_SCENE_COUNT, seed)


def build_column(base: str) -> dict[str, Estimate]:
    column = {}
    steered, unsteered, stock = [], [], []
    for task in TASKS:
        task_episodes = collect_over_seeds(evaluate_requests, base, task)
        for mode, mode_episodes in group_episodes(task_episodes, "requested_mode").items():
            column[f"`{task}`, `{mode}`"] = compute_follow_rate(mode_episodes)
        steered += task_episodes
        unsteered += collect_over_seeds(evaluate_unsteered, base, task, False)
        stock += collect_over_seeds(evaluate_unsteered, base, task, True)
    column["**All requests**"] = compute_follow_rate(steered)
    column["Unsteered: success"] = compute_success_rate(unsteered)
    column["Stock base: success"] = compute_success_rate(stock)
    column[f"Difference on the {len(stock):,} paired scenes"] = compute_success_difference(unsteered, stock)
    return column


if __name__ == "__main__":
    publish_section("following", format_columns("Request", {f"`{base}`": build_column(base) for base in BASES}))
