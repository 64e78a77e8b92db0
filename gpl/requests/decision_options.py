"""The names by which a request selects one option of a decision, in modes such as `1a/2c/3b`."""

from collections import defaultdict
from collections.abc import Sequence

from gpl.utils.mode_names import split_decisions

QUALIFIER_SEPARATOR = ":"


def index_options(mode_names: Sequence[str]) -> dict[str, dict[int, set[str]]]:
    """Return the modes that take each option, by the option's name and then by the decision's number, from 1.

    Each option is listed under its own name, such as `left`, and under its qualified name, such as `2:left`.
    """
    options: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for mode_name in mode_names:
        parts = split_decisions(mode_name)
        if len(parts) == 1:
            continue
        for number, part in enumerate(map(str.strip, parts), 1):
            if part:
                options[part][number].add(mode_name)
                options[qualify_option(part, number)][number].add(mode_name)
    return dict(options)


def qualify_option(option_name: str, decision_number: int) -> str:
    """Return the name of an option of one decision, which is unambiguous even if another decision has that option."""
    return f"{decision_number}{QUALIFIER_SEPARATOR}{option_name}"
