"""Closed-loop evaluation, with a stub agent and env."""

from functools import partial
from types import SimpleNamespace

import pytest

from gpl.evaluation.closed_loop import Evaluation, IncompleteEvaluationError, evaluate_agent
from support.evaluation_stubs import STEP_COUNT, StubAgent, StubEnv, make_episode_result

MODE_REQUEST = SimpleNamespace(has_penalties=False)
COST_REQUEST = SimpleNamespace(has_penalties=True)


def test_results_have_consecutive_seeds_and_the_first_have_videos():
    evaluation = evaluate_agent(StubAgent(), StubEnv, 5, seed=10, batch_size=2, video_count=2)
    assert [episode.seed for episode in evaluation.episodes] == [10, 11, 12, 13, 14]
    assert evaluation.success.value == 3 / 5
    frame_counts = {seed: len(frames) for seed, frames in evaluation.videos.items()}
    assert frame_counts == {10: STEP_COUNT + 1, 11: STEP_COUNT + 1}


@pytest.mark.parametrize(
    ("episode_fields", "expected"),
    [
        pytest.param({"mode": "left"}, True, id="planned mode executed"),
        pytest.param({"mode": "right"}, False, id="other mode executed"),
        pytest.param({"mode": "mode-3"}, None, id="mode unknown to the task"),
        pytest.param({"mode": None}, True, id="stock base"),
        pytest.param({"meets_request": False}, False, id="request not met"),
        pytest.param({"mode": "right", "request": MODE_REQUEST, "allowed_modes": ["left"]}, True, id="mode request"),
        pytest.param({"mode": "right", "request": COST_REQUEST, "allowed_modes": ["left"]}, False, id="cost request"),
    ],
)
def test_followed_compares_the_executed_mode_with_the_expected_modes(episode_fields, expected):
    evaluation = evaluate_agent(StubAgent(**episode_fields), StubEnv, 1)
    assert evaluation.episodes[0].followed is expected


def test_score_function_replaces_the_success_as_the_outcome():
    evaluation = evaluate_agent(StubAgent(), StubEnv, 2, score=lambda info: 5 * info["is_success"] - 1)
    assert [episode.outcome for episode in evaluation.episodes] == [4, -1]


def test_connection_error_carries_the_finished_episodes():
    make_env = partial(StubEnv, failing_seed=2)
    with pytest.raises(IncompleteEvaluationError) as error_info:
        evaluate_agent(StubAgent(), make_env, 4, batch_size=1)
    assert [episode.seed for episode in error_info.value.episodes] == [0, 1]


def test_one_unjudged_episode_makes_the_followed_metrics_none():
    evaluation = Evaluation([make_episode_result(0), make_episode_result(1, followed=None)])
    assert evaluation.followed is None
    assert evaluation.to_json()["followed_and_succeeded"] is None
    assert "unknown" in evaluation.format_summary()["Followed and succeeded"]
