"""The dataset columns from which the state and the action are concatenated."""

import re
from collections.abc import Mapping, Sequence

from gpl.errors import ConfigError, DatasetError
from gpl.task import ACTION, STATE

CONFIG_KEYS = {STATE: "state_columns", ACTION: "action_columns"}
# The names to suggest, in descending order of likelihood. The first pattern with a match is used.
NAME_PATTERNS = {
    STATE: (
        r"(observations?[./_])?(states?|proprio|qpos)",
        r"(observations?[./_])?(robot_)?states?[./_].+",
        r"(?!action|.*(env|depth|image)).*(state|proprio|joint|pos|gripper|eef).*",
    ),
    ACTION: (r"actions?", r"actions?[./_].+", r".*(action|command|target).*"),
}


def resolve_columns(requested: Mapping[str, Sequence[str] | None], columns: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the source columns of `STATE` and of `ACTION`.

    Args:
        requested: For both keys, the configured source columns, or None for the column of that name.
        columns: The dataset's columns.

    Raises:
        ConfigError: If a configured column is not in `columns`.
        DatasetError: If a column is neither configured nor in `columns`. The message suggests a config.
    """
    column_list = ", ".join(columns)
    for target, sources in requested.items():
        for source in sources or ():
            if source not in columns:
                raise ConfigError(f"`{CONFIG_KEYS[target]}` has {source!r}, but the columns are {column_list}.")

    missing_targets = [target for target, sources in requested.items() if not sources and target not in columns]
    if missing_targets:
        settings = [f"`{CONFIG_KEYS[target]}: [{_suggest_sources(target, columns)}]`" for target in missing_targets]
        raise DatasetError(
            f"The dataset has no column {' or '.join(map(repr, missing_targets))}. Its columns are {column_list}.\n"
            f"List the columns to concatenate in the --config file, such as {' and '.join(settings)}."
        )
    return {target: sources or [target] for target, sources in requested.items()}


def _suggest_sources(target: str, columns: Sequence[str]) -> str:
    for pattern in NAME_PATTERNS[target]:
        if matches := [column for column in columns if re.fullmatch(pattern, column, re.IGNORECASE)]:
            return ", ".join(matches)
    return "COLUMN"
