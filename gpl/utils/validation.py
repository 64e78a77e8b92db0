"""Checks of single values. Standard library only."""

import math
from collections.abc import Iterable

from gpl.errors import ConfigError, Refusal


def match_choice(name: str, choices: Iterable[str], kind: str, error_type: type[Refusal] = ConfigError) -> str:
    """Return the choice that `name` refers to.

    Letter case and surrounding whitespace are ignored, unless they distinguish two choices.

    Args:
        name: The user's text.
        choices: The valid names.
        kind: What is being chosen, such as "scorer", for the error message.
        error_type: The exception to raise.

    Raises:
        Refusal: Of `error_type`, unless exactly one choice matches.
    """
    choices = list(choices)
    if name in choices:
        return name
    normalized_name = name.strip().casefold()
    matches = [choice for choice in choices if choice.strip().casefold() == normalized_name]
    if len(matches) != 1:
        choice_list = ", ".join(choices) or "(there are none)"
        raise error_type(f"Unknown {kind} {name!r}. Choose from: {choice_list}.")
    return matches[0]


def check_minimum(minimum: float, **values: float) -> None:
    """Check that each value is finite and at least `minimum`.

    Args:
        minimum: The smallest valid value.
        values: The values, by parameter name.

    Raises:
        ConfigError: If a value is out of range.
    """
    for name, value in values.items():
        if not minimum <= value < math.inf:
            raise ConfigError(f"{name} must be at least {minimum:g}, not {value}.")
