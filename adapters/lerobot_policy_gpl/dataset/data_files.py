"""The columns of a dataset's Parquet files, as NumPy arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpl.errors import DatasetError
from lerobot_policy_gpl.dataset.metadata import RESTORE_HINT, translate_read_errors


class DataFiles:
    """Parquet files whose rows are numbered consecutively, in the order of `paths`. Columns are read on demand.

    Attributes:
        paths: The files.
        starts: The number of each file's first row.
        file_indices: Each row's index in `paths`.

    Raises:
        DatasetError: If a file is unreadable.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._row_counts = []
        self._column_names = []
        for path in paths:
            with translate_read_errors(path), pq.ParquetFile(path) as file:
                self._row_counts.append(file.metadata.num_rows)
                self._column_names.append(set(file.schema_arrow.names))
        self.starts = np.cumsum([0, *self._row_counts[:-1]])
        self.file_indices = np.repeat(np.arange(len(paths)), self._row_counts)

    def has_column(self, name: str) -> bool:
        """Return whether any file has the column `name`."""
        return any(name in names for names in self._column_names)

    def check_column(self, name: str) -> None:
        """Raise `DatasetError` if a file that has rows lacks the column `name`."""
        for path, row_count, names in zip(self.paths, self._row_counts, self._column_names, strict=True):
            if row_count and name not in names:
                raise DatasetError(f"The data file {path} has no column {name!r}. {RESTORE_HINT}")

    def read_column(self, name: str) -> np.ndarray:
        """Return a column's value in each row. Floats are float32, integers int64, and values of unequal size objects.

        Raises:
            DatasetError: If a file is unreadable or lacks the column.
        """
        self.check_column(name)
        parts = []
        for path, row_count in zip(self.paths, self._row_counts, strict=True):
            if row_count:
                with translate_read_errors(path), pq.ParquetFile(path) as file:
                    column = file.read([name], use_threads=False).column(name)
                    parts.append(_convert_to_numpy(column.combine_chunks()))
        if len({part.shape[1:] for part in parts}) > 1:
            return np.fromiter((value for part in parts for value in part), object)
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def read_index_column(self, name: str) -> np.ndarray:
        """Return a column that must hold one non-negative integer in each row, or raise `DatasetError`."""
        values = self.read_column(name)
        is_valid = np.zeros(len(values), bool)
        if values.dtype.kind in "if" and values.size == len(values):
            values = values.ravel()
            is_valid = (values >= 0) & (values == values.round())
        if not is_valid.all():
            file_index, file_row = self.locate_row(int(is_valid.argmin()))
            raise DatasetError(
                f"`{name}` is not a non-negative integer in row {file_row} of {self.paths[file_index]}. Correct it."
            )
        return values.astype(np.int64)

    def locate_row(self, row: int) -> tuple[int, int]:
        """Return the index in `paths` of the file that holds `row`, and the row's index within that file."""
        file_index = int(self.file_indices[row])
        return file_index, row - int(self.starts[file_index])


def _convert_to_numpy(array: pa.Array) -> np.ndarray:
    if isinstance(array, pa.ExtensionArray):
        return _convert_to_numpy(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _convert_to_numpy(array.dictionary_decode())

    is_list = isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if is_list and not array.null_count and len(pc.unique(pc.list_value_length(array))) == 1:
        elements = _convert_to_numpy(array.flatten())
        return elements.reshape(len(array), len(array[0]), *elements.shape[1:])

    values = array.to_numpy(zero_copy_only=False)
    if isinstance(array, pa.StringArray | pa.LargeStringArray) and not array.null_count:
        return values.astype(str)
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    return values.astype(np.int64) if values.dtype.kind in "iu" else values
