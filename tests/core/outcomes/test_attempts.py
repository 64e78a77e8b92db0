"""The default scorer's choices when attempts have no outcome, and when False is mixed with scores."""

import numpy as np
import pytest

from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.scorers import SCORERS
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import OutcomeSummary

TASK = "task"
MODES = np.array(["a", "b"])
END_WITHOUT_OUTCOME = {
    "voided": lambda store, plan_id: store.void(plan_id),
    "interrupted": lambda store, plan_id: store.mark_interrupted(plan_id, RuntimeError),
    "never reported": lambda store, plan_id: None,
}


@pytest.fixture
def store():
    with OutcomeStore(":memory:", "run") as store:
        yield store


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def start_attempt(store, rng, scorer_name="auto", scene=()):
    """Select a mode and store its plan. Return the mode and the plan's id."""
    candidates = CandidatePlans(MODES, np.eye(2), np.array(scene))
    log_weights = SCORERS.get(scorer_name)().compute_log_weights(store, TASK, candidates, 10, rng)
    index = np.argmax(log_weights + rng.gumbel(size=2))
    return MODES[index], store.add_plan(TASK, MODES[index], candidates.plans[index].tolist(), candidates.scene)


def add_outcomes(store, mode, outcomes):
    for outcome in outcomes:
        store.report(store.add_plan(TASK, mode, [0.0, 0.0]), outcome)


def report_failure(store, plan_id):
    store.report(plan_id, False)


def run_episodes(store, rng, end_attempt, success_probability):
    """Run 40 episodes in which `end_attempt` ends those of mode a, and return their modes."""
    modes = []
    for _ in range(40):
        mode, plan_id = start_attempt(store, rng)
        modes.append(mode)
        if mode == "a":
            end_attempt(store, plan_id)
        else:
            store.report(plan_id, rng.random() < success_probability)
    return modes


@pytest.mark.parametrize("ending", END_WITHOUT_OUTCOME)
@pytest.mark.parametrize("success_probability", [0.7, 0.4])
def test_mode_that_never_gets_an_outcome_is_abandoned(store, rng, ending, success_probability):
    modes = run_episodes(store, rng, END_WITHOUT_OUTCOME[ending], success_probability)
    assert modes[20:].count("a") <= 3


@pytest.mark.parametrize("ending", ["voided", "interrupted"])
def test_best_mode_that_is_always_stopped_costs_about_as_much_as_one_that_always_fails(ending):
    def count_attempts(end_attempt, seed):
        with OutcomeStore(":memory:", "run") as store:
            add_outcomes(store, "b", [True, False, True] * 3)
            add_outcomes(store, "a", [True] * 30)
            return run_episodes(store, np.random.default_rng(seed), end_attempt, 0.7).count("a")

    stopped_count = sum(count_attempts(END_WITHOUT_OUTCOME[ending], seed) for seed in range(3))
    failed_count = sum(count_attempts(report_failure, seed) for seed in range(3))
    assert stopped_count <= 1.5 * failed_count


def test_simultaneous_starts_are_divided_among_untried_modes(store, rng):
    modes = [start_attempt(store, rng)[0] for _ in range(20)]
    assert modes.count("a") == 10


def test_pending_plans_do_not_count_against_the_best_mode(store, rng):
    for _ in range(10):
        add_outcomes(store, "a", [True])
        add_outcomes(store, "b", [False])
    assert {start_attempt(store, rng)[0] for _ in range(40)} == {"a"}


def test_exploration_resumes_after_a_session_with_no_outcomes(store, rng):
    for mode in ["a", "b"] * 50:
        store.add_plan(TASK, mode, [0.0, 0.0])
    add_outcomes(store, "a", [True, False] * 5)
    assert start_attempt(store, rng)[0] == "b"


def test_voided_span_of_scores_does_not_count_as_failures(store, rng):
    add_outcomes(store, "b", [True, False] * 5)
    add_outcomes(store, "a", [True] * 20 + [False] * 10)
    for plan_number in range(31, 41):
        store.void(plan_number)
    assert start_attempt(store, rng)[0] == "a"


def test_summary_counts_the_attempts_of_each_mode(store):
    add_outcomes(store, "b", [True])
    store.void(store.add_plan(TASK, "a", [0.0]))
    store.add_plan(TASK, "a", [0.0])
    store.add_plan(TASK, "a", [0.0])
    summary = OutcomeSummary.from_store(store)
    assert summary.to_json()["attempts"] == [{"task": TASK, "mode": "a", "waiting": 2, "void": 1}]
    assert "  a in 'task': 2 waiting, 1 void" in summary.format_summary()


@pytest.mark.parametrize("scorer_name", SCORERS.names)
@pytest.mark.parametrize("scores", [[-12.0, -9.5], [-0.5, 0.5], [-3, -3]])
def test_false_ranks_below_negative_scores(store, rng, scorer_name, scores):
    for _ in range(5):
        add_outcomes(store, "a", [False, np.False_])
        add_outcomes(store, "b", scores)
    best_mode, worst_mode = OutcomeSummary.from_store(store).tasks[0].modes
    assert best_mode.name == "b"
    assert worst_mode.mean < min(scores)
    modes = [start_attempt(store, rng, scorer_name)[0] for _ in range(5)]
    assert modes == ["b"] * 5


def test_score_of_zero_ranks_above_negative_scores(store, rng):
    for _ in range(5):
        add_outcomes(store, "a", [0])
        add_outcomes(store, "b", [-2])
    assert start_attempt(store, rng)[0] == "a"
