"""Markdown tables."""

from collections.abc import Iterable

SEPARATOR_CELL = "---"


def format_markdown_table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table with padded columns, and no trailing newline.

    Args:
        header: The column headings.
        rows: The cells of each row. They are converted with `str`, and not escaped.

    Raises:
        ValueError: If a row's length differs from the header's.
    """
    headings = [str(heading) for heading in header]
    table = [headings, [SEPARATOR_CELL] * len(headings)]
    for row in rows:
        table.append([str(cell) for cell in row])
    columns = zip(*table, strict=True)
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(_format_row(cells, widths) for cells in table)


def _format_row(cells: list[str], widths: list[int]) -> str:
    padded_cells = map(str.ljust, cells, widths)
    return f"| {' | '.join(padded_cells)} |"
