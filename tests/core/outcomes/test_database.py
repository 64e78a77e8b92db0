"""Copying a live outcome file, and reading one that is read-only."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpl.errors import StorageError
from gpl.outcomes.store import OutcomeStore

STORED_FILE = Path(__file__).parents[2] / "stored" / "outcomes-2.db"


@pytest.fixture
def store(tmp_path):
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        store.report(store.add_plan("task", "left", [0.0]), True)
        yield store


@pytest.fixture
def read_only_directory(tmp_path, monkeypatch):
    """Permission bits do not restrict root, so the access check is mocked."""
    directory = tmp_path / "mount"
    directory.mkdir()
    monkeypatch.setattr("os.access", lambda path, _mode: not Path(path).is_relative_to(directory))
    return directory


def read_totals_of_copy(store):
    with OutcomeStore(shutil.copy(store.path, store.path.with_name("copy.db"))) as copied_store:
        return copied_store.get_mode_totals("task")


def test_copy_of_a_live_file_has_the_committed_outcomes(store):
    assert read_totals_of_copy(store) == {"left": (1, 1)}


def test_commit_during_a_read_reaches_the_file_when_the_read_ends(store):
    with OutcomeStore(store.path) as reader, reader.transaction(writing=False):
        reader.query_plans()
        store.report(store.add_plan("task", "left", [0.0]), True)
    assert read_totals_of_copy(store) == {"left": (2, 2)}


def test_read_only_file_is_read_with_its_log_and_is_not_written(store, read_only_directory):
    store.db.execute("UPDATE plans SET score = 0.5")  # This commit is only in the write-ahead log.
    for name in ("outcomes.db", "outcomes.db-wal"):
        shutil.copy(store.path.with_name(name), read_only_directory)
    contents = {path: path.read_bytes() for path in read_only_directory.iterdir()}

    with OutcomeStore(read_only_directory / "outcomes.db") as reader:
        assert reader.get_mode_totals("task") == {"left": (0.5, 1)}
        with pytest.raises(StorageError, match="readonly"):
            reader.void(1)
    with pytest.raises(StorageError, match="read-only"):
        OutcomeStore(read_only_directory / "outcomes.db", "run")
    assert {path: path.read_bytes() for path in read_only_directory.iterdir()} == contents


def test_stored_file_gains_the_optional_columns_and_keeps_its_rows_and_format(tmp_path):
    path = shutil.copy(STORED_FILE, tmp_path)
    with closing(sqlite3.connect(path)) as db:
        expected_rows = [(*row, 0, None) for row in db.execute("SELECT * FROM plans")]
    with OutcomeStore(path) as store:
        assert store.db.execute("SELECT * FROM plans").fetchall() == expected_rows
        assert store.db.execute("PRAGMA user_version").fetchone() == (2,)
