"""The fixed schedules, and their comparison with a meta-policy."""

from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.meta_comparison import Comparison, list_fixed_schedules
from support.evaluation_stubs import make_episode_result


def make_evaluation(backbone_calls, success):
    return Evaluation([make_episode_result(backbone_calls=backbone_calls, success=success)])


def test_replanning_interval_is_at_least_the_action_horizon():
    expected = [("once", 1), ("once", 2), ("every:1", 1), ("every:2", 1), ("every:2", 2)]
    assert list_fixed_schedules(2) == expected
    assert len(list_fixed_schedules(8)) == 14


def test_frontier_is_interpolated_at_the_meta_policys_pass_count():
    fixed = {
        ("once", 8): make_evaluation(backbone_calls=2, success=False),
        ("once", 1): make_evaluation(backbone_calls=10, success=True),
    }
    comparison = Comparison(make_evaluation(backbone_calls=4, success=True), fixed)
    result = comparison.to_json()
    assert result["frontier"] == 0.25
    assert [(row["replan"], row["execute"]) for row in result["fixed"]] == list(fixed)
    assert list(comparison.format_summary())[:3] == ["meta", "once, execute 8", "once, execute 1"]
