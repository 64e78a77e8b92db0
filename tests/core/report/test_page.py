"""The HTML page."""

import pytest

from gpl.errors import ConfigError
from gpl.report import ReportImage, Section, check_report, write_report
from gpl.report.page import MAX_TABLE_ROWS, build_table_section, format_subtitle
from support.html import ParsedPage

MARKUP = '"><script>alert(1)</script>'


def test_all_text_is_escaped_and_images_are_embedded(tmp_path):
    image = ReportImage(b"content", "image/png", MARKUP)
    section = Section(MARKUP, MARKUP, {MARKUP: MARKUP}, [[image]], [{MARKUP: MARKUP}])
    write_report(tmp_path / "report.html", MARKUP, MARKUP, [section])
    page = ParsedPage(tmp_path / "report.html")
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 10
    assert page.links == ["data:image/png;base64,Y29udGVudA=="]


def test_long_table_is_truncated():
    row_count = MAX_TABLE_ROWS + 1
    section = build_table_section("Title", [{"Column": 0}] * row_count)
    assert len(section.rows) == MAX_TABLE_ROWS
    assert str(row_count) in section.text


def test_subtitle_shows_a_missing_value_as_none():
    assert format_subtitle({"Run": "id", "Shift": None}) == "Run: id · Shift: none"


def test_report_path_requires_an_html_suffix(tmp_path):
    assert check_report(None) is None
    assert check_report(tmp_path / "report.HTM") == tmp_path / "report.HTM"
    with pytest.raises(ConfigError, match=r"should end in \.html"):
        check_report(tmp_path / "report.txt")
