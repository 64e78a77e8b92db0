"""The thresholds of the offline check."""

import math
from dataclasses import replace

import pytest

from gpl.evaluation.offline_result import ActionError, OfflineCheck, PlanError

PLAN_ERROR = PlanError(
    episode_count=10,
    contact=["x", "y"],
    spread=1.0,
    median=0.1,
    mean=0.2,
    blind_median=0.8,
    blind_mean=0.9,
    dimensions=[],
)
PASSING_CHECK = OfflineCheck(
    plan_format="a column",
    training_episode_count=50,
    unlike_episode_count=0,
    keypoint_cameras=["front"],
    blank_cameras=[],
    plan_error=PLAN_ERROR,
    mode_coverage=1.0,
    action_error=ActionError(episode_count=5, relative=0.5, dimensions=[]),
    request_following={"left": 1.0},
    scenes=[],
)


def test_passing_check_has_no_problems():
    assert PASSING_CHECK.to_json()["problems"] == []
    assert PASSING_CHECK.format_text().endswith("found no problem.")


@pytest.mark.parametrize(
    ("overrides", "expected_fragment"),
    [
        ({"blank_cameras": ["wrist"]}, "--rename wrist="),
        ({"training_episode_count": 4}, "4 demos"),
        ({"unlike_episode_count": 11}, "11 episodes match no mode"),
        ({"plan_error": replace(PLAN_ERROR, median=0.4)}, "40% of the demos'"),
        ({"mode_coverage": 0.7}, "only 70% of the scenes"),
        ({"action_error": None}, "not checked"),
        ({"action_error": ActionError(5, 0.95, [])}, "action error is 95%"),
        ({"action_error": ActionError(5, math.nan, [])}, "action error is nan"),
        ({"request_following": {"left": 1.0, "right": 0.25}}, "request for right"),
    ],
)
def test_each_failed_criterion_gives_one_problem(overrides, expected_fragment):
    check = replace(PASSING_CHECK, **overrides)
    (problem,) = check.problems
    assert expected_fragment in problem
    assert check.format_text().endswith(f"Problem: {problem}")
