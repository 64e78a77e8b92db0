"""Copies an outcome file's plans into a new file for another run, by task and mode name."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any

from gpl.errors import StorageError
from gpl.outcomes.scene_encoder import read_scene_encoder, write_scene_encoder
from gpl.outcomes.store import PLAN_COLUMNS, OutcomeStore
from gpl.utils.files import check_writable, open_atomic_path

COPIED_COLUMNS = (*PLAN_COLUMNS, "revision", "plan", "scene", "plan_offset")
_SELECT_PLANS = f"SELECT credited, {', '.join(COPIED_COLUMNS)} FROM plans ORDER BY number"
_INSERT_PLAN = f"INSERT INTO plans ({', '.join(COPIED_COLUMNS)}) VALUES (:{', :'.join(COPIED_COLUMNS)})"
_INSERT_TOTALS = """INSERT INTO totals
    SELECT task, credited, sum(score), count(*) FROM plans WHERE counted GROUP BY task, credited"""


@dataclass(frozen=True)
class MigrationTarget:
    """The run that the new file belongs to.

    Attributes:
        run_id: Its id.
        tasks: The text of each of its tasks.
        modes: The name of each of its modes.
        plan_names: The plan dimensions whose meaning does not depend on the fit.
        scene_signature: What its scene features and plans are computed from, or None if no other run's are comparable.
    """

    run_id: str
    tasks: Collection[str]
    modes: Collection[str]
    plan_names: Collection[str]
    scene_signature: str | None


@dataclass(frozen=True)
class OmittedPlans:
    """The number of plans of one task and mode that were not copied, because the run lacks the task or the mode."""

    task: str
    mode: str
    count: int


@dataclass(frozen=True)
class Migration:
    """The result of a migration. The field names are JSON keys.

    Attributes:
        plan_count: The number of plans that were copied.
        omitted: The plans that were not.
        has_scenes: Whether the scene features were copied. Without them, the critic ignores the copied outcomes.
    """

    plan_count: int
    omitted: list[OmittedPlans]
    has_scenes: bool

    def format_summary(self) -> list[str]:
        """Return the lines that `gpl outcomes migrate` prints."""
        lines = [f"Copied {self.plan_count} plans with their outcomes."]
        for plans in self.omitted:
            lines.append(f"Omitted {plans.count} plans of {plans.mode} in {plans.task!r}, which the run does not have.")
        if not self.has_scenes:
            lines.append(
                "The scene features were not copied, so any dependence on the scene must be learned again. "
                "They need the same base, cameras and plan format, and a file that the old run has opened in this "
                "version of GPL."
            )
        return lines


def migrate_outcome_file(old_path: Path, new_path: Path, target: MigrationTarget) -> Migration:
    """Write `new_path` completely or not at all. `old_path` is only read. Plans keep their numbers, ids and times.

    Raises:
        StorageError: If `old_path` is not an outcome file, `new_path` exists, or no plan has a task and a mode of
            `target`.
    """
    if new_path.exists():
        raise StorageError(f"{new_path} exists, and may contain outcomes. Choose a new path for the migrated file.")
    check_writable(new_path, is_directory=False)
    with OutcomeStore(old_path, is_read_only=True) as old_store, open_atomic_path(new_path) as temporary_path:
        temporary_path.unlink(missing_ok=True)  # A migration that was killed may have left it.
        encoder = read_scene_encoder(old_store)
        with OutcomeStore(temporary_path, target.run_id) as new_store, new_store.transaction() as new_db:
            has_scenes = encoder is not None and encoder.signature == target.scene_signature
            if encoder is not None and has_scenes:
                write_scene_encoder(new_store, encoder)
            migration = _copy_plans(old_store.db, new_db, target, has_scenes)
        if migration.omitted and migration.plan_count == 0:
            first = migration.omitted[0]
            raise StorageError(
                f"No plan in {old_path} has a task and a mode of this run: the first is {first.mode} in "
                f"{first.task!r}.\nThe run's modes are {', '.join(target.modes)}. Fit it with the old run's names."
            )
    return migration


def _copy_plans(old_db: Connection, new_db: Connection, target: MigrationTarget, has_scenes: bool) -> Migration:
    cursor = old_db.cursor()
    cursor.row_factory = Row
    plan_count = 0
    omitted_counts: Counter[tuple[str, str]] = Counter()
    for row in cursor.execute(_SELECT_PLANS):
        unknown_modes = [mode for mode in (row["mode"], row["credited"]) if mode not in target.modes]
        if unknown_modes or row["task"] not in target.tasks:
            omitted_mode = unknown_modes[0] if unknown_modes else row["mode"]
            omitted_counts[row["task"], omitted_mode] += 1
            continue
        new_db.execute(_INSERT_PLAN, _convert_row(row, target, has_scenes))
        plan_count += 1
    new_db.execute(_INSERT_TOTALS)
    omitted = [OmittedPlans(task, mode, count) for (task, mode), count in omitted_counts.items()]
    return Migration(plan_count, omitted, has_scenes)


def _convert_row(row: Row, target: MigrationTarget, has_scenes: bool) -> dict[str, Any]:
    """Return a plan's columns, without a scene or an offset that the target run would misread."""
    columns = dict(row)
    if not has_scenes:
        columns["scene"] = None
    offset = json.loads(row["plan_offset"] or "{}")
    if any(name not in target.plan_names for name in offset):
        columns["plan_offset"] = None
    return columns
