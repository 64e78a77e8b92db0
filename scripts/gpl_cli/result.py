"""What a command returns, and its exit codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EXIT_SUCCESS = 0
EXIT_CHECK_FAILED = 1  # A check of `gpl doctor` failed.
EXIT_REFUSED = 2  # The command raised `Refusal` or `OSError`.
EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class CommandResult:
    """The output of a command.

    Attributes:
        value: What `--json` prints.
        text: What is printed without `--json`.
        exit_code: The process's exit code.
    """

    value: Any
    text: str
    exit_code: int = EXIT_SUCCESS


def format_labeled_values(values: Mapping[str, str]) -> str:
    """Return one `label: value` line for each entry, with the values aligned."""
    label_width = max(map(len, values)) + len(":")
    lines = [f"{label + ':':{label_width}} {value}" for label, value in values.items()]
    return "\n".join(lines)
