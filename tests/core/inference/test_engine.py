"""A backbone pass changes the episodes and the outcome store completely, or not at all."""

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.errors import NumericalError, RequestError, StorageError
from gpl.inference.denoising import ChunkSampler
from gpl.task import STATE

UNSATISFIABLE_REQUEST = "near 5,5 within 0.01"


@pytest.fixture
def store(agent, tmp_path):
    with agent.adapting(tmp_path / "outcomes.db") as store:
        yield store


@pytest.mark.parametrize("method_name", ["act", "preview"])
def test_unsatisfied_request_leaves_no_row_and_no_plan(agent, store, make_observation, method_name):
    episode = agent.episode(0)
    episode.steer(UNSATISFIABLE_REQUEST)
    with pytest.raises(RequestError, match="No draw met"):
        getattr(episode, method_name)(make_observation())
    assert store.query_plans() == []
    assert episode.plan is None
    assert episode.plan_id is None
    assert episode.backbone_calls == 0


def test_unsatisfied_request_in_mid_episode_keeps_the_recorded_plan(agent, store, make_observation):
    episode = agent.episode(0)
    episode.act(make_observation())
    plan = episode.plan
    episode.steer(UNSATISFIABLE_REQUEST)
    with pytest.raises(RequestError, match="No draw met"):
        episode.act(make_observation())
    assert episode.plan is plan
    assert episode.steps == 1
    episode.report(False)
    (row,) = store.query_plans()
    assert row["score"] == 0


def test_non_strict_pass_records_an_unsatisfied_plan(agent, store, make_observation):
    agent.steer(UNSATISFIABLE_REQUEST)
    episode = agent.episode(0)
    agent.act([make_observation()], [episode], strict=False)
    assert not episode.meets_request
    assert [row["id"] for row in store.query_plans()] == [episode.plan_id]


@pytest.mark.parametrize("replan", ["once", "meta"])
def test_retried_batch_counts_once_and_gives_the_same_chunk(agent, store, make_observation, replan):
    agent = agent.variant(replan=replan)
    observation = make_observation()
    reference_episode = agent.episode(0, is_recorded=False)
    expected = agent.predict_chunks([observation], [reference_episode])

    episode = agent.episode(0)
    failing_episode = agent.episode(1)
    failing_episode.steer(UNSATISFIABLE_REQUEST)
    with pytest.raises(RequestError):
        agent.predict_chunks([observation] * 2, [episode, failing_episode])
    actual = agent.predict_chunks([observation], [episode])

    np.testing.assert_array_equal(actual, expected)
    assert episode.backbone_calls == 1
    assert episode.decisions == reference_episode.decisions
    assert episode.trail.taken == reference_episode.trail.taken
    assert [row["id"] for row in store.query_plans()] == [episode.plan_id]


def test_non_finite_action_rolls_back_the_pass(agent, store, make_observation, monkeypatch):
    observation = make_observation()
    expected = agent.episode(0, is_recorded=False).act(observation)
    sample_chunks = ChunkSampler.sample_chunks
    episode = agent.episode(0)
    with monkeypatch.context() as patch:
        patch.setattr(ChunkSampler, "sample_chunks", lambda *arguments: np.nan * sample_chunks(*arguments))
        with pytest.raises(NumericalError):
            episode.act(observation)
    assert store.query_plans() == []
    np.testing.assert_array_equal(episode.act(observation), expected)


def test_failed_insert_rolls_back_the_whole_batch(agent, store, make_observation, monkeypatch):
    add_plan = store.add_plan

    def add_only_first_plan(*arguments):
        if store.query_plans():
            raise StorageError("The disk is full.")
        return add_plan(*arguments)

    monkeypatch.setattr(store, "add_plan", add_only_first_plan)
    episodes = [agent.episode(0), agent.episode(1)]
    with pytest.raises(StorageError, match="disk is full"):
        agent.act([make_observation()] * 2, episodes)
    assert store.query_plans() == []
    assert [episode.plan for episode in episodes] == [None, None]


def test_invalid_observation_outside_the_pass_changes_no_episode(agent, store, make_observation):
    observation = make_observation()
    running_episode = agent.episode(0, is_recorded=False)
    running_episode.act(observation)
    assert running_episode.has_next_action()
    new_episode = agent.episode(1)
    invalid_observation = observation | {STATE: np.full(5, np.nan)}
    with pytest.raises(gpl.Refusal, match="NaN"):
        agent.act([observation, invalid_observation], [new_episode, running_episode])
    assert store.query_plans() == []
    assert new_episode.backbone_calls == 0
    assert running_episode.steps == 1


def test_warm_up_episode_skips_the_unit_check_and_the_store(agent, store, make_observation):
    observation = make_observation() | {STATE: np.zeros(5, np.float32)}
    with pytest.raises(gpl.Refusal, match="units"):
        agent.episode(0).act(observation)
    agent.start_warm_up_episode().act(observation)
    assert store.query_plans() == []
