"""The failure alarm: a cumulative anomaly score, with a threshold that is calibrated on successful episodes alone.

    score ← max(0, score + steps since the last pass * anomaly(signals))

The threshold is a conformal quantile of the successful episodes' peak scores. So a new successful episode from the same
distribution exceeds it with a probability of at most the false alarm rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, Field, ValidationError

from gpl.errors import CheckpointError, ConfigError, summarize_error
from gpl.replanning.options import SIGNALS
from gpl.runs.manifest import ALARM_FILE
from gpl.utils.files import write_atomically

DEFAULT_FALSE_ALARM_RATE = 0.05
PERSISTENT_PASS_COUNT = 2  # consecutive passes above the threshold, of which the last raises the alarm


@dataclass(frozen=True)
class AlarmState:
    """One episode's score.

    Attributes:
        step: The number of env steps at the latest pass.
        score: The score at that pass.
        peak_score: The highest score so far.
        warning_count: The number of consecutive passes, up to that one, with a score above the threshold.
        alarm_step: The number of env steps at which the alarm was raised, or None. An alarm is never cleared.
    """

    step: int = 0
    score: float = 0
    peak_score: float = 0
    warning_count: int = 0
    alarm_step: int | None = None


class Alarm(BaseModel, frozen=True, extra="forbid"):
    """A calibrated threshold, which a run stores in `ALARM_FILE`.

    Attributes:
        format: The version of the file and of the score.
        run: The id of the run that it was calibrated for.
        threshold: The score above which a pass is a warning. An infinite one only measures the scores.
        false_alarm_rate: The bound on the fraction of successful episodes that get a warning.
        episode_count: The number of successful episodes that it was calibrated on.
    """

    format: Literal[1] = 1
    run: str
    threshold: Annotated[float, Field(ge=0)] = math.inf
    false_alarm_rate: float = 0
    episode_count: int = 0

    @classmethod
    def from_peak_scores(cls, run_id: str, peak_scores: Sequence[float], false_alarm_rate: float) -> Self:
        """Calibrate an alarm.

        Args:
            run_id: The run's id.
            peak_scores: The `AlarmState.peak_score` of each successful episode.
            false_alarm_rate: The maximum probability of a warning in a successful episode.

        Raises:
            ConfigError: If there are too few episodes to guarantee that rate.
        """
        episode_count = len(peak_scores)
        check_episode_count(episode_count, false_alarm_rate)
        exceeding_count = _count_allowed_warnings(episode_count, false_alarm_rate)
        threshold = sorted(peak_scores)[-exceeding_count]
        return cls(run=run_id, threshold=threshold, false_alarm_rate=false_alarm_rate, episode_count=episode_count)

    @classmethod
    def from_directory(cls, directory: Path, run_id: str) -> Self | None:
        """Return the alarm in a run's directory, or None if it has none.

        Raises:
            CheckpointError: If the file is damaged, or was calibrated for another run.
        """
        path = directory / ALARM_FILE
        if not path.exists():
            return None
        remedy = "Delete it, and run `gpl meta calibrate` again."
        try:
            alarm = cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise CheckpointError(f"Cannot read {path}: {summarize_error(error)}. {remedy}") from error
        if alarm.run != run_id:
            raise CheckpointError(f"{path} was calibrated for the run {alarm.run}, and this is {run_id}. {remedy}")
        return alarm

    def save(self, directory: Path) -> Path:
        """Write the alarm into a run's directory, and return the file's path."""
        path = directory / ALARM_FILE
        write_atomically(path, self.model_dump_json(indent=2).encode())
        return path

    def update_state(self, state: AlarmState, step: int, signals: Float[np.ndarray, "signal"]) -> AlarmState:
        """Return the state after a pass at env step `step`. A second pass at the same step changes nothing."""
        if step == state.step:
            return state
        score = max(0, state.score + (step - state.step) * compute_anomaly(signals))
        warning_count = state.warning_count + 1 if score > self.threshold else 0
        alarm_step = state.alarm_step
        if alarm_step is None and warning_count >= PERSISTENT_PASS_COUNT:
            alarm_step = step
        return AlarmState(step, score, max(score, state.peak_score), warning_count, alarm_step)


def compute_anomaly(signals: Float[np.ndarray, "signal"]) -> float:
    """Return the score's increase per env step. It is negative while the episode resembles the demos."""
    values = dict(zip(SIGNALS, signals.tolist(), strict=True))
    return values["disagreement"] - 1


def check_episode_count(episode_count: int, false_alarm_rate: float) -> None:
    """Raise `ConfigError` unless the rate is valid, and `episode_count` successful episodes can guarantee it."""
    if not 0 < false_alarm_rate < 1:
        raise ConfigError(f"false_alarm_rate must be a fraction between 0 and 1, such as 0.05, not {false_alarm_rate}.")
    if _count_allowed_warnings(episode_count, false_alarm_rate) == 0:
        required_count = math.ceil(1 / false_alarm_rate) - 1
        raise ConfigError(
            f"A false alarm rate of {false_alarm_rate:g} needs at least {required_count} successful episodes, and "
            f"there are {episode_count}. Add episodes, or raise the rate."
        )


def _count_allowed_warnings(episode_count: int, false_alarm_rate: float) -> int:
    """Return how many of the calibration episodes and one new episode may be above the threshold."""
    return math.floor(round((episode_count + 1) * false_alarm_rate, ndigits=9))
