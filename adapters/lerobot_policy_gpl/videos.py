"""A dataset's video frames. Seeking in a video is slow, so a fit decodes each frame once, into a SQLite file of JPEGs.

Resizing and JPEG coding use OpenCV, which releases the GIL. PyTorch would start a thread pool in every worker.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from threading import Event, Lock

import av
import cv2
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from jaxtyping import UInt8
from joblib import cpu_count
from PIL import Image, ImageOps
from torch import Tensor

from gpl.errors import DatasetError, StorageError, summarize_error
from gpl.utils.progress import track_progress

type RGBImage = UInt8[np.ndarray, "height width 3"]

JPEG_QUALITY = 95
# Each segment costs one seek, which decodes up to a keyframe interval. A worker holds one segment's JPEGs in memory.
MAX_SEGMENT_FRAMES = 512
STORE_TIMEOUT_SECONDS = 600  # for a lock that another process holds


@dataclass(frozen=True)
class FrameFormat:
    """The size in pixels and the pixel format of a camera's first frame. A high bit depth is more than 8 bits."""

    height: int
    width: int
    is_single_channel: bool = False
    has_high_bit_depth: bool = False


@dataclass(frozen=True)
class VideoTrack:
    """The location of one camera's frames.

    Attributes:
        paths: The video file of each episode, by `episode_index`.
        times: The time of each row's frame, in seconds from the start of its file.
        frame_format: The format to whose size all frames are resized.
    """

    paths: Mapping[int, Path]
    times: np.ndarray
    frame_format: FrameFormat


class _MissingFrameError(Exception):
    """A video has no frame at a requested time."""


class VideoReader:
    """Reads the frames of a dataset's video cameras by row.

    Args:
        tracks: The track of each camera, by its feature name.
        episodes: The `episode_index` of each row.
        fps: The number of rows per second.
    """

    def __init__(self, tracks: Mapping[str, VideoTrack], episodes: np.ndarray, fps: float) -> None:
        self.tracks = tracks
        self.episodes = episodes
        self.fps = fps
        self._store: sqlite3.Connection | None = None
        self._store_lock = Lock()  # Threads share one connection, which must not close during a query.

    def read_frames(self, key: str, rows: Sequence[int]) -> UInt8[Tensor, "row 3 height width"]:
        """Read frames from the JPEG store inside `cache_frames`, and from the video outside it. Thread-safe.

        Args:
            key: The camera's feature name.
            rows: Row indices, in any order.

        Returns:
            The RGB frames, in the order of `rows`.

        Raises:
            DatasetError: If a video cannot be decoded.
        """
        jpegs = self._read_jpegs(key, rows)
        if jpegs is None:
            images = [image for row in rows for image in self.decode_rows(key, [row])]
        else:
            images = [_decode_jpeg(jpeg) for jpeg in jpegs]
        channels_first = np.array([cv2.split(image) for image in images])
        return torch.from_numpy(channels_first)

    def decode_rows(self, key: str, rows: Sequence[int]) -> Iterator[RGBImage]:
        """Decode frames from the video in one pass.

        Args:
            key: The camera's feature name.
            rows: Row indices of one episode, in ascending order of timestamp.

        Yields:
            The full-size frame of each row.

        Raises:
            DatasetError: If the video cannot be decoded, or has no frame within half a period of a row's timestamp.
        """
        episode = int(self.episodes[rows[0]])
        track = self.tracks[key]
        path = track.paths[episode]
        times = [float(track.times[row]) for row in rows]
        half_frame_period = 0.5 / self.fps
        try:
            for image in _decode_video(path, times, tolerance=half_frame_period):
                yield resize_image(image, track.frame_format)
        except (av.FFmpegError, _MissingFrameError, OSError) as error:
            raise DatasetError(f"Cannot decode episode {episode} from {path}: {summarize_error(error)}") from error

    @contextmanager
    def cache_frames(
        self,
        cameras: Sequence[str],
        size: int,
        path: Path,
        fill: bool = True,
    ) -> Iterator[None]:
        """Make `read_frames` read from a JPEG store until the context exits.

        Args:
            cameras: Feature names of the cameras to store. Those that are not videos are skipped.
            size: The maximum height and width of a stored frame, in pixels.
            path: The store's SQLite file. Segments that it already holds are not decoded again.
            fill: Whether this process decodes the missing segments. If false, another process must.

        Raises:
            DatasetError: If a video cannot be decoded.
            StorageError: If the store cannot be written. It keeps its complete segments.
        """
        keys = [key for key in cameras if key in self.tracks]
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                store = sqlite3.connect(path, timeout=STORE_TIMEOUT_SECONDS, check_same_thread=False)
                stack.callback(store.close)
                if fill and keys:
                    self._fill_store(store, keys, size)
            except (OSError, sqlite3.Error) as error:
                raise StorageError(
                    f"Cannot cache the video frames in {path}: {summarize_error(error)}.\n"
                    "Free disk space, or delete that file if it is damaged. Repeat the command to resume."
                ) from error
            try:
                self._store = store
                yield
            finally:
                with self._store_lock:
                    self._store = None

    def _read_jpegs(self, key: str, rows: Sequence[int]) -> list[bytes] | None:
        """Return the stored JPEG of each row, or None if no store is open."""
        query = "SELECT jpeg FROM frames WHERE camera = ? AND row = ?"
        with self._store_lock:
            if self._store is None:
                return None
            jpegs = []
            for row in rows:
                (jpeg,) = self._store.execute(query, (key, row)).fetchone()
                jpegs.append(jpeg)
            return jpegs

    def _fill_store(self, store: sqlite3.Connection, keys: Sequence[str], size: int) -> None:
        """Decode the missing segments on every available core. Each is one transaction, so a fit can resume."""
        store.execute("CREATE TABLE IF NOT EXISTS frames (camera, row, jpeg, PRIMARY KEY (camera, row))")
        missing_segments = self._find_missing_segments(store, keys)
        cancelled = Event()

        def store_segment(key: str, rows: Sequence[int]) -> None:
            records = []
            images = self.decode_rows(key, rows)
            for row, image in zip(rows, images, strict=True):
                if cancelled.is_set():
                    return
                jpeg = _encode_jpeg(downscale_image(image, size))
                records.append((key, row, jpeg))
            with self._store_lock, store:
                store.executemany("INSERT OR REPLACE INTO frames VALUES (?, ?, ?)", records)

        pool = ThreadPoolExecutor(cpu_count())  # joblib's count respects CPU affinity and a container's quota.
        try:
            futures = [pool.submit(store_segment, key, rows) for key, rows in missing_segments]
            for future in track_progress(futures, "Decoding the videos"):
                future.result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)

    def _find_missing_segments(self, store: sqlite3.Connection, keys: Sequence[str]) -> list[tuple[str, Sequence[int]]]:
        """Return the camera key and the rows of each segment that `store` does not hold completely."""
        stored_frames = set(store.execute("SELECT camera, row FROM frames"))
        missing_segments = []
        for key in keys:
            for rows in self._iter_segments(key):
                is_stored = all((key, row) in stored_frames for row in rows)
                if not is_stored:
                    missing_segments.append((key, rows))
        return missing_segments

    def _iter_segments(self, key: str) -> Iterator[Sequence[int]]:
        """Yield the rows in segments: at most `MAX_SEGMENT_FRAMES` rows of one episode, sorted by timestamp."""
        rows = range(len(self.episodes))
        for _, episode_rows in groupby(rows, key=lambda row: self.episodes[row]):
            sorted_rows = sorted(episode_rows, key=lambda row: self.tracks[key].times[row])
            yield from batched(sorted_rows, MAX_SEGMENT_FRAMES)


