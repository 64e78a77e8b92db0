"""Recording, correcting and voiding outcomes, and their durability."""

import multiprocessing
import time
from itertools import count

import numpy as np
import pytest

from gpl.errors import StorageError
from gpl.outcomes.store import OutcomeStore

TASK = "task"
SQL_INJECTION_TASK = "'; DROP TABLE plans; --"


@pytest.fixture
def store(tmp_path):
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        yield store


def test_repeated_outcome_counts_once(store):
    plan_id = store.add_plan(SQL_INJECTION_TASK, "left", [0.0])
    assert store.report(plan_id, True)
    assert not store.report(plan_id, 1.0)
    assert store.get_mode_totals(SQL_INJECTION_TASK) == {"left": (1, 1)}


@pytest.mark.parametrize(
    ("plan", "outcome", "message"),
    [
        (1, False, "--correct"),
        ("other", True, "no plan"),
        (2, True, "no plan"),
        (1, "yes", "True, False"),
        (1, np.nan, "not nan"),
        (1, -np.inf, "not -inf"),
    ],
)
def test_invalid_report_raises_and_changes_nothing(store, plan, outcome, message):
    store.report(store.add_plan(TASK, "left", [0.0]), True)
    with pytest.raises(StorageError, match=message):
        store.report(plan, outcome)
    assert store.get_mode_totals(TASK) == {"left": (1, 1)}


def test_voided_plan_is_not_counted_until_it_is_corrected(store):
    plan_id = store.add_plan(TASK, "left", [0.0])
    store.void(plan_id, "I touched it")
    store.report(plan_id, True)
    assert store.get_mode_totals(TASK) == {}
    assert store.get_plan(plan_id)["note"] == "I touched it"

    store.report(plan_id, 0.25, correct=True)
    assert store.get_mode_totals(TASK) == {"left": (0.25, 1)}


def test_void_span_updates_totals_notes_and_an_open_reader(store):
    for _ in range(4):
        store.report(store.add_plan(TASK, "left", [0.0]), True)
    store.update_plan(1, drawn_at="2020-01-01T00:00:00.000Z")
    store.void(2, note="touched")
    store.update_plan(3, note="slow")
    with OutcomeStore(store.path) as reader:
        assert reader.get_history(TASK).numbers.tolist() == [1, 3, 4]

        assert store.void_span("1h") == 2
        assert reader.get_history(TASK).numbers.tolist() == [1]
        assert reader.get_mode_totals(TASK) == {"left": (1.0, 1)}

        assert store.void_span("2019-01-01", note="camera") == 1
        notes = [row["note"] for row in reader.query_plans()]
        assert notes == ["camera", "touched", "slow", None]


def test_exception_rolls_back_the_nested_transactions(store):
    with pytest.raises(RuntimeError), store.transaction():
        store.report(store.add_plan(TASK, "left", [0.0]), True)
        raise RuntimeError
    assert store.query_plans() == []
    assert store.get_mode_totals(TASK) == {}


def write_outcomes_until_killed(store_path, log_path):
    """Append each plan's id and score to `log_path` after the store has acknowledged it."""
    with OutcomeStore(store_path, "run") as store, log_path.open("ab", buffering=0) as log:
        for step in count():
            score = step % 2
            plan_id = store.add_plan(TASK, "left", [0.0])
            store.report(plan_id, score)
            log.write(f"{plan_id} {score}\n".encode())


@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_acknowledged_outcomes_persist_after_sigkill(tmp_path):
    store_path = tmp_path / "outcomes.db"
    log_path = tmp_path / "acknowledged.log"
    context = multiprocessing.get_context("fork")
    for _ in range(5):
        writers = [
            context.Process(target=write_outcomes_until_killed, args=(store_path, log_path), daemon=True)
            for _ in range(4)
        ]
        for writer in writers:
            writer.start()
        for writer in writers:
            time.sleep(0.05)
            assert writer.is_alive()
            writer.kill()
            writer.join()

    with OutcomeStore(store_path) as store:
        rows = store.query_plans("WHERE score IS NOT NULL")
        totals = store.get_mode_totals(TASK)
    stored_scores = {row["id"]: row["score"] for row in rows}
    for line in log_path.read_text().splitlines():
        plan_id, score = line.split()
        assert stored_scores[plan_id] == float(score)
    assert totals == {"left": (sum(stored_scores.values()), len(stored_scores))}


def test_full_disk_loses_nothing_and_writes_resume_when_space_is_free(store):
    large_plan = [0.0] * 10_000
    store.report(store.add_plan(TASK, "left", [0.0]), True)
    store.db.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk.
    with pytest.raises(StorageError, match="disk is full"):
        store.add_plan(TASK, "left", large_plan)

    store.db.execute("PRAGMA max_page_count = 1000")
    store.report(store.add_plan(TASK, "left", large_plan), False)
    assert store.get_mode_totals(TASK) == {"left": (1, 2)}
    assert len(store.query_plans()) == 2
