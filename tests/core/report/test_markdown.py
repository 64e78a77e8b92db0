"""Markdown tables."""

import pytest

from gpl.report.markdown import format_markdown_table


def test_columns_are_padded_to_the_widest_cell():
    table = format_markdown_table(["Task", "N"], [["two-cubes", 5], ["maze", ""]])
    assert table.splitlines() == [
        "| Task      | N   |",
        "| ---       | --- |",
        "| two-cubes | 5   |",
        "| maze      |     |",
    ]


def test_row_of_another_length_raises():
    with pytest.raises(ValueError):
        format_markdown_table(["Task", "N"], [["maze"]])
