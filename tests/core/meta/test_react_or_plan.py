"""The system that either reacts or plans."""

from functools import partial
from math import ceil, inf, nan

import pytest

from gpl.errors import ConfigError, NumericalError
from gpl.meta.mdp import Option, play
from gpl_tasks.when_to_plan.world import STEP_LIMIT
from support.meta_systems import PLAN, REACT, make_constant_policy, make_world, make_world_system

make_maze = partial(make_world, "maze")


def test_plan_costs_alpha_times_its_horizon_and_runs_open_loop():
    with make_world_system(make_maze, horizons=(8, 3), alpha=0.25) as system:
        assert system.options == [Option("react", 0), Option("plan-3", 0.75), Option("plan-8", 2)]
        results = list(play(system, make_constant_policy(2), range(8), at_once=3))
    for result in results:
        plan_count = len(result.history.taken)
        step_count = result.episode.steps
        assert plan_count == ceil(step_count / 8)
        assert result.total == -step_count - 2 * plan_count
        assert result.episode.reactive_steps == 0


def test_empty_plan_takes_one_step_at_the_full_cost():
    with make_world_system(make_maze, plan=lambda *_: []) as system:
        (result,) = play(system, make_constant_policy(PLAN), [0])
    option_cost = 0.5 * 5
    assert result.total == -STEP_LIMIT * (1 + option_cost)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"horizons": ()}, ConfigError, "horizon"),
        ({"horizons": (0, 4)}, ConfigError, "horizon"),
        ({"alpha": nan}, ConfigError, "alpha"),
        ({"react": lambda _: [(0, 1.0)]}, ConfigError, "each of 2"),
        ({"react": lambda _: [(0, nan)] * 2}, NumericalError, "uncertainty"),
        ({"distance": lambda *_: inf}, NumericalError, "distance"),
    ],
)
def test_invalid_argument_or_callback_result_raises(overrides, error_type, message):
    with pytest.raises(error_type, match=message), make_world_system(make_maze, **overrides) as system:
        list(play(system, make_constant_policy(REACT), range(2)))
