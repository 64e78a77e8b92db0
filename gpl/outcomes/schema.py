"""The SQLite schema of an outcome file."""

import sqlite3
from pathlib import Path

from gpl.errors import StorageError

APPLICATION_ID = int.from_bytes(b"GPLo")
FORMAT_VERSION = 2  # In `PRAGMA user_version`.

# `credited`: a score of 0 counts for the planned mode, and any other score for the executed mode if that is known.
# `revision` increases with each update, so that a reader can fetch only the rows that changed.
_CREATE_STATEMENTS = (
    "CREATE TABLE run (id TEXT NOT NULL)",
    """CREATE TABLE plans (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        drawn_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
        task TEXT NOT NULL,
        mode TEXT NOT NULL,
        executed TEXT,
        score REAL,
        void INTEGER NOT NULL DEFAULT 0,
        note TEXT,
        revision INTEGER,
        credited TEXT AS (CASE WHEN score = 0 THEN mode ELSE coalesce(executed, mode) END),
        counted INTEGER AS (score IS NOT NULL AND NOT void),
        plan TEXT NOT NULL,
        scene BLOB
    )""",
    "CREATE INDEX by_task ON plans (task, number) WHERE counted",
    "CREATE INDEX by_revision ON plans (revision)",
    "CREATE TABLE totals (task TEXT, mode TEXT, sum REAL, count INTEGER, PRIMARY KEY (task, mode))",
    """CREATE TRIGGER recount AFTER UPDATE ON plans BEGIN
        UPDATE totals SET sum = sum - old.score, count = count - 1
            WHERE old.counted AND task = old.task AND mode = old.credited;
        INSERT INTO totals SELECT new.task, new.credited, new.score, 1 WHERE new.counted
            ON CONFLICT (task, mode) DO UPDATE SET sum = sum + new.score, count = count + 1;
    END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# A file of format 2 may lack the following. A program that does not know them can still read and write the file.
_OPTIONAL_COLUMNS = {
    "failed": "INTEGER NOT NULL DEFAULT 0",  # It distinguishes the outcome False from the score 0.
    "plan_offset": "TEXT",  # A `NamedOffset` as JSON.
}
_OPTIONAL_STATEMENTS = (
    "CREATE INDEX IF NOT EXISTS attempts_by_task ON plans (task, number) WHERE NOT counted",
    "CREATE TABLE IF NOT EXISTS scene_encoder (run TEXT NOT NULL, signature TEXT NOT NULL, weights BLOB NOT NULL)",
)


def prepare_schema(db: sqlite3.Connection, path: Path, run_id: str | None) -> None:
    """Create the tables in an empty database, or check an existing one and add the optional parts that it lacks.

    Args:
        db: The connection, with a write transaction open.
        path: The database's path, for error messages.
        run_id: The run that the file must belong to. None accepts any run's file, and no empty one.

    Raises:
        StorageError: If the database is not an outcome file, has another format or belongs to another run.
    """
    has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
    if has_tables:
        _check_format(db, path)
        _check_run_id(db, path, run_id)
    else:
        _create_tables(db, path, run_id)
    column_names = {name for (name,) in db.execute("SELECT name FROM pragma_table_info('plans')")}
    for name, definition in _OPTIONAL_COLUMNS.items():
        if name not in column_names:
            db.execute(f"ALTER TABLE plans ADD COLUMN {name} {definition}")
    for statement in _OPTIONAL_STATEMENTS:
        db.execute(statement)


def _create_tables(db: sqlite3.Connection, path: Path, run_id: str | None) -> None:
    if run_id is None:
        raise StorageError(
            f"{path} is empty, and is not an outcome file. Create one with `gpl eval --outcomes` or `agent.adapting`."
        )
    for statement in _CREATE_STATEMENTS:
        db.execute(statement)
    db.execute("INSERT INTO run VALUES (?)", (run_id,))


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    (application_id,) = db.execute("PRAGMA application_id").fetchone()
    if application_id != APPLICATION_ID:
        raise StorageError(f"{path} is another program's database. Use a new path for the outcome file.")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == FORMAT_VERSION:
        return
    fix = "Upgrade GPL." if version > FORMAT_VERSION else "Use a new path for the outcome file."
    raise StorageError(f"{path} has format {version}, and this version of GPL reads format {FORMAT_VERSION}. {fix}")


def _check_run_id(db: sqlite3.Connection, path: Path, run_id: str | None) -> None:
    (stored_run_id,) = db.execute("SELECT id FROM run").fetchone()
    if run_id is not None and run_id != stored_run_id:
        raise StorageError(
            f"{path} holds the outcomes of run {stored_run_id}, and this is run {run_id}. "
            "Use a new path for the outcome file."
        )
