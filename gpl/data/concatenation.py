"""Several datasets of one robot as a single `DemoDataset`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gpl.data.table import DemoDataset
from gpl.errors import DatasetError


class ConcatenatedDemos:
    """The rows of each part in order. It has the columns that all parts have, and the cameras that any has.

    Args:
        parts: Datasets that have passed `RobotLayout.check_same_robot`.
        first_episode_ids: The number to add to each part's `episode_index`.
        extra_columns: Further columns, with one value for each row of the result.
    """

    def __init__(
        self, parts: Sequence[DemoDataset], first_episode_ids: Sequence[int], extra_columns: Mapping[str, np.ndarray]
    ) -> None:
        self._parts = parts
        self._extra_columns = extra_columns
        row_counts = [len(part.get_column("episode_index")) for part in parts]
        self._first_rows = np.cumsum([0, *row_counts[:-1]])
        first_task_ids = np.cumsum([0, *(len(part.tasks) for part in parts[:-1])])
        self._column_offsets = {"episode_index": list(first_episode_ids), "task_index": first_task_ids.tolist()}

        shared_columns = [name for name in parts[0].columns if all(name in part.columns for part in parts)]
        self.columns: Sequence[str] = [*shared_columns, *extra_columns]
        self.cameras: Sequence[str] = list(dict.fromkeys(key for part in parts for key in part.cameras))
        self.tasks: Sequence[str] = [task for part in parts for task in part.tasks]
        self.fps = parts[0].fps

    def get_column(self, name: str) -> np.ndarray:
        """Return a column's value in each frame, or raise `DatasetError` if its shape differs between the parts."""
        if name in self._extra_columns:
            return self._extra_columns[name]
        arrays = [part.get_column(name) for part in self._parts]
        if name in self._column_offsets:
            arrays = [array + offset for array, offset in zip(arrays, self._column_offsets[name], strict=True)]
        shapes = sorted({array.shape[1:] for array in arrays})
        if len(shapes) > 1:
            raise DatasetError(
                f"The column {name!r} has the shape {shapes[0]} in one dataset and {shapes[1]} in another. "
                "If it holds the plans, compute them with --plan sketch."
            )
        return np.concatenate(arrays)

    def get_dimension_names(self, column: str) -> Sequence[str]:
        """Return the names in the first part that has any."""
        return next(filter(None, (part.get_dimension_names(column) for part in self._parts)), [])

    def read_images(self, rows: Sequence[int], cameras: Sequence[str]) -> dict[str, Tensor]:
        """Return each camera's images at `rows`. If their sizes differ, all get the smallest."""
        row_array = np.array(rows)
        part_indices = np.searchsorted(self._first_rows, row_array, side="right") - 1
        part_images = []
        for index in np.unique(part_indices):
            part_rows = row_array[part_indices == index] - self._first_rows[index]
            part_images.append(self._parts[index].read_images(part_rows.tolist(), cameras))
        if len(part_images) == 1:
            return part_images[0]
        original_order = np.argsort(part_indices, kind="stable").argsort()
        return {key: _concatenate_images([images[key] for images in part_images])[original_order] for key in cameras}


def _concatenate_images(batches: Sequence[Tensor]) -> Tensor:
    size = min(tuple(batch.shape[2:]) for batch in batches)
    return torch.cat([interpolate(batch, size, mode="bilinear") for batch in batches])
