"""Selects the offset for one plan, from its task's outcomes. All of its state is in the outcome store.

The offset is zero unless the outcomes predict that the plan would otherwise fail. While no offset is likely to
succeed either, one of the most promising is tried, and each failure rules out the offsets near its own. Afterwards the
offset is the estimated center of the region that succeeds.
"""

from dataclasses import dataclass

import numpy as np

from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.history import History
from gpl.outcomes.offset_posterior import OffsetPosterior
from gpl.outcomes.offset_space import Coordinates, OffsetSpace
from gpl.outcomes.scorers import get_significant_posterior
from gpl.outcomes.store import OutcomeStore

OFFSET_WINDOW = 100  # The number of a task's latest outcomes that the posterior reads.
MIN_FAILURE_COUNT = 3  # In that window, before any offset is tried.
LIKELY_SUCCESS_RATE = 0.5
MIN_CRITIC_SCORE = 0.6
NORM_PENALTY = 0.02  # The fraction of its value that an offset loses for each standard deviation of its norm.
SEARCH_TOLERANCE = 0.1  # A search samples among the offsets within this fraction of the best, so that robots differ.
PROBE_PROBABILITY = 0.02  # Of omitting an offset that succeeds, to test whether it is still needed.


@dataclass(frozen=True)
class OffsetCandidates:
    """One plan, and the offsets that may be added to it.

    Attributes:
        plan: The plan with no offset, as the only one of `CandidatePlans`.
        space: The task's offsets.
        coordinates: Those that the bounds and the request allow. The first is zero.
    """

    plan: CandidatePlans
    space: OffsetSpace
    coordinates: Coordinates


def has_recent_failures(history: History) -> bool:
    """Return whether an offset could be selected. This is a quick test, which a run that succeeds does not pass."""
    trials = _select_trials(history)
    if np.count_nonzero(~trials.is_success) < MIN_FAILURE_COUNT and not trials.has_offset.any():
        return False
    return bool(trials.has_offset[-1] or not trials.is_success[-1])


def select_offset(store: OutcomeStore, task: str, candidates: OffsetCandidates, rng: np.random.Generator) -> int:
    """Return the index in `candidates.coordinates` of the offset to add. It is 0 for no offset.

    Args:
        store: The outcomes so far, which are only read.
        task: The task's text.
        candidates: The plan and its allowed offsets.
        rng: The episode's source of randomness.
    """
    with store.transaction(writing=False):
        history = store.get_history(task)
        if not has_recent_failures(history):
            return 0
        trials = _select_trials(history.merge_history(_read_stopped_offsets(store, task, history)))

    posterior, mode_index = _compute_posterior(trials, candidates)
    success_rates = posterior.predict_success_rates(candidates.coordinates, mode_index)
    if success_rates[0] >= min(LIKELY_SUCCESS_RATE, success_rates.max()):
        return 0
    if _is_success_expected_in_scene(history, candidates.plan):
        return 0

    discounts = (1 - NORM_PENALTY) ** np.linalg.norm(candidates.coordinates, axis=1)
    if success_rates.max() >= LIKELY_SUCCESS_RATE:
        if rng.random() < PROBE_PROBABILITY:
            return 0
        centralities = posterior.compute_centralities(candidates.coordinates, mode_index)
        return int((discounts * centralities).argmax())

    (mode,) = candidates.plan.modes
    if mode not in trials.modes:  # The failures of other modes are no reason to search in this one.
        return 0
    values = discounts * success_rates
    return int(rng.choice(np.flatnonzero(values >= (1 - SEARCH_TOLERANCE) * values.max())))


def _select_trials(history: History) -> History:
    """Return the latest outcomes of plans for which an offset, possibly zero, was selected."""
    return history[history.is_offset_known][-OFFSET_WINDOW:]


def _read_stopped_offsets(store: OutcomeStore, task: str, history: History) -> History:
    """Return as failures the offset plans that were stopped since the latest outcome, so that they are not repeated."""
    attempts = store.get_attempts(task, first_number=int(history.numbers[-1]))
    stopped_plans = store.read_as_failures(attempts.numbers[attempts.is_stopped].tolist())
    return stopped_plans[stopped_plans.has_offset]


def _compute_posterior(trials: History, candidates: OffsetCandidates) -> tuple[OffsetPosterior, int]:
    """Return the posterior, and the index in it of the candidates' mode."""
    mode_names, mode_indices = np.unique(np.append(candidates.plan.modes, trials.modes), return_inverse=True)
    coordinates = candidates.space.compute_coordinates(trials.offsets.tolist())
    posterior = OffsetPosterior.from_outcomes(coordinates, mode_indices[1:], trials.is_success, len(mode_names))
    return posterior, int(mode_indices[0])


def _is_success_expected_in_scene(history: History, plan: CandidatePlans) -> bool:
    """Return whether the failures without an offset depend on the scene, and this scene is a favorable one."""
    posterior = get_significant_posterior(history[~history.has_offset], plan)
    return posterior is not None and posterior.mean[0] >= MIN_CRITIC_SCORE
