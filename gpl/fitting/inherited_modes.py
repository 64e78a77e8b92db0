"""The modes of a fit that continues from a run: the run's names are kept, and a new behavior gets a new name."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

import numpy as np
from jaxtyping import Shaped

from gpl.config import FitConfig
from gpl.data.exclusions import exclude_episodes
from gpl.data.rollouts import STORED_MODE
from gpl.data.table import FrameTable, encode_categories
from gpl.errors import DatasetError
from gpl.fitting.initial_run import InitialRun
from gpl.fitting.labelling import Labelling
from gpl.modes.assignment import MISSING_MODE_NAMES, NO_LABEL, ModeAssignment, check_episode_ids, propagate_labels
from gpl.modes.discovery import discover_modes
from gpl.plans.formats import PlanFunction
from gpl.runs.stored_run import UNKNOWN

type Names = Shaped[np.ndarray, "*count"]


def exclude_off_plan_rollouts(table: FrameTable, initial_run: InitialRun) -> FrameTable:
    """Return `table` without the new rollouts that changed their planned mode, or executed another than they planned.

    Their recorded plans and modes do not describe their actions.
    """
    mode_names = initial_run.manifest.plans.modes
    planned_modes = table.get_column(STORED_MODE)
    executed_modes = initial_run.classify_episodes(table)
    is_new_rollout = table.is_rollout & (initial_run.find_recorded_modes(table) == UNKNOWN)
    is_off_plan = np.zeros_like(is_new_rollout)
    for episode in np.flatnonzero(is_new_rollout):
        names = set(planned_modes[table.spans[episode]])
        if executed_modes[episode] != UNKNOWN and names.issubset(mode_names):
            names.add(mode_names[executed_modes[episode]])
        is_off_plan[episode] = len(names) > 1
    return exclude_episodes(table, is_off_plan, "rollouts that did not keep to their planned mode")


class InheritedLabelling(Labelling):
    """A `Labelling` whose modes extend those of a run.

    An episode's mode is the first of these that exists:

    1. Its entry in `config.labels`.
    2. For a demo, its mode column, with the run's renames.
    3. The mode that the run gave it, if the run was fitted on it.
    4. For a rollout, its planned mode.
    5. A new mode, if its cluster has no episode of 1 to 4, and most of the cluster resembles no mode of the run.
    6. The run's mode that its states resemble, or else the nearest mode of its cluster.

    Args:
        initial_run: The run.
        table: The episodes, with the column `STORED_MODE`.
        config: The fit's config.
        function: A plan function, which overrides `config.plan`.

    Raises:
        DatasetError: If a mode of the run has no episode.
    """

    def __init__(
        self, initial_run: InitialRun, table: FrameTable, config: FitConfig, function: PlanFunction | None = None
    ) -> None:
        self.initial_run = initial_run
        self._initial_names = initial_run.manifest.plans.modes
        super().__init__(table, config, function)

    def choose_modes(self) -> ModeAssignment:
        table = self.table
        frame_names = self._read_known_names()
        is_unlabeled = frame_names == NO_LABEL
        if is_unlabeled.any():
            episode_names = self._infer_names(frame_names[table.starts])
            frame_names[is_unlabeled] = episode_names[table.episode[is_unlabeled]]

        names, frame_modes = encode_categories(frame_names)
        lost_names = [name for name in self._initial_names if name not in names]
        if lost_names:
            raise DatasetError(
                f"No episode has the mode {lost_names[0]!r} of {self.initial_run.name}, so it would be lost. "
                "Add that run's demos with --dataset."
            )
        new_names = [name for name in names if name not in self._initial_names]
        description = f"from {self.initial_run.name}"
        if new_names:
            description += f", with {', '.join(new_names)} added"
        return ModeAssignment(description, names, frame_modes)

    def _get_names(self, modes: np.ndarray) -> Names:
        """Return the run's name of each mode index, and `NO_LABEL` for `UNKNOWN`."""
        return np.array([*self._initial_names, NO_LABEL], object)[modes]

    def _read_known_names(self) -> Names:
        """Return each frame's mode under rules 1 to 4, or `NO_LABEL`."""
        table = self.table
        stored_names = np.char.strip(table.get_column(STORED_MODE))
        is_missing = np.isin(np.char.lower(stored_names), MISSING_MODE_NAMES)
        stored_names = np.where(is_missing, NO_LABEL, stored_names).astype(object)
        recorded_names = self._get_names(self.initial_run.find_recorded_modes(table))
        renames = _infer_renames(stored_names[table.starts][~table.is_rollout], recorded_names[~table.is_rollout])

        check_episode_ids(table, self.config.labels)
        frame_names = np.full(len(table), NO_LABEL, object)
        for episode, span in enumerate(table.spans):
            first_name = stored_names[span.start]
            if table.episode_ids[episode] in self.config.labels:
                frame_names[span] = self.config.labels[table.episode_ids[episode]]
            elif first_name and not table.is_rollout[episode]:
                frame_names[span] = [renames.get(name, name) for name in stored_names[span]]
            elif recorded_names[episode]:
                frame_names[span] = recorded_names[episode]
            elif first_name in self._initial_names:
                frame_names[span] = first_name
        return frame_names

    def _infer_names(self, known_names: Names) -> Names:
        """Return each episode's mode, with those that have `NO_LABEL` in `known_names` under rules 5 and 6."""
        table = self.table
        classified_names = self._get_names(self.initial_run.classify_episodes(table))
        names = np.where(known_names == NO_LABEL, classified_names, known_names)
        if all(names):
            return names

        unused_names = _iter_unused_names({*self._initial_names, *known_names})
        episode_tasks = table.task[table.starts]
        for task in np.unique(episode_tasks):
            for cluster in discover_modes(self.trajectory_features, np.flatnonzero(episode_tasks == task)).values():
                episodes = cluster.episodes
                is_mostly_unmatched = np.mean(names[episodes] == NO_LABEL) > 0.5
                if is_mostly_unmatched and not any(known_names[episodes]):
                    names[episodes] = next(unused_names)
                else:
                    names[episodes] = propagate_labels(self.trajectory_features.get_vectors(episodes), names[episodes])
        return names


def _infer_renames(column_names: Names, recorded_names: Names) -> dict[str, str]:
    """Return, for each value of the mode column, the name that the run gave to most of its demos."""
    pair_counts = Counter(filter(all, zip(column_names, recorded_names, strict=True)))
    return dict(pair for pair, _ in reversed(pair_counts.most_common()))


def _iter_unused_names(used_names: set[str]) -> Iterator[str]:
    """Yield `mode-N`, with N counting on from the number of modes."""
    first_number = len(used_names - {NO_LABEL}) + 1
    candidates = (f"mode-{number}" for number in count(first_number))
    return (name for name in candidates if name not in used_names)
