"""What distinguishes a dataset of an agent's rollouts from one of demos. Standard library only."""

from pathlib import Path

from gpl.errors import StorageError
from gpl.utils.argument_checks import IGNORED_FILENAMES, read_robot_type
from gpl.utils.files import check_writable

ROLLOUT_ROBOT_TYPE = "gpl_rollouts"  # in meta/info.json
STAGING_DIRECTORY = ".gpl-recording"  # It exists while a recorder is open, and after one was killed.
OUTCOME = "outcome"  # a column: `SUCCESS_OUTCOME`, "failure", "void" or "unknown"
SCORE = "score"  # a column, which is NaN if the outcome is void or unknown
SUCCESS_OUTCOME = "success"


def check_rollout_output(directory: Path) -> None:
    """Raise `StorageError` unless `directory` is writable, and is new, empty or an earlier recording of rollouts."""
    check_writable(directory, is_directory=True)
    if (directory / "meta" / "info.json").exists():
        is_allowed = read_robot_type(directory) == ROLLOUT_ROBOT_TYPE
    else:
        names = {path.name for path in directory.glob("*")} - IGNORED_FILENAMES
        is_allowed = not names or STAGING_DIRECTORY in names  # A recorder was killed before its first commit.
    if not is_allowed:
        raise StorageError(
            f"{directory} holds files that --record did not write. "
            "Choose a new or empty directory, or an earlier recording of rollouts."
        )
