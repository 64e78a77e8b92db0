"""The SQLite connection to an outcome file, and its transactions."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Self

from gpl.errors import StorageError
from gpl.outcomes.schema import prepare_schema

BUSY_TIMEOUT_SECONDS = 60  # The longest wait for another process's write.
IN_MEMORY_PATH = Path(":memory:")
JOURNAL_SUFFIXES = ("-wal", "-journal")


class OutcomeDatabase:
    """An open outcome file. `OutcomeStore` adds the queries, and documents the arguments.

    Attributes:
        path: The outcome file.
        db: The connection. For a read-only file, it is to a temporary copy and refuses writes.
        is_closed: Whether `close` has been called.
    """

    def __init__(self, path: str | Path, run: str | None = None, *, is_read_only: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.lock = RLock()
        self.is_closed = False
        if run is None and not self.path.is_file():
            raise StorageError(
                f"There is no outcome file {self.path}. Create one with `gpl eval --outcomes` or `agent.adapting`."
            )
        is_read_only = is_read_only or _is_read_only(self.path)
        if is_read_only and run is not None:
            raise StorageError(f"Cannot record outcomes: {self.path} or its directory is read-only. Use a copy.")

        with ExitStack() as resources:
            self.db = _connect_database(self.path, is_read_only, resources)
            with self.transaction() as db:
                prepare_schema(db, self.path, run)
            # A write-ahead log lets a write proceed during a read. If the file is busy, the next connection sets it.
            with suppress(sqlite3.OperationalError):
                self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute("PRAGMA synchronous = FULL")
            self.db.execute(f"PRAGMA query_only = {is_read_only}")
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file, after any other thread's transaction has ended."""
        with self.lock:
            self.is_closed = True
            self._resources.close()

    @contextmanager
    def transaction(self, writing: bool = True) -> Iterator[sqlite3.Connection]:
        """Commit the block's writes together, or roll them back if it raises. A nested block joins the outer one.

        Args:
            writing: Whether to take the file's write lock at once. False gives a snapshot for reading.

        Yields:
            The connection, which no other thread uses until the block ends.

        Raises:
            StorageError: In place of any SQLite error.
        """
        with self.lock:
            try:
                if self.db.in_transaction:
                    yield self.db
                    return
                with self.db:
                    self.db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                    yield self.db
            except sqlite3.Error as error:
                raise StorageError(
                    f"Cannot use {self.path} as an outcome file: {error}. Nothing was changed."
                ) from error
            self._checkpoint_log()

    def _checkpoint_log(self) -> None:
        """Copy the write-ahead log into the main file, so that a copy of that file alone has every committed outcome.

        An open snapshot postpones the checkpoint of later commits, so this follows reads as well as writes.
        """
        with suppress(sqlite3.OperationalError):  # The commit is durable in the log, and the next call retries.
            self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _is_read_only(path: Path) -> bool:
    """SQLite needs write access to the directory too, for the write-ahead log and its index."""
    if path == IN_MEMORY_PATH or not path.is_file():
        return False
    return not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK))


def _connect_database(path: Path, is_read_only: bool, resources: ExitStack) -> sqlite3.Connection:
    """Connect to `path`, or to a temporary copy if it is read-only. Closing `resources` releases both."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        database_path = path
        if is_read_only:
            directory = resources.enter_context(TemporaryDirectory())
            database_path = _copy_database(path.resolve(), Path(directory))
        db = sqlite3.connect(database_path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"Cannot open the outcome file {path}: {error}.") from error
    resources.callback(db.close)
    return db


def _copy_database(path: Path, directory: Path) -> Path:
    """Copy a database into `directory` with its journal, which may hold commits, and return the copy's path."""
    copy_path = directory / path.name
    shutil.copyfile(path, copy_path)
    for suffix in JOURNAL_SUFFIXES:
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}{suffix}", f"{copy_path}{suffix}")
    return copy_path
