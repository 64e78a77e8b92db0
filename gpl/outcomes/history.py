"""A task's latest outcomes, as arrays for the scorers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

HISTORY_WINDOW = 1000  # Outcomes per task. Older ones stay in the file and in its totals.
MAX_BERNOULLI_STD = 0.5
SCENE_DTYPE = "<f4"  # Of the stored bytes.

type OutcomeRow = tuple[int, str, float | None, str, bytes | None, str | None]
"""The number, the credited mode, the score or None for False, the plan as JSON, the scene and the offset as JSON."""

type NamedOffset = dict[str, float]
"""The nonzero dimensions of a plan's offset by name, in the dataset's units."""


@dataclass(frozen=True)
class History:
    """Outcomes in the order in which their plans were recorded. A slice, a mask or an index array selects some.

    Attributes:
        numbers: The plans' numbers in the outcome file.
        modes: The names of the credited modes.
        scores: The scores as reported. True is 1 and False is 0.
        is_failure: Whether each outcome was False, as opposed to a number.
        plans: An object array with one float32 vector for each outcome.
        scenes: An object array of scene features, likewise. A vector is empty if no scene was stored.
        offsets: An object array of `NamedOffset`. An entry is None if no offset was selected, not even zero, as for
            a fixed plan.
    """

    numbers: Int[np.ndarray, "outcome"]
    modes: Shaped[np.ndarray, "outcome"]
    scores: Float[np.ndarray, "outcome"]
    is_failure: Bool[np.ndarray, "outcome"]
    plans: Shaped[np.ndarray, "outcome"]
    scenes: Shaped[np.ndarray, "outcome"]
    offsets: Shaped[np.ndarray, "outcome"]

    @classmethod
    def from_rows(cls, rows: Sequence[OutcomeRow]) -> Self:
        """Decode rows of the `plans` table, and keep their order."""
        numbers = []
        modes = []
        scores = []
        plans = []
        scenes = []
        offsets = []
        for number, mode, score, plan_json, scene_bytes, offset_json in rows:
            numbers.append(number)
            modes.append(mode)
            scores.append(score)
            plans.append(np.array(json.loads(plan_json), np.float32))
            scenes.append(np.frombuffer(scene_bytes or b"", SCENE_DTYPE))
            offsets.append(None if offset_json is None else json.loads(offset_json))
        return cls(
            numbers=np.array(numbers, int),
            modes=np.array(modes, str),
            scores=np.array([score or 0 for score in scores], float),
            is_failure=np.array([score is None for score in scores], bool),
            plans=np.fromiter(plans, object),
            scenes=np.fromiter(scenes, object),
            offsets=np.fromiter(offsets, object),
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: slice | np.ndarray) -> "History":
        columns = {name: column[index] for name, column in vars(self).items()}
        return History(**columns)

    def merge_history(self, other: "History") -> "History":
        """Return the latest `HISTORY_WINDOW` outcomes of this history and `other`, which must share no plan."""
        columns = {}
        for name, column in vars(self).items():
            columns[name] = np.concatenate([column, getattr(other, name)])
        merged = History(**columns)
        order = merged.numbers.argsort()
        return merged[order[-HISTORY_WINDOW:]]

    @property
    def is_offset_known(self) -> Bool[np.ndarray, "outcome"]:
        """Whether an offset, possibly zero, was selected for each plan."""
        return np.array([offset is not None for offset in self.offsets], bool)

    @property
    def has_offset(self) -> Bool[np.ndarray, "outcome"]:
        """Whether each plan has a nonzero offset."""
        return self.offsets.astype(bool)

    @property
    def is_success(self) -> Bool[np.ndarray, "outcome"]:
        """Whether each outcome ranks above False. The score 0 does so only if some scores are negative."""
        return self.ranked_scores > self.failure_score

    @property
    def failure_score(self) -> float:
        """The score that ranks False below every other outcome: 0, unless some scores are negative.

        It is then below the worst score by that score's magnitude or by the scores' range, whichever is larger.
        """
        other_scores = self.scores[~self.is_failure]
        worst_score = other_scores.min(initial=0)
        if worst_score == 0:
            return 0.0
        return float(worst_score - max(-worst_score, np.ptp(other_scores)))

    @property
    def ranked_scores(self) -> Float[np.ndarray, "outcome"]:
        """The scores, with `failure_score` for each False."""
        return np.where(self.is_failure, self.failure_score, self.scores)

    @property
    def normalized_scores(self) -> Float[np.ndarray, "outcome"]:
        """`ranked_scores`, min-max scaled to [0, 1]. Binary outcomes are unchanged, and other constants become 0.5."""
        scores = self.ranked_scores
        if np.isin(scores, (0, 1)).all():
            return scores
        score_range = np.ptp(scores)
        if score_range == 0:
            return np.full(len(self), 0.5)
        return (scores - scores.min()) / score_range
