"""Exporting outcomes to a CSV file, and importing the scores that were entered in a spreadsheet."""

import csv
import re
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import StringIO
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from gpl.errors import Refusal, StorageError
from gpl.outcomes.store import MAX_QUOTED_LENGTH, OutcomeStore, PlanRow, build_score_update
from gpl.utils.csv_reader import MISSING_VALUES, Rows, read_csv_table

type Outcome = float | None  # A score, False for a failure, or None to void the plan.

EXPORTED_COLUMNS = ("plan", "id", "drawn_at", "task", "planned_mode", "executed_mode", "outcome", "note")
COLUMN_PATTERNS = {
    "id": re.compile(r"(plan[\s_.-]*)?id"),
    "plan": re.compile(r"plan|(plan[\s_.-]*)?(number|num|no\.?|#)"),
    "outcome": re.compile(r"(outcome|success|score|result|reward)s?\??( ?\(.*\))?"),
    "note": re.compile(r"(note|comment)s?"),
}
ROUNDING_TOLERANCE = 1e-7  # Relative. A spreadsheet saves a long number with about nine digits.
READ_BATCH_SIZE = 1000  # Rows per snapshot. An open snapshot postpones checkpoints.
WRITE_BATCH_SIZE = 100  # Rows per write transaction, which blocks a running server's writes.
IDLE_TIME_RATIO = 2  # The time between two write transactions, relative to the duration of one.

_SUCCESS_KEYWORDS = ("success", "succeeded", "yes", "y", "true", "ok", "pass", "passed", "✓", "✔", "✅")
_FAILURE_KEYWORDS = ("failure", "failed", "fail", "no", "n", "false", "✗", "✘", "❌")
_VOID_KEYWORDS = ("void", "voided")
_OUTCOMES_BY_KEYWORD: dict[str, Outcome] = {
    **dict.fromkeys(_SUCCESS_KEYWORDS, 1.0),
    **dict.fromkeys(_FAILURE_KEYWORDS, False),
    **dict.fromkeys(_VOID_KEYWORDS, None),
}
_BLANK_OUTCOMES = MISSING_VALUES - {"nan"}  # NaN is an invalid score, not a missing one.
_NUMBER = re.compile(r"(?P<value>[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?) ?(?P<percent>%?)")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,250 and 1.250 could each be 1250 or 1.25.
_PLAN_HEADING = re.compile(f"{COLUMN_PATTERNS['id'].pattern}|{COLUMN_PATTERNS['plan'].pattern}")
_PLAN_KEY = re.compile(r"\d+|p[0-9a-f]+")  # A number or an id.
_PLAN_NUMBER_AFFIXES = re.compile(r"^#|[.,]0+$")  # As in #1 and 1.0.
_FORMULA_PREFIXES = tuple("=+-@\t\r")
_FORMULA_ESCAPE = re.compile(r"^' ?(?=[-=+@])")


class _Change(NamedTuple):
    """A valid row that differs from the store."""

    line_number: int
    plan_number: int
    outcome: Outcome
    note: str | None


@lru_cache(maxsize=256)  # A file repeats a few values.
def parse_outcome(text: str, decimal_comma: bool = False) -> Outcome:
    """Parse an outcome.

    Args:
        text: A keyword such as "success", "no" or "void", a number or a percentage.
        decimal_comma: Whether the file is known to use decimal commas. Then "1,250" is 1.25 and "1.250" is
            ambiguous, and otherwise the reverse.

    Returns:
        The score, False for a failure keyword, or None for "void".

    Raises:
        StorageError: If `text` is not an outcome, or is ambiguous.
    """
    token = text.strip().casefold()
    token = token.replace("\N{MINUS SIGN}", "-")
    token = token.replace("\N{VARIATION SELECTOR-16}", "")  # It follows an emoji.
    token = token.removeprefix("'")
    keyword = token.rstrip(".!")
    if keyword in _OUTCOMES_BY_KEYWORD:
        return _OUTCOMES_BY_KEYWORD[keyword]

    thousands_separator = "." if decimal_comma else ","
    if _AMBIGUOUS_NUMBER.fullmatch(token) and thousands_separator in token:
        raise StorageError(
            f"The separator in {text!r} could be for thousands or decimals. Write numbers as 1250 or 1.25."
        )
    match = _NUMBER.fullmatch(token)
    if match is None:
        raise StorageError(f"{text[:MAX_QUOTED_LENGTH]!r} is not an outcome. Write success, failure, void or a number.")
    value = float(match["value"].replace(",", "."))
    return value / 100 if match["percent"] else value


