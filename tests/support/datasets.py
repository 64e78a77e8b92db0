"""Synthetic datasets, and edits of recorded ones."""

import io
import json
from collections import defaultdict
from itertools import product

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from gpl.task import ACTION, STATE
from support.files import copy_directory, edit_json

LABEL_COLUMNS = ["plan", "mode"]


def edit_frames(root, column, transform):
    """Replace a column of the recorded dataset at `root` with `transform` of its values, as one array."""
    (path,) = root.glob("data/*/*.parquet")
    table = pq.read_table(path)
    old_values = np.array(table[column].to_pylist())
    field = table.field(column)
    new_values = pa.array(transform(old_values).tolist(), field.type)
    column_index = table.schema.get_field_index(column)
    pq.write_table(table.set_column(column_index, field, new_values), path)


def copy_without_labels(source, target):
    """Copy a recorded dataset without its `plan` and `mode` columns, and return `target`."""

    def remove_label_features(info):
        for column in LABEL_COLUMNS:
            del info["features"][column]

    copy_directory(source, target)
    for path in target.glob("data/*/*.parquet"):
        table = pq.read_table(path).drop_columns(LABEL_COLUMNS)
        pq.write_table(table.replace_schema_metadata(), path)
    edit_json(target / "meta/info.json", remove_label_features)
    return target


class SyntheticDemos:
    """A `DemoDataset` with no camera.

    Args:
        episodes: The states and the actions of each episode.
        names: The dimension names of the state and of the action.
        fps: The number of frames per second.
        tasks: Each episode's task text. By default, all episodes have the same one.
    """

    cameras = ()
    columns = ("observation.state", "action")

    def __init__(self, episodes, names=((), ()), fps=30, tasks=None):
        episode_states, episode_actions = zip(*episodes, strict=True)
        episode_lengths = [len(states) for states in episode_states]
        episode_indices = np.repeat(np.arange(len(episodes)), episode_lengths)
        episode_tasks = tasks or ["task"] * len(episodes)
        self.tasks, task_indices = np.unique(episode_tasks, return_inverse=True)
        self.fps = fps
        self.dimension_names = dict(zip(self.columns, names, strict=True))
        self.data = {
            "observation.state": np.concatenate(episode_states),
            "action": np.concatenate(episode_actions),
            "episode_index": episode_indices,
            "task_index": task_indices[episode_indices],
        }

    def get_column(self, name):
        return self.data[name]

    def get_dimension_names(self, column):
        return self.dimension_names.get(column, ())


