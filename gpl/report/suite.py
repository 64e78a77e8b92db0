"""The table and the report of `gpl suite`."""

from collections.abc import Sequence
from pathlib import Path

from gpl.evaluation.statistics import Proportion
from gpl.evaluation.suite import STOCK_ARM, SuiteRow
from gpl.report.evaluation import format_video_caption
from gpl.report.images import WEBP_MEDIA_TYPE
from gpl.report.markdown import format_markdown_table
from gpl.report.page import ReportImage, Section, write_report

SUITE_REPORT_FILE = "report.html"


def format_suite_table(rows: Sequence[SuiteRow]) -> str:
    """Return one or more rows as a Markdown table."""
    formatted_rows = [_format_row(row) for row in rows]
    header = formatted_rows[0].keys()
    return format_markdown_table(header, [cells.values() for cells in formatted_rows])


def write_suite_report(path: Path, rows: Sequence[SuiteRow], tasks: Sequence[str], subtitle: str) -> None:
    """Write the HTML report of a suite.

    Args:
        path: The HTML file.
        rows: The results.
        tasks: The tasks' names. Each gets a section with its videos.
        subtitle: The description of the run.
    """
    formatted_rows = [_format_row(row) for row in rows]
    sections = [Section("Results", "In percent, with 95% intervals.", rows=formatted_rows)]
    for task in tasks:
        video_groups = [_read_videos(row) for row in rows if row.task == task]
        sections.append(Section(task, image_groups=video_groups))
    write_report(path, "Suite evaluation", subtitle, sections)


def _format_row(row: SuiteRow) -> dict[str, str]:
    evaluation = row.evaluation
    has_plan = row.arm != STOCK_ARM
    return {
        "Task": row.task,
        "Request": row.arm,
        "Episodes": str(len(evaluation.episodes)),
        "Success": _format_proportion(evaluation.success),
        "Followed": _format_proportion(evaluation.followed) if has_plan else "",
        "Followed and succeeded": _format_proportion(evaluation.followed_and_succeeded) if has_plan else "",
        "Success minus stock": str(row.gain_over_stock or ""),
        "Backbone passes": f"{evaluation.backbone_calls:.1f}",
    }


def _format_proportion(proportion: Proportion | None) -> str:
    return "" if proportion is None else proportion.format_percentages()


def _read_videos(row: SuiteRow) -> list[ReportImage]:
    videos = []
    for seed, path in row.video_paths.items():
        episode = row.evaluation.get_episode(seed)
        caption = format_video_caption(episode, f"{row.arm}, scene {seed}")
        videos.append(ReportImage(path.read_bytes(), WEBP_MEDIA_TYPE, caption))
    return videos
