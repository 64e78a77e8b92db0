"""Encodes one camera's frames of one episode as they arrive."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from jaxtyping import UInt8

from lerobot_policy_gpl.videos import RGBImage

MAX_LOSSLESS_PIXELS = 256 * 256  # In a smaller image, lossy compression would shift the colors of small objects.
LOSSY_RATE_FACTOR = 18
KEYFRAME_INTERVAL = 4  # Training reads random frames, each of which is decoded from the preceding keyframe.
SAMPLED_PIXEL_COUNT = 64  # of each frame, for the dataset's statistics
MAX_RATE_DENOMINATOR = 1001


class VideoEncoder:
    """Writes an H.264 file. It buffers no frames, and uses only the calling thread.

    Args:
        path: The output file.
        shape: The height and the width of every frame.
        fps: The number of frames per second.

    Attributes:
        info: The video's description in LeRobot's `meta/info.json`.
    """

    def __init__(self, path: Path, shape: tuple[int, int], fps: float) -> None:
        self.path = path
        height, width = shape
        supports_subsampling = height % 2 == 0 and width % 2 == 0
        is_lossy = height * width > MAX_LOSSLESS_PIXELS and supports_subsampling
        options = {
            "crf": str(LOSSY_RATE_FACTOR if is_lossy else 0),
            "g": str(KEYFRAME_INTERVAL),
            "preset": "ultrafast",
            "tune": "zerolatency",
            "x264-params": "log=0",  # errors only
        }
        rate = Fraction(fps).limit_denominator(MAX_RATE_DENOMINATOR)
        self._container = av.open(path, "w", format="mp4")
        stream = self._container.add_stream("libx264" if is_lossy else "libx264rgb", rate, options)
        assert isinstance(stream, av.VideoStream)
        stream.height = height
        stream.width = width
        stream.pix_fmt = "yuv420p" if is_lossy else "rgb24"
        stream.thread_count = 1
        self._stream = stream
        self.info = {
            "video.height": height,
            "video.width": width,
            "video.codec": "h264",
            "video.pix_fmt": "yuv420p" if is_lossy else "gbrp",
            "video.fps": fps,
            "video.channels": 3,
            "has_audio": False,
            "is_depth_map": False,
        }
        self._rng = np.random.default_rng(0)
        self._pixel_samples: list[np.ndarray] = []

    @property
    def pixel_samples(self) -> UInt8[np.ndarray, "pixel 3"]:
        """`SAMPLED_PIXEL_COUNT` random pixels of each frame."""
        return np.concatenate(self._pixel_samples)

    def encode_frame(self, image: RGBImage) -> None:
        """Append a frame."""
        frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        self._container.mux(self._stream.encode(frame))
        rows, columns = self._rng.integers(image.shape[:2], size=(SAMPLED_PIXEL_COUNT, 2)).T
        self._pixel_samples.append(image[rows, columns])

    def close(self) -> None:
        """Complete the file."""
        with self._container:
            self._container.mux(self._stream.encode())
