"""One task at a time, with the default options of `record`, `fit` and `eval`."""

import lerobot_policy_gpl as library
from common.cache import Episodes
from common.runs import TASK_MODES, collect_over_seeds, load_default_run, run_each_mode, run_test_episodes
from common.tables import compute_follow_rate, compute_success_difference, group_episodes, publish_section
from gpl.report.markdown import format_markdown_table

BASE = "pi0-nano"
EPISODES_PER_MODE = 100
PAIRED_SCENE_COUNT = 67  # for each training seed


def evaluate_requests(task: str, seed: int) -> Episodes:
    return run_each_mode(load_default_run(task, seed, BASE), task, EPISODES_PER_MODE, seed)


def evaluate_unsteered(task: str, is_stock: bool, seed: int) -> Episodes:
    agent = library.load(BASE) if is_stock else load_default_run(task, seed, BASE)
    return run_test_episodes(agent, task, PAIRED_SCENE_COUNT, seed)


def main() -> None:
    rows = []
    for task in TASK_MODES:
        steered = collect_over_seeds(evaluate_requests, task)
        mode_rates = map(compute_follow_rate, group_episodes(steered, "requested_mode").values())
        worst_rate = min(mode_rates, key=lambda rate: rate.value)
        unsteered = collect_over_seeds(evaluate_unsteered, task, False)
        stock = collect_over_seeds(evaluate_unsteered, task, True)
        difference = compute_success_difference(unsteered, stock)
        rows.append([f"`{task}`", compute_follow_rate(steered), worst_rate, difference])
    publish_section(
        "defaults", format_markdown_table(["Task", "All requests", "Worst mode", "Unsteered minus stock"], rows)
    )


if __name__ == "__main__":
    main()
