"""A* on a small graph. The tests of the envs compare it with breadth-first search."""

from math import inf

import pytest

from gpl.meta.search import a_star

# An action is the name of the next state. The heuristic favors the branch that does not reach the goal.
EDGES = {"start": ["trap", "a"], "trap": [], "a": ["b"], "b": ["goal"], "goal": []}
DISTANCES = {"start": 2, "trap": 1, "a": 2, "b": 1, "goal": 0}


def list_successors(state):
    return [(next_state, next_state) for next_state in EDGES[state]]


@pytest.mark.parametrize(
    ("start", "horizon", "expected"),
    [
        pytest.param("start", 9, ["a", "b", "goal"], id="goal within the horizon"),
        pytest.param("start", 2, ["a", "b"], id="goal beyond the horizon"),
        pytest.param("start", 1, ["trap"], id="dead end beyond the horizon"),
        pytest.param("trap", 9, [], id="no path"),
        pytest.param("goal", 9, [], id="at the goal"),
    ],
)
def test_plan_is_the_best_path_within_the_horizon(start, horizon, expected):
    assert a_star(start, list_successors, DISTANCES.get, horizon) == expected


def test_state_with_infinite_distance_is_pruned():
    distances = DISTANCES | {"trap": inf}
    assert a_star("start", list_successors, distances.get, horizon=1) == ["a"]
