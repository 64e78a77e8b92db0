"""`gpl console` on a simulator and on a dataset, through its websocket."""

import pytest

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.web import players
from support.console import open_console_client, run_simulator


@pytest.fixture(autouse=True)
def skip_last_frame_delay(monkeypatch):
    monkeypatch.setattr(players, "LAST_FRAME_SECONDS", 0)


def test_episodes_equal_those_of_evaluate_and_continue_after_the_browser_closes(agent, make_env, tmp_path):
    gpl.evaluate(agent, "two-cubes", 4, outcomes=tmp_path / "expected.db")
    with agent.adapting(tmp_path / "expected.db") as store:
        expected_rows = store.query_plans()
    with run_simulator(agent, make_env, tmp_path / "outcomes.db") as (url, store):
        with open_console_client(url) as client:
            client.wait_for_status(phase="ready")
            client.send_command("repeat")
        with open_console_client(url) as client:
            client.wait_for_status(lambda status: status["episode_number"] > 4)
        rows = store.query_plans()[:4]
    columns = ("mode", "executed", "score")
    assert [list(map(row.get, columns)) for row in rows] == [list(map(row.get, columns)) for row in expected_rows]


def test_only_a_past_episode_can_be_corrected_and_an_unfinished_one_is_voided(agent, make_env, tmp_path):
    with run_simulator(agent, make_env, tmp_path / "outcomes.db") as (url, _), open_console_client(url) as client:
        plan_id = client.wait_for_status(phase="ready")["plan_id"]
        assert "has not ended" in client.send_request(type="correction", plan_id=plan_id, outcome=False)["error"]
        client.send_command("start")
        client.wait_for_status(episode_number=2)
        assert client.send_request(type="correction", plan_id=plan_id, outcome=False) == {}
        history = client.send_request(type="history")
    assert [(row["id"], row["score"]) for row in history["episodes"]] == [(plan_id, 0)]
    assert [(mode["count"], mode["mean"]) for mode in history["modes"]] == [(1, 0)]
    with agent.adapting(tmp_path / "outcomes.db") as store:
        assert [row["void"] for row in store.query_plans()] == [0, 1]


def test_unsatisfiable_default_request_stops_the_episode_until_the_operator_steers(agent, make_env, tmp_path):
    agent.steer("near 5,5 within 0.01")
    with run_simulator(agent, make_env, tmp_path / "outcomes.db") as (url, _), open_console_client(url) as client:
        assert "No draw met" in client.wait_for_status(phase="ready")["notice"]
        client.send_command("start")
        client.wait_for_status(phase="stopped", step=0)
        client.send_command("steer", mode="left")
        client.wait_for_status(mode="left", notice="")


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--dataset", ".", "--outcomes", "outcomes.db"], "apply to --task"),
        (["--task", "two-cubes", "--port", "70000"], "port must be"),
        (["--task", "avoiding"], "actions of shape"),
    ],
)
def test_invalid_arguments_are_refused(run, run_cli_expecting_error, arguments, expected_error):
    assert expected_error in run_cli_expecting_error("console", run, *arguments)


def test_stock_base_is_refused(run_cli_expecting_error):
    assert "stock base" in run_cli_expecting_error("console", "pi0-nano", "--task", "two-cubes")
