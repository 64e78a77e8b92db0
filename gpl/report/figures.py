"""Colors and helpers for every plot. This module imports no PyTorch, so `gpl outcomes show --report` starts quickly."""

from collections.abc import Iterable
from io import BytesIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from gpl.report.page import ReportImage

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY_BLUE = "#56b4e9"
YELLOW = "#f0e442"
COLORS = (BLUE, ORANGE, GREEN, PINK, SKY_BLUE, YELLOW)

DOTS_PER_INCH = 150


def render_figure(figure: Figure, caption: str, is_wide: bool = False) -> ReportImage:
    """Encode a figure as PNG.

    Args:
        figure: The figure.
        caption: The text below it.
        is_wide: Whether to display it at the width of a plot, rather than of a thumbnail.
    """
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
    return ReportImage(buffer.getvalue(), "image/png", caption, is_wide)


def hide_outer_spines(axes: Axes) -> None:
    """Hide the top and right borders of `axes`."""
    axes.spines[["top", "right"]].set_visible(False)


def disable_math_parsing(texts: Iterable[Text]) -> None:
    """Render `texts` literally. Matplotlib would otherwise parse a `$` in a user-defined name as TeX."""
    for text in texts:
        text.set_parse_math(False)


def format_legend_label(name: str) -> str:
    """Return the label for a user-defined name. Matplotlib omits labels that start with `_`, so it gets a prefix."""
    return f" {name}"