def resize_image(image: RGBImage, frame_format: FrameFormat) -> RGBImage:
    """Return `image` at the size of `frame_format`, padded with black if its aspect ratio differs."""
    if image.shape[:2] == (frame_format.height, frame_format.width):
        return image
    size = (frame_format.width, frame_format.height)
    return np.asarray(ImageOps.pad(Image.fromarray(image), size, Image.Resampling.BILINEAR))


def downscale_image(image: RGBImage, size: int) -> RGBImage:
    """Downscale as LeRobot does a live image: bilinear interpolation in float32, with no antialiasing.

    Args:
        image: The frame to downscale.
        size: The maximum height and width of the result, in pixels.

    Returns:
        The frame with its aspect ratio preserved, or `image` itself if it is already within `size`.
    """
    height, width, _ = image.shape
    ratio = max(height, width) / size
    if ratio <= 1:
        return image
    output_size = (int(width / ratio), int(height / ratio))
    float_image = image.astype(np.float32)
    resized_image = cv2.resize(float_image, output_size, interpolation=cv2.INTER_LINEAR)
    return resized_image.round().astype(np.uint8)


def _decode_video(path: Path, timestamps: Sequence[float], tolerance: float) -> Iterator[RGBImage]:
    """Yield the frames that LeRobot's decoder selects for the ascending `timestamps`.

    LeRobot's converts and retains every frame from the preceding keyframe on. This converts only the selected frames.
    """
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1  # Segments are decoded in parallel instead.
        assert stream.time_base is not None
        first_pts = round(timestamps[0] / stream.time_base)
        container.seek(first_pts - 1, stream=stream)
        frames = container.decode(stream)
        reformatter = VideoReformatter()
        for frame in _select_nearest_frames(frames, timestamps, tolerance):
            yield reformatter.reformat(frame, format="rgb24").to_ndarray()


def _select_nearest_frames(
    frames: Iterable[av.VideoFrame], timestamps: Sequence[float], tolerance: float
) -> Iterator[av.VideoFrame]:
    """Yield the frame nearest to each timestamp. Both inputs ascend in time, and `tolerance` is in seconds."""
    timed_frames = (frame for frame in frames if frame.pts is not None)
    previous = None
    current = next(timed_frames, None)
    for timestamp in timestamps:
        while current is not None and current.time < timestamp:
            previous = current
            current = next(timed_frames, None)
        neighbors = [frame for frame in (previous, current) if frame is not None]
        distances = [abs(frame.time - timestamp) for frame in neighbors]
        if not distances or min(distances) > tolerance:
            raise _MissingFrameError(f"the video has no frame within {tolerance:.3f} s of {timestamp:.3f} s.")
        nearest_index = distances.index(min(distances))
        yield neighbors[nearest_index]


def _encode_jpeg(image: RGBImage) -> bytes:
    quality = (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
    # Chroma subsampling would blur the color of small objects.
    sampling = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, jpeg = cv2.imencode(".jpg", bgr_image, quality + sampling)
    return jpeg.tobytes()


def _decode_jpeg(jpeg: bytes) -> RGBImage:
    bgr_image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert bgr_image is not None
    return cv2.cvtColor(bgr_image, cv2.COLOR_BGR2RGB)
