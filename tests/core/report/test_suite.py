"""The table and the report of a suite."""

from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.statistics import PairedDifference
from gpl.evaluation.suite import STOCK_ARM, SuiteRow
from gpl.report.suite import format_suite_table, write_suite_report
from support.evaluation_stubs import make_episode_result
from support.html import ParsedPage

EVALUATION = Evaluation([make_episode_result(0), make_episode_result(1, success=False)])


def parse_cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_stock_row_has_no_followed_metrics_and_no_difference():
    gain = PairedDifference(0.0, (-0.5, 0.5))
    rows = [SuiteRow("task", STOCK_ARM, EVALUATION, None), SuiteRow("task", "left", EVALUATION, gain)]
    _, _, stock_line, steered_line = format_suite_table(rows).splitlines()
    half = "50.0 (9.5 to 90.5)"
    assert parse_cells(stock_line) == ["task", STOCK_ARM, "2", half, "", "", "", "1.0"]
    assert parse_cells(steered_line)[3:7] == [half, "100.0 (34.2 to 100.0)", half, str(gain)]


def test_video_caption_has_its_episodes_result(tmp_path):
    video_path = tmp_path / "1.webp"
    video_path.write_bytes(b"video")
    row = SuiteRow("task", "left", EVALUATION, None, {1: video_path})
    write_suite_report(tmp_path / "report.html", [row], ["task"], "subtitle")
    page = ParsedPage(tmp_path / "report.html")
    assert page.links == ["data:image/webp;base64,dmlkZW8="]
    assert "left, scene 1: executed left, failed" in page.text
