"""The files in a dataset's `meta` directory, in one representation for all format versions."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from gpl.data.exclusions import format_episode_ids
from gpl.data.rollouts import ROLLOUT_ROBOT_TYPE
from gpl.errors import DatasetError, summarize_error

INFO_FILE = "meta/info.json"
V2_EPISODES_FILE = "meta/episodes.jsonl"
V2_TASKS_FILE = "meta/tasks.jsonl"
V3_EPISODES_PATTERN = "meta/episodes/*/*.parquet"
V3_TASKS_FILE = "meta/tasks.parquet"
V3_TASK_TEXT_COLUMNS = ("task", "__index_level_0__")  # pandas stores an unnamed index under the second name.
RESTORE_HINT = "Copy or download the dataset again."


class DatasetInfo(BaseModel):
    """The fields of `meta/info.json` that the reader uses."""

    codebase_version: str
    fps: PositiveInt | PositiveFloat
    total_episodes: NonNegativeInt
    total_frames: NonNegativeInt
    features: dict[str, dict[str, Any]]
    data_path: str
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    robot_type: Any = None

    @property
    def has_rollouts(self) -> bool:
        """Whether `EpisodeRecorder` wrote the dataset."""
        return self.robot_type == ROLLOUT_ROBOT_TYPE

    @property
    def is_v2(self) -> bool:
        """Whether each episode has its own files, and the metadata is in JSON Lines."""
        return self.codebase_version.startswith("v2.")

    @property
    def data_pattern(self) -> str:
        """The glob pattern of all data files."""
        return re.sub(r"(\{.*?\})+", "*", self.data_path)

    def get_feature_keys(self, *dtypes: str) -> list[str]:
        """Return the keys of the features whose `dtype` is one of `dtypes`."""
        return [key for key, feature in self.features.items() if feature.get("dtype") in dtypes]


@dataclass(frozen=True)
class VideoInterval:
    """The part of a video file that shows one episode.

    Attributes:
        path: The file, relative to the dataset's root.
        start_seconds: The time of the episode's first frame.
        end_seconds: The time after its last frame, or None for the end of the file.
    """

    path: str
    start_seconds: float = 0.0
    end_seconds: float | None = None


@dataclass(frozen=True)
class EpisodeMetadata:
    """One episode's declared `length`, the relative path of its data file, and its video intervals by camera key."""

    length: int
    data_path: str
    videos: dict[str, VideoInterval]


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an error from reading or parsing the file at `path` to a `DatasetError` that names it."""
    try:
        yield
    except DatasetError:
        raise
    except FileNotFoundError as error:
        raise DatasetError(f"The dataset file {path} is missing. {RESTORE_HINT}") from error
    except KeyError as error:
        raise DatasetError(f"The dataset file {path} has no field {error}. {RESTORE_HINT}") from error
    except (OSError, ValueError, TypeError, IndexError, pa.ArrowException) as error:
        raise DatasetError(
            f"Cannot read {path}: {summarize_error(error)}\n"
            "Restore the file, or move it out of the dataset if an interrupted recording left it."
        ) from error


def read_info(root: Path) -> DatasetInfo:
    """Read `meta/info.json` of the dataset in `root`.

    Raises:
        DatasetError: If the file is missing or invalid, its version is unsupported, or it declares no frames.
    """
    try:
        fields = json.loads((root / INFO_FILE).read_bytes())
        version = str(fields["codebase_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DatasetError(f"{root} is not a LeRobot dataset: it has no readable {INFO_FILE}.") from error
    if not version.startswith(("v2.", "v3.")):
        raise DatasetError(f"{root} is a LeRobot {version} dataset. Convert it to v2.0, v2.1 or v3, which GPL reads.")

    try:
        info = DatasetInfo.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[0]
        raise DatasetError(f"Invalid `{details['loc'][0]}` in {root / INFO_FILE}: {details['msg']}.") from error
    if not (info.total_frames and info.total_episodes):
        raise DatasetError(f"The dataset {root} has no frames.")
    if info.get_feature_keys("video") and not info.video_path:
        raise DatasetError(f"{root / INFO_FILE} declares video features but no `video_path`. {RESTORE_HINT}")
    return info


def read_episodes(root: Path, info: DatasetInfo) -> dict[int, EpisodeMetadata]:
    """Return the metadata of each episode by its `episode_index`, in ascending order.

    Raises:
        DatasetError: If a file is missing or invalid, an episode has conflicting entries, or the number of episodes
            differs from `total_episodes`.
    """
    paths = [root / V2_EPISODES_FILE] if info.is_v2 else sorted(root.glob(V3_EPISODES_PATTERN))
    _check_files_exist(root, info, paths, V2_EPISODES_FILE if info.is_v2 else V3_EPISODES_PATTERN)
    parse_record = _parse_v2_episode if info.is_v2 else _parse_v3_episode

    episodes: dict[int, EpisodeMetadata] = {}
    for path in paths:
        with translate_read_errors(path):
            for record in _read_records(path):
                episode_id = int(record["episode_index"])
                episode = parse_record(record, info)
                if episodes.setdefault(episode_id, episode) != episode:
                    raise DatasetError(f"{path} has a second, different entry for episode {episode_id}. Remove one.")

    if info.has_rollouts:  # An episode is committed once `total_episodes` counts it.
        episodes = {index: episode for index, episode in episodes.items() if index < info.total_episodes}
    if len(episodes) != info.total_episodes:
        raise DatasetError(
            f"{root / INFO_FILE} has `total_episodes` {info.total_episodes}, but the episode metadata lists "
            f"{len(episodes)}: {format_episode_ids(episodes)}.\n"
            f"Restore the missing files, or set `total_episodes` to {len(episodes)} if a recording was interrupted."
        )
    return dict(sorted(episodes.items()))


def read_tasks(root: Path, info: DatasetInfo) -> dict[int, str]:
    """Return the text of each task by its `task_index`, in ascending order.

    Raises:
        DatasetError: If the file is missing or invalid, or an index has no text or two different texts.
    """
    relative_path = V2_TASKS_FILE if info.is_v2 else V3_TASKS_FILE
    path = root / relative_path
    _check_files_exist(root, info, [path], relative_path)

    tasks: dict[int, str] = {}
    with translate_read_errors(path):
        for record in _read_records(path):
            task_id = int(record["task_index"])
            texts = [record[key] for key in V3_TASK_TEXT_COLUMNS if isinstance(record.get(key), str)]
            if not texts:
                raise DatasetError(f"{path} has no text for `task_index` {task_id}. Add it in a `task` column.")
            if tasks.setdefault(task_id, texts[0]) != texts[0]:
                raise DatasetError(f"{path} has two different texts for `task_index` {task_id}. Remove one.")
    return dict(sorted(tasks.items()))


def flatten_names(names: object) -> list[str]:
    """Return a feature's `names` as a flat list. They may be nested, grouped by motor bus, or mapped to indices."""
    if isinstance(names, dict):
        is_index_mapping = all(isinstance(value, int) for value in names.values())
        return sorted(names, key=names.__getitem__) if is_index_mapping else flatten_names(list(names.values()))
    if isinstance(names, list):
        return [name for group in names for name in flatten_names(group)]
    return [] if names is None else [str(names)]


