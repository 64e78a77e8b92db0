"""Matches an observation's instruction to one of a run's tasks."""

import logging
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from unicodedata import normalize

import torch

from gpl.backbone import Context
from gpl.errors import ObservationError
from gpl.models.planner import Planner

MAX_CACHED_INSTRUCTIONS = 4096
SENTENCE_TERMINATORS = ".!?。"

logger = logging.getLogger(__name__)


class TaskMatcher:
    """Resolves instructions before the VLM pass, and matches new ones to a task after it.

    Args:
        tasks: The run's task texts. A stock base has none.
    """

    def __init__(self, tasks: Sequence[str]) -> None:
        self.tasks = tasks
        self._tasks_by_key: dict[str, list[str]] = {}
        for task in tasks:
            self._tasks_by_key.setdefault(_normalize_text(task), []).append(task)
        self._log_match_once = lru_cache(MAX_CACHED_INSTRUCTIONS)(_log_match)

    def resolve_instruction(self, instruction: str) -> str:
        """Return the task that `instruction` spells, or `instruction` itself if it is new.

        Letter case, whitespace, underscores and final punctuation are ignored unless they distinguish two tasks.

        Raises:
            ObservationError: If it could be several tasks, or is empty and there is not exactly one task.
        """
        if instruction in self.tasks:
            return instruction
        key = _normalize_text(instruction)
        matches = self._tasks_by_key.get(key, [])
        if not key and not matches:
            return self._get_only_task()
        if len(matches) > 1:
            choices = " or ".join(map(repr, matches))
            raise ObservationError(f"The instruction {instruction!r} could be the task {choices}. Send the exact text.")
        return matches[0] if matches else instruction

    def match_new_instruction(self, instruction: str, planner: Planner, context: Context) -> str:
        """Return the task for an instruction that is not in the demos, and log the match once.

        The scene determines the modes. Of the tasks that have those modes, the one with the most similar text is used.

        Args:
            instruction: A result of `resolve_instruction`.
            planner: The run's planner.
            context: The VLM's features for one observation.
        """
        scene_modes = planner.get_task_modes(_find_nearest_task(planner, context))
        candidates = [task for task in self.tasks if planner.get_task_modes(task) == scene_modes]
        task = max(candidates, key=lambda candidate: _compute_similarity(instruction, candidate))
        self._log_match_once(instruction, task)
        return task

    def _get_only_task(self) -> str:
        if len(self.tasks) == 1:
            return self.tasks[0]
        if not self.tasks:
            raise ObservationError("The instruction is empty, and a stock base has no default. Send the task's text.")
        raise ObservationError(
            f"The instruction is empty, and this run has {len(self.tasks)} tasks. "
            f"Send the text of one, such as {self.tasks[0]!r}."
        )


def _normalize_text(text: str) -> str:
    words = normalize("NFKC", text).casefold().replace("_", " ").split()
    return " ".join(words).rstrip(f"{SENTENCE_TERMINATORS} ")


def _compute_similarity(first_text: str, second_text: str) -> float:
    return SequenceMatcher(None, _normalize_text(first_text), _normalize_text(second_text)).ratio()


@torch.no_grad()
def _find_nearest_task(planner: Planner, context: Context) -> str:
    """Return the task whose mode frequencies are nearest to the mode prior's prediction for the scene."""
    features = planner.summary(planner.summary.standardize_context(context))
    prior = planner.prior
    mode_scores = features @ prior.weight + prior.bias
    distances = torch.cdist(mode_scores, prior.shares[:-1])
    return planner.space.tasks[int(distances.argmin())]


def _log_match(instruction: str, task: str) -> None:
    logger.warning(f"The instruction {instruction!r} is not in the demos. It gets the plans and outcomes of {task!r}.")
