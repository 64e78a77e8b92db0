"""An agent's episode in the features of a dataset, from its first frame to its commit."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from gpl.errors import ObservationError
from gpl.inference.agent import Agent
from gpl.inference.task_matching import TaskMatcher
from gpl.task import ACTION, MODE, PLAN, STATE
from lerobot_policy_gpl.dataset.rollout_writer import Features, RolloutOutcome, RolloutWriter
from lerobot_policy_gpl.dataset.video_encoder import VideoEncoder
from lerobot_policy_gpl.videos import RGBImage

logger = logging.getLogger(__name__)


class StagedEpisode:
    """Encodes an episode's images into the writer's staging directory, and holds its other columns in memory.

    Args:
        agent: The agent that runs the episode.
        writer: The dataset, which has the features of `describe_features`.
    """

    def __init__(self, agent: Agent, writer: RolloutWriter) -> None:
        self._interface = agent.interface
        self._dataset_keys = _map_camera_keys(agent)
        self._task_matcher = TaskMatcher(agent.run.manifest.plans.tasks if agent.run else ())
        self._writer = writer
        self._videos: dict[str, VideoEncoder] = {}
        self._columns: dict[str, list] = defaultdict(list)
        self._tasks: list[str] = []
        self._outcome = RolloutOutcome()
        self._episode_index: int | None = None
        self._is_discarded = False

    def add_frame(self, images: Mapping[str, np.ndarray], row: Mapping[str, Any], instruction: str) -> None:
        """Append a frame. If it is invalid, discard the episode with a warning.

        Args:
            images: The observation's images, by the agent's camera keys.
            row: The values of the other features.
            instruction: The observation's task text.
        """
        if self._is_discarded:
            return
        try:
            task = self._task_matcher.resolve_instruction(instruction)
            converted_images = {self._dataset_keys[key]: self._convert_image(key, images[key]) for key in images}
        except ObservationError as error:
            logger.warning(f"An episode is not recorded: {error}")
            self.discard()
            return

        for key, image in converted_images.items():
            if key not in self._videos:
                path = self._writer.staging_directory / f"{uuid.uuid4().hex}.mp4"
                self._videos[key] = VideoEncoder(path, image.shape[:2], self._writer.fps)
            self._videos[key].encode_frame(image)
        for key, value in row.items():
            self._columns[key].append(value)
        self._tasks.append(task)

    def set_outcome(self, outcome: RolloutOutcome) -> None:
        """Set the outcome, and write it if the episode is already committed."""
        self._outcome = outcome
        if self._episode_index is not None:
            self._writer.update_outcome(self._episode_index, outcome)

    def commit(self) -> None:
        """Append the episode to the dataset, unless it has no frames."""
        if not self._tasks:
            return
        for video in self._videos.values():
            video.close()
        self._episode_index = self._writer.append_episode(self._columns, self._tasks, self._videos, self._outcome)
        self._release_frames()

    def discard(self) -> None:
        """Delete the frames, and ignore any later ones."""
        self._is_discarded = True
        for video in self._videos.values():
            video.close()
            video.path.unlink()
        self._release_frames()

    def _release_frames(self) -> None:
        self._videos.clear()
        self._columns.clear()
        self._tasks.clear()

    def _convert_image(self, key: str, value: np.ndarray) -> RGBImage:
        """Return the image that the policy read, without a client's padding, at the dataset's size."""
        image = self._interface.read_camera(key, value, "cpu").permute(1, 2, 0).numpy()
        if image.dtype != np.uint8:
            image = (image * 255).round().astype(np.uint8)
        height, width = self._writer.resolve_image_shape(self._dataset_keys[key], default=image.shape[:2])
        if image.shape[:2] != (height, width):
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        return np.ascontiguousarray(image)


def describe_features(agent: Agent, feature_names: Mapping[str, Sequence[str]]) -> Features:
    """Return LeRobot's description of an agent's cameras, state and action and, for a run, its plan and mode.

    Args:
        agent: The agent.
        feature_names: The dimension names under `STATE` and `ACTION`, for a run that does not store them.
    """
    interface = agent.interface
    features: Features = {}
    for key, dataset_key in _map_camera_keys(agent).items():
        image_format = interface.image_formats.get(interface.cameras[key])
        shape = None if image_format is None else (image_format.height, image_format.width, 3)
        features[dataset_key] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}

    summary = agent.run.manifest.dataset if agent.run else None
    if summary is not None:
        feature_names = {STATE: summary.state_names, ACTION: summary.action_names}
    features[STATE] = _describe_vector(len(interface.state), feature_names.get(STATE, ()))
    features[ACTION] = _describe_vector(len(interface.action), feature_names.get(ACTION, ()))
    if agent.run is not None:
        plan_names = agent.run.manifest.plans.names
        features[PLAN] = _describe_vector(len(plan_names), plan_names)
        features[MODE] = {"dtype": "string", "shape": (1,), "names": None}
    return features


def _describe_vector(size: int, names: Sequence[str]) -> dict[str, Any]:
    return {"dtype": "float32", "shape": (size,), "names": list(names) if len(names) == size else None}


def _map_camera_keys(agent: Agent) -> dict[str, str]:
    """Return the demos' key for each of the agent's used cameras. They differ if it was loaded with `rename`."""
    fitted_interface = agent.run.manifest.interface if agent.run else agent.interface
    keys_by_slot = {slot: key for key, slot in fitted_interface.used_cameras.items()}
    return {key: keys_by_slot[slot] for key, slot in agent.interface.used_cameras.items()}
