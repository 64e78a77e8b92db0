"""`EpisodeRecorder`: an agent's episodes as a LeRobot dataset, written by a background thread."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from gpl.data.rollouts import SUCCESS_OUTCOME
from gpl.errors import ConfigError, ObservationError, StorageError, UsageError
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.outcomes.store import convert_outcome
from gpl.task import ACTION, MODE, PLAN, STATE, TASK, Observation
from lerobot_policy_gpl.dataset.rollout_writer import RolloutOutcome, RolloutWriter
from lerobot_policy_gpl.dataset.staged_episode import StagedEpisode, describe_features
from lerobot_policy_gpl.dataset.write_queue import WriteQueue

logger = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 256_000_000
MAX_OPEN_EPISODES = 128
MAX_EPISODE_FRAMES = 100_000
MAX_FPS = 1000
MIN_SUCCESS_SCORE = 1


class EpisodeRecorder:
    """Appends an agent's episodes to a LeRobot dataset, with each frame's plan, mode and outcome.

    ```python
    with EpisodeRecorder("rollouts", agent) as recorder:
        episode = agent.episode()
        recording = recorder.start_episode(episode)
        while not is_done:
            action = episode.act(observation)
            recording.add_frame(observation, action)  # at every env step, not once for each chunk
        recording.finish()
        recording.report(is_success)  # before or after `finish`, or never
        recorder.flush()
    ```

    Every method is thread-safe, and episodes may be concurrent. Only `flush` and `close` wait for the disk, and only
    they raise a write error. The dataset is readable at any time, and a kill loses no episode that was finished before
    the last `flush`. Without `flush`, an episode is committed as soon as its queued frames are encoded.

    Args:
        path: A new or empty directory, or an earlier recording with the same robot and plan dimensions.
        agent: The agent whose episodes are recorded. Images get the keys and the size of its demos' images.
        fps: The number of env steps per second. The default is that of the run's demos.
        feature_names: The dimension names under `observation.state` and `action`, if the run does not store them.
        is_real_time: What `add_frame` does while `MAX_QUEUED_BYTES` of frames are queued. If true it drops the episode
            with a warning, and otherwise it waits.

    Raises:
        Refusal: If `fps` is invalid or unknown, or `path` holds other files or is in use by another recorder.
    """

    def __init__(
        self,
        path: str | Path,
        agent: Agent,
        fps: float | None = None,
        feature_names: Mapping[str, Sequence[str]] | None = None,
        is_real_time: bool = True,
    ) -> None:
        self._agent = agent
        root = Path(path).expanduser()
        self._writer = RolloutWriter(root, _resolve_fps(agent, fps), describe_features(agent, feature_names or {}))
        self._queue = WriteQueue(f"Recording to {root}", MAX_QUEUED_BYTES, is_blocking=not is_real_time)
        self._open_recordings: list[EpisodeRecording] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def episode_count(self) -> int:
        """The number of episodes on disk, including those of earlier recordings."""
        return self._writer.episode_count

    def start_episode(self, episode: Episode) -> "EpisodeRecording":
        """Return the recording of `episode`, from which each frame's plan and mode are read.

        Raises:
            UsageError: If the recorder is closed, or `MAX_OPEN_EPISODES` recordings are unfinished.
        """
        with self._queue.lock:
            self._queue.check_open()
            self._open_recordings = [recording for recording in self._open_recordings if recording.is_open]
            if len(self._open_recordings) >= MAX_OPEN_EPISODES:
                raise UsageError(f"At most {MAX_OPEN_EPISODES} episodes can be recorded concurrently.")
            recording = EpisodeRecording(self._agent, episode, self._writer, self._queue)
            self._open_recordings.append(recording)
        return recording

    def flush(self) -> None:
        """Wait until the finished episodes and the reported outcomes are on disk.

        Raises:
            StorageError: If a write has failed. The dataset keeps the episodes before it, and takes no more.
        """
        self._queue.flush()

    def close(self) -> None:
        """Finish the open recordings, write everything and release the dataset. It raises as `flush` does."""
        with self._queue.lock:
            if self._queue.is_closed:
                return
            for recording in self._open_recordings:
                recording.finish()
            self._queue.close()
        try:
            self._queue.flush()
        finally:
            self._writer.close()


class EpisodeRecording:
    """One episode of an `EpisodeRecorder`. Once it is written it holds no frames, so it can be kept for `report`."""

    def __init__(self, agent: Agent, episode: Episode, writer: RolloutWriter, queue: WriteQueue) -> None:
        self._agent = agent
        self._episode: Episode | None = episode
        self._queue = queue
        self._staged = StagedEpisode(agent, writer)
        self._frame_count = 0

    @property
    def is_open(self) -> bool:
        """Whether it takes frames: it has not been finished, discarded or dropped."""
        return self._episode is not None

    def add_frame(self, observation: Observation, action: ArrayLike) -> None:
        """Queue a copy of one env step. After `finish` or `discard`, this does nothing.

        An episode with more than `MAX_EPISODE_FRAMES` frames, or an invalid image, is dropped with a warning.

        Args:
            observation: The observation before the step, with any keys that the agent accepts.
            action: The action that was executed, in the robot's units.

        Raises:
            Refusal: If a camera is missing, the state or the action is invalid, or the episode has no plan yet.
        """
        episode = self._episode
        if episode is None:
            return
        agent = self._agent
        fields = agent.interface.adapt_observation(observation)
        images = {key: _copy_array(fields[key]) for key in agent.interface.used_cameras}
        row: dict[str, Any] = {
            STATE: _copy_array(agent.interface.read_state(fields[STATE])),
            ACTION: _read_action(action, len(agent.interface.action)),
        }
        if agent.run is not None:
            if episode.plan is None:
                raise UsageError("Cannot record a frame before the episode has a plan. Compute its action first.")
            row |= {PLAN: episode.plan.copy(), MODE: episode.mode}

        byte_count = sum(image.nbytes for image in images.values())
        with self._queue.lock:
            has_capacity = self._queue.wait_for_capacity(byte_count)
            if self._episode is None:  # Another thread has finished it.
                return
            if not has_capacity:
                self._drop_episode("the video encoder is slower than the cameras")
            elif self._frame_count == MAX_EPISODE_FRAMES:
                self._drop_episode(f"it has more than {MAX_EPISODE_FRAMES} frames")
            else:
                self._frame_count += 1
                self._queue.submit_task(partial(self._staged.add_frame, images, row, fields[TASK]), byte_count)

    def finish(self) -> None:
        """Queue the episode's commit. An episode with no frames is not written. A second call does nothing."""
        self._end_episode(self._staged.commit)

    def discard(self) -> None:
        """Delete the frames of an unfinished episode."""
        self._end_episode(self._staged.discard)

    def report(self, outcome: float, is_success: bool | None = None) -> None:
        """Set or replace the outcome, at any time until the recorder is closed. Until then it is `unknown`.

        Args:
            outcome: True, False or a score.
            is_success: Whether a fit may train on the episode. By default that needs True, or a score of at least 1.

        Raises:
            Refusal: If `outcome` is not finite, or the recorder is closed.
        """
        score = float(convert_outcome(outcome))
        if not math.isfinite(score):
            raise StorageError(f"An outcome must be True, False or a finite score, not {score}.")
        if is_success is None:
            is_success = score >= MIN_SUCCESS_SCORE
        label = SUCCESS_OUTCOME if is_success else "failure"
        self._queue.submit_task(partial(self._staged.set_outcome, RolloutOutcome(label, score)))

    def void(self) -> None:
        """Set the outcome to `void`: the episode stays in the dataset, and no fit trains on it."""
        self._queue.submit_task(partial(self._staged.set_outcome, RolloutOutcome("void")))

    def _drop_episode(self, reason: str) -> None:
        logger.warning(f"An episode is not recorded: {reason}.")
        self.discard()

    def _end_episode(self, task: Callable[[], None]) -> None:
        with self._queue.lock:
            if self._episode is not None:
                self._episode = None
                self._queue.submit_task(task)


def _resolve_fps(agent: Agent, fps: float | None) -> float:
    """Return an integral rate as an int, which is LeRobot's type for it."""
    if fps is None:
        summary = agent.run and agent.run.manifest.dataset
        if not summary:
            raise ConfigError("This policy does not store its demos' frame rate, so a recording needs `fps`.")
        fps = summary.fps
    if not 0 < fps <= MAX_FPS:
        raise ConfigError(f"fps must be above 0 and at most {MAX_FPS}, not {fps}.")
    return int(fps) if float(fps).is_integer() else fps


def _copy_array(value: Any) -> np.ndarray:
    """A camera or a simulator may overwrite its buffer before the background thread reads it."""
    return np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _read_action(action: ArrayLike, size: int) -> np.ndarray:
    vector = _copy_array(action).astype(np.float32)
    if vector.shape != (size,) or not np.isfinite(vector).all():
        raise ObservationError(f"A recorded action must have {size} finite values, but it is {vector}.")
    return vector
