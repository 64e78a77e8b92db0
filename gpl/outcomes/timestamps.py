"""Parsing the absolute and relative times that bound a span of outcomes."""

import re
from datetime import UTC, datetime, timedelta

from gpl.errors import ConfigError

_UNITS_BY_INITIAL = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_RELATIVE_TIME = re.compile(
    r"(?P<amount>\d{1,6}(?:\.\d+)?) ?(?P<unit>s|sec|second|m|min|minute|h|hr|hour|d|day)s?(?: ago)?"
)


def parse_timestamp(text: str) -> str:
    """Convert a time to the format of the `drawn_at` column, in which text order is time order.

    Args:
        text: An ISO 8601 time, which is local if it has no zone, or a duration before now, such as "2h" or "90m ago".

    Returns:
        The time in UTC, such as "2027-01-31T14:05:00.000Z".

    Raises:
        ConfigError: If `text` has neither form, or is out of range.
    """
    text = " ".join(text.split())
    try:
        utc_time = _parse_datetime(text)
    except (ValueError, OverflowError) as error:
        raise ConfigError(
            f"Cannot parse the time {text!r}. Write it as 2027-01-31 14:05, or as 90m or 2h ago."
        ) from error
    return utc_time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _parse_datetime(text: str) -> datetime:
    match = _RELATIVE_TIME.fullmatch(text.lower())
    if match is None:
        return datetime.fromisoformat(text.upper()).astimezone(UTC)
    unit = _UNITS_BY_INITIAL[match["unit"][0]]
    amount = float(match["amount"])
    return datetime.now(UTC) - timedelta(**{unit: amount})
