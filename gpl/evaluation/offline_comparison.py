"""A comparison of runs on the episodes of a dataset that none of them was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from gpl.evaluation.comparison import ComparedMetric, Comparison
from gpl.evaluation.offline import BATCH_SIZE, MAX_PLAN_EPISODES, check_dataset
from gpl.evaluation.offline_actions import ActionChecker
from gpl.evaluation.offline_plans import PlanChecker
from gpl.evaluation.references import find_format, find_references
from gpl.fitting.prefix_cache import PrefixCache
from gpl.inference.agent import Agent
from gpl.runs.stored_run import StoredRun
from gpl.utils.progress import track_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeErrors:
    """One run's errors in one episode.

    Attributes:
        actions: The result of `ActionChecker.compute_step_errors`.
        plan: The distance from the selected plan to the demonstrated one, in the dataset's units.
        plan_dimensions: The names of the dimensions of that distance, or None if the run's plan format cannot be
            computed from the dataset.
    """

    actions: Float[Tensor, "row chunk"]
    plan: float
    plan_dimensions: tuple[str, ...] | None


def select_held_out_episodes(runs: Sequence[StoredRun], table: FrameTable) -> set[int]:
    """Return up to `MAX_PLAN_EPISODES` random episodes of `table` that no run's executor was trained on.

    Raises:
        DatasetError: If there is none.
    """
    is_trained = np.zeros(len(table.starts), bool)
    for run in runs:
        if run.episode_count:
            is_trained |= run.find_trained_episodes(table)
        else:
            logger.warning(f"{run.name} does not record its demos. On those, its errors are underestimated.")
    if is_trained.all():
        raise DatasetError(
            "Every episode of the dataset was used to train at least one of the runs. Compare them on other demos."
        )
    episodes = np.random.default_rng(0).permutation(np.flatnonzero(~is_trained))
    return set(episodes[:MAX_PLAN_EPISODES].tolist())


@torch.no_grad()
def measure_errors(agent: Agent, table: FrameTable, episodes: set[int]) -> dict[int, EpisodeErrors]:
    """Return the errors in those of `episodes` that resemble a mode of the agent's run.

    Raises:
        Refusal: If the dataset's cameras, state or action do not match the run's.
    """
    run = agent.fitted
    check_dataset(agent, table)
    all_references, _ = find_references(run, table, max_new_count=len(table.starts))
    references = [reference for reference in all_references if reference.episode in episodes]
    if len(references) < len(episodes):
        logger.warning(f"{len(episodes) - len(references)} episodes resemble no mode of the run {run.id}: left out.")
    has_format = find_format(run, table) is not None
    cache = PrefixCache(agent.backbone, table, agent.interface, run.manifest.config.cache_gb)
    plan_checker = PlanChecker(agent, cache)
    action_checker = ActionChecker(agent, cache)

    errors = {}
    for batch in track_progress(list(batched(references, BATCH_SIZE)), f"Checking the run {run.id}"):
        for frame in plan_checker.sample_first_frames(batch):
            plan_error = plan_checker.compute_plan_error([frame])
            assert plan_error is not None
            errors[frame.reference.episode] = EpisodeErrors(
                actions=action_checker.compute_step_errors(frame),
                plan=plan_error.mean,
                plan_dimensions=tuple(plan_error.contact) if has_format else None,
            )
    return errors


def compare_errors(names: list[str], run_errors: Sequence[dict[int, EpisodeErrors]], table: FrameTable) -> Comparison:
    """Compare the results of `measure_errors` on their common episodes, and over the shortest of the runs' chunks.

    Raises:
        DatasetError: If they have no episode in common.
    """
    episodes = sorted(set(run_errors[0]).intersection(*run_errors[1:]))
    if not episodes:
        raise DatasetError(
            "No held-out episode resembles a mode of every run. Check that the dataset is of their task."
        )
    paired_errors = [[errors[episode] for episode in episodes] for errors in run_errors]
    episode_ids = table.episode_ids[episodes].tolist()

    chunk_size = min(errors[0].actions.shape[1] for errors in paired_errors)
    action_errors = [[float(error.actions[:, :chunk_size].nanmean()) for error in errors] for errors in paired_errors]
    metrics = [ComparedMetric.from_costs("action_error", "Action error", action_errors, episode_ids)]
    plan_dimensions = {errors[0].plan_dimensions for errors in paired_errors}
    if len(plan_dimensions) == 1 and None not in plan_dimensions:
        plan_errors = [[error.plan for error in errors] for errors in paired_errors]
        metrics.append(ComparedMetric.from_costs("plan_error", "Plan error", plan_errors, episode_ids))
    return Comparison(names, episode_ids, metrics)