def record_outcome(store: OutcomeStore, row: PlanRow, outcome: Outcome, correct: bool, note: str | None) -> bool:
    """Record or void one plan's outcome.

    Args:
        store: The outcome store, with a transaction open.
        row: The plan, as `store.get_plan` returned it within that transaction.
        outcome: The score, or None to void the plan.
        correct: Whether to replace a different score, and to count a voided plan again.
        note: Text to replace the plan's note, or None to keep it.

    Returns:
        Whether the plan changed.

    Raises:
        StorageError: If `outcome` conflicts with the stored one and `correct` is false.
    """
    return store.update_row(row, **_build_update(row, outcome, correct, note))


def _build_update(row: PlanRow, outcome: Outcome, correct: bool, note: str | None) -> dict[str, Any]:
    """Return the column values that `record_outcome` writes."""
    columns: dict[str, Any]
    if outcome is None:
        columns = {"void": True}
    elif row["void"] and not correct:
        raise StorageError(f"Plan {row['number']} has been voided. To count it again, add --correct.")
    else:
        columns = build_score_update(row, outcome, correct)
    if note:
        columns["note"] = note
    return columns


def export_outcomes(store: OutcomeStore) -> str:
    """Return CSV text with the `EXPORTED_COLUMNS` of every plan in `store`."""
    buffer = StringIO()
    writer = csv.writer(buffer)
    writer.writerow(EXPORTED_COLUMNS)
    for row in _iter_plans(store):
        cells = [
            row["number"],
            _escape_formula(row["id"]),
            _escape_formula(row["drawn_at"]),
            _escape_formula(row["task"]),
            _escape_formula(row["mode"]),
            _escape_formula(row["executed"]),
            _format_outcome(row),
            _escape_formula(row["note"]),
        ]
        writer.writerow(cells)
    return buffer.getvalue()


def _iter_plans(store: OutcomeStore) -> Iterator[PlanRow]:
    last_number = 0
    while rows := store.query_plans("WHERE number > ? ORDER BY number LIMIT ?", last_number, READ_BATCH_SIZE):
        yield from rows
        last_number = rows[-1]["number"]


def _format_outcome(row: PlanRow) -> str:
    if row["void"]:
        return "void"
    if row["score"] is None:
        return ""
    return repr(row["score"]).removesuffix(".0")


def _escape_formula(text: str | None) -> str:
    """Return a text cell, with a leading apostrophe if a spreadsheet would otherwise evaluate it."""
    if text is None:
        return ""
    if text.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{text}"
    return text


def import_outcomes(store: OutcomeStore, path: Path, correct: bool = False) -> dict[str, int]:
    """Record the outcomes in a CSV file, after validating every row. Repeating an interrupted import completes it.

    Args:
        store: The outcome store.
        path: A file with an outcome column, a plan or id column, and optionally a note column.
        correct: Whether to replace different scores, and to count voided plans again.

    Returns:
        The number of rows that changed a plan (`new`), changed nothing (`known`) and had no outcome (`blank`).

    Raises:
        Refusal: If the file cannot be read, or any row is invalid. The store is then unchanged.
    """
    rows, column_indices = _find_table(path)
    decimal_comma = _has_decimal_comma(_select_cells(cells, column_indices)["outcome"] for _, cells in rows)
    row_counts = {"new": 0, "known": 0, "blank": 0}
    outcomes_by_plan_id: dict[str, Outcome] = {}
    changes = []
    for batch in batched(rows, READ_BATCH_SIZE):
        with store.transaction(writing=False):
            for line_number, cells in batch:
                record = _select_cells(cells, column_indices)
                plan_key = record["id"] or _PLAN_NUMBER_AFFIXES.sub("", record["plan"])
                if _PLAN_HEADING.fullmatch(plan_key.casefold()):
                    continue  # A repeated header, where two files were concatenated.
                if record["outcome"].casefold() in _BLANK_OUTCOMES:
                    if _PLAN_KEY.fullmatch(plan_key.casefold()):  # Not a footer or a row of units.
                        row_counts["blank"] += 1
                    continue
                try:
                    plan = store.get_plan(plan_key)
                    change = _read_change(line_number, record, plan, decimal_comma)
                    if outcomes_by_plan_id.setdefault(plan["id"], change.outcome) != change.outcome:
                        raise StorageError(f"Plan {plan['number']} has another outcome in an earlier row. Keep one.")
                    columns = _build_update(plan, change.outcome, correct, change.note)
                except Refusal as error:
                    raise StorageError(f"{path}, line {line_number}: {error}\nNothing was imported.") from error
                if columns.items() <= plan.items():
                    row_counts["known"] += 1
                else:
                    changes.append(change)
    row_counts["new"] = _write_changes(store, path, changes, correct)
    row_counts["known"] += len(changes) - row_counts["new"]
    return row_counts