def _check_files_exist(root: Path, info: DatasetInfo, paths: list[Path], description: str) -> None:
    if not paths or not all(path.is_file() for path in paths):
        raise DatasetError(
            f"The dataset {root} lacks some of its meta/ files: the format {info.codebase_version} needs "
            f"{description}.\nCopy or download it again, or correct `codebase_version` in {INFO_FILE}."
        )


def _read_records(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a JSON Lines or Parquet file. The latter's statistics columns are large and unused."""
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    with pq.ParquetFile(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        return file.read(columns).to_pylist()


def _parse_v2_episode(record: dict[str, Any], info: DatasetInfo) -> EpisodeMetadata:
    episode_id = int(record["episode_index"])
    path_fields = {"episode_index": episode_id, "episode_chunk": episode_id // info.chunks_size}
    videos = {}
    for key in info.get_feature_keys("video"):
        assert info.video_path is not None
        videos[key] = VideoInterval(info.video_path.format(video_key=key, **path_fields))
    return EpisodeMetadata(int(record["length"]), info.data_path.format(**path_fields), videos)


def _parse_v3_episode(record: dict[str, Any], info: DatasetInfo) -> EpisodeMetadata:
    def get_path_fields(prefix: str) -> dict[str, int]:
        return {name: int(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}

    videos = {}
    for key in info.get_feature_keys("video"):
        assert info.video_path is not None
        prefix = f"videos/{key}"
        videos[key] = VideoInterval(
            path=info.video_path.format(video_key=key, **get_path_fields(prefix)),
            start_seconds=float(record[f"{prefix}/from_timestamp"]),
            end_seconds=float(record[f"{prefix}/to_timestamp"]),
        )
    return EpisodeMetadata(int(record["length"]), info.data_path.format(**get_path_fields("data")), videos)
