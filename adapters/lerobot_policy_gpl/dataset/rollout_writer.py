"""The files of a dataset of rollouts, in LeRobot's format v3.

LeRobot's own writer keeps Parquet files open across episodes, and they are unreadable after a kill. Here each episode
has its own files, each is renamed into its final path, and replacing `meta/info.json` commits the episode.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.datasets import utils as lerobot_utils
from lerobot.datasets.compute_stats import aggregate_stats, get_feature_stats
from lerobot.datasets.feature_utils import get_hf_features_from_features
from lerobot.datasets.io_utils import load_info, load_stats
from lerobot.utils.constants import DEFAULT_FEATURES
from lerobot.utils.utils import flatten_dict

from gpl.data.rollouts import OUTCOME, ROLLOUT_ROBOT_TYPE, SCORE, STAGING_DIRECTORY, check_rollout_output
from gpl.errors import DatasetError, StorageError
from gpl.utils.files import open_atomic_path, write_atomically
from lerobot_policy_gpl.dataset import metadata
from lerobot_policy_gpl.dataset.video_encoder import VideoEncoder

FORMAT_VERSION = "v3.0"
OUTCOME_FEATURES = {
    OUTCOME: {"dtype": "string", "shape": (1,), "names": None},
    SCORE: {"dtype": "float32", "shape": (1,), "names": None},
}

type Features = dict[str, dict[str, Any]]
type Statistics = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class RolloutOutcome:
    """The values of an episode's columns `OUTCOME` and `SCORE`."""

    label: str = "unknown"
    score: float = np.nan


