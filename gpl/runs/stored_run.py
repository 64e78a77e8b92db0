"""What a run's files say about a dataset's episodes, without its base being loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from gpl.data.table import FrameTable
from gpl.models.episode_record import hash_episodes
from gpl.models.trajectory_classifier import TrajectoryClassifier
from gpl.runs.manifest import Manifest

UNKNOWN = -1  # in place of a mode's index
RECORD_PREFIX = "planner.estimator.record."
CLASSIFIER_PREFIX = "planner.recogniser."


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run's files.

    Attributes:
        name: Its directory or Hub id, for messages.
        manifest: Its manifest.
        weights: The result of `manifest.read_weights`.
    """

    name: str
    manifest: Manifest
    weights: Mapping[str, Tensor]

    @property
    def episode_count(self) -> int:
        """The number of episodes in the run's record. A run before format 4 has none."""
        return len(self._get_record("hashes"))

    def find_recorded_modes(self, table: FrameTable) -> Int[np.ndarray, "episode"]:
        """Return the run's mode index of each episode that it was fitted on, and `UNKNOWN` for the others."""
        return self._look_up_episodes(table, "modes", default=UNKNOWN)

    def find_trained_episodes(self, table: FrameTable) -> Bool[np.ndarray, "episode"]:
        """Return which episodes the executor may have been trained on. That includes any that is in doubt."""
        hashes = self._get_record("hashes")
        is_complete = len(hashes) > 0 and all(hashes)  # An episode that `head.frames` excluded has the hash 0.
        return ~self._look_up_episodes(table, "is_held_out", default=is_complete)

    def classify_episodes(self, table: FrameTable) -> Int[np.ndarray, "episode"]:
        """Return the run's mode that each episode's states resemble, or `UNKNOWN` if there is none."""
        tasks = self.manifest.plans.tasks
        mode_frequencies = self.weights["planner.prior.shares"]  # The last row is for a task that the run lacks.
        modes = np.full(len(table.starts), UNKNOWN)
        for episode, span in enumerate(table.spans):
            task = table.tasks[table.task[span.start]]
            task_modes = mode_frequencies[tasks.index(task) if task in tasks else -1].nonzero().flatten()
            match = self._classifier(self._classifier.compute_trace(table.state[span]), task_modes)
            if match is not None:
                modes[episode] = task_modes[match[0]]
        return modes

    @cached_property
    def _classifier(self) -> TrajectoryClassifier:
        space = self.manifest.plans
        classifier = TrajectoryClassifier(len(space.groups), len(self.manifest.interface.state), space.size)
        classifier.load_state_dict({name: self.weights[CLASSIFIER_PREFIX + name] for name in classifier.state_dict()})
        return classifier

    def _get_record(self, field: str) -> list[Any]:
        return self.weights.get(RECORD_PREFIX + field, torch.empty(0)).tolist()

    def _look_up_episodes(self, table: FrameTable, field: str, default: object) -> np.ndarray:
        values_by_hash = dict(zip(self._get_record("hashes"), self._get_record(field), strict=True))
        return np.array([values_by_hash.get(digest, default) for digest in hash_episodes(table).tolist()])
