"""An agent that selects its plans by their outcomes."""

import shutil

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.errors import ConfigError
from gpl.outcomes.scorers import SCORERS, Scorer, register_scorer
from gpl.outcomes.store import OutcomeStore
from gpl.rollout import add_task_text

TASK_TEXT = "pick up a cube"
EXPLORATION_EPISODE_COUNT = 48


@pytest.fixture
def outcomes_path(tmp_path):
    return tmp_path / "outcomes.db"


def evaluate_batch(agent, shift, outcomes_path, episode_count, seed=0):
    """Run the episodes as one batch, so that all select their plans before any reports its outcome."""
    return gpl.evaluate(
        agent,
        "two-cubes",
        episode_count,
        seed=seed,
        shift=shift,
        outcomes=outcomes_path,
        batch_size=episode_count,
    )


@pytest.fixture(scope="module")
def left_unreliable_outcomes(run, tmp_path_factory):
    """The path of an outcome file with one batch of episodes in which the left cube is unreliable."""
    path = tmp_path_factory.mktemp("left_unreliable") / "outcomes.db"
    evaluate_batch(gpl.load(run), "left-unreliable", path, EXPLORATION_EPISODE_COUNT)
    return path


@pytest.mark.parametrize("scorer", ["auto", "table", "critic"])
def test_stored_outcomes_steer_away_from_the_unreliable_mode(agent, left_unreliable_outcomes, outcomes_path, scorer):
    shutil.copy(left_unreliable_outcomes, outcomes_path)
    variant = agent.variant(scorer=scorer)
    evaluation = evaluate_batch(variant, "left-unreliable", outcomes_path, 20, seed=EXPLORATION_EPISODE_COUNT)

    planned_modes = [episode.planned_mode for episode in evaluation.episodes]
    assert planned_modes.count("right") >= 18
    with OutcomeStore(outcomes_path) as store:
        totals = store.get_mode_totals(TASK_TEXT)
    total_count = sum(outcome_count for _, outcome_count in totals.values())
    assert total_count == EXPLORATION_EPISODE_COUNT + 20


@pytest.mark.long
def test_agent_learns_which_cube_is_too_large_in_each_scene(agent, outcomes_path):
    before = evaluate_batch(agent, "too-large", outcomes_path, 60)
    after = evaluate_batch(agent, "too-large", outcomes_path, 20, seed=60)
    assert before.success.value < 0.65 < after.success.value
    assert {episode.planned_mode for episode in after.episodes} == {"left", "right"}


def test_outcomes_select_only_among_plans_that_satisfy_the_request(agent, make_observation, outcomes_path):
    observation = make_observation()
    expected_modes = {"left": "left", "away from 1,1": "right", "left or right": "right"}
    with agent.adapting(outcomes_path) as store:
        for mode in ["left", "right"] * 10:
            plan_id = store.add_plan(TASK_TEXT, mode, [0.0, 0.0])
            store.report(plan_id, mode == "right")
        for request, expected_mode in expected_modes.items():
            agent.steer(request)
            for seed in range(3):
                episode = agent.episode(seed)
                episode.act(observation)
                assert episode.mode == expected_mode
    with pytest.raises(gpl.Refusal, match="adapting"):
        episode.report(True)


def test_success_is_credited_to_the_executed_mode_and_failure_to_the_planned_mode(agent, make_env, outcomes_path):
    """The plan is for the left cube, but the expert's actions take the right one. Another store reports the outcome."""
    agent.steer("left")
    with agent.adapting(outcomes_path), make_env() as env, agent.episode(0) as episode:
        observation, _ = env.reset(seed=0)
        terminated = False
        while not terminated:
            episode.act(add_task_text(env, observation))
            observation, _, terminated, _, _ = env.step(env.unwrapped.expert("right"))

    with OutcomeStore(outcomes_path) as store:
        store.report(episode.plan_id, True)
        assert store.get_plan(1)["mode"] == "left"
        assert store.get_mode_totals(TASK_TEXT) == {"right": (1, 1)}
        store.report(1, False, correct=True)
        assert store.get_mode_totals(TASK_TEXT) == {"left": (0, 1)}


def test_registered_scorer_is_selected_through_settings(run, make_observation, outcomes_path, monkeypatch):
    monkeypatch.setattr(SCORERS, "_components", dict(SCORERS._components))  # Undoes the registration after the test.
    expected_modes = ["left", "right", "right", "left", "left", "right"]
    calls = []

    @register_scorer("scripted")
    class ScriptedScorer(Scorer):
        samples_modes_uniformly = True

        def compute_log_weights(self, store, task, candidates, beta, rng):
            selected_mode = expected_modes[len(calls)]
            calls.append((store.path, task, beta))
            return np.where(candidates.modes == selected_mode, 0, -np.inf)

    agent = gpl.load(run, settings=gpl.Settings(scorer="scripted", beta=3))
    observation = make_observation()
    modes = []
    with agent.adapting(outcomes_path):
        for _ in expected_modes:
            episode = agent.episode(seed=0)
            episode.act(observation)
            modes.append(episode.mode)

    assert modes == expected_modes
    assert set(calls) == {(outcomes_path, TASK_TEXT, 3)}


def test_load_refuses_an_unknown_scorer(run):
    settings = gpl.Settings(scorer="unregistered")
    with pytest.raises(ConfigError, match=r"Unknown scorer 'unregistered'\. Choose from: auto, table, critic"):
        gpl.load(run, settings=settings)
