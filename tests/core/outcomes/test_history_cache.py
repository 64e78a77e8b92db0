"""Incremental reads of a history equal full reads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.outcomes.store import OutcomeStore

WINDOW = 4
PLAN_COUNT = 12
TASKS = ("a", "b")
PLAN_NUMBERS = st.integers(1, PLAN_COUNT)
OPERATIONS = st.sampled_from([0, 1, 0.5, "void", "execute", "read"])  # A number is a score to report.


def get_credited_mode(row):
    if row["score"] == 0 or row["executed"] is None:
        return row["mode"]
    return row["executed"]


def assert_reader_matches_file(reader, writer, task):
    rows = writer.query_plans("WHERE task = ? AND score IS NOT NULL AND NOT void ORDER BY number", task)
    latest_rows = rows[-WINDOW:]
    history = reader.get_history(task)
    assert history.numbers.tolist() == [row["number"] for row in latest_rows]
    assert history.scores.tolist() == [row["score"] for row in latest_rows]
    assert history.modes.tolist() == [get_credited_mode(row) for row in latest_rows]

    totals = reader.get_mode_totals(task).values()
    assert sum(score_sum for score_sum, _ in totals) == sum(row["score"] for row in rows)
    assert sum(outcome_count for _, outcome_count in totals) == len(rows)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(PLAN_NUMBERS, OPERATIONS), max_size=40))
def test_open_reader_matches_the_file_after_any_updates(tmp_path_factory, operations):
    path = tmp_path_factory.mktemp("store") / "outcomes.db"
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        OutcomeStore(path, "run") as writer,
        OutcomeStore(path) as reader,
    ):
        monkeypatch.setattr("gpl.outcomes.history.HISTORY_WINDOW", WINDOW)
        monkeypatch.setattr("gpl.outcomes.history_cache.HISTORY_WINDOW", WINDOW)
        writer.db.execute("PRAGMA synchronous = OFF")
        for index in range(PLAN_COUNT):
            writer.add_plan(TASKS[index % 2], "left", [index], np.full(2, index))

        for plan_number, operation in operations:
            if operation == "read":
                assert_reader_matches_file(reader, writer, TASKS[plan_number % 2])
            elif operation == "void":
                writer.void(plan_number)
            elif operation == "execute":
                writer.update_plan(plan_number, executed="right")
            else:
                writer.report(plan_number, operation, correct=True)

        for task in TASKS:
            assert_reader_matches_file(reader, writer, task)