def _read_change(line_number: int, record: dict[str, str], plan: PlanRow, decimal_comma: bool) -> _Change:
    outcome = _restore_stored_outcome(parse_outcome(record["outcome"], decimal_comma), plan)
    note = _parse_changed_note(record["note"], plan["note"])
    return _Change(line_number, plan["number"], outcome, note)


def _write_changes(store: OutcomeStore, path: Path, changes: list[_Change], correct: bool) -> int:
    """Write validated rows in short transactions, and return the number that changed a plan.

    SQLite does not queue writers: they poll for the lock. So it is left free for most of the time.
    """
    changed_count = 0
    lock_seconds = 0.0
    for batch in batched(changes, WRITE_BATCH_SIZE):
        time.sleep(IDLE_TIME_RATIO * lock_seconds)
        try:
            with store.transaction():
                start_time = time.monotonic()
                for change in batch:
                    plan = store.get_plan(change.plan_number)  # Another process may have changed it since validation.
                    changed_count += record_outcome(store, plan, change.outcome, correct, change.note)
        except Refusal as error:
            raise StorageError(
                f"{path}: {error}\nThe rows before line {batch[0].line_number} were imported. "
                "Import the file again for the others."
            ) from error
        lock_seconds = time.monotonic() - start_time
    return changed_count


def _select_cells(cells: list[str], column_indices: dict[str, int]) -> dict[str, str]:
    """Return a row's cell for each key of `COLUMN_PATTERNS`. It is empty if the file or the row lacks that column."""
    record = dict.fromkeys(COLUMN_PATTERNS, "")
    for name, index in column_indices.items():
        if index < len(cells):
            record[name] = cells[index]
    return record


def _has_decimal_comma(outcome_cells: Iterable[str]) -> bool:
    """Return whether any cell is a number whose comma can only be a decimal separator."""
    for cell in outcome_cells:
        number = cell.rstrip("% ")
        if "," in number and _NUMBER.fullmatch(number) and not _AMBIGUOUS_NUMBER.fullmatch(number):
            return True
    return False


def _restore_stored_outcome(outcome: Outcome, plan: PlanRow) -> Outcome:
    """Return the plan's outcome if `outcome` is its exported form after a spreadsheet's rounding, or else `outcome`."""
    stored_score = plan["score"]
    if outcome is None or outcome is False or stored_score is None:
        return outcome
    if abs(stored_score - outcome) > ROUNDING_TOLERANCE * abs(stored_score):
        return outcome
    return False if plan["failed"] and stored_score == 0 else stored_score


def _parse_changed_note(cell: str, stored_note: str | None) -> str | None:
    """Return the note in `cell`, or None if it is `stored_note` after export and the CSV reader's normalization."""
    for spelling in (stored_note or "", _escape_formula(stored_note)):
        if cell.split() == normalize("NFKC", spelling).split():
            return None
    return _FORMULA_ESCAPE.sub("", cell)


def _find_table(path: Path) -> tuple[Rows, dict[str, int]]:
    """Find the first header that has an outcome column and an id or plan column, trying each delimiter in turn.

    Returns:
        The rows below the header, and the index of each column of `COLUMN_PATTERNS` that the header has.

    Raises:
        StorageError: If there is no such header, it has several outcome columns, or a row is longer than it.
    """
    table = read_csv_table(path, [_PLAN_HEADING, COLUMN_PATTERNS["outcome"]], StorageError)
    if table is None:
        raise StorageError(
            f"{path} needs a header with the columns `plan` and `outcome`, as `gpl outcomes export` writes."
        )
    matching_indices = {name: table.find_columns(pattern) for name, pattern in COLUMN_PATTERNS.items()}
    if len(matching_indices["outcome"]) > 1:
        headings = " and ".join(repr(table.header[index]) for index in matching_indices["outcome"])
        raise StorageError(f"In {path}, the columns {headings} could each be the outcome. Rename all but one.")
    for line_number, cells in table.rows:
        if any(cells[len(table.header) :]):
            raise StorageError(
                f"{path}, line {line_number} has more cells than the header. "
                "Quote each cell that contains the delimiter, such as 0,5."
            )
    column_indices = {name: indices[0] for name, indices in matching_indices.items() if indices}
    return table.rows, column_indices
