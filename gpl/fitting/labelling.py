"""The plan and the mode of every frame, from the dataset's columns or computed from its states and actions."""

from functools import cached_property
from itertools import zip_longest

import numpy as np
from jaxtyping import Float, Int, Shaped
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score

from gpl.config import AUTO, CLUSTER, FitConfig
from gpl.data.table import FrameTable
from gpl.errors import ConfigError, DatasetError
from gpl.modes.assignment import ModeAssignment
from gpl.modes.trajectory_features import TrajectoryFeatures
from gpl.plans.arms import Arm, find_arms
from gpl.plans.autoencoder import LEARNED_FORMAT
from gpl.plans.formats import (
    Format,
    PlanFunction,
    from_function,
    from_registry,
    is_registered_format,
    read_column_format,
)
from gpl.plans.sketch import PATH_FORMAT, POSE_SIZE, SKETCH_FORMAT
from gpl.task import MODE, PLAN, STATE
from gpl.utils.mode_names import split_decisions

PROBE_FOLD_COUNT = 4
MIN_PROBE_ACCURACY = 0.9  # balanced, of predicting an episode's mode from its first plan


class Labelling:
    """The training targets of a dataset.

    Args:
        table: The demos.
        config: Its keys `plan`, `plan_size`, `grippers`, `modes`, `labels`, `names` and `seed` select the targets.
        function: A plan function, which overrides `config.plan`.

    Attributes:
        modes: The names of the modes, and their source.
        format: The plans, and their description.
        mode: The mode index of each frame.
        plans: The plan of each frame.
        segment_starts: For each frame, the first row of its segment, in which episode, task and mode are constant.

    Raises:
        ConfigError: If `config` selects an unknown or invalid source of plans or modes.
        DatasetError: If the plans or modes cannot be read or computed from `table`.
    """

    def __init__(self, table: FrameTable, config: FitConfig, function: PlanFunction | None = None) -> None:
        self.table = table
        self.config = config
        self.modes = self.choose_modes().rename_modes(config.names)
        self.format = from_function(table, function) if function else self.choose_format()
        self.mode = self.modes.mode
        self.plans = self.format.plans
        self.segment_starts = _compute_segment_starts(table, self.mode)

    @cached_property
    def arms(self) -> list[Arm]:
        """The arms that move in the demos. There may be none."""
        return [arm for arm in find_arms(self.table, self.config.grippers) if arm.names]

    @cached_property
    def trajectory_features(self) -> TrajectoryFeatures:
        """The features by which the episodes are clustered."""
        return TrajectoryFeatures.from_table(self.table, self._require_arms())

    def choose_modes(self) -> ModeAssignment:
        """Return the modes that `config.modes` selects.

        `auto` selects the `mode` column if it exists and `config.labels` is empty, and otherwise clustering.
        """
        source = self.config.modes
        labels = self.config.labels
        if source == AUTO:
            has_mode_column = MODE in self.table.demos.columns
            source = MODE if has_mode_column and not labels else CLUSTER

        if source == CLUSTER:
            return ModeAssignment.from_clusters(self.table, self.trajectory_features, labels)
        if labels:
            raise ConfigError(f"Labels name the modes that clustering finds. Remove `modes: {source}` or the labels.")
        return ModeAssignment.read_column_format(self.table, source)

    def choose_format(self) -> Format:
        """Return the plans that `config.plan` selects: `auto`, a plan function, a registered format or a column."""
        source = self.config.plan
        if source == AUTO:
            return self._choose_default_format()
        if ":" in source:
            return from_function(self.table, source)
        if is_registered_format(source, self.table.demos.columns):
            return self._build_format(source)
        return read_column_format(self.table, source)

    def compute_sha256(self) -> str:
        """Return the hash of the demos, their modes and, if the format is reproducible, their plans."""
        arrays = [self.mode, np.array(self.modes.names)]
        if self.format.is_reproducible:
            arrays.append(self.plans)
        return self.table.compute_sha256(*arrays)

    def format_summary(self) -> list[str]:
        """Return lines that describe the demos, the plans and the modes."""
        names = self.modes.names
        episode_counts = np.bincount(self.mode[self.table.starts], minlength=len(names))
        mode_descriptions = [f"{name} ({count} episodes)" for name, count in zip(names, episode_counts, strict=True)]
        lines = [
            f"Demos: {len(self.table.starts)} episodes, {len(self.table)} frames",
            f"Plans: {self.format.about}",
            f"Modes, {self.modes.description}: {', '.join(mode_descriptions)}",
        ]
        if len(names) == 1:
            lines.append("These demos show a single strategy, so there are no modes to steer between.")
        return lines

    def _require_arms(self) -> list[Arm]:
        if not self.arms:
            raise DatasetError(
                f"No arm moves in {STATE}, so plans and modes cannot be computed. Add them as dataset columns."
            )
        return self.arms

    def _build_format(self, name: str) -> Format:
        return from_registry(name, self.table, self._require_arms(), self.config)

    def _choose_default_format(self) -> Format:
        """Return the `plan` column, else a sketch that fits each pose and suits the modes, else `learned`."""
        if PLAN in self.table.demos.columns:
            return read_column_format(self.table, PLAN)
        if all(len(arm.names) <= POSE_SIZE for arm in self.arms):
            if self._has_routes():
                return self._build_format(PATH_FORMAT)
            sketch = self._build_format(SKETCH_FORMAT)
            if self._can_predict_modes(sketch):
                return sketch
        return self._build_format(LEARNED_FORMAT)

    def _has_routes(self) -> bool:
        """Return whether the modes are sequences of decisions that no gripper event marks."""
        has_events = any(any(arm.events) for arm in self.arms)
        return not has_events and all(len(split_decisions(name)) > 1 for name in self.modes.names)

    def _can_predict_modes(self, plan_format: Format) -> bool:
        """Return whether, in each task, a linear probe predicts an episode's mode from its first plan."""
        mode_names = np.array(self.modes.names)
        episode_tasks = self.table.task[self.table.starts]
        for task in np.unique(episode_tasks):
            rows = self.table.starts[episode_tasks == task]
            if not _can_predict_decisions(plan_format.plans[rows].astype(float), mode_names[self.modes.mode[rows]]):
                return False
        return True


def _can_predict_decisions(plans: Float[np.ndarray, "episode plan"], mode_names: Shaped[np.ndarray, "episode"]) -> bool:
    """Return whether a linear probe predicts each part of `mode_names`. A whole route has too few episodes for it."""
    for option_names in zip_longest(*map(split_decisions, mode_names), fillvalue=""):
        _, options, episode_counts = np.unique(option_names, return_inverse=True, return_counts=True)
        if len(episode_counts) == 1 or episode_counts.min() < PROBE_FOLD_COUNT:
            continue
        probe = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        accuracies = cross_val_score(probe, plans, options, cv=PROBE_FOLD_COUNT, scoring="balanced_accuracy")
        if accuracies.mean() < MIN_PROBE_ACCURACY:
            return False
    return True


def _compute_segment_starts(table: FrameTable, modes: Int[np.ndarray, "frame"]) -> Int[np.ndarray, "frame"]:
    segment_keys = np.stack([table.episode, table.task, modes])
    is_segment_start = np.diff(segment_keys, prepend=-1).any(0)
    start_rows = np.where(is_segment_start, np.arange(len(table)), 0)
    return np.maximum.accumulate(start_rows)
