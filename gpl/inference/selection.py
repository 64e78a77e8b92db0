"""Selects the plan to execute from a scene's samples. These functions do no I/O and modify none of their arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch import Tensor

from gpl.errors import RequestError
from gpl.inference.state import CurrentPlan
from gpl.requests.constraint import PlanConstraint

type LogWeightFn = Callable[[list[int]], Float[np.ndarray, "mode"]]
"""Maps the index of one sample of each candidate mode to those modes' log weights."""


@dataclass(frozen=True)
class PlanSamples:
    """One scene's sampled plans, on the CPU."""

    normalized_plans: Float[Tensor, "k varying"]
    plans: Float[Tensor, "k plan"]  # in the dataset's units
    modes: Int[Tensor, "k"]


@dataclass(frozen=True)
class PlanSelection:
    """The result of `select_plan`."""

    index: int | None  # None keeps the current plan.
    meets_request: bool


def resolve_constraint(
    request: PlanConstraint | None,
    current_plan: CurrentPlan | None,
    task: str,
    task_modes: Sequence[int],
    mode_names: Sequence[str],
    should_switch: bool = False,
) -> PlanConstraint:
    """Return the constraint to sample under: `request`, restricted to the current mode unless `request` is new.

    A request by pixel that has been resolved in this pass is restricted to the modes that act on its object.

    Args:
        request: The active request.
        current_plan: The episode's plan, if it has one.
        task: The instruction, for the error message.
        task_modes: The modes of that task.
        mode_names: The names of all of the run's modes.
        should_switch: Whether to exclude the current mode. This is ignored if no other mode is allowed, and under a
            limit or a cost, for which the current mode was the best.

    Raises:
        RequestError: If `request` allows none of `task_modes`.
    """
    constraint = request or PlanConstraint("any plan", frozenset(range(len(mode_names))))
    allowed_modes = constraint.modes.intersection(task_modes)
    if not allowed_modes:
        choices = ", ".join(mode_names[mode] for mode in task_modes)
        raise RequestError(
            f"The request {constraint.text!r} allows no mode of the task {task!r}. Choose from: {choices}."
        )
    if constraint.object_plans:
        return replace(constraint, modes=frozenset(constraint.object_plans))
    if current_plan is None:
        return constraint
    other_modes = allowed_modes - {current_plan.mode}
    if should_switch and other_modes and not constraint.has_penalties:
        return replace(constraint, modes=other_modes)
    if current_plan.mode in allowed_modes and not _is_new_request(request, current_plan):
        return replace(constraint, modes=frozenset([current_plan.mode]))
    return constraint


def select_plan(
    samples: PlanSamples,
    constraint: PlanConstraint,
    request: PlanConstraint | None,
    current_plan: CurrentPlan | None,
    compute_log_weights: LogWeightFn | None,
    sample_uniform: Callable[[], float],
) -> PlanSelection:
    """Select a sample: first by `constraint`, then in the current mode if possible, and then by the modes' weights.

    If no sample satisfies `constraint`, the current plan is kept, unless there is none or `request` is new. In those
    cases every sample is a candidate, and the result's `meets_request` is false.

    Args:
        samples: The plans to select from.
        constraint: The result of `resolve_constraint`.
        request: The active request.
        current_plan: The episode's plan, if it has one.
        compute_log_weights: The scorer, or None for equal weights.
        sample_uniform: Returns a random number in [0, 1). It is called once, unless the current plan is kept.
    """
    candidate_mask = constraint.select_candidates(samples.plans, samples.modes)
    meets_request = bool(candidate_mask.any())
    if not meets_request:
        if current_plan is not None and not _is_new_request(request, current_plan):
            return PlanSelection(None, meets_request=current_plan.meets_request or request is None)
        candidate_mask = ~candidate_mask
    elif current_plan is not None:
        same_mode_mask = candidate_mask & (samples.modes == current_plan.mode)
        if same_mode_mask.any():
            candidate_mask = same_mode_mask
    index = select_sample(
        samples.normalized_plans, samples.modes, candidate_mask, compute_log_weights, sample_uniform()
    )
    return PlanSelection(index, meets_request)


def select_sample(
    plans: Float[Tensor, "k plan"],
    modes: Int[Tensor, "k"],
    candidates: Bool[Tensor, "k"],
    compute_log_weights: LogWeightFn | None,
    uniform_sample: float,
) -> int:
    """Select a mode, in proportion to its number of candidates times its weight, and return its medoid's index.

    Args:
        plans: The normalized samples, on the CPU.
        modes: Their modes.
        candidates: The mask of the samples that may be selected. At least one must be true.
        compute_log_weights: The scorer, or None for equal weights. It is not called if there is only one mode.
        uniform_sample: A random number in [0, 1).
    """
    # The GPU is idle during this selection, and on arrays this small NumPy's calls cost a fraction of PyTorch's.
    plan_values = plans.numpy()
    mode_indices = modes.numpy()
    candidate_mask = candidates.numpy()
    candidate_counts = np.bincount(mode_indices[candidate_mask])
    candidate_modes = np.flatnonzero(candidate_counts)
    medoid_indices = []
    for mode in candidate_modes:
        mode_mask = candidate_mask & (mode_indices == mode)
        medoid_indices.append(find_medoid(plan_values, mode_mask))
    if len(medoid_indices) == 1:
        return medoid_indices[0]

    log_weights = np.log(candidate_counts[candidate_modes])
    if compute_log_weights is not None:
        log_weights = log_weights + compute_log_weights(medoid_indices)
    thresholds = softmax(log_weights).cumsum()[:-1]
    return medoid_indices[np.searchsorted(thresholds, uniform_sample, side="right")]


def find_medoid(plans: Float[np.ndarray, "k plan"], candidate_mask: Bool[np.ndarray, "k"]) -> int:
    """Return the index in `plans` of the candidate with the smallest total distance to the other candidates."""
    candidate_indices = np.flatnonzero(candidate_mask)
    candidates = plans[candidate_indices]
    total_distances = cdist(candidates, candidates).sum(axis=1)
    return int(candidate_indices[total_distances.argmin()])


def _is_new_request(request: PlanConstraint | None, current_plan: CurrentPlan) -> bool:
    """Withdrawing a request does not count as a new one."""
    return request is not None and request != current_plan.request
