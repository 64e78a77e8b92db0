"""Each task's best mode, the probability that it is the best, the last changepoint and the plan offset.

The fields of these dataclasses are the keys of `gpl outcomes show --json`.
"""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from gpl.outcomes.changepoints import ChangepointPosterior
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.history import History, NamedOffset
from gpl.outcomes.scorers import compute_ranked_totals, get_significant_posterior
from gpl.outcomes.store import OutcomeStore

POSTERIOR_SAMPLE_COUNT = 4000
MIN_WINNING_PROBABILITY = 0.9  # Below it, the best mode is reported as "ahead".
MAX_DISPLAYED_PROBABILITY = 0.99
RECENT_OFFSET_COUNT = 10
ATTEMPTS_HEADING = "Attempts with no outcome"


@dataclass(frozen=True)
class ModeSummary:
    """One mode's outcomes in one task.

    Attributes:
        task: The task's text.
        name: The mode's name.
        count: The number of its outcomes.
        mean: Their mean score, in which False counts as `History.failure_score`.
        count_since_change: The number of its outcomes in the history since the last changepoint.
        mean_since_change: Their mean score, or None if there are none.
        chance_best: The posterior probability that its current mean is the highest of the modes that have outcomes.
    """

    task: str
    name: str
    count: int
    mean: float
    count_since_change: int
    mean_since_change: float | None
    chance_best: float

    def format_row(self) -> dict[str, str]:
        """Return the cells of a table row, by column heading."""
        latest = "none"
        if self.count_since_change:
            latest = f"{self.mean_since_change:.3g} in {self.count_since_change}"
        return {
            "mode": self.name,
            "all outcomes": f"{self.mean:.3g} in {self.count}",
            "latest": latest,
            "chance best": f"{self.chance_best:.0%}",
        }


@dataclass(frozen=True)
class OffsetSummary:
    """The offset that one task's plans currently get.

    Attributes:
        values: The offset of the latest offset plan that has an outcome, by plan dimension, in the dataset's units.
        count: The number of offset plans that have an outcome, up to the latest `RECENT_OFFSET_COUNT`.
        success_count: The number of those that succeeded.
    """

    values: NamedOffset
    count: int
    success_count: int

    @classmethod
    def from_history(cls, history: History) -> Self | None:
        """Return None if no plan had an offset, or if a later plan has succeeded without one."""
        (offset_indices,) = np.nonzero(history.has_offset)
        if len(offset_indices) == 0:
            return None
        latest_index = offset_indices[-1]
        is_sampled_success = history.is_success & history.is_offset_known
        if is_sampled_success[latest_index + 1 :].any():
            return None
        recent_successes = history.is_success[offset_indices[-RECENT_OFFSET_COUNT:]]
        return cls(history.offsets[latest_index], len(recent_successes), int(recent_successes.sum()))

    def format_description(self) -> str:
        """Return the values and their record as two sentences."""
        values = ", ".join(f"{name} {value:+.3g}" for name, value in self.values.items())
        return f"Plan offset: {values}. {self.success_count} of the last {self.count} offset plans succeeded."


@dataclass(frozen=True)
class TaskSummary:
    """One task's outcomes.

    Attributes:
        task: The task's text.
        modes: The modes that have outcomes, by descending `chance_best`.
        changed_at_plan: The number of the first plan after the last changepoint, or None if there is no changepoint.
        changed_at: The time at which that plan was recorded.
        scene_matters: Whether the critic finds that the score depends on the scene or the plan.
        offset: The offset that the plans currently get, if any.
    """

    task: str
    modes: list[ModeSummary]
    changed_at_plan: int | None
    changed_at: str | None
    scene_matters: bool
    offset: OffsetSummary | None

    @classmethod
    def from_store(cls, store: OutcomeStore, task: str) -> Self:
        """Summarize `task`, which must be one of `store.list_tasks()`."""
        history = store.get_history(task)
        totals = compute_ranked_totals(store, task)
        mode_names = sorted(totals)
        posterior = ChangepointPosterior.from_outcomes(
            mode_indices=np.searchsorted(mode_names, history.modes),
            normalized_scores=history.normalized_scores,
            mode_count=len(mode_names),
        )
        last_segment_start = posterior.find_segment_bounds()[-2]
        last_segment = history[last_segment_start:]
        last_segment_scores = history.ranked_scores[last_segment_start:]
        best_probabilities = _estimate_best_probabilities(posterior).tolist()

        modes = []
        for name, best_probability in zip(mode_names, best_probabilities, strict=True):
            score_sum, outcome_count = totals[name]
            recent_scores = last_segment_scores[last_segment.modes == name]
            mode = ModeSummary(
                task=task,
                name=name,
                count=outcome_count,
                mean=score_sum / outcome_count,
                count_since_change=len(recent_scores),
                mean_since_change=float(recent_scores.mean()) if len(recent_scores) else None,
                chance_best=best_probability,
            )
            modes.append(mode)
        modes.sort(key=lambda mode: -mode.chance_best)

        first_changed_plan = {}
        if last_segment_start > 0:
            first_changed_plan = store.get_plan(last_segment.numbers[0])
        return cls(
            task=task,
            modes=modes,
            changed_at_plan=first_changed_plan.get("number"),
            changed_at=first_changed_plan.get("drawn_at"),
            scene_matters=_is_scene_dependent(history),
            offset=OffsetSummary.from_history(history),
        )

    def format_verdict(self) -> str:
        """Return a sentence on the best mode, followed by the last changepoint and the offset if there are any."""
        verdict = self._describe_best_mode()
        if self.changed_at:
            verdict += f" Scores changed at about plan {self.changed_at_plan}, {self.changed_at}."
        if self.offset is not None:
            verdict += f" {self.offset.format_description()}"
        return verdict

    def format_rows(self) -> list[dict[str, str]]:
        """Return a table row for each mode."""
        return [mode.format_row() for mode in self.modes]

    def _describe_best_mode(self) -> str:
        if self.scene_matters:
            return "The best mode depends on the scene."
        best_mode = self.modes[0]
        if len(self.modes) == 1:
            return f"Only {best_mode.name} has been tried."
        probability = min(best_mode.chance_best, MAX_DISPLAYED_PROBABILITY)
        status = "winning" if probability >= MIN_WINNING_PROBABILITY else "ahead"
        return f"{best_mode.name} is {status}: {probability:.0%} sure."


