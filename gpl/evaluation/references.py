"""Reference labels for the offline check: each demo's mode and plan, in a run's modes and plan format."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.data.table import FrameTable
from gpl.data.trajectory import DemoTrajectory
from gpl.models.planner import Planner
from gpl.plans.arms import find_arms
from gpl.plans.formats import Format, read_column_format
from gpl.plans.sketch import PATH_DESCRIPTION, ContactSketch
from gpl.runs.run import Run
from gpl.task import PLAN

SKETCH_NAME_FRAGMENT = "event1."  # In the name of a contact sketch's first dimension.


@dataclass(frozen=True)
class Reference:
    """The labels of one episode.

    Attributes:
        episode: Its index in the table.
        mode: The index of its mode in the run.
        plan: The normalized plan of its first frame.
        record_row: Its row in the run's `EpisodeRecord`, or None if the plan head was not fitted on it.
        is_held_out: Whether the executor was trained without it.
    """

    episode: int
    mode: int
    plan: Float[Tensor, "plan"]
    record_row: int | None
    is_held_out: bool


def find_references(run: Run, table: FrameTable, max_new_count: int) -> tuple[list[Reference], int]:
    """Label a dataset's episodes.

    Args:
        run: The run.
        table: The dataset.
        max_new_count: The maximum number of new episodes to label. An episode is new if the run was not fitted on it.

    Returns:
        The references, with those of new episodes first, and the number of new episodes that match no mode of the run.
    """
    # A policy predicts its own rollouts too well, so they are scored only if the table has no demos.
    is_scored = table.is_rollout if table.is_rollout.all() else ~table.is_rollout
    stored_references = _read_training_references(run.planner, table)
    training_references = [reference for reference in stored_references if is_scored[reference.episode]]
    training_episodes = {reference.episode for reference in training_references}
    new_episodes = [episode for episode in np.flatnonzero(is_scored) if episode not in training_episodes]
    if not new_episodes:
        return training_references, 0

    shuffled_episodes = np.random.default_rng(0).permutation(new_episodes)
    plan_format = find_format(run, table)
    new_references = []
    unmatched_count = 0
    for episode in shuffled_episodes[:max_new_count].tolist():
        reference = _label_episode(run.planner, table, episode, plan_format)
        if reference is None:
            unmatched_count += 1
        else:
            new_references.append(reference)
    return new_references + training_references, unmatched_count


def _read_training_references(planner: Planner, table: FrameTable) -> list[Reference]:
    """Return the labels that the run stores for those episodes of `table` that it was fitted on."""
    if planner.estimator is None:
        return []
    record = planner.estimator.record
    record_rows = record.find_episodes(table).tolist()
    modes = record.modes.tolist()
    plans = record.plans.cpu()
    is_held_out = record.is_held_out.tolist()
    return [
        Reference(episode, modes[row], plans[row], row, is_held_out[row])
        for episode, row in enumerate(record_rows)
        if row >= 0
    ]


def find_format(run: Run, table: FrameTable) -> Format | None:
    """Return the run's plan format on this dataset, or None if it cannot be rebuilt.

    Only a column or a contact sketch can: a learned format is not stored, and a plan function is never imported.
    """
    config = run.manifest.config
    plan_names = list(run.planner.space.names)
    column = PLAN if config.plan == "auto" else config.plan
    if column in table.demos.columns:
        column_format = read_column_format(table, column)
        if column_format.names == plan_names:
            return column_format

    if SKETCH_NAME_FRAGMENT not in plan_names[0]:
        return None
    arms = [arm for arm in find_arms(table, config.grippers) if arm.names]
    if not arms:
        return None
    sketch = ContactSketch(table, arms, is_path=PATH_DESCRIPTION in run.planner.space.about)
    return sketch if sketch.names == plan_names else None


def _label_episode(planner: Planner, table: FrameTable, episode: int, plan_format: Format | None) -> Reference | None:
    """Classify a new episode by its trajectory. Without `plan_format`, its plan is the classifier's estimate."""
    first_row = table.starts[episode]
    task = table.tasks[table.task[first_row]]
    states = table.state[table.spans[episode]]
    classification = planner.classify_trajectory(DemoTrajectory(task, states))
    if classification is None:
        return None
    mode, plan = classification
    if plan_format is not None:
        demonstrated_plan = torch.from_numpy(plan_format.plans[first_row])
        plan = planner.space.normalize_plans(demonstrated_plan)
    return Reference(episode, mode, plan, record_row=None, is_held_out=True)
