"""`Episode`: fixed plans, previews and outcomes."""

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.errors import RequestError, UsageError
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.replanning.options import KEEP, REPLAN_OPTIONS, SWITCH, ReplanOption

LEFT_PLAN = np.array([-0.08, 0.01], np.float32)
RIGHT_PLAN = np.array([0.08, -0.01], np.float32)


@pytest.fixture(scope="module")
def loaded_agent(run):
    return gpl.load(run)


@pytest.fixture
def agent(loaded_agent):
    """A variant, which is cheaper than a load. These tests modify no weights."""
    return loaded_agent.variant()


@pytest.mark.parametrize(("mode", "other_mode"), [("left", "right"), ("right", "left")])
def test_true_plan_is_executed_in_closed_loop(agent, make_env, mode, other_mode):
    def set_true_plan(env, episode):
        if episode.steps == 0:
            episode.set_plan(env.unwrapped.plan(mode))

    agent.steer(other_mode)
    results = evaluate_agent(agent, make_env, 12, operator=set_true_plan).episodes
    assert {result.planned_mode for result in results} == {mode}
    executed_modes = [result.executed_mode for result in results if result.success and result.followed]
    assert executed_modes.count(mode) >= 10


def test_fixed_plan_applies_from_the_next_action(agent, make_observation):
    episode = agent.variant("left", execute=4).episode(0)
    episode.act(make_observation())
    episode.set_plan(RIGHT_PLAN.tolist())
    episode.act(make_observation())
    np.testing.assert_array_equal(episode.plan, RIGHT_PLAN)
    assert episode.mode == "right"
    assert episode.backbone_calls == 2

    episode.set_plan(LEFT_PLAN)
    episode.act(make_observation())
    np.testing.assert_array_equal(episode.plan, LEFT_PLAN)
    assert episode.mode == "left"


def test_fixed_plan_gives_the_actions_of_the_same_sampled_plan(agent, make_observation):
    sampled_episode = agent.episode(0)
    expected = sampled_episode.act(make_observation())
    episode = agent.episode(0)
    episode.set_plan(sampled_episode.plan)
    np.testing.assert_array_equal(episode.act(make_observation()), expected)


def test_explicit_mode_overrides_the_nearest_mode(agent, make_observation):
    episode = agent.episode(0)
    episode.set_plan(LEFT_PLAN, mode="Right")
    assert episode.preview(make_observation()) == "right"


def test_fixed_plan_is_copied(agent, make_observation):
    plan = LEFT_PLAN.copy()
    episode = agent.episode(0)
    episode.set_plan(plan)
    plan[:] = 0
    episode.act(make_observation())
    np.testing.assert_array_equal(episode.plan, LEFT_PLAN)


def test_interval_refresh_and_agent_request_keep_a_fixed_plan(agent, make_observation):
    agent = agent.variant(replan="every:1", execute=2)
    episode = agent.episode(0)
    episode.set_plan(LEFT_PLAN)
    for _ in range(4):
        episode.act(make_observation())
        np.testing.assert_array_equal(episode.plan, LEFT_PLAN)
        episode.refresh()
        agent.steer("right")
    assert episode.backbone_calls == 2


def test_meta_policy_selects_only_the_horizon_of_a_fixed_plan(agent, make_observation):
    option_index = REPLAN_OPTIONS.index(ReplanOption(SWITCH, "half"))
    agent.engine.meta_policy = lambda *_: option_index
    episode = agent.episode(0)
    episode.set_plan(LEFT_PLAN)
    for _ in range(9):
        episode.act(make_observation())
    np.testing.assert_array_equal(episode.plan, LEFT_PLAN)
    assert [(decision.kind, decision.execute) for decision in episode.decisions] == [(KEEP, 4)] * 3


@pytest.mark.parametrize(
    ("release", "expected_mode"),
    [
        pytest.param(lambda episode: episode.set_plan(None), "left", id="set_plan(None)"),
        pytest.param(lambda episode: episode.steer(None), "left", id="steer(None)"),
        pytest.param(lambda episode: episode.steer("right"), "right", id="steer(right)"),
    ],
)
def test_released_plan_is_resampled_at_the_next_action(agent, make_observation, release, expected_mode):
    episode = agent.episode(0)
    episode.set_plan(LEFT_PLAN)
    episode.act(make_observation())
    release(episode)
    episode.act(make_observation())
    assert episode.mode == expected_mode
    assert not np.array_equal(episode.plan, LEFT_PLAN)


def test_fixed_and_sampled_plans_share_a_batch_and_are_recorded(agent, make_observation, tmp_path):
    fixed_episode = agent.episode(0)
    fixed_episode.set_plan(RIGHT_PLAN)
    sampled_episode = agent.episode(1)
    agent.steer("left")
    with agent.adapting(tmp_path / "outcomes.db") as store:
        agent.act([make_observation()] * 2, [sampled_episode, fixed_episode])
        fixed_episode.report(True)
        rows = store.query_plans()
    assert [(row["mode"], row["score"]) for row in rows] == [("left", None), ("right", 1)]


@pytest.mark.parametrize(
    ("plan", "mode", "expected_message"),
    [
        ([0.1], None, r"shape \(2,\), not \(1,\)"),
        ([[0.1, 0]], None, r"not \(1, 2\)"),
        ([0, np.nan], None, r"plan\[1\] is nan"),
        ([1e300, 0], None, r"plan\[0\] is inf"),
        ("left", None, "array of 2 numbers"),
        ([0, 0], "lfet", "Choose from: left, right"),
        (None, "left", "needs a plan"),
    ],
)
def test_set_plan_rejects_invalid_arguments(agent, plan, mode, expected_message):
    episode = agent.episode(0)
    with pytest.raises(RequestError, match=expected_message):
        episode.set_plan(plan, mode)
    assert episode.state.fixed_plan is None


def test_fixed_plan_is_restricted_to_the_modes_of_the_task(agent, make_observation, monkeypatch):
    monkeypatch.setattr(agent.fitted.planner, "get_task_modes", lambda task: [agent.modes.index("right")])
    episode = agent.episode(0)
    episode.set_plan(LEFT_PLAN, mode="left")
    with pytest.raises(RequestError, match="'left' is not a mode of the task"):
        episode.act(make_observation())
    episode.set_plan(LEFT_PLAN)
    assert episode.preview(make_observation()) == "right"


def test_stock_base_rejects_set_plan():
    with pytest.raises(UsageError, match="gpl fit"):
        gpl.load("pi0-nano").episode().set_plan(LEFT_PLAN)


def test_preview_selects_the_plan_that_act_executes(agent, make_observation):
    episode = agent.episode(0)
    mode = episode.preview(make_observation())
    plan = episode.plan
    assert episode.steps == 0
    episode.act(make_observation())
    assert episode.mode == mode
    assert episode.plan is plan


def test_report_errors_distinguish_a_missing_store_from_a_missing_plan(agent, tmp_path):
    episode = agent.episode(0)
    with pytest.raises(UsageError, match="no outcome store is open"):
        episode.report(True)
    with agent.adapting(tmp_path / "outcomes.db"), pytest.raises(UsageError, match="plan_id is None"):
        episode.report(True)
