"""The rows of the data files that agree with the episode metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from jaxtyping import Int

from gpl.data.exclusions import format_episode_ids
from gpl.errors import DatasetError
from lerobot_policy_gpl.dataset.data_files import DataFiles
from lerobot_policy_gpl.dataset.metadata import RESTORE_HINT, DatasetInfo, EpisodeMetadata

type Rows = Int[np.ndarray, "row"]

MAX_INVALID_EPISODE_FRACTION = 0.5  # Above it, the dataset is refused.
NUMERIC_DTYPES = ("float16", "float32", "float64")  # of the columns by which repeated rows are compared


@dataclass(frozen=True)
class RowSelection:
    """The valid rows of a dataset.

    Attributes:
        files: The data files.
        rows: The valid rows of `files`, sorted by episode and frame.
        exclusions: One sentence for each group of rows that is not in `rows`.
        excluded_episode_ids: The selected episodes that have no row in `rows`.
    """

    files: DataFiles
    rows: Rows
    exclusions: list[str]
    excluded_episode_ids: set[int]


def select_rows(
    root: Path, info: DatasetInfo, episodes: Mapping[int, EpisodeMetadata], selected_ids: Sequence[int]
) -> RowSelection:
    """Check the rows of some episodes against their metadata.

    Args:
        root: The dataset's directory.
        info: Its `meta/info.json`.
        episodes: The metadata of all its episodes.
        selected_ids: The episodes to read, in ascending order.

    Raises:
        DatasetError: If a data file is missing or unreadable, or most of the selected episodes are invalid.
    """
    declared_paths = {episode_id: root / episodes[episode_id].data_path for episode_id in selected_ids}
    files, episode_rows = _open_data_files(root, info, declared_paths, is_subset=len(selected_ids) < len(episodes))
    checker = _EpisodeChecker(files, info)

    valid_rows = []
    faults = {}
    stale_ids = episode_rows.keys() - episodes.keys()
    repeated_ids = []
    for episode_id in selected_ids:
        stored_rows = episode_rows.get(episode_id, np.empty(0, np.int64))
        current_rows = checker.drop_stale_rows(stored_rows, declared_paths[episode_id])
        rows = checker.drop_repeated_rows(current_rows)
        if fault := checker.find_fault(rows, episodes[episode_id]):
            faults[episode_id] = fault
            continue
        valid_rows.append(rows)
        if len(current_rows) < len(stored_rows):
            stale_ids.add(episode_id)
        if len(rows) < len(current_rows):
            repeated_ids.append(episode_id)

    if len(faults) > MAX_INVALID_EPISODE_FRACTION * len(selected_ids):
        episode_id, fault = next(iter(faults.items()))
        raise DatasetError(
            f"In {root}, {len(faults)} of {len(selected_ids)} episodes disagree with their metadata: "
            f"{format_episode_ids(faults)}. Episode {episode_id} {fault}.\n"
            "Restore the data files, or list the valid episodes under `episodes` in the config."
        )
    exclusions = [f"Episode {episode_id} is left out: it {fault}." for episode_id, fault in faults.items()]
    if stale_ids:
        exclusions.append(
            f"Stale rows of {format_episode_ids(stale_ids)} are left out: the episode metadata does not list them."
        )
    if repeated_ids:
        exclusions.append(f"Repeated rows of {format_episode_ids(repeated_ids)} are left out: each frame is used once.")
    return RowSelection(files, np.concatenate(valid_rows), exclusions, set(faults))


def group_rows(values: Int[np.ndarray, "row"]) -> dict[int, Rows]:
    """Return the ascending indices at which each distinct value occurs in `values`."""
    order = np.argsort(values, kind="stable")
    distinct_values, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct_values.tolist(), np.split(order, starts)[1:], strict=True))


def _open_data_files(
    root: Path, info: DatasetInfo, declared_paths: Mapping[int, Path], is_subset: bool
) -> tuple[DataFiles, dict[int, Rows]]:
    """Return the data files and each episode's rows. For a subset, only the declared files are read if they suffice.

    A merged dataset's metadata can name the wrong file for an episode, which LeRobot reads nonetheless.
    """
    all_paths = sorted(root.glob(info.data_pattern))
    subset_paths = sorted(set(declared_paths.values()).intersection(all_paths))
    for paths in [subset_paths, all_paths] if is_subset else [all_paths]:
        files = DataFiles(paths)
        episode_rows = group_rows(files.read_index_column("episode_index"))
        absent_ids = declared_paths.keys() - episode_rows.keys()
        if not absent_ids:
            break

    ids_without_file = sorted(episode_id for episode_id in absent_ids if not declared_paths[episode_id].exists())
    if ids_without_file:
        raise DatasetError(
            f"The data files of {format_episode_ids(ids_without_file)} are missing, "
            f"starting with {declared_paths[ids_without_file[0]]}. {RESTORE_HINT}"
        )
    return files, episode_rows


class _EpisodeChecker:
    """Checks the rows of one episode at a time."""

    def __init__(self, files: DataFiles, info: DatasetInfo) -> None:
        self._files = files
        self._frame_indices = files.read_index_column("frame_index")
        self._file_indices = {path: index for index, path in enumerate(files.paths)}
        self._numeric_columns = list(filter(files.has_column, info.get_feature_keys(*NUMERIC_DTYPES)))
        self._read_column = cache(files.read_column)

    def drop_stale_rows(self, rows: Rows, declared_path: Path) -> Rows:
        """Return those of `rows` that are in the file `declared_path`, or all of them if none is."""
        is_in_declared_file = self._files.file_indices[rows] == self._file_indices.get(declared_path, -1)
        return rows[is_in_declared_file] if is_in_declared_file.any() else rows

    def drop_repeated_rows(self, rows: Rows) -> Rows:
        """Sort `rows` by frame, and keep one row of each frame if all repetitions have equal values."""
        rows = rows[np.argsort(self._frame_indices[rows], kind="stable")]
        is_repetition = np.diff(self._frame_indices[rows], prepend=-1) == 0
        if not is_repetition.any():
            return rows
        repetitions = np.flatnonzero(is_repetition)
        for values in map(self._read_column, self._numeric_columns):
            if not all(map(np.array_equal, values[rows[repetitions]], values[rows[repetitions - 1]])):
                return rows
        return rows[~is_repetition]

    def find_fault(self, rows: Rows, episode: EpisodeMetadata) -> str | None:
        """Return a predicate that says how the sorted `rows` differ from the frames of `episode`, or None."""
        if not len(rows):
            return f"has no rows in {episode.data_path}"
        frame_indices = self._frame_indices[rows]
        steps = np.diff(frame_indices)
        if (steps == 0).any():
            return f"has different rows for frame {frame_indices[steps.argmin()]}"
        if (steps > 1).any():
            return f"has no row for frame {frame_indices[(steps > 1).argmax()] + 1}"
        if len(rows) != episode.length:
            return f"has {len(rows)} rows, but its `length` is {episode.length}"
        return None
