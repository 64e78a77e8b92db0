"""A LeRobot dataset as a `DemoDataset`."""

import glob
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.utils import constants as lerobot_constants
from torch import Tensor

from gpl.data.exclusions import format_episode_ids
from gpl.data.table import find_irregular_row
from gpl.errors import ConfigError, DatasetError
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import metadata
from lerobot_policy_gpl.dataset.columns import resolve_columns
from lerobot_policy_gpl.dataset.images import ImageReader
from lerobot_policy_gpl.dataset.rows import group_rows, select_rows
from lerobot_policy_gpl.dataset.video_tracks import build_video_track, check_videos_exist
from lerobot_policy_gpl.hub import ArtifactSource
from lerobot_policy_gpl.videos import FrameFormat, VideoReader, VideoTrack, resize_image

HUB_DOWNLOAD_MARKER = ".cache/huggingface/download"  # in a directory that an earlier LeRobot downloaded


class LeRobotDemos:
    """A validated LeRobot dataset, v2.0 to v3, that implements `gpl.data.table.DemoDataset`. It is never modified.

    Args:
        source: A directory, the id of a recording under `HF_LEROBOT_HOME`, or the Hub id of a dataset to download.
        episodes: The `episode_index` of each episode to read. The default is all.
        state_columns: The columns to concatenate as the state. The default is `observation.state`.
        action_columns: The columns to concatenate as the action. The default is `action`.

    Attributes:
        features: LeRobot's description of the action and of each RGB camera, as this reader returns them.
        has_rollouts: Whether `EpisodeRecorder` wrote the dataset.
        episode_id_count: One more than the dataset's largest `episode_index`.
        videos: The reader of the cameras that are stored as video.
        exclusions: One sentence for each depth camera, and each group of invalid rows, that is not read.
        excluded_episode_ids: The episodes that are not read because their rows are invalid.

    Raises:
        DatasetError: If the dataset is missing, incomplete, empty, inconsistent or in another format.
        ConfigError: If `episodes` is empty, or an episode or a column is unknown.
    """

    def __init__(
        self,
        source: str | Path,
        episodes: Sequence[int] | None = None,
        state_columns: Sequence[str] | None = None,
        action_columns: Sequence[str] | None = None,
    ) -> None:
        artifact = _resolve_source(source)
        root = artifact.fetch_files("meta/*")
        info = self._info = metadata.read_info(root)
        episode_metadata = metadata.read_episodes(root, info)
        tasks = metadata.read_tasks(root, info)
        selected_ids = _select_episode_ids(episodes, episode_metadata)
        camera_keys = info.get_feature_keys("image", "video")
        declared_columns = [key for key in info.features if key not in camera_keys]
        self.has_rollouts = info.has_rollouts
        self.episode_id_count = max(episode_metadata) + 1
        if self.has_rollouts:  # A recorder stores the state and the action already concatenated.
            state_columns = action_columns = None
        self._sources = resolve_columns({STATE: state_columns, ACTION: action_columns}, declared_columns)

        # The metadata and the arguments are valid, so the download is not wasted.
        video_keys = [key for key in info.get_feature_keys("video") if not _has_depth_flag(info.features[key])]
        artifact.fetch_files(*_list_file_patterns(info, episode_metadata, selected_ids, video_keys))
        selection = select_rows(root, info, episode_metadata, selected_ids)
        self._files = selection.files
        self._rows = selection.rows
        self.exclusions = selection.exclusions
        self.excluded_episode_ids = selection.excluded_episode_ids
        self._index_columns = {
            name: self._files.read_index_column(name)[self._rows]
            for name in ("episode_index", "frame_index", "task_index")
        }

        self.fps: float = info.fps
        self.tasks: Sequence[str] = list(tasks.values())
        self._index_columns["task_index"] = self._find_task_indices(list(tasks))
        stored_columns = filter(self._files.has_column, declared_columns)
        self.columns: Sequence[str] = list(dict.fromkeys([*stored_columns, *self._sources, *self._index_columns]))

        tracks = self._build_video_tracks(root, episode_metadata, video_keys)
        self.videos = VideoReader(tracks, self._index_columns["episode_index"], self.fps)
        self._images = ImageReader(root, self._files)
        self._frame_formats = self._select_rgb_cameras(camera_keys)
        self.cameras: Sequence[str] = list(self._frame_formats)

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        features: dict[str, dict[str, Any]] = {ACTION: {"names": self.get_dimension_names(ACTION)}}
        for key, frame_format in self._frame_formats.items():
            features[key] = {"shape": (frame_format.height, frame_format.width, 3)}
        return features

    def add_alias(self, name: str, column: str) -> None:
        """Make `column` readable as `name` too."""
        self._sources[name] = [column]
        self.columns = list(dict.fromkeys([*self.columns, name]))

    def get_column(self, name: str) -> np.ndarray:
        """Return a column's value in each frame."""
        if name in self._index_columns:
            return self._index_columns[name].copy()
        sources = self._sources.get(name, [name])
        if len(sources) == 1:
            return self._read_stored_column(sources[0])
        return np.hstack([self._read_matrix(source) for source in sources])

    def get_dimension_names(self, column: str) -> list[str]:
        """Return the names of a column's dimensions, or an empty list if the dataset has none."""
        sources = self._sources.get(column, [column])
        source_names = [metadata.flatten_names(self._info.features.get(key, {}).get("names")) for key in sources]
        if len(sources) == 1:
            return source_names[0]

        flat_names = [name for names in source_names for name in names]
        has_duplicates = len(set(flat_names)) < len(flat_names)
        joined_names = []
        for source, names in zip(sources, source_names, strict=True):
            size = self._read_matrix(source).shape[1]
            if len(names) != size:
                joined_names += [source] if size == 1 else [f"{source}[{index}]" for index in range(size)]
            else:
                joined_names += [f"{source}.{name}" for name in names] if has_duplicates else names
        return joined_names

    def read_images(self, rows: Sequence[int], cameras: Sequence[str]) -> dict[str, Tensor]:
        """Return each camera's images at `rows`, with their channels first and values in [0, 1]."""
        return {key: self._read_camera(key, list(rows)) / 255 for key in cameras}

    def _read_camera(self, key: str, rows: list[int]) -> Tensor:
        if key in self.videos.tracks:
            return self.videos.read_frames(key, rows)
        images = []
        for row in rows:
            image = self._images.read_image(key, self._rows[row], self._describe_row(row))
            images.append(resize_image(image, self._frame_formats[key]))
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()

    def _read_stored_column(self, name: str) -> np.ndarray:
        values = self._files.read_column(name)[self._rows]
        has_array_objects = values.dtype == object and isinstance(values[0], np.ndarray)
        if has_array_objects and find_irregular_row(values) is None:
            return np.stack(list(values))  # Only rows that are not read have another size.
        return values

    def _read_matrix(self, name: str) -> np.ndarray:
        values = self._read_stored_column(name)
        if values.dtype.kind not in "bif":
            location = self._describe_row(find_irregular_row(values) or 0)
            raise DatasetError(f"The column {name!r} must be a numeric vector of one size, but is not in {location}.")
        return values.astype(np.float32).reshape(len(values), -1)

    def _describe_row(self, row: int) -> str:
        return f"episode {self._index_columns['episode_index'][row]}, frame {self._index_columns['frame_index'][row]}"

    def _find_task_indices(self, task_ids: list[int]) -> np.ndarray:
        """Return each row's index in the ascending `task_ids`, which may have gaps."""
        row_task_ids = self._index_columns["task_index"]
        is_known = np.isin(row_task_ids, task_ids)
        if not is_known.all():
            row = int(is_known.argmin())
            raise DatasetError(
                f"`task_index` is {row_task_ids[row]} in {self._describe_row(row)}, but meta/tasks has no such task. "
                "Add its text there."
            )
        return np.searchsorted(task_ids, row_task_ids)

    def _build_video_tracks(
        self, root: Path, episodes: Mapping[int, metadata.EpisodeMetadata], keys: list[str]
    ) -> dict[str, VideoTrack]:
        if not keys:
            return {}
        episode_rows = group_rows(self._index_columns["episode_index"])
        check_videos_exist(root, {episode_id: episodes[episode_id] for episode_id in episode_rows}, keys)
        timestamps = self._read_matrix("timestamp")[:, 0]
        return {key: build_video_track(root, key, episodes, episode_rows, timestamps, self.fps) for key in keys}

    def _select_rgb_cameras(self, keys: Sequence[str]) -> dict[str, FrameFormat]:
        """Return the format of each camera that does not hold depth, and append the others to `exclusions`."""
        frame_formats = {}
        for key in keys:
            if not _has_depth_flag(self._info.features[key]):
                track = self.videos.tracks.get(key)
                frame_format = track.frame_format if track else self._images.read_format(key, self._rows[0])
                is_depth = frame_format.is_single_channel and (
                    frame_format.has_high_bit_depth or "depth" in key.lower()
                )
                if not is_depth:
                    frame_formats[key] = frame_format
                    continue
            self.exclusions.append(f"The camera {key} is left out: it holds depth maps.")
        return frame_formats