@dataclass(frozen=True)
class AttemptSummary:
    """One planned mode's plans that have no counted outcome, in one task.

    Attributes:
        task: The task's text.
        mode: The mode's name.
        waiting: The number that have no outcome and are not void.
        void: The number that are void.
    """

    task: str
    mode: str
    waiting: int
    void: int

    def format_line(self) -> str:
        """Return the counts as one line."""
        return f"{self.mode} in {self.task!r}: {self.waiting} waiting, {self.void} void"


@dataclass(frozen=True)
class OutcomeSummary:
    """An outcome file's contents.

    Attributes:
        count: The number of plans that have an outcome and are not void.
        waiting: The number that have no outcome and are not void.
        void: The number that are void.
        tasks: The tasks that have an outcome.
        attempts: The counts of `waiting` and `void` for each task and mode that has any.
    """

    count: int
    waiting: int
    void: int
    tasks: list[TaskSummary]
    attempts: list[AttemptSummary]

    @classmethod
    def from_store(cls, store: OutcomeStore) -> Self:
        """Summarize one snapshot of `store`."""
        attempts_query = """SELECT task, mode, sum(NOT void), sum(void) FROM plans
            WHERE NOT counted GROUP BY task, mode ORDER BY task, mode"""
        with store.transaction(writing=False) as db:
            (outcome_count,) = db.execute("SELECT coalesce(sum(count), 0) FROM totals").fetchone()
            attempts = [AttemptSummary(*row) for row in db.execute(attempts_query)]
            tasks = [TaskSummary.from_store(store, task) for task in store.list_tasks()]
        return cls(
            count=outcome_count,
            waiting=sum(mode_attempts.waiting for mode_attempts in attempts),
            void=sum(mode_attempts.void for mode_attempts in attempts),
            tasks=tasks,
            attempts=attempts,
        )

    @property
    def headline(self) -> str:
        """The three counts as one line."""
        return f"Outcomes: {self.count}. Plans still without one: {self.waiting}. Void: {self.void}."

    def format_summary(self) -> list[str]:
        """Return the lines that `gpl outcomes show` prints."""
        lines = [self.headline]
        for task in self.tasks:
            lines.append("")
            lines.append(f"Task {task.task!r}: {task.format_verdict()}")
            for row in task.format_rows():
                name, overall, latest, probability = row.values()
                lines.append(f"  {name}: mean {overall}; latest {latest}; best with chance {probability}")
        if self.attempts:
            lines.extend(["", f"{ATTEMPTS_HEADING}:"])
            lines.extend(f"  {attempts.format_line()}" for attempts in self.attempts)
        return lines

    def to_json(self) -> dict[str, Any]:
        """Return the fields, with the modes of all tasks moved to one top-level list `modes`."""
        fields = asdict(self)
        fields["modes"] = []
        for task in fields["tasks"]:
            fields["modes"].extend(task.pop("modes"))
        return fields


def _estimate_best_probabilities(posterior: ChangepointPosterior) -> Float[np.ndarray, "mode"]:
    """Return the fraction of posterior samples in which each mode has the highest mean. The seed is fixed."""
    means = posterior.sample_means(np.random.default_rng(0), POSTERIOR_SAMPLE_COUNT)
    mode_count = means.shape[1]
    best_counts = np.bincount(means.argmax(axis=1), minlength=mode_count)
    return best_counts / POSTERIOR_SAMPLE_COUNT


def _is_scene_dependent(history: History) -> bool:
    """Return whether the `auto` scorer would use the critic, with the latest outcome's plan as the candidate."""
    latest_plan = CandidatePlans(
        modes=history.modes[-1:],
        plans=history.plans[-1][None],
        scene=history.scenes[-1],
    )
    return get_significant_posterior(history, latest_plan) is not None
