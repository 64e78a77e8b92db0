"""CSV decoding and the header search."""

import re

import pytest

from gpl.errors import StorageError
from gpl.utils.csv_reader import read_csv_table

KEY_PATTERN = re.compile("key|id")
VALUE_PATTERN = re.compile("value")


@pytest.fixture
def read_content(tmp_path):
    def read_table(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content)
        return read_csv_table(path, [KEY_PATTERN, VALUE_PATTERN], StorageError)

    return read_table


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("δ", "utf-8"),
        ("✓", "utf-8"),
        ("δ", "utf-8-sig"),
        ("δ", "utf-16"),
        ("é€", "cp1252"),
    ],
)
def test_short_non_ascii_cell_is_decoded(read_content, cell, encoding):
    table = read_content(f"key,value\n0,{cell}\n".encode(encoding))
    assert table.rows == [(2, ["0", cell])]


def test_header_is_found_below_title_rows(read_content):
    table = read_content(b"Results, value\n\nKey;ID;Value\n1;a;2\n")
    assert table.header == ["Key", "ID", "Value"]
    assert table.rows == [(4, ["1", "a", "2"])]
    assert table.find_columns(KEY_PATTERN) == [0, 1]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"key,other\n1,2\n"])
def test_missing_header_returns_none_without_a_warning(read_content, content, caplog):
    assert read_content(content) is None
    assert not caplog.records


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"PK\x03\x04key,value", id="xlsx"),
        pytest.param("key,value\n0,左、右\n".encode("shift-jis"), id="unsupported encoding"),
    ],
)
def test_undecodable_file_raises(read_content, content):
    with pytest.raises(StorageError, match="Save the sheet as CSV"):
        read_content(content)
