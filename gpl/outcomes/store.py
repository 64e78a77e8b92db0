"""The outcome store: one SQLite file, which the processes of one machine may share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from gpl.errors import ConfigError, StorageError
from gpl.outcomes.attempts import Attempts
from gpl.outcomes.database import OutcomeDatabase
from gpl.outcomes.history import HISTORY_WINDOW, SCENE_DTYPE, History, NamedOffset
from gpl.outcomes.history_cache import LATEST_REVISION_QUERY, HistoryCache
from gpl.outcomes.timestamps import parse_timestamp

MAX_SCORE_MAGNITUDE = 1e12
PLAN_ID_HEX_DIGITS = 20
MAX_PLAN_NUMBER_DIGITS = 17  # A longer number could overflow SQLite's integers.
MAX_QUOTED_LENGTH = 40  # Of a user's text in an error message.
PLAN_COLUMNS = ("number", "id", "drawn_at", "task", "mode", "executed", "score", "failed", "void", "note")
INTERRUPTION_NOTE = "Interrupted by "  # The prefix of an exception's name, in the note of its episode's plan.
_SELECT_PLANS = f"SELECT {', '.join(PLAN_COLUMNS)} FROM plans"

type PlanRow = dict[str, Any]  # The `PLAN_COLUMNS` of one plan.


class OutcomeStore(OutcomeDatabase):
    """The plans that one run has executed, and their outcomes. As a context manager, it closes the file on exit.

    Outside a `transaction`, a write is on disk when its method returns. Threads may share a store. A `plan` argument
    is a plan's id or its number in the file.

    Args:
        path: The outcome file.
        run: The id of the run that the file belongs to. A missing file is then created. With None, the file must
            exist, and may belong to any run or be read-only.
        is_read_only: Whether to read a temporary copy even of a writable file, so that none of its bytes change.

    Raises:
        StorageError: If the file cannot be opened, or is not an outcome file of this format and run.
    """

    def __init__(self, path: str | Path, run: str | None = None, *, is_read_only: bool = False) -> None:
        super().__init__(path, run, is_read_only=is_read_only)
        self._history_cache = HistoryCache()

    def add_plan(
        self,
        task: str,
        mode: str,
        plan: Sequence[float],
        scene: np.ndarray | None = None,
        offset: NamedOffset | None = None,
    ) -> str:
        """Record a plan that has no outcome yet.

        Args:
            task: The task's text.
            mode: The name of the planned mode.
            plan: The plan with its offset, in the dataset's units.
            scene: The scene's features, for the critic.
            offset: The nonzero dimensions of that offset, by name. With None, the plan's outcome has no effect on the
                offsets of later plans.

        Returns:
            The plan's id. It starts with a letter, so that a spreadsheet does not parse it as a number.
        """
        plan_id = "p" + uuid4().hex[:PLAN_ID_HEX_DIGITS]
        values = (plan_id, task, mode, json.dumps(plan), _encode_scene(scene), _encode_offset(offset))
        with self.transaction() as db:
            db.execute("INSERT INTO plans (id, task, mode, plan, scene, plan_offset) VALUES (?, ?, ?, ?, ?, ?)", values)
        return plan_id

    def replace_plan(
        self,
        plan_id: str,
        task: str,
        mode: str,
        plan: Sequence[float],
        scene: np.ndarray,
        offset: NamedOffset | None = None,
    ) -> bool:
        """Overwrite a plan that was not executed, such as a preview. The other arguments are those of `add_plan`.

        Returns:
            Whether it was overwritten. A plan that is void or has a score is not.
        """
        statement = """UPDATE plans SET task = ?, mode = ?, plan = ?, scene = ?, plan_offset = ?, drawn_at = ?
            WHERE id = ? AND score IS NULL AND NOT void"""
        values = (task, mode, json.dumps(plan), _encode_scene(scene), _encode_offset(offset))
        with self.transaction() as db:
            return db.execute(statement, (*values, parse_timestamp("0s"), plan_id)).rowcount == 1

    def mark_interrupted(self, plan_id: str, error_type: type[BaseException]) -> None:
        """Note that an exception ended a plan's episode, unless it has a score or a note. It can still be reported."""
        with self.transaction():
            row = self.get_plan(plan_id)
            if row["score"] is None and not row["note"]:
                self.update_row(row, note=f"{INTERRUPTION_NOTE}{error_type.__name__}")

    def report(self, plan: str | int, outcome: float, correct: bool = False) -> bool:
        """Record a plan's outcome. Repeating the same outcome changes nothing.

        Args:
            plan: The plan's id or number.
            outcome: True, False, or a score for which higher is better.
            correct: Whether to replace a different score, and to count a voided plan again.

        Returns:
            Whether the plan changed.

        Raises:
            StorageError: If there is no such plan, or `outcome` is invalid or conflicts with the stored score.
        """
        with self.transaction():
            row = self.get_plan(plan)
            columns = build_score_update(row, outcome, correct)
            return self.update_row(row, **columns)

    def void(self, plan: str | int, note: str | None = None) -> bool:
        """Exclude a plan's outcome from the totals and the history, for example after a person intervened.

        Args:
            plan: The plan's id or number.
            note: Text to replace the plan's note, or None to keep it.

        Returns:
            Whether the plan changed.
        """
        if note:
            return self.update_plan(plan, void=True, note=note)
        return self.update_plan(plan, void=True)

    def void_span(self, since: str, until: str = "0s", note: str | None = None) -> int:
        """Void the plans that were recorded in a time interval, for example while a camera was misaligned.

        Args:
            since: The start, inclusive: an ISO 8601 time, or a duration before now such as "2h".
            until: The end, inclusive, in the same form.
            note: Text to replace the notes of those plans, or None to keep them.

        Returns:
            The number of plans that were not void before.

        Raises:
            ConfigError: If a time cannot be parsed, or `since` is after `until`.
        """
        start_time = parse_timestamp(since)
        end_time = parse_timestamp(until)
        if start_time > end_time:
            raise ConfigError(
                f"The span starts at {start_time}, which is after its end at {end_time}. Swap `since` and `until`."
            )
        statement = """UPDATE plans SET void = 1, note = coalesce(?, note), revision = ?
            WHERE drawn_at BETWEEN ? AND ? AND NOT void"""
        with self.transaction() as db:
            (revision,) = db.execute(LATEST_REVISION_QUERY).fetchone()
            values = (note or None, revision + 1, start_time, end_time)
            return db.execute(statement, values).rowcount

    def update_plan(self, plan: str | int, **columns: Any) -> bool:
        """Set columns of a plan.

        Args:
            plan: The plan's id or number.
            **columns: The new values, by their names in `PLAN_COLUMNS`.

        Returns:
            Whether any value changed.
        """
        with self.transaction():
            return self.update_row(self.get_plan(plan), **columns)

    def update_row(self, row: PlanRow, **columns: Any) -> bool:
        """Set columns of a plan without reading it again.

        Args:
            row: The plan, as `get_plan` returned it within the current transaction.
            **columns: The new values, by their names in `PLAN_COLUMNS`.

        Returns:
            Whether any value changed.
        """
        if all(row[name] == value for name, value in columns.items()):
            return False
        assignments = ", ".join(f"{name} = ?" for name in columns)
        statement = f"UPDATE plans SET {assignments}, revision = ({LATEST_REVISION_QUERY}) + 1 WHERE number = ?"
        with self.transaction() as db:
            db.execute(statement, (*columns.values(), row["number"]))
        return True

    def get_plan(self, plan: str | int) -> PlanRow:
        """Return the plan with this id or number. Letter case and surrounding whitespace are ignored.

        Raises:
            StorageError: If there is no such plan.
        """
        key = str(plan).strip().lower()
        is_number = key.isdecimal() and len(key) <= MAX_PLAN_NUMBER_DIGITS
        clause = "WHERE number = ?" if is_number else "WHERE id = ?"
        rows = self.query_plans(clause, key)
        if not rows:
            quoted_plan = repr(str(plan)[:MAX_QUOTED_LENGTH])
            raise StorageError(
                f"{self.path} has no plan {quoted_plan}, so its outcome was not recorded. "
                "`gpl outcomes export` lists the plans."
            )
        return rows[0]

    def query_plans(self, clause: str = "ORDER BY number", *values: Any) -> list[PlanRow]:
        """Return rows of the `plans` table.

        Args:
            clause: The SQL that follows `FROM plans`. It must not contain a user's text.
            *values: The values of its `?` placeholders.
        """
        with self.transaction(writing=False) as db:
            rows = db.execute(f"{_SELECT_PLANS} {clause}", values).fetchall()
        return [dict(zip(PLAN_COLUMNS, row, strict=True)) for row in rows]

    def list_tasks(self) -> list[str]:
        """Return the tasks that have an outcome that is not void, in sorted order."""
        with self.transaction(writing=False) as db:
            rows = db.execute("SELECT DISTINCT task FROM totals WHERE count ORDER BY task")
            return [task for (task,) in rows]

    def get_mode_totals(self, task: str) -> dict[str, tuple[float, int]]:
        """Return the sum and the count of all scores in `task`, for each mode that is credited with any."""
        with self.transaction(writing=False) as db:
            rows = db.execute("SELECT mode, sum, count FROM totals WHERE task = ? AND count", (task,))
            return {mode: (score_sum, outcome_count) for mode, score_sum, outcome_count in rows}

    def get_history(self, task: str) -> History:
        """Return the latest `HISTORY_WINDOW` outcomes of `task` that are not void, including other processes'."""
        with self.transaction(writing=False) as db:
            return self._history_cache.read_history(db, task)

    def get_attempts(self, task: str, first_number: int = 0) -> Attempts:
        """Return the latest `HISTORY_WINDOW` plans of `task` that have no outcome or are void, from `first_number`."""
        query = """SELECT number, mode, score IS NULL AND (void OR coalesce(note, '') GLOB ?) FROM plans
            WHERE task = ? AND number >= ? AND NOT counted ORDER BY number DESC LIMIT ?"""
        with self.transaction(writing=False) as db:
            newest_first = db.execute(query, (f"{INTERRUPTION_NOTE}*", task, first_number, HISTORY_WINDOW)).fetchall()
        return Attempts.from_rows(newest_first[::-1])

    def read_as_failures(self, plan_numbers: list[int]) -> History:
        """Return the history that these plans would have if each had the outcome False."""
        query = """SELECT number, mode, NULL, plan, scene, plan_offset FROM plans
            WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number"""
        with self.transaction(writing=False) as db:
            return History.from_rows(db.execute(query, (json.dumps(plan_numbers),)).fetchall())


