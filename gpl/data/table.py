"""The protocol that a dataset of demos implements, and the validated table of its frames."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.data.rollouts import IS_ROLLOUT
from gpl.errors import DatasetError
from gpl.task import ACTION, STATE

FRAME_INDEX = "frame_index"


class DemoDataset(Protocol):
    """Frames in temporal order, with each episode's frames contiguous. A row is the index of a frame.

    Attributes:
        cameras: The keys of the RGB cameras.
        columns: The names of the other features.
        tasks: The text of each `task_index`.
        fps: The number of frames per second.
    """

    cameras: Sequence[str]
    columns: Sequence[str]
    tasks: Sequence[str]
    fps: float

    def get_column(self, name: str) -> np.ndarray:
        """Return a column's value in each frame. `episode_index` and `task_index` always exist."""

    def get_dimension_names(self, column: str) -> Sequence[str]:
        """Return the names of a column's dimensions, or an empty sequence if the dataset has none."""

    def read_images(
        self, rows: Sequence[int], cameras: Sequence[str]
    ) -> dict[str, Float[Tensor, "row 3 height width"]]:
        """Return each camera's images at `rows`, with values in [0, 1]."""


class FrameTable:
    """All of a dataset's data except its images, in memory.

    Episodes are indexed from 0, whatever their `episode_index` in the dataset.

    Args:
        demos: The dataset.
        exclusions: One sentence for each part of the dataset on disk that `demos` omits, with the reason.
        excluded_episode_ids: The `episode_index` of each episode that `demos` omits as invalid or aborted.

    Attributes:
        starts: The first row of each episode.
        ends: The row after the last of each episode.
        episode_ids: The dataset's `episode_index` of each episode.
        episode: Each row's episode.
        frame_indices: The dataset's `frame_index` of each row. An episode's first is above 0 if it was trimmed.
        state: Each row's state, as float32.
        action: Each row's action, as float32.
        tasks: The distinct task texts that the rows use, stripped and sorted.
        task: Each row's index in `tasks`.

    Raises:
        DatasetError: If the state or the action is missing, or is not a finite vector of one size in every frame.
    """

    def __init__(
        self, demos: DemoDataset, exclusions: Sequence[str] = (), excluded_episode_ids: Collection[int] = ()
    ) -> None:
        self.demos = demos
        self.exclusions = list(exclusions)
        self.excluded_episode_ids = set(excluded_episode_ids)
        self.fps = demos.fps
        self._parent: FrameTable | None = None

        row_episode_ids = demos.get_column("episode_index")
        self.starts = np.flatnonzero(np.diff(row_episode_ids, prepend=-1))
        self.ends = np.append(self.starts[1:], len(row_episode_ids))
        self.episode_ids = row_episode_ids[self.starts]
        episode_indices = np.arange(len(self.starts))
        self.episode = np.repeat(episode_indices, self.ends - self.starts)
        if FRAME_INDEX in demos.columns:
            self.frame_indices = demos.get_column(FRAME_INDEX)
        else:
            self.frame_indices = np.arange(len(self)) - self.starts[self.episode]

        self.state = self.get_vectors(STATE)
        self.action = self.get_vectors(ACTION)
        self.tasks, self.task = _encode_tasks(demos)

    def __len__(self) -> int:
        return len(self.episode)

    @property
    def spans(self) -> list[slice]:
        """Each episode's rows."""
        boundaries = zip(self.starts, self.ends, strict=True)
        return [slice(start, end) for start, end in boundaries]

    @cached_property
    def is_rollout(self) -> Bool[np.ndarray, "episode"]:
        """Whether each episode is a policy's recorded rollout, and not a demo."""
        if IS_ROLLOUT not in self.demos.columns:
            return np.zeros(len(self.starts), bool)
        return self.demos.get_column(IS_ROLLOUT)[self.starts]

    @property
    def source_table(self) -> "FrameTable":
        """The table before any `select_rows`."""
        return self if self._parent is None else self._parent

    def get_untrimmed_spans(self) -> list[slice]:
        """Return each episode's rows in `source_table`. They identify an episode however many frames were trimmed."""
        source = self.source_table
        spans_by_id = dict(zip(source.episode_ids, source.spans, strict=True))
        return [spans_by_id[episode_id] for episode_id in self.episode_ids]

    def select_rows(self, rows: Int[np.ndarray, "row"], exclusions: Sequence[str]) -> "FrameTable":
        """Return the table of the ascending `rows`, with `exclusions` appended to describe the other rows."""
        subset = _RowSubset(self.demos, rows, self.frame_indices[rows])
        dropped_ids = np.setdiff1d(self.episode_ids, self.episode_ids[self.episode[rows]])
        excluded_ids = self.excluded_episode_ids.union(dropped_ids.tolist())
        table = FrameTable(subset, [*self.exclusions, *exclusions], excluded_ids)
        table._parent = self.source_table
        return table

    def compute_sha256(self, *extra_arrays: np.ndarray) -> str:
        """Return the hexadecimal SHA-256 of the tasks, episodes, states and actions, followed by `extra_arrays`."""
        digest = hashlib.sha256(repr(self.tasks).encode())
        table_arrays = (self.episode, self.state, self.action, self.task)
        for array in table_arrays + extra_arrays:
            digest.update(array.tobytes())
        return digest.hexdigest()

    def describe_row(self, row: int | np.integer) -> str:
        """Return the dataset's episode and frame index of `row`, for a message."""
        return f"episode {self.episode_ids[self.episode[row]]}, frame {self.frame_indices[row]}"

    def compute_progress(self, rows: Int[np.ndarray, "batch"]) -> Float[np.ndarray, "batch"]:
        """Return the fraction of its episode that precedes each row."""
        episodes = self.episode[rows]
        frame_indices = rows - self.starts[episodes]
        episode_lengths = self.ends[episodes] - self.starts[episodes]
        return frame_indices / episode_lengths

    def get_column(self, name: str) -> np.ndarray:
        """Return a column's value in each frame, or raise `DatasetError` if there is no such column."""
        if name not in self.demos.columns:
            column_list = ", ".join(self.demos.columns)
            raise DatasetError(f"The dataset has no column {name!r}. Its columns are {column_list}.")
        return self.demos.get_column(name)

    def get_vectors(self, name: str) -> Float[np.ndarray, "frame size"]:
        """Return a numeric column, validated and converted by `check_vectors`."""
        return self.check_vectors(self.get_column(name), f"The column {name!r}")

    def check_vectors(self, values: np.ndarray, description: str) -> Float[np.ndarray, "frame size"]:
        """Validate one value for each frame, and return the values as float32 vectors.

        Args:
            values: The frames' values.
            description: The source of `values`, with which an error message starts.

        Raises:
            DatasetError: If the values are not numeric, differ in size, or are not finite.
        """
        try:
            vectors = values.astype(np.float32).reshape(len(self), -1)
        except (ValueError, TypeError) as error:
            location = self.describe_row(find_irregular_row(values) or 0)
            raise DatasetError(
                f"{description} must be a numeric vector of the same size in each frame, but is not in {location}."
            ) from error
        is_finite = np.isfinite(vectors).all(axis=1)
        if not is_finite.all():
            first_invalid_row = np.flatnonzero(~is_finite)[0]
            location = self.describe_row(first_invalid_row)
            raise DatasetError(f"{description} has NaN or infinity in {location}. Fix or remove that episode.")
        return vectors

    def get_dimension_names(self, column: str, size: int) -> list[str]:
        """Return the names of a column's dimensions: the dataset's if it has `size` of them, else `column[index]`."""
        names = list(self.demos.get_dimension_names(column))
        if len(names) == size:
            return names
        return [f"{column}[{index}]" for index in range(size)]

    def get_action_chunks(
        self, rows: Int[np.ndarray, "batch"], length: int
    ) -> tuple[Float[Tensor, "batch chunk action"], Bool[Tensor, "batch chunk"]]:
        """Return the action chunk that starts at each row.

        Args:
            rows: The first row of each chunk.
            length: The number of actions in a chunk.

        Returns:
            The chunks in the robot's units, and a mask that is false after the end of a chunk's episode. At those
            positions the episode's last action repeats.
        """
        chunk_rows = rows[:, None] + np.arange(length)
        last_rows = self.ends[self.episode[rows], None] - 1
        chunks = self.action[np.minimum(chunk_rows, last_rows)]
        valid_mask = chunk_rows <= last_rows
        return torch.from_numpy(chunks), torch.from_numpy(valid_mask)


