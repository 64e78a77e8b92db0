"""Scorers: from a task's outcomes, a log weight for each candidate mode."""

from abc import ABC, abstractmethod

import numpy as np
from jaxtyping import Float

from gpl.outcomes.attempts import Attempts, collapse_outages, compute_attempt_penalties, find_systematic_stops
from gpl.outcomes.changepoints import ChangepointPosterior, find_last_score_drop
from gpl.outcomes.critic import CandidatePlans, CriticPosterior, compute_critic_posterior
from gpl.outcomes.decisions import compute_decision_bounds, has_shared_options, remove_plans
from gpl.outcomes.history import HISTORY_WINDOW, History
from gpl.outcomes.store import OutcomeStore
from gpl.utils.registry import Registry

MIN_LOG_BAYES_FACTOR = 4.0
COVARIANCE_DIVISOR = 4.0  # Plain posterior sampling explores too much.
TIE_TOLERANCE = 1e-9

type LogWeights = Float[np.ndarray, "mode"]


class Scorer(ABC):
    """Weights the modes by their outcomes. It is constructed with no arguments, and keeps its state in the store.

    Attributes:
        samples_modes_uniformly: Whether every allowed mode gets an equal number of samples, in place of its frequency
            in the demos. A mode is selected in proportion to its number of samples times its weight.
        adapts_offsets: Whether the selected plan gets the offset of `gpl.outcomes.offsets`.
    """

    samples_modes_uniformly = False
    adapts_offsets = False

    @abstractmethod
    def compute_log_weights(
        self, store: OutcomeStore, task: str, candidates: CandidatePlans, beta: float, rng: np.random.Generator
    ) -> LogWeights:
        """Return a log weight for each of `candidates.modes`. A weight of -inf excludes a mode.

        Args:
            store: The outcomes so far, which a scorer only reads.
            task: The task's text.
            candidates: One plan for each mode, and the scene's features.
            beta: The inverse temperature, `Settings.beta`.
            rng: The episode's source of randomness.
        """


SCORERS: Registry[type[Scorer]] = Registry("scorer", "gpl.scorers")
register_scorer = SCORERS.register


@register_scorer("auto")
class AutoScorer(Scorer):
    """Selects by upper confidence bound or, once the scene is known to matter, by Thompson sampling of the critic."""

    samples_modes_uniformly = True
    adapts_offsets = True

    def compute_log_weights(
        self, store: OutcomeStore, task: str, candidates: CandidatePlans, beta: float, rng: np.random.Generator
    ) -> LogWeights:
        history, attempts = _read_history_and_attempts(store, task)
        penalties = compute_attempt_penalties(attempts, history, candidates.modes)
        stopped_plan_numbers = find_systematic_stops(attempts, history)
        if stopped_plan_numbers:
            history = history.merge_history(store.read_as_failures(stopped_plan_numbers))
        posterior = get_significant_posterior(history, candidates)
        if posterior is None:
            values = _compute_upper_bounds(history, candidates)
        else:
            covariance = posterior.covariance / COVARIANCE_DIVISOR
            values = rng.multivariate_normal(posterior.mean, covariance, check_valid="ignore")
        values = values - penalties
        return np.where(values >= values.max() - TIE_TOLERANCE, 0, -np.inf)


@register_scorer("table")
class TableScorer(Scorer):
    """The paper's first rule: β (total score + ½) / (outcome count + 1)."""

    def compute_log_weights(
        self, store: OutcomeStore, task: str, candidates: CandidatePlans, beta: float, rng: np.random.Generator
    ) -> LogWeights:
        totals = compute_ranked_totals(store, task)
        score_sums, outcome_counts = np.transpose([totals.get(mode, (0, 0)) for mode in candidates.modes])
        return beta * (score_sums + 0.5) / (outcome_counts + 1)


@register_scorer("critic")
class CriticScorer(Scorer):
    """The paper's second rule: β times the critic's estimate for the plan in this scene."""

    def compute_log_weights(
        self, store: OutcomeStore, task: str, candidates: CandidatePlans, beta: float, rng: np.random.Generator
    ) -> LogWeights:
        posterior = compute_critic_posterior(store.get_history(task), candidates)
        if posterior is None:
            return np.zeros(len(candidates.modes))
        return beta * posterior.mean


def compute_ranked_totals(store: OutcomeStore, task: str) -> dict[str, tuple[float, int]]:
    """Return `store.get_mode_totals(task)`, with `History.failure_score` for each False in the task's history."""
    with store.transaction(writing=False):
        totals = store.get_mode_totals(task)
        history = store.get_history(task)
    ranked_totals = {}
    for mode, (score_sum, outcome_count) in totals.items():
        failure_count = int(history.is_failure[history.modes == mode].sum())
        ranked_totals[mode] = (score_sum + failure_count * history.failure_score, outcome_count)
    return ranked_totals


def _read_history_and_attempts(store: OutcomeStore, task: str) -> tuple[History, Attempts]:
    """Return one snapshot of a task's history, and of the attempts in the period that it covers."""
    with store.transaction(writing=False):
        history = store.get_history(task)
        first_number = int(history.numbers[0]) if len(history) == HISTORY_WINDOW else 0
        attempts = store.get_attempts(task, first_number)
    return history, collapse_outages(attempts, history)


def get_significant_posterior(history: History, candidates: CandidatePlans) -> CriticPosterior | None:
    """Return the critic's posterior, if the outcomes since the last score drop depend on the scene or the plan."""
    if len(candidates.scene) == 0:
        return None
    recent_history = history[find_last_score_drop(history.normalized_scores) :]
    if has_shared_options(np.append(candidates.modes, history.modes)):
        recent_history, candidates = remove_plans(recent_history, candidates)
    posterior = compute_critic_posterior(recent_history, candidates)
    if posterior is None or posterior.log_bayes_factor <= MIN_LOG_BAYES_FACTOR:
        return None
    return posterior


def _compute_upper_bounds(history: History, candidates: CandidatePlans) -> Float[np.ndarray, "mode"]:
    mode_names, mode_indices = np.unique(np.append(candidates.modes, history.modes), return_inverse=True)
    candidate_indices, outcome_indices = np.split(mode_indices, [len(candidates.modes)])
    posterior = ChangepointPosterior.from_outcomes(outcome_indices, history.normalized_scores, len(mode_names))
    if has_shared_options(mode_names):
        return compute_decision_bounds(posterior, mode_names)[candidate_indices]
    return posterior.compute_upper_bounds()[candidate_indices]
