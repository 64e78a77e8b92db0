"""Incremental reading of each task's history from an outcome file."""

import sqlite3

import numpy as np

from gpl.outcomes.history import HISTORY_WINDOW, History, OutcomeRow

LATEST_REVISION_QUERY = "SELECT coalesce(max(revision), 0) FROM plans"
# An `OutcomeRow`.
_OUTCOME_COLUMNS = "number, credited, iif(failed AND score = 0, NULL, score), plan, scene, plan_offset"
_CHANGES_QUERY = f"SELECT task, counted, {_OUTCOME_COLUMNS} FROM plans WHERE revision > ? ORDER BY revision LIMIT ?"
_HISTORY_QUERY = f"SELECT {_OUTCOME_COLUMNS} FROM plans WHERE task = ? AND counted ORDER BY number DESC LIMIT ?"


class HistoryCache:
    """The histories that have been read from one outcome file, as of one revision of that file."""

    def __init__(self) -> None:
        self._histories: dict[str, History] = {}
        self._revision = 0

    def read_history(self, db: sqlite3.Connection, task: str) -> History:
        """Return what a full read of the file would, but read only the changed rows where possible.

        Args:
            db: The connection to the file, with a transaction open.
            task: The task's text.
        """
        if self._histories:
            self._apply_changes(db)
        (self._revision,) = db.execute(LATEST_REVISION_QUERY).fetchone()
        if task not in self._histories:
            newest_first = db.execute(_HISTORY_QUERY, (task, HISTORY_WINDOW)).fetchall()
            self._histories[task] = History.from_rows(newest_first[::-1])
        return self._histories[task]

    def _apply_changes(self, db: sqlite3.Connection) -> None:
        """Merge new outcomes into the cached histories, and evict those that need a full read."""
        changes = db.execute(_CHANGES_QUERY, (self._revision, HISTORY_WINDOW)).fetchall()
        if len(changes) == HISTORY_WINDOW:  # The limit may have cut off further changes.
            self._histories.clear()

        changed_numbers = []
        counted_rows_by_task: dict[str, list[OutcomeRow]] = {}
        for task, is_counted, number, mode, score, plan, scene, offset in changes:
            changed_numbers.append(number)
            counted_rows = counted_rows_by_task.setdefault(task, [])
            if is_counted:
                counted_rows.append((number, mode, score, plan, scene, offset))

        for task in self._histories.keys() & counted_rows_by_task.keys():
            history = self._histories[task]
            if np.isin(changed_numbers, history.numbers).any():  # A cached outcome was corrected or voided.
                del self._histories[task]
            else:
                new_outcomes = History.from_rows(counted_rows_by_task[task])
                self._histories[task] = history.merge_history(new_outcomes)
