"""The end of a deployed episode: its outcome, and its line in the log."""

import json
import logging
from typing import Final, Literal

from gpl.inference.episode import Episode

logger = logging.getLogger(__name__)

VOID: Final = "void"

type Outcome = float | Literal["void"]
"""True, False, a score, or `VOID`."""

OUTCOME_LABELS: dict[Outcome | None, str] = {True: "success", False: "failure", VOID: "void", None: "no outcome"}


def report_outcome(episode: Episode, outcome: Outcome) -> None:
    """Write `outcome` to the outcome store, unless the episode's plan was not recorded."""
    if episode.plan_id is None:
        return
    if isinstance(outcome, str):
        episode.void("not finished, or voided")
    else:
        episode.report(outcome)


def log_episode(robot_name: str, episode_number: int, episode: Episode, outcome: Outcome | None) -> None:
    """Log one line. Its values are JSON, so that a client's text cannot add a line or a field.

    Args:
        robot_name: The robot that ran the episode.
        episode_number: Its number among that robot's episodes, from 1.
        episode: The episode.
        outcome: Its outcome, or None if it ended without one.
    """
    fields = {
        "robot": robot_name,
        "plan_id": episode.plan_id,
        "steps": episode.steps,
        "passes": episode.backbone_calls,
        "alarm_step": episode.alarm_step,
        "task": episode.task,
        "request": None if episode.request is None else episode.request.text,
    }
    details = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
    label = OUTCOME_LABELS.get(outcome, outcome)
    logger.info(f"Episode {episode_number}: {episode.mode or 'no plan'}, {label} {details}")
