"""The syntax of a base, run or dataset argument: a directory, a Hub id or a bundled name. Standard library only."""

import re
from pathlib import Path

from gpl.errors import ConfigError

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
REVISION_PATTERN = re.compile(r"[\w+-]+([./][\w+-]+)*")  # a branch, tag, commit or ref, such as refs/pr/1
BUNDLED_BASES = ("pi0-nano", "pi05-nano")
BUNDLED_BASES_HINT = f" The bundled bases are {' and '.join(BUNDLED_BASES)}."


def find_directory(source: str | Path, kind: str, hint: str = "") -> Path | None:
    """Resolve a source without contacting the Hub.

    Args:
        source: A directory, or a Hub id with an optional `@REVISION`. A `Path` is never a Hub id.
        kind: What `source` should hold, such as "dataset", for the error message.
        hint: Text to append to the error message.

    Returns:
        The absolute directory, or None for a Hub id.

    Raises:
        ConfigError: If `source` is neither.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return path.resolve()
    if isinstance(source, Path) or not _is_hub_reference(source):
        raise ConfigError(f"There is no {kind} at {source}: it is neither a directory nor a Hub id.{hint}")
    return None


def split_revision(reference: str) -> tuple[str, str | None]:
    """Split OWNER/NAME@REVISION into the Hub id and the revision, which is None if there is no `@`."""
    repo_id, separator, revision = reference.partition("@")
    return repo_id, revision if separator else None


def _is_hub_reference(source: str) -> bool:
    repo_id, revision = split_revision(source)
    if revision is not None and not REVISION_PATTERN.fullmatch(revision):
        return False
    return HUB_ID_PATTERN.fullmatch(repo_id) is not None


def check_hub_id(repo_id: str) -> None:
    """Raise `ConfigError` unless `repo_id` has the form OWNER/NAME."""
    if not HUB_ID_PATTERN.fullmatch(repo_id):
        raise ConfigError(f"{repo_id!r} is not a Hub id. Write it as OWNER/NAME.")
