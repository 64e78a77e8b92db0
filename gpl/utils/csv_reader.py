"""CSV files that were written by hand or exported from a spreadsheet, in any common encoding and delimiter."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unicodedata import normalize

from bs4 import UnicodeDammit

from gpl.errors import DatasetError, Refusal

MAX_BYTES = 1_000_000_000  # An export of outcomes has about 100 bytes per plan.
DELIMITERS = ",;\t| "
ENCODINGS = ("utf-8", "windows-1252")  # tried in order, unless the file has a byte order mark
ZIP_SIGNATURE = b"PK\x03\x04"  # An xlsx file is a zip archive.
MISSING_VALUES = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}

type Rows = list[tuple[int, list[str]]]
"""The line number and the cells of each row."""


@dataclass(frozen=True)
class CsvTable:
    """A header and the rows below it. A row may have more or fewer cells than the header."""

    header: list[str]
    rows: Rows
    delimiter: str

    def find_columns(self, pattern: re.Pattern[str]) -> list[int]:
        """Return the indices of the header cells that fully match `pattern` after case folding."""
        return _match_cells(self.header, pattern)


def read_csv_table(
    path: Path, column_patterns: Sequence[re.Pattern[str]], error_type: type[Refusal] = DatasetError
) -> CsvTable | None:
    """Read the table below the first row that has all the required columns. Title rows may precede that header.

    Args:
        path: The CSV file.
        column_patterns: One pattern for each required column, which must fully match a case-folded header cell.
        error_type: The exception to raise.

    Returns:
        The table, or None if no row is such a header under any of `DELIMITERS`.

    Raises:
        Refusal: Of `error_type`, if the file is unreadable, too large, not text or not valid CSV.
    """
    for delimiter, rows in zip(DELIMITERS, parse_with_each_delimiter(path, error_type), strict=True):
        for index, (_, cells) in enumerate(rows):
            if all(_match_cells(cells, pattern) for pattern in column_patterns):
                return CsvTable(header=cells, rows=rows[index + 1 :], delimiter=delimiter)
    return None


def parse_with_each_delimiter(path: Path, error_type: type[Refusal] = DatasetError) -> Iterator[Rows]:
    """Yield the rows of the file at `path` under each of `DELIMITERS`, with normalized cells.

    Raises:
        Refusal: Of `error_type`, if the file is unreadable, too large, not text or not valid CSV.
    """
    text = _decode_text(_read_bytes(path, error_type))
    if text is None:
        raise error_type(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252. Save the sheet as CSV.")

    for delimiter in DELIMITERS:
        reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [_normalize_cell(cell) for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise error_type(f"{path}, line {reader.line_num}: {error}.") from error
        yield rows


def get_cell(cells: Sequence[str], column: int) -> str:
    """Return `cells[column]`, or an empty string if the row is shorter."""
    return cells[column] if column < len(cells) else ""


def _read_bytes(path: Path, error_type: type[Refusal]) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise error_type(f"The file {path} is over {MAX_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}.") from error


def _decode_text(content: bytes) -> str | None:
    """Decode by the byte order mark, or else by the first valid of `ENCODINGS`. Return None if none is valid."""
    if content.startswith(ZIP_SIGNATURE):
        return None
    if content in (b"", BOM_UTF8):  # UnicodeDammit logs an empty result as a decoding failure.
        return ""
    decoded = UnicodeDammit(content, user_encodings=ENCODINGS)
    # Its last resorts, a statistical guess and replacement characters, would silently corrupt the cells.
    is_guess = decoded.original_encoding not in (decoded.detector.sniffed_encoding, *ENCODINGS)
    if is_guess or decoded.contains_replacement_characters:
        return None
    return decoded.unicode_markup


def _normalize_cell(cell: str) -> str:
    """Apply Unicode compatibility normalization, remove NUL characters and collapse whitespace."""
    text = normalize("NFKC", cell).replace("\0", "")
    return " ".join(text.split())


def _match_cells(cells: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if pattern.fullmatch(cell.casefold())]
