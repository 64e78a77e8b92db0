"""The posterior of each mode's mean score, when the modes are sequences of decisions that share options.

Model. Each option of each decision is open or blocked, and a mode is open if all of its options are: a noisy AND. A
hypothesis h is a set of blocked options that leaves a mode open. Given h, the modes' mean scores are independent:

    mean of m | h ~ Beta(OPEN_PRIOR) if m is open under h, and otherwise Beta(BLOCKED_PRIOR)

So an outcome informs every mode that shares an option with its own. A mode's own outcomes still determine its mean in
the limit, which covers a failure that no option explains. With S_m and F_m the successes and failures of mode m since
the last changepoint, (a, b) its prior under h, and B the beta function:

    P(h | outcomes) ∝ P(h) Π_m B(a + S_m, b + F_m) / B(a, b)

The fraction of blocked options has a uniform prior. The last changepoint is averaged over `ChangepointPosterior`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import betaln, softmax

from gpl.outcomes.changepoints import ChangepointPosterior
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.history import History
from gpl.utils.mode_names import split_decisions

OPEN_PRIOR = (2.0, 0.5)
BLOCKED_PRIOR = (0.5, 2.0)
MAX_ENUMERATED_OPTIONS = 12  # With more, the hypotheses are a fixed sample of the prior.

type ModeNames = Sequence[str] | np.ndarray


def has_shared_options(mode_names: ModeNames) -> bool:
    """Return whether several of the modes, but not all, take the same option at some decision."""
    mode_counts = _build_option_matrix(np.unique(mode_names)).sum(axis=0)
    return bool((mode_counts > 1).any())


def compute_decision_bounds(posterior: ChangepointPosterior, mode_names: ModeNames) -> Float[np.ndarray, "mode"]:
    """Return the posterior mean of each mode's current mean score, plus one posterior standard deviation.

    Args:
        posterior: The posterior of independent modes, which supplies the changepoints and the outcome counts.
        mode_names: The distinct names of its modes, in order.
    """
    is_open, log_priors = _list_hypotheses(_build_option_matrix(mode_names))
    counts = posterior.beta_parameters - 1
    open_log_evidence, open_moments = _update_beta_prior(OPEN_PRIOR, counts)
    blocked_log_evidence, blocked_moments = _update_beta_prior(BLOCKED_PRIOR, counts)

    log_likelihoods = (open_log_evidence - blocked_log_evidence) @ is_open.T  # [start, hypothesis], up to a constant
    open_probabilities = softmax(log_priors + log_likelihoods, axis=1) @ is_open
    moments = open_probabilities * open_moments + (1 - open_probabilities) * blocked_moments
    means, mean_squares = posterior.start_probabilities @ moments
    stds = np.sqrt(mean_squares - means**2)
    return means + stds


def remove_plans(history: History, candidates: CandidatePlans) -> tuple[History, CandidatePlans]:
    """Return copies whose plans are empty, from which the critic can learn only the effects of mode and scene.

    Modes that share options have similar plans and similar scores. The critic would count that as evidence against
    its null model, although the decisions explain it.
    """
    empty_plans = np.fromiter((plan[:0] for plan in history.plans), object)
    return replace(history, plans=empty_plans), replace(candidates, plans=candidates.plans[:, :0])


def _build_option_matrix(mode_names: ModeNames) -> Bool[np.ndarray, "mode option"]:
    """Return which options each mode takes. An option that every mode takes is left out."""
    option_sets = [set(enumerate(split_decisions(name))) for name in mode_names]
    options = sorted(set.union(*option_sets) - set.intersection(*option_sets))
    return np.array([[option in option_set for option in options] for option_set in option_sets], bool)


def _list_hypotheses(
    takes_option: Bool[np.ndarray, "mode option"],
) -> tuple[Bool[np.ndarray, "hypothesis mode"], Float[np.ndarray, "hypothesis"]]:
    """Return the modes that each hypothesis leaves open, and its log prior up to a constant."""
    option_count = takes_option.shape[1]
    if option_count <= MAX_ENUMERATED_OPTIONS:
        is_blocked = np.array(list(product((False, True), repeat=option_count)))
        blocked_counts = is_blocked.sum(axis=1)
        log_priors = betaln(1 + blocked_counts, 1 + option_count - blocked_counts)
    else:
        sample_count = 2**MAX_ENUMERATED_OPTIONS
        blocked_fractions = np.linspace(0, 1, sample_count)[:, None]
        is_blocked = np.random.default_rng(0).random((sample_count, option_count)) < blocked_fractions
        log_priors = np.zeros(sample_count)
    is_open = ~(is_blocked @ takes_option.T)
    has_open_mode = is_open.any(axis=1)
    return is_open[has_open_mode], log_priors[has_open_mode]


def _update_beta_prior(
    prior: tuple[float, float], counts: Float[np.ndarray, "2 start mode"]
) -> tuple[Float[np.ndarray, "start mode"], Float[np.ndarray, "2 start mode"]]:
    """Return the log marginal likelihood of the successes and failures in `counts`, and the posterior's two moments."""
    alphas = prior[0] + counts[0]
    betas = prior[1] + counts[1]
    log_evidence = betaln(alphas, betas) - betaln(*prior)
    means = alphas / (alphas + betas)
    mean_squares = means * (alphas + 1) / (alphas + betas + 1)
    return log_evidence, np.stack([means, mean_squares])
