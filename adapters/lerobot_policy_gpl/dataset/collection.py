"""The datasets of one fit, as a single table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gpl.config import AUTO, FitConfig
from gpl.data.concatenation import ConcatenatedDemos
from gpl.data.exclusions import exclude_frames, exclude_repeated_episodes, exclude_unsuccessful_rollouts
from gpl.data.layout import RobotLayout
from gpl.data.rollouts import IS_ROLLOUT, IS_UNSUCCESSFUL, OUTCOME, STORED_MODE, SUCCESS_OUTCOME
from gpl.data.summary import DatasetSource
from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from gpl.task import MODE, PLAN
from lerobot_policy_gpl.dataset.demos import LeRobotDemos, resolve_location

type DatasetLike = str | Path | DatasetSource


class DatasetCollection:
    """Opens datasets of demos and of rollouts. Their episodes are numbered consecutively, from the first dataset's.

    Args:
        datasets: Directories, Hub ids or a run's sources. `config.episodes` selects from the first.
        config: The fit's config.

    Attributes:
        sources: Each dataset's location and selected episodes.

    Raises:
        Refusal: As `LeRobotDemos` does.
    """

    def __init__(self, datasets: Sequence[DatasetLike], config: FitConfig) -> None:
        self._config = config
        self.sources: list[DatasetSource] = []
        self._parts: list[LeRobotDemos] = []
        for index, dataset in enumerate(datasets):
            source = (
                dataset if isinstance(dataset, DatasetSource) else DatasetSource(location=resolve_location(dataset))
            )
            if index == 0 and config.episodes is not None:
                source = DatasetSource(location=source.location, episodes=config.episodes)
            part = LeRobotDemos(source.location, source.episodes, config.state_columns, config.action_columns)
            self.sources.append(source)
            self._parts.append(part)
        self._first_ids = list(accumulate((part.episode_id_count for part in self._parts[:-1]), initial=0))
        self._alias_rollout_columns({config.plan: PLAN, config.modes: MODE})

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """`LeRobotDemos.features`, each from the first dataset that has it."""
        return {key: feature for part in reversed(self._parts) for key, feature in part.features.items()}

    def check_same_robot(self, unused_cameras: Collection[str], expected: RobotLayout | None = None) -> None:
        """Raise `DatasetError` unless the datasets match each other, and `expected` if it is given.

        Args:
            unused_cameras: The cameras that need not match.
            expected: The layout of a run.
        """
        if len(self._parts) == 1 and expected is None:
            return
        references = [] if expected is None else [expected]
        for source, part in zip(self.sources, self._parts, strict=True):
            cameras = [key for key in part.cameras if key not in unused_cameras]
            layout = RobotLayout.from_table(source.location, FrameTable(part), cameras, part.has_rollouts)
            for reference in references:
                reference.check_same_robot(layout)
            references.append(layout)

    def build_table(self, with_stored_modes: bool = False) -> FrameTable:
        """Return the frames to train on: no unsuccessful rollout, repeated or aborted episode, or idle lead-in.

        Args:
            with_stored_modes: Whether to add the column `STORED_MODE`. It has the demos' mode column and the rollouts'
                planned modes, and is empty where a dataset has neither.

        Raises:
            DatasetError: If a state or an action is invalid, or no episode remains.
        """
        exclusions = []
        excluded_ids = []
        for source, part, first_id in zip(self.sources, self._parts, self._first_ids, strict=True):
            prefix = f"In {source.location}: " if len(self._parts) > 1 else ""
            exclusions += [prefix + exclusion for exclusion in part.exclusions]
            excluded_ids += [first_id + episode_id for episode_id in part.excluded_episode_ids]
        demos = ConcatenatedDemos(self._parts, self._first_ids, self._build_extra_columns(with_stored_modes))
        table = exclude_unsuccessful_rollouts(FrameTable(demos, exclusions, excluded_ids))
        if len(self._parts) > 1:
            table = exclude_repeated_episodes(table)
        return exclude_frames(table, self._config)

    def format_summary(self) -> list[str]:
        """Return a line with each dataset's episode numbers if there are several, and one for each partial column."""
        if len(self._parts) == 1:
            return []
        lines = []
        for source, part, first_id in zip(self.sources, self._parts, self._first_ids, strict=True):
            last_id = first_id + part.episode_id_count - 1
            kind = "rollouts" if part.has_rollouts else "demos"
            lines.append(f"Dataset: episodes {first_id} to {last_id} are the {kind} in {source.location}")
        for name in (PLAN, MODE):
            has_column = [name in part.columns for part in self._parts if not part.has_rollouts]
            if any(has_column) and not all(has_column):
                lines.append(f"Only some of the datasets have the column {name!r}.")
        return lines

    @contextmanager
    def cache_frames(self, cameras: Sequence[str], size: int, path: Path, fill: bool) -> Iterator[None]:
        """Enter `VideoReader.cache_frames` for each dataset. The stores after the first are siblings of `path`."""
        with ExitStack() as stack:
            for index, part in enumerate(self._parts):
                part_path = path.with_stem(f"{path.stem}-{index}") if index else path
                stack.enter_context(part.videos.cache_frames(cameras, size, part_path, fill))
            yield

    def _alias_rollout_columns(self, rollout_columns: dict[str, str]) -> None:
        """Where the config names a column of the demos, give the rollouts' column for it the same name."""
        demo_columns = {name for part in self._parts if not part.has_rollouts for name in part.columns}
        for part in self._parts:
            for name, column in rollout_columns.items():
                if part.has_rollouts and name in demo_columns and column in part.columns:
                    part.add_alias(name, column)

    def _build_extra_columns(self, with_stored_modes: bool) -> dict[str, np.ndarray]:
        has_rollouts = any(part.has_rollouts for part in self._parts)
        part_columns = []
        for part in self._parts:
            row_count = len(part.get_column("episode_index"))
            columns = {}
            if has_rollouts:
                outcomes = part.get_column(OUTCOME) if part.has_rollouts else np.full(row_count, SUCCESS_OUTCOME)
                columns[IS_ROLLOUT] = np.full(row_count, part.has_rollouts)
                columns[IS_UNSUCCESSFUL] = outcomes != SUCCESS_OUTCOME
            if with_stored_modes:
                name = MODE if part.has_rollouts or self._config.modes == AUTO else self._config.modes
                modes = part.get_column(name) if name in part.columns else np.full(row_count, "")
                if modes.size != row_count:
                    raise DatasetError(f"The column {name!r} must hold one mode name in each frame.")
                columns[STORED_MODE] = modes.astype(str).ravel()
            part_columns.append(columns)
        return {name: np.concatenate([columns[name] for columns in part_columns]) for name in part_columns[0]}


def load_table(dataset: str | Path, config: FitConfig) -> FrameTable:
    """Return the frames of `dataset` that a fit with `config` trains on. See `LeRobotDemos` for the errors."""
    return DatasetCollection([dataset], config).build_table()
