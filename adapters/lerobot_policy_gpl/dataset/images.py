"""The cameras whose images are stored in the data files."""

import glob
import io
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from gpl.errors import DatasetError, StorageError, summarize_error
from lerobot_policy_gpl.dataset.data_files import DataFiles
from lerobot_policy_gpl.dataset.metadata import RESTORE_HINT, translate_read_errors
from lerobot_policy_gpl.videos import FrameFormat, RGBImage

HIGH_BIT_DEPTH_MODES = ("I", "F")  # Pillow's modes of 16 and 32 bits start with these.
GRAYSCALE_MODES = ("1", "L", "LA")


class ImageReader:
    """Decodes the image columns of `files`. Thread-safe.

    Args:
        root: The dataset's directory, to which an image's path is relative.
        files: The data files.
    """

    def __init__(self, root: Path, files: DataFiles) -> None:
        self._root = root
        self._files = files
        self._columns: dict[tuple[str, int], pa.ChunkedArray] = {}
        self._lock = Lock()

    def read_format(self, key: str, row: int) -> FrameFormat:
        """Return the format of the first image of the camera `key` in the file that holds `row`.

        Raises:
            DatasetError: If a file lacks the column, or the image cannot be decoded.
        """
        self._files.check_column(key)
        file_index, _ = self._files.locate_row(row)
        path = self._files.paths[file_index]
        with translate_read_errors(path), pq.ParquetFile(path) as file:
            first_batch = next(file.iter_batches(batch_size=1, columns=[key]))
        image = self._decode_record(first_batch[key][0].as_py(), f"{key} in the first row of {path}")
        has_high_bit_depth = image.mode.startswith(HIGH_BIT_DEPTH_MODES)
        is_single_channel = has_high_bit_depth or image.mode in GRAYSCALE_MODES
        return FrameFormat(image.height, image.width, is_single_channel, has_high_bit_depth)

    def read_image(self, key: str, row: int, location: str) -> RGBImage:
        """Return an image as RGB. A single channel is replicated, and an alpha channel is dropped.

        Args:
            key: The camera's feature name.
            row: A row of the data files.
            location: The row's episode and frame, for an error message.

        Raises:
            DatasetError: If the image is missing or cannot be decoded.
            StorageError: If the cache of the `datasets` library cannot be written.
        """
        file_index, file_row = self._files.locate_row(row)
        with self._lock:
            if (key, file_index) not in self._columns:
                self._columns[key, file_index] = _map_column(self._files.paths[file_index], key)
        record = self._columns[key, file_index][file_row].as_py()
        return np.asarray(self._decode_record(record, f"{key} in {location}").convert("RGB"))

    def _decode_record(self, record: Any, description: str) -> Image.Image:
        """Decode an image's bytes, its path, or a mapping with either."""
        if isinstance(record, dict):
            record = record.get("bytes") or record.get("path")
        try:
            content = (self._root / record).read_bytes() if isinstance(record, str) else record
            return ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        except (OSError, ValueError, TypeError, SyntaxError) as error:
            raise DatasetError(
                f"Cannot decode the image {description}: {summarize_error(error)}\n{RESTORE_HINT}"
            ) from error


def _map_column(path: Path, key: str) -> pa.ChunkedArray:
    """Memory-map a column through the `datasets` cache. Parquet has no random access, and images can exceed the RAM."""
    import datasets  # A slow import, which a dataset of videos does not need.

    datasets.disable_progress_bars()
    with translate_read_errors(path):
        features = datasets.Features.from_arrow_schema(pa.schema([pq.read_schema(path).field(key)]))
    try:
        dataset = datasets.Dataset.from_parquet(glob.escape(str(path)), features=features, columns=[key])
    except (OSError, datasets.exceptions.DatasetsError) as error:
        cause = error.__cause__ or error
        is_cache_error = isinstance(cause, OSError) and (cause.errno is not None or "disk space" in str(cause))
        if not is_cache_error:
            raise DatasetError(f"Cannot read {key} from {path}: {summarize_error(cause)}\n{RESTORE_HINT}") from error
        raise StorageError(
            f"Cannot cache the images of {path} in {datasets.config.HF_DATASETS_CACHE}: {summarize_error(cause)}\n"
            "Free disk space or set HF_DATASETS_CACHE, and repeat the command."
        ) from error
    return dataset.data.column(key)
