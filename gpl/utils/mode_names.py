"""The names of modes that are sequences of decisions, such as `1a/2c/3b` or `left/middle/far-right`."""

from collections.abc import Iterable

DECISION_SEPARATOR = "/"


def split_decisions(mode_name: str) -> tuple[str, ...]:
    """Return the option that a mode takes at each decision, in order. A name with no `/` has one part."""
    return tuple(mode_name.split(DECISION_SEPARATOR))


def join_decisions(parts: Iterable[str]) -> str:
    """Return the name of the mode that takes the options `parts`, in order."""
    return DECISION_SEPARATOR.join(parts)
