"""The video file and the time of each row's frame, checked against the files."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import av
import numpy as np

from gpl.errors import DatasetError, summarize_error
from lerobot_policy_gpl.dataset.metadata import RESTORE_HINT, EpisodeMetadata
from lerobot_policy_gpl.dataset.rows import Rows
from lerobot_policy_gpl.videos import FrameFormat, VideoTrack

COLOR_BIT_DEPTH = 8


def check_videos_exist(root: Path, episodes: Mapping[int, EpisodeMetadata], keys: list[str]) -> None:
    """Raise `DatasetError` if a video file of `episodes` is missing for one of the cameras `keys`."""
    path_keys = {root / episode.videos[key].path: key for key in keys for episode in episodes.values()}
    missing_paths = [path for path in path_keys if not path.is_file()]
    if missing_paths:
        camera_list = ", ".join(dict.fromkeys(path_keys[path] for path in missing_paths))
        raise DatasetError(
            f"The dataset is missing {len(missing_paths)} of its {len(path_keys)} video files, of {camera_list}, "
            f"starting with {missing_paths[0]}.\n{RESTORE_HINT}"
        )


def build_video_track(
    root: Path,
    key: str,
    episodes: Mapping[int, EpisodeMetadata],
    episode_rows: Mapping[int, Rows],
    timestamps: np.ndarray,
    fps: float,
) -> VideoTrack:
    """Pair each row with a frame of its own episode's video interval.

    If the interval has one frame for each row, they are paired in order, because `timestamp` can come from a clock
    that drifts. Otherwise `timestamp` selects the frame.

    Args:
        root: The dataset's directory.
        key: The camera's feature name.
        episodes: The metadata of each episode.
        episode_rows: The rows of each episode.
        timestamps: The `timestamp` of each row.
        fps: The number of rows per second.

    Raises:
        DatasetError: If a file is unreadable or too short, or a row's frame would lie outside its episode's interval.
    """
    probe_video = cache(_probe_video)
    half_period = 0.5 / fps
    paths = {}
    times = np.empty(len(timestamps))
    for episode_id, rows in episode_rows.items():
        interval = episodes[episode_id].videos[key]
        path = paths[episode_id] = root / interval.path
        _, file_seconds = probe_video(path)
        end_seconds = file_seconds if interval.end_seconds is None else interval.end_seconds
        duration = end_seconds - interval.start_seconds

        has_frame_per_row = abs(duration - len(rows) / fps) < half_period
        offsets = np.arange(len(rows)) / fps if has_frame_per_row else timestamps[rows].astype(float)
        if not (offsets.min() > -half_period and offsets.max() < duration - half_period):
            raise DatasetError(
                f"Episode {episode_id} has {len(rows)} rows with `timestamp` from {offsets.min():.3f} to "
                f"{offsets.max():.3f} s, but its interval of {path} lasts {duration:.3f} s at {fps:g} fps.\n"
                "Restore the video, or omit the episode from `episodes` in the config."
            )
        times[rows] = interval.start_seconds + offsets
        if times[rows].max() > file_seconds - half_period:
            raise DatasetError(
                f"The video {path} ends at {file_seconds:.3f} s, but episode {episode_id} ends at "
                f"{end_seconds:.3f} s. {RESTORE_HINT}"
            )

    frame_format, _ = probe_video(next(iter(paths.values())))
    return VideoTrack(paths, times, frame_format)


def _probe_video(path: Path) -> tuple[FrameFormat, float]:
    """Return a video's format, and the end in seconds of its last packet. A truncated file's header overstates that."""
    try:
        with av.open(path) as container:
            stream = container.streams.video[0]
            container.seek(container.duration or 0)
            end_seconds = _find_end_seconds(container.demux(stream))
            if not end_seconds:  # The last keyframe is beyond the end of a truncated file.
                container.seek(0)
                end_seconds = _find_end_seconds(container.demux(stream))
            components = stream.format.components if stream.format else ()
            is_single_channel = len(components) == 1
            has_high_bit_depth = any(component.bits > COLOR_BIT_DEPTH for component in components)
            frame_format = FrameFormat(stream.height, stream.width, is_single_channel, has_high_bit_depth)
    except (av.FFmpegError, OSError, IndexError) as error:
        raise DatasetError(f"Cannot read the video {path}: {summarize_error(error)}\n{RESTORE_HINT}") from error
    return frame_format, end_seconds


def _find_end_seconds(packets: Iterable[av.Packet]) -> float:
    """Return the latest end time of the complete `packets`, or 0 if there is none."""
    end_times = [
        (packet.pts + (packet.duration or 0)) * packet.time_base
        for packet in packets
        if packet.pts is not None and not packet.is_corrupt
    ]
    return float(max(end_times, default=0))
