"""Files of every released format still load, with the same results. Never regenerate them: add the new format's."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.models.keypoint_signals import UNMAPPED_CONFIDENCE
from gpl.outcomes.store import OutcomeStore
from support.agents import predict_first_chunk
from support.constants import STORED_DIRECTORY

TASK = "pick up a cube"


@pytest.fixture
def observation():
    """It is stored because rendered pixels differ slightly between MuJoCo versions."""
    arrays = np.load(STORED_DIRECTORY / "scene-1.npz")
    return dict(arrays) | {"task": TASK}


@pytest.fixture
def outcomes_path(tmp_path):
    return shutil.copy(STORED_DIRECTORY / "outcomes-2.db", tmp_path)


def load_stored_run(name, **options):
    return gpl.load(STORED_DIRECTORY / name, steer="left", device="cpu", **options)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_run_format_2_predicts_the_same_action(observation):
    chunk = predict_first_chunk(load_stored_run("run-2"), observation)
    assert_close(chunk[0], [1.0047, 0.7702, -0.9487, -0.0049, -0.9853])


def test_run_format_2_computes_the_same_monitor_signals(make_observation):
    episode = load_stored_run("run-2", settings=gpl.Settings("meta")).episode(0)
    assert_close(episode.act(make_observation(0)), [1.0072, 0.7634, -0.9514, -0.0044, -0.986])
    assert_close(episode.trail.signals[0], [-0.2021, 0.3751, 0.1642, UNMAPPED_CONFIDENCE, 0])


def test_run_format_3_keeps_its_denoising_steps(observation):
    agent = load_stored_run("run-3")
    assert agent.make_chunk_sampler().step_count == 2
    chunk = predict_first_chunk(agent, observation)
    assert_close(chunk[0], [-1.0046, 0.5456, -0.9604, -0.0192, -1.0567])


def test_run_format_4_keeps_its_keypoints(observation):
    agent = load_stored_run("run-4")
    assert agent.fitted.executor.new_scene is not None
    chunk = predict_first_chunk(agent, observation)
    assert_close(chunk[0], [0.3386, 0.3081, -0.3274, -0.0544, -0.5146])


def test_outcome_format_2_is_read_and_updated(outcomes_path):
    with OutcomeStore(outcomes_path) as store:
        assert store.get_mode_totals(TASK) == {"left": (1.5, 3)}
        assert store.get_plan(4)["note"] == "touched"
        history = store.get_history(TASK)
        assert len(history) == 3
        assert_close(history.scenes[0][::8], [0.894, -7.074, 3.5277, -4.1935, 5.8915, -0.3963, -0.5984, -1.1765])

        store.void(store.get_plan(1)["id"])
        assert store.get_mode_totals(TASK) == {"left": (0.5, 2)}


def test_an_agent_appends_the_same_scene_features_to_outcome_format_2(outcomes_path, observation):
    agent = load_stored_run("run-2")
    # The file was written by a run of the same sizes that is not stored, so the copy is assigned to this one.
    with closing(sqlite3.connect(outcomes_path, isolation_level=None)) as database:
        database.execute("UPDATE run SET id = ?", (agent.fitted.id,))
    with agent.adapting(outcomes_path) as store:
        episode = agent.episode()
        episode.act(observation)
        episode.report(True)
        *stored_scenes, new_scene = store.get_history(TASK).scenes
    assert [scene.shape for scene in stored_scenes] == [new_scene.shape] * 3
    assert_close(new_scene[::8], [3.6453, -6.1789, 2.3869, -3.0049, 9.9443, -0.3863, -0.5273, -1.2272])
