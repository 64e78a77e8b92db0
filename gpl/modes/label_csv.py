"""Episode labels from a CSV file that was written by hand or exported from a spreadsheet."""

import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from gpl.errors import DatasetError
from gpl.utils.csv_reader import MISSING_VALUES, CsvTable, Rows, get_cell, parse_with_each_delimiter, read_csv_table

MAX_EPISODES = 1_000_000
MAX_QUOTED_LENGTH = 40  # characters of a cell in an error message
COMMENT_PREFIX = "# "
EPISODE_HEADER_PATTERN = re.compile(r"(episodes?|ep|demo)[\s_.-]*(index|idx|id|number|num|no|#)?\.?", re.IGNORECASE)
# From the most specific. A `name` column beside another is probably the operator's or the episode's.
MODE_HEADER_PATTERNS = [
    re.compile(rf"({words})s?([\s_-]*(name|label))?", re.IGNORECASE) for words in ("mode", "label|strategy", "name")
]
MODE_HEADER_PATTERN = re.compile("|".join(pattern.pattern for pattern in MODE_HEADER_PATTERNS), re.IGNORECASE)
EPISODE_ID_REGEX = r"(?:(?:episode|ep)[\s_.-]*)?(\d{1,9})(?:[.,]0{1,2})?"
EPISODE_RANGE_PATTERN = re.compile(rf"'?{EPISODE_ID_REGEX}(?:\s*(?:-|–|to)\s*{EPISODE_ID_REGEX})?", re.IGNORECASE)


def read_labels(path: Path) -> dict[int, str]:
    """Read a label file.

    Args:
        path: A CSV file with a column of episode ids or ranges, and a column of mode names.

    Returns:
        Mode names by episode id. Names that differ only in letter case or a final period take the first spelling.

    Raises:
        DatasetError: If the file is unreadable, has an invalid or conflicting row, or has no label.
    """
    rows, episode_column, mode_column = _read_label_table(path)
    labels: dict[int, str] = {}
    spellings: dict[str, str] = {}
    for line_number, cells in rows:
        episode_cell = get_cell(cells, episode_column)
        mode = get_cell(cells, mode_column)
        is_repeated_header = EPISODE_HEADER_PATTERN.fullmatch(episode_cell)
        if mode.casefold() in MISSING_VALUES or episode_cell.startswith(COMMENT_PREFIX) or is_repeated_header:
            continue

        location = f"{path}, line {line_number}"
        episode_ids = _parse_episode_range(episode_cell)
        if not 0 < len(episode_ids) <= MAX_EPISODES - len(labels):
            excerpt = episode_cell[:MAX_QUOTED_LENGTH]
            raise DatasetError(f"{location}: {excerpt!r} is not an episode number, or a range such as 3-7.")

        mode = spellings.setdefault(mode.casefold().rstrip("."), mode)
        for episode_id in episode_ids:
            first_mode = labels.setdefault(episode_id, mode)
            if first_mode != mode:
                raise DatasetError(f"{location}: episode {episode_id} is both {first_mode!r} and {mode!r}. Keep one.")

    if not labels:
        raise DatasetError(f"{path} labels no episode. Write rows such as `3,left`.")
    return labels


def _parse_episode_range(cell: str) -> range:
    """Return the episode ids of a cell such as `3` or `3-7`, or an empty range if it is invalid."""
    match = EPISODE_RANGE_PATTERN.fullmatch(cell)
    if match is None:
        return range(0)
    first_id = int(match[1])
    last_id = int(match[2] or match[1])
    return range(first_id, last_id + 1)


def _read_label_table(path: Path) -> tuple[Rows, int, int]:
    """Return the data rows, the episode column and the mode column. A file of two columns needs no header."""
    table = read_csv_table(path, [EPISODE_HEADER_PATTERN, MODE_HEADER_PATTERN])
    if table is None:
        return _read_headerless_rows(path), 0, 1

    episode_column = _find_single_column(path, table, [EPISODE_HEADER_PATTERN], "episode")
    mode_column = _find_single_column(path, table, MODE_HEADER_PATTERNS, "mode")
    if table.delimiter == " ":
        return _join_mode_words(path, table, mode_column), episode_column, mode_column
    return table.rows, episode_column, mode_column


def _find_single_column(path: Path, table: CsvTable, patterns: Sequence[re.Pattern[str]], meaning: str) -> int:
    """Return the column of the first pattern that matches a heading. Equal copies of a column count as one."""
    first_column, *other_columns = next(filter(None, map(table.find_columns, patterns)))
    for column in other_columns:
        if any(get_cell(cells, column) != get_cell(cells, first_column) for _, cells in table.rows):
            headings = f"{table.header[first_column]!r} and {table.header[column]!r}"
            raise DatasetError(f"In {path}, the columns {headings} could each be the {meaning}. Rename one.")
    return first_column


def _join_mode_words(path: Path, table: CsvTable, mode_column: int) -> Rows:
    """In a space-separated table, the words beyond the header belong to the mode only if that is the last column."""
    column_count = len(list(filter(None, table.header)))
    rows = []
    for line_number, cells in table.rows:
        if any(cells[column_count:]):
            if mode_column != column_count - 1:
                raise DatasetError(
                    f"{path}, line {line_number} has more words than the header. Separate the columns with commas."
                )
            cells = [*cells[:mode_column], " ".join(cells[mode_column:]).strip()]
        rows.append((line_number, cells))
    return rows


def _read_headerless_rows(path: Path) -> Rows:
    """Return the rows below any title, under a delimiter that gives two columns."""
    for rows in parse_with_each_delimiter(path):
        data_rows = list(dropwhile(lambda row: not _is_label_row(row[1]), rows))
        has_extra_columns = any(any(cells[2:]) for _, cells in data_rows)
        if data_rows and not has_extra_columns:
            return _drop_title_rows(rows, data_rows)
    raise DatasetError(f"{path} needs a header with the columns `episode` and `mode`, and rows such as `3,left`.")


def _drop_title_rows(rows: Rows, data_rows: Rows) -> Rows:
    mode_names = {get_cell(cells, 1).casefold() for _, cells in data_rows}
    return list(dropwhile(lambda row: _is_title_row(row[1], mode_names), rows))


def _is_title_row(cells: list[str], mode_names: set[str]) -> bool:
    """A row with a number or a known mode is a label, even if a spreadsheet turned `3-5` into a date."""
    mode = get_cell(cells, 1).casefold()
    if not mode:
        return True
    has_digit = any(character.isdigit() for character in cells[0])
    is_one_word = " " not in cells[0]
    return not (_is_label_row(cells) or mode in mode_names or (has_digit and is_one_word))


def _is_label_row(cells: list[str]) -> bool:
    return len(cells) > 1 and EPISODE_RANGE_PATTERN.fullmatch(cells[0]) is not None
