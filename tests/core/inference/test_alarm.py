"""The failure alarm: its score, its calibration and its effect on an episode."""

import json

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.errors import CheckpointError, ConfigError, UsageError
from gpl.inference.alarm import Alarm, AlarmState
from gpl.replanning.options import KEEP, REDRAW, REPLAN_OPTIONS, SIGNALS, ReplanOption
from gpl.runs.manifest import ALARM_FILE
from support.constants import QUICK_FIT_CONFIG
from support.files import copy_directory

NORMAL_SIGNALS = {"disagreement": -1, "fit": 2, "progress": 0.5, "confidence": 1, "drift": 0}
ANOMALOUS_SIGNALS = {"disagreement": 5, "fit": -2, "progress": 0.5, "confidence": 1, "drift": 2}


def to_array(signals):
    return np.array([signals[name] for name in SIGNALS], float)


def run_passes(alarm, *signal_dicts):
    state = AlarmState()
    for step, signals in enumerate(signal_dicts, 1):
        state = alarm.update_state(state, step, to_array(signals))
    return state


def test_alarm_is_raised_only_if_a_warning_persists_and_is_never_cleared():
    alarm = Alarm(run="id", threshold=1.5)
    assert run_passes(alarm, ANOMALOUS_SIGNALS).warning_count == 1
    assert run_passes(alarm, ANOMALOUS_SIGNALS, NORMAL_SIGNALS).alarm_step is None
    state = run_passes(alarm, ANOMALOUS_SIGNALS, ANOMALOUS_SIGNALS, *[NORMAL_SIGNALS] * 2)
    assert (state.alarm_step, state.warning_count, state.peak_score) == (2, 0, 3.5)


def test_episode_that_stalls_with_normal_signals_raises_the_alarm():
    assert run_passes(Alarm(run="id", threshold=5), *[NORMAL_SIGNALS] * 30).alarm_step == 22


def test_score_does_not_depend_on_the_action_horizon():
    alarm = Alarm(run="id")
    one_pass = alarm.update_state(AlarmState(), 4, to_array(ANOMALOUS_SIGNALS))
    assert one_pass == run_passes(alarm, *[ANOMALOUS_SIGNALS] * 4)


@pytest.mark.parametrize(("episode_count", "rate"), [(19, 0.05), (30, 0.05), (99, 0.05), (25, 0.2)])
def test_threshold_bounds_the_false_alarm_rate(episode_count, rate):
    trials = np.random.default_rng(0).exponential(size=(4000, episode_count + 1))
    warnings = [scores[0] > Alarm.from_peak_scores("id", scores[1:].tolist(), rate).threshold for scores in trials]
    assert rate / 2 < np.mean(warnings) < 1.2 * rate


@pytest.mark.parametrize(("rate", "message"), [(0.05, "at least 19 successful"), (5, "fraction"), (np.nan, "fraction")])
def test_invalid_calibration_is_refused(rate, message):
    with pytest.raises(ConfigError, match=message):
        Alarm.from_peak_scores("id", [1.0] * 18, rate)


def test_meta_policy_redraws_before_the_alarm_is_raised(agent, make_observation, monkeypatch):
    monkeypatch.setattr(agent.engine, "compute_signals", lambda *_: to_array(ANOMALOUS_SIGNALS)[None])
    agent.engine.meta_policy = lambda history, rng: REPLAN_OPTIONS.index(ReplanOption(KEEP, "half"))
    agent.alarm = Alarm(run=agent.fitted.id, threshold=1)
    episode = agent.episode(0)
    for _ in range(6):
        episode.act(make_observation())
    assert not episode.is_alarmed
    episode.act(make_observation())
    assert [(decision.step, decision.kind) for decision in episode.decisions] == [(0, KEEP), (4, REDRAW), (6, KEEP)]
    assert episode.alarm_step == 6


def test_calibrated_run_raises_the_alarm_in_failing_episodes(run, tmp_path, run_cli):
    directory = copy_directory(run, tmp_path / "run")
    status, output, _ = run_cli("meta", "calibrate", directory, "--task", "two-cubes", "--episodes", 40, "--json")
    assert status == 0
    assert json.loads(output) == json.loads((directory / ALARM_FILE).read_text())

    calm = gpl.evaluate(directory, "two-cubes", 20).episodes
    assert sum(episode.success and episode.alarm_step is not None for episode in calm) <= 2
    evaluation = gpl.evaluate(directory, "two-cubes", 12, shift="left-unreliable", steer="left")
    failures = [episode for episode in evaluation.episodes if not episode.success]
    assert len(failures) >= 4
    assert all(episode.alarm_step is not None and episode.alarm_step <= 20 for episode in failures)
    assert "Alarms" in evaluation.format_summary()


def test_recorded_rollouts_give_about_the_threshold_of_the_same_simulated_episodes(agent, tmp_path):
    options = {"false_alarm_rate": 0.25}
    simulated = gpl.calibrate_alarm(agent.variant(), "two-cubes", episodes=8, seed=0, **options)
    gpl.evaluate(agent, "two-cubes", 8, record=tmp_path / "rollouts")
    recorded = gpl.calibrate_alarm(agent, dataset=tmp_path / "rollouts", **options)
    assert agent.alarm == recorded
    assert recorded.episode_count == simulated.episode_count
    assert recorded.threshold == pytest.approx(simulated.threshold, rel=0.3)


def test_demos_are_refused_as_calibration_episodes(agent, dataset):
    with pytest.raises(gpl.Refusal, match="--record"):
        gpl.calibrate_alarm(agent, dataset=dataset)


def test_alarm_of_another_run_is_refused(agent, run, tmp_path):
    other_alarm = Alarm(run="other", threshold=1)
    with pytest.raises(UsageError, match="calibrated for the run other"):
        agent.alarm = other_alarm
    directory = copy_directory(run, tmp_path / "run")
    other_alarm.save(directory)
    with pytest.raises(CheckpointError, match="calibrated for the run other"):
        gpl.load(directory)


def test_overwriting_a_run_deletes_its_alarm(agent, run, tiny_dataset, tmp_path):
    directory = copy_directory(run, tmp_path / "run")
    Alarm(run=agent.fitted.id, threshold=1).save(directory)
    gpl.fit("pi0-nano", tiny_dataset, directory, config=QUICK_FIT_CONFIG, overwrite=True)
    assert gpl.load(directory).alarm is None
