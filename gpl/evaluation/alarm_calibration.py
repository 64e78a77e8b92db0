"""The peak alarm scores of successful episodes, from a simulator or from recorded rollouts."""

from functools import partial

import numpy as np

from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from gpl.inference.agent import Agent
from gpl.inference.alarm import Alarm, AlarmState
from gpl.rollout import roll_out
from gpl.task import MODE, PLAN, STATE, TASK, EnvFactory, Observation
from gpl.utils.progress import track_progress

PROGRESS_LABEL = "Calibrating the alarm"


def measure_simulated_scores(agent: Agent, make_env: EnvFactory, seeds: range, batch_size: int) -> list[float]:
    """Run one episode for each seed with no threshold, and return the peak score of each that succeeds."""
    agent = agent.copy_with_settings()
    agent.outcomes = None
    agent.alarm = Alarm(run=agent.fitted.id)
    rollouts = roll_out(make_env, seeds, agent.start_env_episode, partial(agent.act, strict=False), batch_size)
    tracked_rollouts = track_progress(rollouts, PROGRESS_LABEL, len(seeds))
    return [rollout.state.state.alarm.peak_score for rollout in tracked_rollouts if rollout.success]


def measure_recorded_scores(agent: Agent, table: FrameTable) -> list[float]:
    """Return the peak score of each episode of `table`, under the plans that it recorded.

    Raises:
        DatasetError: If `table` has other episodes than rollouts with plans.
    """
    if not table.is_rollout.all() or PLAN not in table.demos.columns:
        raise DatasetError(
            "The alarm is calibrated on the run's own rollouts, since demos look more normal to it than any rollout. "
            "Record some with --record."
        )
    plans = table.get_vectors(PLAN)
    modes = table.demos.get_column(MODE)
    spans = track_progress(table.spans, PROGRESS_LABEL)
    return [_replay_episode(agent, table, span, plans[span], modes[span]) for span in spans]


def _replay_episode(agent: Agent, table: FrameTable, span: slice, plans: np.ndarray, modes: np.ndarray) -> float:
    """Return the peak score. A pass is scored wherever the plan changes, and otherwise at the action horizon."""
    spec = agent.backbone.spec
    horizon = agent.settings.resolve_action_horizon(spec.execute, spec.chunk)
    alarm = Alarm(run=agent.fitted.id)
    alarm_state = AlarmState()
    episode = agent.episode(0, is_recorded=False)
    for step in range(1, len(plans)):
        is_replanned = not np.array_equal(plans[step], plans[step - 1])
        if not is_replanned and step - alarm_state.step < horizon:
            continue
        episode.set_plan(plans[step - 1], modes[step - 1])  # A pass computes its signals before it replaces the plan.
        observation = _read_observation(table, span.start + step)
        encoded = agent.engine.encode_observations([observation], [episode.state])
        (signals,) = agent.engine.compute_signals(encoded, [episode.state])
        alarm_state = alarm.update_state(alarm_state, step, signals)
    return alarm_state.peak_score


def _read_observation(table: FrameTable, row: int) -> Observation:
    images = table.demos.read_images([row], table.demos.cameras)
    observation = {key: batch[0] for key, batch in images.items()}
    return observation | {STATE: table.state[row], TASK: table.tasks[table.task[row]]}
