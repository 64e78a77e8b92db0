"""Parsing outcomes, and the cost of an import. The tests of `gpl outcomes` cover whole files."""

import pytest

from gpl.errors import StorageError
from gpl.outcomes import csv_io
from gpl.outcomes.csv_io import export_outcomes, import_outcomes, parse_outcome
from gpl.outcomes.store import OutcomeStore
from gpl.utils.csv_reader import MAX_BYTES


@pytest.mark.parametrize(
    ("text", "decimal_comma", "expected"),
    [
        (" Passed! ", False, 1),
        ("✔\N{VARIATION SELECTOR-16}", False, 1),
        ("no", False, 0),
        ("VOID", False, None),
        ("'\N{MINUS SIGN}2.5e1", False, -25),
        ("12,5 %", False, 0.125),
        ("1.250", False, 1.25),
        ("1,250", True, 1.25),
    ],
)
def test_outcome_is_parsed(text, decimal_comma, expected):
    assert parse_outcome(text, decimal_comma) == expected


def test_import_writes_each_plan_once(tmp_path):
    csv_path = tmp_path / "scores.csv"
    csv_path.write_text("plan,outcome,note\n1,success,fast\n2,void,touched\n")
    statements = []
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        store.add_plan("task", "left", [0.0])
        store.add_plan("task", "right", [0.0])
        store.db.set_trace_callback(statements.append)
        row_counts = import_outcomes(store, csv_path)
        store.db.set_trace_callback(None)
        rows = store.query_plans()

    assert row_counts["new"] == 2
    values = [(row["score"], row["void"], row["note"]) for row in rows]
    assert values == [(1.0, False, "fast"), (None, True, "touched")]
    # SQLite traces an UPDATE again for each statement of its trigger.
    updates = {statement for statement in statements if statement.startswith("UPDATE")}
    assert len(updates) == 2


@pytest.fixture
def store(tmp_path):
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        yield store


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "scores.csv"


def test_export_imports_without_a_change_even_as_a_correction(store, csv_path, monkeypatch):
    monkeypatch.setattr(csv_io, "READ_BATCH_SIZE", 2)
    notes = [" =x", "\t@y", "'=z", "two\nlines", "½ ㎝"]
    for note, outcome in zip(notes, [False, 0, True, -1 / 3, False], strict=True):
        plan_id = store.add_plan("task", "left", [0.0])
        store.report(plan_id, outcome)
        store.update_plan(plan_id, note=note)
    expected_rows = store.query_plans()
    csv_path.write_bytes(export_outcomes(store).encode())
    assert import_outcomes(store, csv_path, correct=True) == {"new": 0, "known": 5, "blank": 0}
    assert store.query_plans() == expected_rows


def test_failure_keyword_differs_from_the_score_zero(store, csv_path):
    for _ in range(3):
        store.add_plan("task", "left", [0.0])
    csv_path.write_text("plan,outcome\n1,failure\n2,0\n3,-4\n")
    import_outcomes(store, csv_path)
    assert store.get_history("task").normalized_scores.tolist() == [0, 1, 0.5]


def test_size_limit_admits_an_export_of_a_million_plans(store):
    store.report(store.add_plan("put the black bowl in the bottom drawer and close it", "mode-1", [0.0]), -1 / 3)
    _, row = export_outcomes(store).splitlines()
    assert 1_000_000 * len(row) < MAX_BYTES


def test_another_writer_proceeds_during_an_import_and_its_conflict_is_reported(store, csv_path, monkeypatch):
    for _ in range(4):
        store.add_plan("task", "left", [0.0])
    csv_path.write_text("plan,outcome\n1,yes\n2,yes\n3,yes\n4,yes\n")
    monkeypatch.setattr(csv_io, "WRITE_BATCH_SIZE", 2)
    with OutcomeStore(store.path) as server_store:
        server_store.db.execute("PRAGMA busy_timeout = 0")

        def report_between_batches(_seconds):
            if server_store.get_plan(1)["score"] is not None:
                server_store.report(4, False)

        monkeypatch.setattr(csv_io.time, "sleep", report_between_batches)
        with pytest.raises(StorageError, match="rows before line 4 were imported"):
            import_outcomes(store, csv_path)
    assert [row["score"] for row in store.query_plans()] == [1, 1, None, 0]