class RolloutWriter:
    """Appends episodes to a dataset, which it locks until `close`. It is not thread-safe.

    Args:
        root: A new or empty directory, or a dataset that this class wrote.
        fps: The number of frames per second.
        features: LeRobot's description of each camera and column, except the outcome and the indices. The `shape` of
            a camera may be None, and its first video then determines it.

    Attributes:
        staging_directory: Where to encode the videos of the episodes in progress.

    Raises:
        StorageError: If `root` is not writable, holds other files, or is locked by another writer.
        DatasetError: If the existing dataset has another frame rate or other features.
    """

    def __init__(self, root: Path, fps: float, features: Features) -> None:
        check_rollout_output(root)
        self.root = root
        self.fps = fps
        self.staging_directory = root / STAGING_DIRECTORY
        all_features = features | OUTCOME_FEATURES | DEFAULT_FEATURES
        self._info = lerobot_utils.DatasetInfo(FORMAT_VERSION, fps, all_features, robot_type=ROLLOUT_ROBOT_TYPE)  # type: ignore[arg-type]
        self._tasks: list[str] = []
        self._statistics: list[Statistics] = []  # the aggregate of all episodes, if there are any
        self._lock_descriptor = _lock_directory(root)
        try:
            if (root / metadata.INFO_FILE).exists():
                self._load_dataset()
            self._remove_uncommitted_files()
        except BaseException:
            os.close(self._lock_descriptor)
            raise

    @property
    def episode_count(self) -> int:
        """The number of committed episodes."""
        return self._info.total_episodes

    def resolve_image_shape(self, key: str, default: tuple[int, int]) -> tuple[int, int]:
        """Return a camera's height and width. If it has none yet, it is assigned `default`."""
        feature = self._info.features[key]
        feature["shape"] = feature["shape"] or (*default, 3)
        height, width, _ = feature["shape"]
        return height, width

    def append_episode(
        self, columns: Mapping[str, list], tasks: list[str], videos: Mapping[str, VideoEncoder], outcome: RolloutOutcome
    ) -> int:
        """Commit an episode, and return its `episode_index`.

        Args:
            columns: Each frame's value of the constructor's features, except the cameras.
            tasks: Each frame's instruction.
            videos: Each camera's closed encoder. Its file is moved into the dataset.
            outcome: The outcome, as far as it is known.
        """
        episode_index = self.episode_count
        frame_indices = np.arange(len(tasks))
        self._tasks = list(dict.fromkeys([*self._tasks, *tasks]))
        arrays = {key: np.array(values) for key, values in columns.items()} | {
            "timestamp": frame_indices / self._info.fps,
            "frame_index": frame_indices,
            "episode_index": np.full(len(tasks), episode_index),
            "index": self._info.total_frames + frame_indices,
            "task_index": np.array([self._tasks.index(task) for task in tasks]),
        }
        statistics = _compute_statistics(arrays, videos, len(tasks))

        for key, video in videos.items():
            self._move_video(key, video, episode_index)
        self._write_frames(episode_index, arrays, outcome)
        self._write_tasks()
        self._statistics = [aggregate_stats([*self._statistics, statistics])]
        self._write_json(lerobot_utils.STATS_PATH, lerobot_utils.serialize_dict(self._statistics[0]))
        self._write_episode_metadata(episode_index, tasks, statistics)

        info = replace(
            self._info,
            total_episodes=episode_index + 1,
            total_frames=self._info.total_frames + len(tasks),
            total_tasks=len(self._tasks),
            splits={"train": f"0:{episode_index + 1}"},
        )
        self._write_json(metadata.INFO_FILE, info.to_dict())
        self._info = info
        return episode_index

    def update_outcome(self, episode_index: int, outcome: RolloutOutcome) -> None:
        """Replace the outcome of a committed episode."""
        table = pq.read_table(self._get_path(self._info.data_path, episode_index))
        arrays = {key: np.array(values) for key, values in table.to_pydict().items()}
        self._write_frames(episode_index, arrays, outcome)

    def close(self) -> None:
        """Delete the files of any uncommitted episode, and release the lock."""
        try:
            self._remove_uncommitted_files()
            if not self.episode_count:  # The directory was empty, and a failed commit may have left files.
                for name in ("data", "meta", "videos"):
                    shutil.rmtree(self.root / name, ignore_errors=True)
            self.staging_directory.rmdir()
        finally:
            os.close(self._lock_descriptor)

    @property
    def _camera_keys(self) -> list[str]:
        return [key for key, feature in self._info.features.items() if feature["dtype"] == "video"]

    def _load_dataset(self) -> None:
        reader_info = metadata.read_info(self.root)
        for episode_index, episode in metadata.read_episodes(self.root, reader_info).items():
            if self.root / episode.data_path != self._get_path(self._info.data_path, episode_index):
                raise StorageError(f"Another program has rewritten the dataset {self.root}. Record to a new directory.")
        stored_info = load_info(self.root)
        difference = _find_difference(stored_info, self._info)
        if difference:
            raise DatasetError(f"Cannot append to {self.root}: {difference}. Record to a new directory.")
        self._info = stored_info
        self._tasks = list(metadata.read_tasks(self.root, reader_info).values())
        self._statistics = list(filter(None, [load_stats(self.root)]))

    def _remove_uncommitted_files(self) -> None:
        """Delete the metadata first, so that it never refers to a missing file."""
        for template in (lerobot_utils.DEFAULT_EPISODES_PATH, self._info.data_path):
            self._get_path(template, self.episode_count).unlink(missing_ok=True)
        for key in self._camera_keys:
            self._get_path(lerobot_utils.DEFAULT_VIDEO_PATH, self.episode_count, key).unlink(missing_ok=True)
        self.staging_directory.mkdir(exist_ok=True)
        for path in self.staging_directory.iterdir():
            path.unlink()

    def _get_file_indices(self, episode_index: int) -> dict[str, int]:
        chunk_index, file_index = divmod(episode_index, self._info.chunks_size)
        return {"chunk_index": chunk_index, "file_index": file_index}

    def _get_path(self, template: str, episode_index: int, video_key: str = "") -> Path:
        return self.root / template.format(video_key=video_key, **self._get_file_indices(episode_index))

    def _move_video(self, key: str, video: VideoEncoder, episode_index: int) -> None:
        self._info.features[key]["info"] = video.info
        with open_atomic_path(self._get_path(lerobot_utils.DEFAULT_VIDEO_PATH, episode_index, key)) as path:
            video.path.rename(path)

    def _write_frames(self, episode_index: int, arrays: Mapping[str, np.ndarray], outcome: RolloutOutcome) -> None:
        frame_count = len(arrays["index"])
        outcome_arrays = {OUTCOME: np.full(frame_count, outcome.label), SCORE: np.full(frame_count, outcome.score)}
        columns = {}
        for key, values in {**arrays, **outcome_arrays}.items():
            is_scalar = self._info.features[key]["shape"] == (1,)  # LeRobot stores one dimension without a list.
            columns[key] = values.ravel().tolist() if is_scalar else values.tolist()
        schema = get_hf_features_from_features(self._info.features).arrow_schema
        with open_atomic_path(self._get_path(self._info.data_path, episode_index)) as path:
            pq.write_table(pa.table(columns, schema), path)

    def _write_tasks(self) -> None:
        tasks = pd.DataFrame({"task_index": range(len(self._tasks))}, index=pd.Index(self._tasks, name="task"))
        with open_atomic_path(self.root / metadata.V3_TASKS_FILE) as path:
            tasks.to_parquet(path)

    def _write_episode_metadata(self, episode_index: int, tasks: list[str], statistics: Statistics) -> None:
        file_indices = self._get_file_indices(episode_index)
        video_fields = file_indices | {"from_timestamp": 0.0, "to_timestamp": len(tasks) / self._info.fps}
        record = {
            "episode_index": episode_index,
            "tasks": list(dict.fromkeys(tasks)),
            "length": len(tasks),
            "dataset_from_index": self._info.total_frames,
            "dataset_to_index": self._info.total_frames + len(tasks),
            "data": file_indices,
            "videos": dict.fromkeys(self._camera_keys, video_fields),
            "meta/episodes": file_indices,
            "stats": lerobot_utils.serialize_dict(statistics),
        }
        with open_atomic_path(self._get_path(lerobot_utils.DEFAULT_EPISODES_PATH, episode_index)) as path:
            pq.write_table(pa.Table.from_pylist([flatten_dict(record)]), path)

    def _write_json(self, relative_path: str, content: dict[str, Any]) -> None:
        write_atomically(self.root / relative_path, json.dumps(content, indent=4).encode())


