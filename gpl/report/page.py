"""An HTML report: sections of text, metrics, images and tables, in one file that loads no other resource."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import overload

from jinja2 import Environment, StrictUndefined

from gpl.errors import ConfigError
from gpl.utils.files import check_writable, write_atomically

TEMPLATE_PATH = Path(__file__).with_name("page.html.jinja")
REPORT_SUFFIXES = (".html", ".htm")
MAX_TABLE_ROWS = 1000


@dataclass(frozen=True)
class ReportImage:
    """An encoded image or animation.

    Attributes:
        content: The encoded bytes.
        media_type: Their MIME type.
        caption: The text below the image.
        is_wide: Whether it is displayed at the width of a plot, rather than of a thumbnail.
    """

    content: bytes
    media_type: str
    caption: str
    is_wide: bool = False

    @property
    def uri(self) -> str:
        """The image as a data URI."""
        encoded_content = b64encode(self.content).decode()
        return f"data:{self.media_type};base64,{encoded_content}"


@dataclass(frozen=True)
class Section:
    """One section of a report. All text is HTML-escaped.

    Attributes:
        title: The heading.
        text: A paragraph below the heading.
        metrics: Values by label.
        image_groups: The images. Those of one group are displayed side by side.
        rows: The rows of a table. The first row's keys are the column headings.
    """

    title: str
    text: str = ""
    metrics: Mapping[str, object] = field(default_factory=dict)
    image_groups: Sequence[Sequence[ReportImage]] = ()
    rows: Sequence[Mapping[str, object]] = ()


def build_table_section(title: str, rows: Sequence[Mapping[str, object]]) -> Section:
    """Return a section with a table of the first `MAX_TABLE_ROWS` of `rows`."""
    if len(rows) <= MAX_TABLE_ROWS:
        return Section(title, rows=rows)
    text = f"The first {MAX_TABLE_ROWS} of {len(rows)} rows."
    return Section(title, text, rows=rows[:MAX_TABLE_ROWS])


def format_subtitle(properties: Mapping[str, object]) -> str:
    """Return `properties` as one line of `label: value` entries. An empty value is written as `none`."""
    entries = [f"{label}: {value or 'none'}" for label, value in properties.items()]
    return " · ".join(entries)


@overload
def check_report(report: str | Path) -> Path: ...


@overload
def check_report(report: None) -> None: ...


def check_report(report: str | Path | None) -> Path | None:
    """Validate a `report` argument. Call this before computing the report's contents.

    Args:
        report: The path of the HTML file, or None if no report is requested.

    Returns:
        The path with `~` expanded, or None.

    Raises:
        Refusal: If the path is not writable, or does not have an HTML suffix.
    """
    if report is None:
        return None
    path = Path(report).expanduser()
    check_writable(path, is_directory=False)
    if path.suffix.lower() not in REPORT_SUFFIXES:
        raise ConfigError(f"The report is an HTML file, so {path} should end in .html.")
    return path


def write_report(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    """Render a report, and write it atomically.

    Args:
        path: The HTML file.
        title: The main heading.
        subtitle: A paragraph below it.
        sections: The contents.
    """
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    template = environment.from_string(TEMPLATE_PATH.read_text(encoding="utf-8"))
    html = template.render(title=title, subtitle=subtitle, sections=sections)
    write_atomically(path, html.encode())
