"""Backbone passes in an episode, on nano: the shared run under the meta-policy, and its stock base at each horizon."""

from typing import Any

import lerobot_policy_gpl as library
from common.cache import Episodes
from common.runs import SHARED_TASKS, collect_over_seeds, load_default_run, run_test_episodes
from common.tables import compute_mean_passes, compute_success_difference, compute_success_rate

ACTION_HORIZONS = (8, 6, 4, 3, 2, 1)  # from the cheapest
SCENE_COUNT = 32  # of each task, for each fit


def evaluate_schedule(base: str, shift: str | None, action_horizon: int | None, seed: int) -> Episodes:
    """Evaluate the stock base at `action_horizon`, or with None the shared run under the meta-policy."""
    if action_horizon is None:
        agent = load_default_run("shared", seed, base).variant(replan="meta")
    else:
        agent = library.load(base).variant(execute=action_horizon)
    episodes = []
    for task in SHARED_TASKS:
        episodes += run_test_episodes(agent, task, SCENE_COUNT, seed, shift=shift)
    return episodes


def compare_at_equal_success(base: str, shift: str | None) -> dict[str, Any]:
    """Compare with stock's cheapest horizon that is not significantly worse than GPL, or else its most successful."""
    gpl_episodes = collect_over_seeds(evaluate_schedule, base, shift, None)
    stock = {horizon: collect_over_seeds(evaluate_schedule, base, shift, horizon) for horizon in ACTION_HORIZONS}
    equal_horizons = [horizon for horizon in stock if compute_success_difference(gpl_episodes, stock[horizon]).low <= 0]
    if equal_horizons:
        best_horizon = equal_horizons[0]
    else:
        best_horizon = max(stock, key=lambda horizon: compute_success_rate(stock[horizon]).value)
    policies = {"gpl": gpl_episodes, "stock": stock[best_horizon]}
    return {
        "execute": best_horizon,
        "passes": {name: compute_mean_passes(episodes) for name, episodes in policies.items()},
        "success": {name: compute_success_rate(episodes) for name, episodes in policies.items()},
    }