def _lock_directory(directory: Path) -> int:
    """Create `directory`, and return a descriptor that holds its lock until it is closed or the process ends."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        raise StorageError(f"Another recorder is writing to {directory}. Give each its own directory.") from error
    return descriptor


def _find_difference(stored: lerobot_utils.DatasetInfo, requested: lerobot_utils.DatasetInfo) -> str | None:
    """Return a clause that names the first difference in the frame rate or the features, or None."""
    if stored.fps != requested.fps:
        return f"it has {stored.fps:g} frames per second, and this recording has {requested.fps:g}"
    unshared_keys = stored.features.keys() ^ requested.features.keys()
    if unshared_keys:
        return f"only one of it and this recording has {', '.join(sorted(unshared_keys))}"
    for key, feature in requested.features.items():
        for field in ("shape", "names"):
            stored_value = stored.features[key][field]
            if stored_value and feature[field] and stored_value != feature[field]:
                return f"its {key} has the {field} {stored_value}, and this recording's has {feature[field]}"
    return None


def _compute_statistics(
    arrays: Mapping[str, np.ndarray], videos: Mapping[str, VideoEncoder], frame_count: int
) -> Statistics:
    """Return the statistics of one episode's numeric columns and cameras, in LeRobot's shapes."""
    statistics = {}
    for key, values in arrays.items():
        if np.issubdtype(values.dtype, np.number):
            statistics[key] = get_feature_stats(values.astype(float).reshape(frame_count, -1), axis=0, keepdims=False)
    for key, video in videos.items():
        channel_statistics = get_feature_stats(video.pixel_samples / 255, axis=0, keepdims=False)
        statistics[key] = {name: values.reshape(-1, 1, 1) for name, values in channel_statistics.items()}
        statistics[key]["count"] = np.array([frame_count])
    return statistics
