"""The log line of each served episode, the Prometheus metrics and the alarm."""

import logging
from http import HTTPStatus
from urllib.error import HTTPError

import pytest
from prometheus_client.parser import text_string_to_metric_families

import lerobot_policy_gpl as gpl
from gpl.inference.episode import Episode
from gpl.task import TASK
from lerobot_policy_gpl.episode_log import log_episode
from lerobot_policy_gpl.serving.openpi import OpenPiSession
from support.served_episodes import build_request, open_client
from support.servers import fetch_page, run_server_thread


@pytest.fixture
def log_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger(log_episode.__module__), "info", lines.append)
    return lines


def fetch_metrics(address):
    """Return each sample's value, by its name followed by its label values."""
    with fetch_page(f"{address}/metrics") as response:
        (content_type,) = response.headers.get_all("Content-Type")
        assert "version=" in content_type
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_each_episode_is_logged_and_counted_once(agent, make_observation, tmp_path, log_lines):
    observation = make_observation()
    with agent.adapting(tmp_path / "outcomes.db"), run_server_thread(agent, OpenPiSession) as address:
        with open_client(address) as send_request:
            for _ in range(2):
                first_plan = send_request(build_request(observation, episode=0, request="left"))["gpl"]
            for _ in range(2):
                send_request({"gpl": {"outcome": True}})
            unscored_plan = send_request(build_request(observation, episode=1, request="right"))["gpl"]
            send_request(build_request(observation, episode=2, request="right"))
            send_request({"gpl": {"outcome": 0.5, "plan_id": unscored_plan["plan_id"]}})
            send_request(b"\xc1")
            metrics = fetch_metrics(address)
        with pytest.raises(HTTPError) as error_info:
            fetch_page(f"{address}/metrics", token="")
        with error_info.value as response:
            assert response.status == HTTPStatus.UNAUTHORIZED

    headings = [line.partition(" robot=")[0] for line in log_lines]
    assert headings == ["Episode 1: left, success", "Episode 2: right, no outcome", "Episode 3: right, no outcome"]
    assert f'plan_id="{first_plan["plan_id"]}" steps={2 * first_plan["execute"]} passes=2' in log_lines[0]
    expected_metrics = {
        ("gpl_chunk_latency_seconds_count",): 4,
        ("gpl_batch_size_sum",): 4,
        ("gpl_episodes_total", "left"): 1,
        ("gpl_episodes_total", "right"): 1,
        ("gpl_outcomes_total", "left", "success"): 1,
        ("gpl_outcomes_total", "right", "score"): 1,
        ("gpl_refusals_total", "ObservationError"): 1,
        ("gpl_alarms_total",): 0,
        ("gpl_connections",): 1,
    }
    assert {key: metrics[key] for key in expected_metrics} == expected_metrics
    assert metrics["gpl_chunk_latency_seconds_sum",] > 0


def test_alarm_reaches_the_reply_the_log_and_the_metrics(agent, make_observation, log_lines, monkeypatch):
    monkeypatch.setattr(Episode, "is_alarmed", property(lambda episode: episode.backbone_calls > 1))
    monkeypatch.setattr(Episode, "alarm_step", property(lambda episode: 2 if episode.is_alarmed else None))
    request = build_request(make_observation(), episode=0)
    with run_server_thread(agent, OpenPiSession) as address, open_client(address) as send_request:
        assert [send_request(request)["gpl"]["alarm"] for _ in range(3)] == [False, True, True]
        assert fetch_metrics(address)["gpl_alarms_total",] == 1
    (line,) = log_lines
    assert "alarm_step=2" in line


def test_prompt_cannot_add_a_log_line(make_observation, log_lines):
    episode = gpl.load("pi0-nano").episode(0)
    episode.act(make_observation() | {TASK: 'lift"\nEpisode 2\u2028'})
    log_episode("arm", 1, episode, None)
    assert len(log_lines[0].splitlines()) == 1
    assert r'task="lift\"\nEpisode 2' in log_lines[0]