def resolve_location(source: str | Path) -> str:
    """Return a dataset's absolute directory, or its Hub id with any revision. It raises `ConfigError` for neither."""
    return str(_resolve_source(source).directory or source)


def _resolve_source(source: str | Path) -> ArtifactSource:
    """As in LeRobot, a recording under `HF_LEROBOT_HOME` takes precedence over the Hub repository of the same id."""
    artifact = ArtifactSource(source, kind="dataset")
    recording = lerobot_constants.HF_LEROBOT_HOME / source
    is_recording = (recording / metadata.INFO_FILE).exists() and not (recording / HUB_DOWNLOAD_MARKER).exists()
    if artifact.directory is None and is_recording:
        return ArtifactSource(recording, kind="dataset")
    return artifact


def _select_episode_ids(requested_ids: Sequence[int] | None, known_ids: Collection[int]) -> list[int]:
    if requested_ids is None:
        return list(known_ids)
    unknown_ids = [episode_id for episode_id in requested_ids if episode_id not in known_ids]
    if unknown_ids or not len(requested_ids):
        cause = f"includes {unknown_ids[0]}" if unknown_ids else "is empty"
        raise ConfigError(f"`episodes` must select from {format_episode_ids(known_ids)}, but it {cause}.")
    return sorted(set(requested_ids))


def _list_file_patterns(
    info: metadata.DatasetInfo,
    episodes: Mapping[int, metadata.EpisodeMetadata],
    selected_ids: Sequence[int],
    video_keys: Sequence[str],
) -> list[str]:
    """Return the glob patterns of the files to download. Matching thousands of exact paths would be quadratic."""
    selected_episodes = [episodes[episode_id] for episode_id in selected_ids]
    video_paths = {episode.videos[key].path for episode in selected_episodes for key in video_keys}
    if len(selected_ids) == len(episodes):
        video_directories = {Path(path).parent.as_posix() for path in video_paths}
        return [info.data_pattern, *(f"{glob.escape(directory)}/*" for directory in sorted(video_directories))]
    data_paths = {episode.data_path for episode in selected_episodes}
    return [glob.escape(path) for path in sorted(data_paths | video_paths)]


def _has_depth_flag(feature: Mapping[str, Any]) -> bool:
    video_info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(video_info.get("is_depth_map") or video_info.get("video.is_depth_map"))
