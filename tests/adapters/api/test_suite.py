"""`gpl suite` and `evaluate_suite`, on the bundled tasks."""

import json
import socket
import subprocess

import pytest

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.envs import expand_suites
from support.disconnecting_env import DISCONNECTING_TASK, DisconnectingEnv, set_failing_seeds
from support.processes import build_command, build_environment


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
    return port


def test_rows_match_single_evaluations_and_are_paired_with_the_stock_base(run, run_cli, tmp_path):
    tasks = ["--task", "two-cubes", "--task", DISCONNECTING_TASK]
    arguments = ["suite", run, *tasks, "--request", "Left", "--episodes", 4, "--out", tmp_path]
    _, output, _ = run_cli(*arguments, "--json")
    rows = {(row["task"], row["arm"]): row for row in json.loads(output)}
    assert len(rows) == 9
    assert len(rows["all tasks", "Left"]["episodes"]) == 8

    expected_stock = gpl.evaluate("pi0-nano", "two-cubes", 4).to_json()
    expected_steered = gpl.evaluate(run, "two-cubes", 4, steer="left").to_json()
    steered_row = rows["two-cubes", "Left"]
    assert rows["two-cubes", "stock base"]["episodes"] == expected_stock["episodes"]
    assert steered_row["episodes"] == expected_steered["episodes"]
    assert steered_row["gain_over_stock"]["value"] == steered_row["success"] - expected_stock["success"]

    _, table, _ = run_cli(*arguments)
    assert "| stock base" in table
    assert (tmp_path / "report.html").read_text().count("image/webp") == 12


def test_suite_resumes_after_a_connection_error(run, run_cli, run_cli_expecting_error, tmp_path, monkeypatch):
    arguments = ["suite", run, "--task", DISCONNECTING_TASK, "--episodes", 4, "--batch-size", 1, "--out", tmp_path]
    set_failing_seeds(monkeypatch, [2])
    assert "Repeat the command" in run_cli_expecting_error(*arguments)

    set_failing_seeds(monkeypatch, [])
    exit_code, _, _ = run_cli(*arguments)
    assert exit_code == 0
    remaining_seeds = [2, 3]
    stock_seeds = [0, 1, 2, 3]
    assert DisconnectingEnv.reset_seeds == remaining_seeds + stock_seeds

    assert "differs in its settings" in run_cli_expecting_error(*arguments, "--execute", 4)
    assert "left, right" in run_cli_expecting_error(*arguments, "--request", "lfet")


@pytest.mark.long
def test_two_processes_give_the_results_of_one(run, tmp_path):
    launcher_options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={find_free_port()}"]
    suite_options = ["--task=two-cubes", "--episodes=5", "--batch-size=1", "--device=cpu", "--json"]
    command = build_command("accelerate", "launch", *launcher_options, "-m", "gpl_cli")
    command += ["suite", run, *suite_options, "--out", tmp_path / "distributed"]
    output = subprocess.check_output(command, env=build_environment(OMP_NUM_THREADS="1"))

    expected_rows = gpl.evaluate_suite(run, "two-cubes", 5, tmp_path / "single", batch_size=1)
    expected_episodes = [row.to_json()["episodes"] for row in expected_rows]
    assert [row["episodes"] for row in json.loads(output)] == expected_episodes


def test_suite_name_expands_to_its_tasks_with_the_suffix():
    libero_tasks = [f"libero/spatial-{index}@small" for index in range(10)]
    assert expand_suites(["LIBERO/spatial@small", "maze"]) == [*libero_tasks, "maze"]


@pytest.mark.parametrize(
    ("task", "expected_command"),
    [("libero/goal", "gpl suite"), ("libero/goal-10", "gpl tasks")],
)
def test_eval_refuses_a_suite_or_an_unknown_member(run_cli_expecting_error, task, expected_command):
    assert expected_command in run_cli_expecting_error("eval", "pi0-nano", "--task", task)