def convert_outcome(value: Any) -> float:
    """Convert a scalar of Python, NumPy or PyTorch to a bool or a float. False ranks differently from the score 0."""
    if hasattr(value, "item"):
        value = value.item()
    return value if isinstance(value, bool) else float(value)


def build_score_update(row: PlanRow, outcome: float, correct: bool) -> dict[str, Any]:
    """Return the column values that record an outcome.

    Args:
        row: The plan's current columns.
        outcome: A success or a score.
        correct: Whether to replace a different score, and to count a voided plan again.

    Returns:
        The new `score`, `failed` and `void`.

    Raises:
        StorageError: If `outcome` is not a number in range, or differs from the stored score and `correct` is false.
    """
    is_number = isinstance(outcome, int | float | np.number | np.bool)
    if not (is_number and abs(outcome) <= MAX_SCORE_MAGNITUDE):  # NaN fails the comparison.
        raise StorageError(f"outcome must be True, False or a score within ±{MAX_SCORE_MAGNITUDE:g}, not {outcome!r}.")
    if not correct and row["score"] not in (None, outcome):
        raise StorageError(
            f"Plan {row['number']} already has the outcome {row['score']:g}, not {outcome:g}. "
            "To replace it, add --correct (correct=True in Python)."
        )
    is_failure = isinstance(outcome, bool | np.bool) and not outcome
    if correct:
        return {"score": float(outcome), "failed": is_failure, "void": False}
    return {"score": float(outcome), "failed": is_failure or row["failed"], "void": row["void"]}


def _encode_scene(scene: np.ndarray | None) -> bytes | None:
    return None if scene is None else scene.astype(SCENE_DTYPE).tobytes()


def _encode_offset(offset: NamedOffset | None) -> str | None:
    return None if offset is None else json.dumps(offset)