class _RowSubset:
    """A `DemoDataset` of some rows of another, which keep their `frame_indices`."""

    def __init__(self, demos: DemoDataset, rows: Int[np.ndarray, "row"], frame_indices: Int[np.ndarray, "row"]) -> None:
        self._demos = demos
        self._rows = rows
        self._frame_indices = frame_indices
        self.cameras = demos.cameras
        self.columns: Sequence[str] = list(dict.fromkeys([*demos.columns, FRAME_INDEX]))
        self.tasks = demos.tasks
        self.fps = demos.fps

    def get_column(self, name: str) -> np.ndarray:
        return self._frame_indices if name == FRAME_INDEX else self._demos.get_column(name)[self._rows]

    def get_dimension_names(self, column: str) -> Sequence[str]:
        return self._demos.get_dimension_names(column)

    def read_images(self, rows: Sequence[int], cameras: Sequence[str]) -> dict[str, Tensor]:
        return self._demos.read_images(self._rows[list(rows)].tolist(), cameras)


def find_irregular_row(values: np.ndarray) -> int | None:
    """Return the first index at which `values` has another shape than its most common one, or None."""
    shapes = [np.shape(value) for value in values]
    common_shape, _ = Counter(shapes).most_common(1)[0]
    return next((row for row, shape in enumerate(shapes) if shape != common_shape), None)


def encode_categories(values: np.ndarray) -> tuple[list[str], Int[np.ndarray, "frame"]]:
    """Return the distinct values as stripped and sorted strings, and each value's index among those."""
    texts = np.char.strip(values.astype(str)).ravel()
    names, indices = np.unique(texts, return_inverse=True)
    return names.tolist(), indices


def _encode_tasks(demos: DemoDataset) -> tuple[list[str], Int[np.ndarray, "frame"]]:
    """Return the task texts in use and each row's index among those. Tasks with equal texts are merged."""
    row_task_ids = demos.get_column("task_index")
    used_task_ids, row_indices = np.unique(row_task_ids, return_inverse=True)
    used_texts = np.array(demos.tasks)[used_task_ids]
    texts, text_indices = encode_categories(used_texts)
    return texts, text_indices[row_indices]
