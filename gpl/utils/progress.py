"""Progress on standard error: a bar in a terminal, and periodic log messages elsewhere."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15


class _StatusBar(tqdm):
    """Computes its postfix only when it is displayed."""

    monitor_interval = 0  # No monitor thread, since a process with threads is unsafe to fork.

    def __init__(self, get_status: Callable[[], str], **options: Any) -> None:
        self.get_status = get_status
        super().__init__(miniters=1, **options)

    @property
    def format_dict(self) -> dict[str, Any]:
        return super().format_dict | {"postfix": self.get_status()}


class _LoggedBar(_StatusBar):
    """Writes each update as a log message."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # An empty message clears a terminal's line.
            logger.info(self._format_message())

    def _format_message(self) -> str:
        """tqdm's `bar_format` is not used, since it would print an unknown total as None."""
        if self.n == 0:
            return f"{self.desc}..."
        message = f"{self.desc}: {self.n}"
        if self.total is not None:
            message += f"/{self.total}"
        status = self.get_status()
        return f"{message}, {status}" if status else message


def track_progress[T](
    items: Iterable[T], label: str, total: int | None = None, get_status: Callable[[], str] = str
) -> Iterator[T]:
    """Yield `items`, and show how many have been processed.

    Args:
        items: The items.
        label: The name of the work.
        total: The number of items, if `items` has no length.
        get_status: Returns the text to show after the count.
    """
    options = {
        "iterable": items,
        "desc": label,
        "total": total,
        "disable": not logger.isEnabledFor(logging.INFO),
    }
    if sys.stderr.isatty():
        yield from _StatusBar(get_status, **options)
    else:
        yield from _LoggedBar(get_status, mininterval=LOG_INTERVAL_SECONDS, leave=False, **options)
