"""A file that is not this run's outcome file in the current format is refused, and is not modified."""

import sqlite3
from contextlib import closing

import pytest

from gpl.errors import StorageError
from gpl.outcomes.schema import APPLICATION_ID
from gpl.outcomes.store import OutcomeStore

FORMAT_1_SCRIPT = f"""
    CREATE TABLE run (id TEXT NOT NULL);
    CREATE TABLE plans (id TEXT PRIMARY KEY, drawn_at TEXT, task TEXT, mode TEXT, plan TEXT, success INTEGER);
    CREATE INDEX by_task ON plans (task, mode, success);
    INSERT INTO run VALUES ('run');
    INSERT INTO plans VALUES ('p1', '2020-01-01T00:00:00.000Z', 'task', 'left', '[0.0]', 1);
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = 1;
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "outcomes.db"


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def assert_refused_and_unchanged(path, run_id, message):
    original_content = path.read_bytes()
    with pytest.raises(StorageError, match=message):
        OutcomeStore(path, run_id)
    assert path.read_bytes() == original_content


@pytest.mark.parametrize("run_id", ["run", None])
def test_format_1_is_refused_by_its_version(path, run_id):
    execute_script(path, FORMAT_1_SCRIPT)
    assert_refused_and_unchanged(path, run_id, "has format 1, .* reads format 2")
    assert list(path.parent.iterdir()) == [path]


def test_newer_format_is_refused(path):
    OutcomeStore(path, "run").db.close()
    execute_script(path, "PRAGMA user_version = 99")
    assert_refused_and_unchanged(path, "run", "has format 99, .* Upgrade GPL")


def test_file_of_another_run_is_refused(path):
    with OutcomeStore(path, "first"):
        assert_refused_and_unchanged(path, "second", "of run first, and this is run second")


def test_database_of_another_program_is_refused(path):
    execute_script(path, "CREATE TABLE t (x)")
    assert_refused_and_unchanged(path, "run", "another program")


def test_text_file_is_refused(path):
    path.write_text("episode,success\n1,yes\n")
    assert_refused_and_unchanged(path, "run", "not a database")


def test_empty_file_is_refused_without_a_run_id(path):
    path.touch()
    assert_refused_and_unchanged(path, None, "is empty")
