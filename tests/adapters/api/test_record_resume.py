"""Resuming `gpl record`."""

import numpy as np

from lerobot_policy_gpl.dataset import LeRobotDemos
from support.constants import CAMERA
from support.disconnecting_env import DISCONNECTING_TASK, DisconnectingEnv, set_failing_seeds


def test_resumed_recording_equals_an_uninterrupted_one(run_cli, run_cli_expecting_error, tmp_path, monkeypatch):
    arguments = ["record", DISCONNECTING_TASK, "--episodes", 6, "--seed", 0, "--modes", "Pairs"]
    resumed_path = tmp_path / "resumed"
    expected_path = tmp_path / "uninterrupted"
    set_failing_seeds(monkeypatch, [2])
    assert "demos are kept" in run_cli_expecting_error(*arguments, "--out", resumed_path)

    set_failing_seeds(monkeypatch, [])
    exit_code, _, _ = run_cli(*arguments, "--out", resumed_path)
    assert exit_code == 0
    assert DisconnectingEnv.reset_seeds == [2, 2]
    exit_code, _, _ = run_cli(*arguments, "--out", expected_path)
    assert exit_code == 0
    assert set(tmp_path.iterdir()) == {resumed_path, expected_path}

    demos = LeRobotDemos(resumed_path)
    expected_demos = LeRobotDemos(expected_path)
    np.testing.assert_array_equal(demos.get_column("action"), expected_demos.get_column("action"))
    first_rows = np.flatnonzero(demos.get_column("frame_index") == 0)
    assert demos.get_column("mode")[first_rows].tolist() == ["left", "right"] * 3
    first_images = demos.read_images(first_rows.tolist(), [CAMERA])[CAMERA]
    assert first_images[::2].equal(first_images[1::2])
    assert not first_images[0].equal(first_images[2])


def test_habit_schedule_is_refused_for_a_task_without_one(run_cli_expecting_error, tmp_path):
    message = run_cli_expecting_error("record", "two-cubes", "--modes", "habit", "--out", tmp_path / "demos")
    assert "no habit" in message