class DatasetBuilder:
    """A small LeRobot dataset whose parts a test edits before `write_files`.

    A frame's state and action are `[episode_index, frame_index]`, and its color is `get_frame_color` of those.

    Args:
        root: The directory to write.
        version: The `codebase_version`.
        camera_dtype: "image" or "video".

    Attributes:
        info: The content of `meta/info.json`.
        tasks: The records of the task table.
        episodes: The records of the episode metadata.
        frames: The rows of the data files, by relative path. Each episode has its own data file.
    """

    camera = "observation.images.front"
    episode_count = 4
    episode_length = 6
    fps = 10

    def __init__(self, root, version="v3.0", camera_dtype="image"):
        self.root = root
        self.is_v2 = version.startswith("v2.")
        self.has_video = camera_dtype == "video"
        file_template = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if self.is_v2:
            file_template = "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
        features = {key: {"dtype": "float32", "shape": [2], "names": ["x", "y"]} for key in (STATE, ACTION)}
        features[self.camera] = {"dtype": camera_dtype, "shape": [16, 32, 3]}
        features |= {key: {"dtype": "int64"} for key in ("episode_index", "frame_index", "task_index")}
        self.info = {
            "codebase_version": version,
            "fps": self.fps,
            "total_episodes": self.episode_count,
            "total_frames": self.episode_count * self.episode_length,
            "chunks_size": 3,
            "data_path": f"data/{file_template}.parquet",
            "video_path": f"videos/{{video_key}}/{file_template}.mp4",
            "features": features,
        }
        self.tasks = [{"task_index": 0, "task": "push"}]
        self.episodes = [self._make_episode(episode_id) for episode_id in range(self.episode_count)]
        self.frames = {
            self.get_path("data_path", episode_id): [
                self._make_frame(episode_id, frame_index) for frame_index in range(self.episode_length)
            ]
            for episode_id in range(self.episode_count)
        }

    def get_path(self, template_key, episode_id):
        """Return an episode's file under `data_path` or `video_path`. In v3, all episodes share one video."""
        file_index = episode_id if template_key == "data_path" else 0
        return self.info[template_key].format(
            video_key=self.camera,
            chunk_index=0,
            file_index=file_index,
            episode_chunk=episode_id // self.info["chunks_size"],
            episode_index=episode_id,
        )

    def get_episode_frames(self, episode_id):
        return self.frames[self.get_path("data_path", episode_id)]

    def get_all_frames(self):
        return [frame for frames in self.frames.values() for frame in frames]

    def write_files(self):
        """Write the dataset and return its directory."""
        (self.root / "meta").mkdir(parents=True)
        (self.root / "meta/info.json").write_text(json.dumps(self.info))
        self._write_records("meta/tasks.jsonl" if self.is_v2 else "meta/tasks.parquet", self.tasks)
        episodes_path = "meta/episodes.jsonl" if self.is_v2 else "meta/episodes/chunk-000/file-000.parquet"
        self._write_records(episodes_path, self.episodes)
        for relative_path, frames in self.frames.items():
            self._write_records(relative_path, frames)

        video_colors = defaultdict(list)
        for episode_id, frame_index in product(range(self.episode_count), range(self.episode_length)):
            video_colors[self.get_path("video_path", episode_id)].append(get_frame_color(episode_id, frame_index))
        if self.has_video:
            for relative_path, colors in video_colors.items():
                write_video(self.root / relative_path, colors, self.fps, height=16, width=32)
        return self.root

    def _make_episode(self, episode_id):
        duration = self.episode_length / self.fps
        return {
            "episode_index": episode_id,
            "length": self.episode_length,
            "data/chunk_index": 0,
            "data/file_index": episode_id,
            f"videos/{self.camera}/chunk_index": 0,
            f"videos/{self.camera}/file_index": 0,
            f"videos/{self.camera}/from_timestamp": episode_id * duration,
            f"videos/{self.camera}/to_timestamp": (episode_id + 1) * duration,
        }

    def _make_frame(self, episode_id, frame_index):
        values = [float(episode_id), float(frame_index)]
        frame = {STATE: values, ACTION: values, "timestamp": frame_index / self.fps}
        frame |= {"episode_index": episode_id, "frame_index": frame_index, "task_index": 0}
        if not self.has_video:
            frame[self.camera] = encode_image(Image.new("RGB", (32, 16), get_frame_color(episode_id, frame_index)))
        return frame

    def _write_records(self, relative_path, records):
        path = self.root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            pq.write_table(pa.Table.from_pylist(records), path)


def get_frame_color(episode_id, frame_index):
    """Return the RGB color of a `DatasetBuilder` frame."""
    return 40 + 40 * episode_id, 40 + 30 * frame_index, 100


def encode_image(image):
    """Return a Pillow image as a value of a LeRobot image column."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write_video(path, colors, fps, height, width):
    """Write an H.264 video with B-frames and sparse keyframes, in which each frame has one of `colors`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=fps, width=width, height=height)
        stream.options = {"crf": "1", "g": "25", "sc_threshold": "0"}
        for color in colors:
            image = np.full((height, width, 3), color, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def copy_with_idle_frames(source, target, idle_count):
    """Copy a recorded dataset, with `idle_count` motionless frames before each episode, and return `target`."""
    copy_directory(source, target)
    (data_path,) = target.glob("data/*/*.parquet")
    table = pq.read_table(data_path)
    frames = []
    for frame in table.to_pylist():
        if frame["frame_index"] == 0:
            idle_frame = frame | {ACTION: [0.0] * len(frame[ACTION])}
            frames += [idle_frame | {"frame_index": index} for index in range(idle_count)]
        frames.append(frame | {"frame_index": frame["frame_index"] + idle_count})
    frames = [frame | {"index": index} for index, frame in enumerate(frames)]
    pq.write_table(pa.Table.from_pylist(frames, table.schema), data_path)

    (episodes_path,) = target.glob("meta/episodes/*/*.parquet")
    episodes = pq.read_table(episodes_path).to_pylist()
    episodes = [episode | {"length": episode["length"] + idle_count} for episode in episodes]
    pq.write_table(pa.Table.from_pylist(episodes), episodes_path)
    return target
