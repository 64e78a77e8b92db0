"""`--record` on a deployed robot, whose outcomes may arrive late or be corrected."""

from collections import deque
from typing import TYPE_CHECKING

from gpl.inference.episode import Episode
from lerobot_policy_gpl.episode_log import Outcome

if TYPE_CHECKING:  # a slow import
    from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder, EpisodeRecording

MAX_CORRECTABLE_EPISODES = 1000


class DeploymentRecorder:
    """Keeps a recorder's latest episodes by plan id, so that the dataset follows the outcome file. It is thread-safe.

    Args:
        recorder: An open recorder.
    """

    def __init__(self, recorder: "EpisodeRecorder") -> None:
        self._recorder = recorder
        self._finished_recordings: deque[tuple[str | None, EpisodeRecording]] = deque(maxlen=MAX_CORRECTABLE_EPISODES)

    def start_recording(self, episode: Episode) -> "EpisodeRecording":
        """Return the recording to add the frames of `episode` to."""
        return self._recorder.start_episode(episode)

    def finish_recording(self, recording: "EpisodeRecording", plan_id: str | None, outcome: Outcome | None) -> None:
        """Queue an episode's commit, with its outcome if it has one."""
        if outcome is not None:
            _set_outcome(recording, outcome)
        recording.finish()
        self._finished_recordings.append((plan_id, recording))

    def correct_outcome(self, plan_id: str, outcome: Outcome) -> None:
        """Set the outcome of a finished episode, if it is among the latest `MAX_CORRECTABLE_EPISODES`."""
        recording = dict(self._finished_recordings.copy()).get(plan_id)
        if recording is not None:
            _set_outcome(recording, outcome)


def _set_outcome(recording: "EpisodeRecording", outcome: Outcome) -> None:
    if isinstance(outcome, str):
        recording.void()
    else:
        recording.report(outcome)
