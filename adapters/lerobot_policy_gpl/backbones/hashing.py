"""The SHA-256 of weights files, cached on disk so that a later load does not read them twice."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants
from pydantic import BaseModel

from gpl.errors import Refusal
from gpl.utils.files import write_atomically

NANOSECONDS_PER_SECOND = 10**9
FINE_TIMESTAMP_RESOLUTION = 0.02  # seconds: an upper bound on the period of the kernel's clock
COARSE_TIMESTAMP_RESOLUTION = 2.0  # seconds, on a file system whose timestamps are whole seconds


class _FileVersion(NamedTuple):
    """Any write updates `changed_ns`, which a program cannot restore as it can `modified_ns`."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class _CacheEntry(BaseModel):
    versions: list[_FileVersion]
    sha256: str


def compute_files_sha256(paths: Sequence[Path]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated contents of `paths`.

    The result is cached in Hugging Face's assets directory until a file's inode, size or timestamps change. If that
    directory is not writable, every call reads the files.
    """
    entry_path = _get_entry_path(paths)
    versions = _read_versions(paths)
    with suppress(OSError, ValueError):
        entry = _CacheEntry.model_validate_json(entry_path.read_bytes())
        if entry.versions == versions:
            return entry.sha256

    for version in versions:
        _wait_for_next_timestamp(version)
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)

    # After a concurrent write, `versions` is out of date, so this entry never matches.
    entry = _CacheEntry(versions=versions, sha256=digest.hexdigest())
    with suppress(OSError, Refusal):
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry_path, entry.model_dump_json().encode())
    return entry.sha256


def _get_entry_path(paths: Sequence[Path]) -> Path:
    resolved_paths = b"\0".join(bytes(path.resolve()) for path in paths)
    key = hashlib.sha256(resolved_paths).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "gpl", "sha256", f"{key}.json")


def _read_versions(paths: Sequence[Path]) -> list[_FileVersion]:
    statuses = [path.stat() for path in paths]
    return [_FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _wait_for_next_timestamp(version: _FileVersion) -> None:
    """Sleep until a further write to the file would get another timestamp than the one in `version`."""
    is_coarse = version.changed_ns % NANOSECONDS_PER_SECOND == 0
    resolution = COARSE_TIMESTAMP_RESOLUTION if is_coarse else FINE_TIMESTAMP_RESOLUTION
    age_seconds = (time.time_ns() - version.changed_ns) / NANOSECONDS_PER_SECOND
    if age_seconds < resolution:
        time.sleep(resolution)
