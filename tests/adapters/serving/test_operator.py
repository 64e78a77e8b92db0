"""An operator at the console of `gpl serve`, and the clients that it affects."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from lerobot_policy_gpl.serving.openpi import pack_message
from support.console import open_console_client, open_websocket, run_fleet
from support.served_episodes import build_request, open_client
from support.servers import open_connection


@pytest.fixture
def fleet(agent, tmp_path):
    with run_fleet(agent, tmp_path / "outcomes.db") as fleet:
        yield fleet


def test_operator_steers_and_scores_a_client_that_sends_no_gpl_fields(fleet, make_observation):
    address, url, store = fleet
    request = build_request(make_observation())
    with open_client(address) as send_request, open_console_client(url) as console:
        (other_mode,) = {"left", "right"} - {send_request(request)["gpl"]["mode"]}
        console.wait_for_status(phase="running")
        console.send_command("steer", text=other_mode)
        console.wait_for_status(mode=other_mode)
        console.send_command("steer", text="near 5,5 within 0.01")
        console.wait_for_status(lambda status: "No draw met" in status["notice"])
        plan = send_request(request)["gpl"]
        assert plan["mode"] == other_mode

        console.send_command("outcome", outcome=True)
        console.wait_for_status(phase="ended")
        assert store.get_plan(plan["plan_id"])["score"] == 1
        assert send_request(request)["gpl"]["mode"] == other_mode


def test_stop_withholds_the_actions_of_one_robot_until_start(fleet, make_observation):
    address, url, _ = fleet
    observation = make_observation()
    with open_client(address) as send_request, open_console_client(url) as console, ThreadPoolExecutor(1) as pool:
        send_request(build_request(observation, episode=0))
        console.wait_for_status(phase="running")
        console.send_command("stop")
        console.wait_for_status(phase="stopped")
        reply_future = pool.submit(send_request, build_request(observation, episode=1, request="left"))
        console.wait_for_status(episode_number=2, phase="stopped", mode="left")
        with open_client(address) as send_other_request:
            assert "actions" in send_other_request(build_request(observation))
        console.send_command("steer", mode="right")
        console.wait_for_status(mode="right")
        assert not reply_future.done()
        console.send_command("start")
        assert reply_future.result(60)["gpl"]["mode"] == "right"


def test_stopped_robot_can_disconnect(fleet, make_observation):
    address, url, _ = fleet
    observation = make_observation()
    with open_console_client(url) as console:
        with open_connection(address) as connection:
            connection.send(pack_message(build_request(observation, episode=0)))
            console.wait_for_status(phase="running")
            console.send_command("stop")
            console.wait_for_status(phase="stopped")
            connection.send(pack_message(build_request(observation, episode=1)))
            console.wait_for_status(episode_number=2)
        assert any(console.send_request(type="view")["robots"] == [] for _ in range(1000))


def test_browser_that_stops_reading_blocks_no_action_and_loses_no_outcome(fleet, make_observation):
    address, url, store = fleet
    request = build_request(make_observation(), episode=0)
    with open_client(address) as send_request, open_websocket(url, max_queue=1, close_timeout=0) as stalled_browser:
        stalled_browser.send("")
        for _ in range(20):
            stalled_browser.send(json.dumps({"type": "view"}))
            plan_id = send_request(request)["gpl"]["plan_id"]
        with open_console_client(url) as console:
            console.wait_for_status(phase="running")
            assert console.send_command("outcome", outcome=False) == {}
    # The robot and the browser have both disconnected, possibly before the command was handled.
    with open_console_client(url) as console:
        assert any(console.send_request(type="view")["robots"] == [] for _ in range(1000))
    assert store.get_plan(plan_id)["score"] == 0
