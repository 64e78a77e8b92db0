"""Adds to a selected plan the offset that the outcomes call for, within the demos' range and the request's limits."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float

from gpl.inference.state import CurrentPlan, PlanOffset, StateUpdate
from gpl.models.planner import Planner
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.offset_space import ModeDemos, OffsetSpace
from gpl.outcomes.offsets import OffsetCandidates, has_recent_failures, select_offset
from gpl.outcomes.store import OutcomeStore

RETAINED_FRACTIONS = np.linspace(1, 0, 9)  # Of an episode's offset, when its plan is resampled.


@dataclass(frozen=True)
class PlanOffsetter:
    """Offsets plans. It writes neither to a `StateUpdate` nor to the outcome store.

    Attributes:
        planner: The run's planner.
        max_offset: The largest norm of an offset's coordinates, `Settings.max_offset`.
    """

    planner: Planner
    max_offset: float

    def add_offset(self, plan: CurrentPlan, update: StateUpdate, store: OutcomeStore, scene: np.ndarray) -> CurrentPlan:
        """Return `plan` with a newly selected offset, which may be zero.

        Args:
            plan: A sampled plan that has no offset.
            update: Its episode, whose scorer generator may advance.
            store: The outcomes so far.
            scene: The scene's features.
        """
        zero_offset_plan = self._apply_offset(plan, np.zeros_like(plan.vector))
        if self.max_offset == 0 or not plan.meets_request:
            return zero_offset_plan
        if not has_recent_failures(store.get_history(update.task)):
            return zero_offset_plan
        space = build_offset_space(self.planner, update.task)
        mode_name = self.planner.space.modes[plan.mode]
        if space is None or mode_name not in space.bounds:
            return zero_offset_plan

        coordinates = space.list_coordinates(self.max_offset)
        offsets = (coordinates @ space.directions).astype(np.float32)
        is_allowed = self._find_allowed_offsets(plan, space, offsets)
        candidate_plan = CandidatePlans(np.array([mode_name]), plan.vector[None], scene)
        candidates = OffsetCandidates(candidate_plan, space, coordinates[is_allowed])
        index = select_offset(store, update.task, candidates, update.rngs.scorer)
        return self._apply_offset(plan, offsets[is_allowed][index])

    def retain_offset(self, plan: CurrentPlan, task: str, offset: PlanOffset) -> CurrentPlan:
        """Return a resampled `plan` with the largest allowed fraction of its episode's previous `offset`."""
        if not offset.vector.any():
            return replace(plan, offset=offset)
        space = build_offset_space(self.planner, task)
        if space is None or self.planner.space.modes[plan.mode] not in space.bounds:  # The episode's task changed.
            return plan
        offsets = (RETAINED_FRACTIONS[:, None] * offset.vector).astype(np.float32)
        is_allowed = self._find_allowed_offsets(plan, space, offsets)
        return self._apply_offset(plan, offsets[is_allowed][0])

    def _apply_offset(self, plan: CurrentPlan, offset: Float[np.ndarray, "plan"]) -> CurrentPlan:
        return replace(plan, vector=plan.vector + offset, offset=PlanOffset(offset, self.planner.space.names))

    def _find_allowed_offsets(
        self, plan: CurrentPlan, space: OffsetSpace, offsets: Float[np.ndarray, "k plan"]
    ) -> Bool[np.ndarray, "k"]:
        """An offset of zero is always allowed."""
        is_allowed = space.is_within_bounds(self.planner.space.modes[plan.mode], plan.vector, offsets)
        if plan.request is not None:
            modes = torch.full((len(offsets),), plan.mode)
            is_allowed &= plan.request.is_satisfied(torch.from_numpy(plan.vector + offsets), modes).numpy()
        return is_allowed | ~offsets.any(axis=1)


def build_offset_space(planner: Planner, task: str) -> OffsetSpace | None:
    """Return the offsets of a task's plans, or None if there are none. A run of format 2 or 3 stores no demo's plan."""
    if planner.estimator is None or task not in planner.space.tasks:
        return None
    space = planner.space
    record = planner.estimator.record
    plans = space.unnormalize_plans(record.plans.cpu()).numpy()
    estimates = space.unnormalize_plans(record.estimates.cpu()).numpy()
    has_held_out_estimate = record.hashes != 0  # Any other demo's estimate is a copy of its plan.
    demos_by_mode = {}
    for mode in planner.get_task_modes(task):
        demo_mask = (
            _find_task_demos(planner, task, mode) & (has_held_out_estimate & (record.modes == mode)).cpu().numpy()
        )
        demos_by_mode[space.modes[mode]] = ModeDemos(plans[demo_mask], estimates[demo_mask])
    return OffsetSpace.from_demos(space.names, demos_by_mode)


def _find_task_demos(planner: Planner, task: str, mode: int) -> Bool[np.ndarray, "episode"]:
    """Return which demos would belong to `task` if they had this mode.

    A run does not store each demo's task. If several tasks have the mode, a demo belongs to the one whose mean plan is
    nearest. If the run lacks one of those means, no demo is selected, since another task's would widen the bounds.
    """
    assert planner.estimator is not None
    space = planner.space
    plans = planner.estimator.record.plans
    tasks = [text for text in space.tasks if mode in planner.get_task_modes(text)]
    if len(tasks) == 1:
        return np.ones(len(plans), bool)
    groups = [(space.tasks.index(text), mode) for text in tasks]
    if not set(groups).issubset(space.groups):
        return np.zeros(len(plans), bool)
    mean_plans = planner.recogniser.plans[[space.groups.index(group) for group in groups]]
    nearest_indices = torch.cdist(plans, mean_plans).argmin(dim=1)
    return (nearest_indices == tasks.index(task)).cpu().numpy()
