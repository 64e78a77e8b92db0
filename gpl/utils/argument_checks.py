"""Argument checks of the Python functions. Standard library only: the command line runs them before importing PyTorch.

Each default value is valid, so an omitted parameter is not checked.
"""

import json
import re
from pathlib import Path

from gpl.errors import ConfigError, StorageError
from gpl.utils.files import check_writable
from gpl.utils.validation import check_minimum

MAX_BATCH_SIZE = 1024
RECORDED_ROBOT_TYPE = "gpl_expert"  # In meta/info.json, it identifies a dataset that `record` wrote.
RECORDED_FILE_PATTERN = re.compile(
    r"meta/(info\.json|stats\.json|tasks\.parquet)|(data|meta/episodes)/chunk-\d+/file-\d+\.parquet"
)
IGNORED_FILENAMES = {".DS_Store"}


def check_counts(episodes: int = 1, seed: int = 0, batch_size: int | None = None) -> None:
    """Check the size of an evaluation.

    Args:
        episodes: The number of episodes.
        seed: The first episode's seed.
        batch_size: The number of concurrent envs, or None for the default.

    Raises:
        ConfigError: If a value is out of range.
    """
    check_minimum(1, episodes=episodes)
    if batch_size is not None:
        check_minimum(1, batch_size=batch_size)
    check_minimum(0, seed=seed)
    if batch_size is not None and batch_size > MAX_BATCH_SIZE:
        raise ConfigError(f"At most {MAX_BATCH_SIZE} envs can run concurrently, but batch_size is {batch_size}.")


def check_fractions(**fractions: float) -> None:
    """Raise `ConfigError` if any of the values, by parameter name, is outside [0, 1]."""
    for name, value in fractions.items():
        if not 0 <= value <= 1:
            raise ConfigError(f"A fraction must be from 0 to 1, but {name.replace('_', ' ')} is {value}.")


def check_dataset_output(output_directory: Path, overwrite: bool = False) -> None:
    """Check that `record` may write to a directory. It replaces only its own output, which can be recorded again.

    Args:
        output_directory: The dataset's directory.
        overwrite: Whether an earlier recording may be replaced.

    Raises:
        StorageError: If it is not writable, holds other files, or holds a recording and `overwrite` is false.
    """
    check_writable(output_directory, is_directory=True)
    if not any(entry.name not in IGNORED_FILENAMES for entry in output_directory.glob("*")):
        return
    if read_robot_type(output_directory) != RECORDED_ROBOT_TYPE:
        raise StorageError(
            f"{output_directory} holds files that `gpl record` did not write. Choose a new or empty directory."
        )
    for path in output_directory.rglob("*"):
        is_recorded = RECORDED_FILE_PATTERN.fullmatch(path.relative_to(output_directory).as_posix())
        is_deletable = is_recorded or path.is_dir() or path.name in IGNORED_FILENAMES
        if path.is_symlink() or not is_deletable:
            raise StorageError(
                f"{output_directory} holds files that `gpl record` did not write, such as {path.name}. "
                "Move them, or choose a new or empty directory."
            )
    if not overwrite:
        raise StorageError(
            f"{output_directory} already holds a dataset. Choose another --out, or add --overwrite to replace it."
        )


def read_robot_type(directory: Path) -> object:
    """Return the `robot_type` of the LeRobot dataset in `directory`, or None if it is not readable."""
    info_path = directory / "meta" / "info.json"
    try:
        return json.loads(info_path.read_bytes())["robot_type"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def check_meta_policy_output(output_path: Path, overwrite: bool = False) -> None:
    """Check that `train_meta` may write to a file.

    Args:
        output_path: The meta-policy's file.
        overwrite: Whether an existing file may be replaced.

    Raises:
        ConfigError: If it is not named `*.safetensors`.
        StorageError: If it is not writable, or exists and `overwrite` is false.
    """
    check_writable(output_path, is_directory=False)
    if output_path.suffix != ".safetensors":
        raise ConfigError(f"A meta-policy is a safetensors file, so {output_path} should end in .safetensors.")
    if output_path.exists() and not overwrite:
        raise StorageError(f"{output_path} exists. Choose another --out, or add --overwrite to replace it.")
