"""The mode of each frame: read from a column, or found by clustering and named by the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from gpl.data.table import FrameTable, encode_categories
from gpl.errors import DatasetError
from gpl.modes.clustering import find_nearest_centers
from gpl.modes.discovery import MAX_MODES, discover_modes
from gpl.modes.trajectory_features import TrajectoryFeatures
from gpl.utils.validation import match_choice

MISSING_MODE_NAMES = ["", "none", "nan"]
NO_LABEL = ""
VARIANCE_REGULARIZER = 0.01


@dataclass(frozen=True)
class ModeAssignment:
    """The mode of each frame.

    Attributes:
        description: The source of the modes, as a phrase such as "found by clustering".
        names: The sorted names of the modes.
        mode: Each frame's index in `names`.
        confidences: The stability of each discovered mode under resampling of the episodes, from 0 to 1, by task index
            and mode name. A mode from a column or from labels has no entry.

    Raises:
        DatasetError: If there are more than `MAX_MODES` modes.
    """

    description: str
    names: list[str]
    mode: Int[np.ndarray, "frame"]
    confidences: dict[tuple[int, str], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        mode_count = len(self.names)
        if mode_count > MAX_MODES:
            raise DatasetError(f"A fit takes at most {MAX_MODES} modes, but there are {mode_count} {self.description}.")

    @classmethod
    def read_column_format(cls, table: FrameTable, column: str) -> Self:
        """Read the modes from a dataset column.

        Raises:
            DatasetError: If `column` is missing, or does not hold exactly one name in each frame.
        """
        names, frame_modes = encode_categories(table.get_column(column))
        if len(frame_modes) != len(table):
            raise DatasetError(f"The column {column!r} must hold one mode name in each frame.")

        is_missing_name = np.isin(np.char.lower(names), MISSING_MODE_NAMES)
        unlabeled_rows = np.flatnonzero(is_missing_name[frame_modes])
        if len(unlabeled_rows) > 0:
            location = table.describe_row(unlabeled_rows[0])
            raise DatasetError(f"The column {column!r} names no mode in {location}. Label or remove that episode.")
        return cls(f"from the column {column!r}", names, frame_modes)

    @classmethod
    def from_clusters(cls, table: FrameTable, features: TrajectoryFeatures, labels: Mapping[int, str]) -> Self:
        """Cluster each task's episodes.

        Args:
            table: The demos.
            features: The features of their episodes.
            labels: Mode names by episode id. A cluster with labeled episodes takes their names. Other clusters keep
                the names that `discover_modes` gives them within each task.

        Raises:
            DatasetError: If `labels` has an episode id that is not in `table`.
        """
        check_episode_ids(table, labels)
        episode_labels = np.array([labels.get(episode_id, NO_LABEL) for episode_id in table.episode_ids], object)
        episode_tasks = table.task[table.starts]

        episode_names = episode_labels.copy()
        confidences = {}
        for task in np.unique(episode_tasks).tolist():
            for name, cluster in discover_modes(features, np.flatnonzero(episode_tasks == task)).items():
                episodes = cluster.episodes
                if any(episode_labels[episodes]):
                    episode_names[episodes] = propagate_labels(features.get_vectors(episodes), episode_labels[episodes])
                else:
                    episode_names[episodes] = name
                    confidences[task, name] = cluster.confidence

        names, episode_modes = encode_categories(episode_names)
        description = "found by clustering"
        if labels:
            description += f" and {len(labels)} labels"
        return cls(description, names, episode_modes[table.episode], confidences)

    def rename_modes(self, names: Mapping[str, str]) -> Self:
        """Return a copy with renamed modes.

        Args:
            names: New names by current name. Modes that get the same name are merged, with their lowest confidence.

        Raises:
            ConfigError: If a key of `names` is not a mode.
        """
        replacements = {match_choice(old_name, self.names, "mode"): new_name for old_name, new_name in names.items()}
        new_names = [replacements.get(name, name) for name in self.names]
        merged_names, new_indices = encode_categories(np.array(new_names))

        confidences: dict[tuple[int, str], float] = {}
        for (task, name), confidence in self.confidences.items():
            key = (task, merged_names[new_indices[self.names.index(name)]])
            confidences[key] = min(confidence, confidences.get(key, confidence))
        return replace(self, names=merged_names, mode=new_indices[self.mode], confidences=confidences)


def check_episode_ids(table: FrameTable, labels: Mapping[int, str]) -> None:
    """Raise `DatasetError` if a key of `labels` is not an episode of the dataset of `table`."""
    unknown_ids = labels.keys() - set(table.episode_ids.tolist()) - table.excluded_episode_ids
    if unknown_ids:
        id_range = f"{table.episode_ids.min()} to {table.episode_ids.max()}"
        raise DatasetError(f"There is a label for episode {min(unknown_ids)}, which is not in the demos ({id_range}).")


def propagate_labels(
    vectors: Float[np.ndarray, "episode feature"], labels: Shaped[np.ndarray, "episode"]
) -> Shaped[np.ndarray, "episode"]:
    """Assign each unlabeled episode the label with the nearest centroid.

    Features are divided by their within-label standard deviation, which emphasizes those that distinguish the labels.
    """
    is_labeled = labels != NO_LABEL
    names = np.unique(labels[is_labeled])
    examples_by_label = [vectors[labels == name] for name in names]
    centroids = np.array([examples.mean(0) for examples in examples_by_label])
    residuals = np.concatenate([examples - examples.mean(0) for examples in examples_by_label])
    std = np.sqrt(np.square(residuals).mean(0) + VARIANCE_REGULARIZER)
    nearest_labels = names[find_nearest_centers(vectors / std, centroids / std)]
    return np.where(is_labeled, labels, nearest_labels)
