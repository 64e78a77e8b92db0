"""`gpl eval --task` and `evaluate`."""

import json

import numpy as np

import lerobot_policy_gpl as gpl
from support.disconnecting_env import DISCONNECTING_TASK, set_failing_seeds


def test_json_output_matches_the_python_function(run, run_cli):
    options = ["--episodes", 5, "--seed", 30, "--execute", 1, "--json"]
    exit_code, output, _ = run_cli("eval", run, "--task", "two-cubes", *options)
    evaluation = gpl.evaluate(run, "two-cubes", 5, seed=30, settings=gpl.Settings(execute=1))
    assert exit_code == 0
    assert output == json.dumps(evaluation.to_json()) + "\n"

    result = json.loads(output)
    episodes = result["episodes"]
    assert [episode["seed"] for episode in episodes] == [30, 31, 32, 33, 34]
    assert result["backbone_calls"] == np.mean([episode["steps"] for episode in episodes])
    low, high = result["success_interval"]
    assert low < result["success"] <= high


def test_finished_episodes_are_saved_after_a_connection_error(run, run_cli_expecting_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_failing_seeds(monkeypatch, [2])
    message = run_cli_expecting_error("eval", run, "--task", DISCONNECTING_TASK, "--batch-size", 1)
    assert "The 2 finished" in message
    (result_path,) = tmp_path.glob("outputs/*.json")
    episodes = json.loads(result_path.read_text())["episodes"]
    assert [episode["seed"] for episode in episodes] == [0, 1]


def test_user_defined_judge_replaces_the_tasks(run, run_cli):
    judge = "support.evaluation_stubs:swap_executed_mode"
    options = ["--episodes", 3, "--steer", "left", "--judge", judge, "--json"]
    _, output, _ = run_cli("eval", run, "--task", "two-cubes", *options)
    result = json.loads(output)
    assert {episode["executed_mode"] for episode in result["episodes"]} == {"right"}
    assert result["followed_and_succeeded"] == 0
    assert result["success"] > 0
