"""Output path checks and atomic writes. Standard library only."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpl.errors import StorageError, summarize_error


def check_writable(path: Path, is_directory: bool) -> None:
    """Check an output path before any long computation.

    Args:
        path: The output path. Neither it nor its parents need to exist.
        is_directory: Whether the output is a directory, and not a file.

    Raises:
        StorageError: If `path` exists with the other type, or its nearest existing directory is not writable.
    """
    if is_directory and path.exists() and not path.is_dir():
        raise StorageError(f"{path} is a file. Specify a directory.")
    if not is_directory and path.is_dir():
        raise StorageError(f"{path} is a directory. Specify a file.")

    directory = path.absolute() if is_directory else path.absolute().parent
    existing_path = next(ancestor for ancestor in (directory, *directory.parents) if ancestor.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
        raise StorageError(f"Cannot write {path}: {existing_path} is not a writable directory.")


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which is synced to disk and renamed to `path` when the block exits.

    Missing parent directories are created. On any exception, the temporary file is removed and `path` is unchanged.

    Raises:
        StorageError: If writing fails, as on a full disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file)
        temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):  # A failed cleanup must not hide the original exception.
            temporary_path.unlink()
        if isinstance(error, OSError):
            raise make_write_error(path, error) from error
        raise


def make_write_error(path: Path, error: Exception) -> StorageError:
    """Return the error for a write to `path` that failed with `error`."""
    return StorageError(
        f"Cannot write {path}: {summarize_error(error)}\n"
        "Free some disk space or fix the permissions, and repeat the command. Add --resume to continue a fit."
    )


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a reader gets either the previous file or the complete new one."""
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)
