"""The effect on the default scorer of attempts that have no outcome: plans that are pending, void or interrupted.

1. Attempts use up a mode's optimism. After n outcomes, the prior's pseudo-success adds 1 / (n + 2) to the mode's
   upper bound, and the exploration bonus adds 0.5 / sqrt(n + 2). With u attempts since its last outcome, both are
   multiplied by sqrt((n + 2) / (n + 2 + u)). The part of the bound that the outcomes support is unchanged. If n > 0,
   u excludes the first attempt, so that an occasional lost report has no effect.
2. An attempt is *stopped* if it was voided or interrupted before it had a score. If a mode's stops since its last
   outcome are too many for the task's usual stop rate, they count as failures until the mode has another outcome.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from gpl.outcomes.history import MAX_BERNOULLI_STD, History

PRIOR_CONCENTRATION = 2  # Of Beta(1, 1).
MIN_STOP_COUNT = 3
STOP_SIGNIFICANCE_LEVEL = 1e-3

type AttemptRow = tuple[int, str, bool]  # number, planned mode, whether it was stopped


@dataclass(frozen=True)
class Attempts:
    """A task's plans that have no counted outcome, oldest first.

    Attributes:
        numbers: The plans' numbers in the outcome file.
        modes: The names of the planned modes.
        is_stopped: Whether each was voided or interrupted before it had a score.
    """

    numbers: Int[np.ndarray, "attempt"]
    modes: Shaped[np.ndarray, "attempt"]
    is_stopped: Bool[np.ndarray, "attempt"]

    @classmethod
    def from_rows(cls, rows: list[AttemptRow]) -> Self:
        """Convert rows to columns, and keep their order."""
        return cls(
            numbers=np.array([number for number, _, _ in rows], int),
            modes=np.array([mode for _, mode, _ in rows], str),
            is_stopped=np.array([is_stopped for _, _, is_stopped in rows], bool),
        )

    def __getitem__(self, index: np.ndarray) -> "Attempts":
        return Attempts(self.numbers[index], self.modes[index], self.is_stopped[index])


def collapse_outages(attempts: Attempts, history: History) -> Attempts:
    """Return `attempts` with one attempt per mode for each outage that has ended.

    An outage is an interval between two outcomes in which several modes were attempted, such as a session that was
    never scored. Its cause is not one mode, so it must not use up the optimism of all of them.
    """
    interval_indices = np.searchsorted(history.numbers, attempts.numbers)
    _, mode_indices = np.unique(attempts.modes, return_inverse=True)
    pair_keys = mode_indices * (len(history) + 1) + interval_indices
    _, first_indices = np.unique(pair_keys, return_index=True)
    mode_counts = np.bincount(interval_indices[first_indices], minlength=len(history) + 1)
    is_outage = mode_counts > 1
    is_outage[-1] = False  # The interval after the latest outcome has not ended.
    is_kept = ~is_outage[interval_indices]
    is_kept[first_indices] = True
    return attempts[is_kept]


def compute_attempt_penalties(
    attempts: Attempts, history: History, modes: Shaped[np.ndarray, "mode"]
) -> Float[np.ndarray, "mode"]:
    """Return the optimism that each of `modes` has used up, in normalized scores. It is 0 without attempts."""
    outcome_counts = (history.modes == modes[:, None]).sum(axis=1)
    attempt_counts = np.array([len(_find_streak(attempts, history, mode)) for mode in modes])
    attempt_counts = np.where(outcome_counts > 0, attempt_counts - 1, attempt_counts).clip(0)
    concentrations = outcome_counts + PRIOR_CONCENTRATION
    optimism = 1 / concentrations + MAX_BERNOULLI_STD / np.sqrt(concentrations)
    remaining_fractions = np.sqrt(concentrations / (concentrations + attempt_counts))
    return optimism * (1 - remaining_fractions)


def find_systematic_stops(attempts: Attempts, history: History) -> list[int]:
    """Return the numbers of the stopped plans that count as failures."""
    stops = attempts[attempts.is_stopped]
    streaks = [_find_streak(stops, history, mode) for mode in np.unique(stops.modes)]
    earlier_stop_count = len(stops.numbers) - sum(map(len, streaks))
    stop_rate = (earlier_stop_count + 1) / (earlier_stop_count + len(history) + PRIOR_CONCENTRATION)
    plan_numbers = []
    for streak in streaks:
        if len(streak) >= MIN_STOP_COUNT and stop_rate ** len(streak) < STOP_SIGNIFICANCE_LEVEL:
            plan_numbers.extend(streak)
    return plan_numbers


def _find_streak(attempts: Attempts, history: History, mode: str) -> list[int]:
    """Return the numbers of the attempts of `mode` that follow its last outcome."""
    last_outcome_number = history.numbers[history.modes == mode].max(initial=0)
    is_in_streak = (attempts.modes == mode) & (attempts.numbers > last_outcome_number)
    return attempts.numbers[is_in_streak].tolist()
