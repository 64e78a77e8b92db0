"""Who may use the console, and its limits."""

import socket
import sys
from contextlib import ExitStack
from http import HTTPStatus
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.web.app import INVALID_TOKEN_CODE, MAX_BROWSERS, MAX_MESSAGE_BYTES, TOO_MANY_BROWSERS_CODE
from lerobot_policy_gpl.web.console import Console
from support.console import open_console_client, open_websocket
from support.servers import LOOPBACK_HOST, TOKEN, fetch_page


@pytest.fixture(scope="module")
def shared_agent(run):
    return gpl.load(run)


@pytest.fixture
def url(shared_agent, monkeypatch):
    monkeypatch.delenv("GPL_TOKEN", raising=False)
    with Console(LOOPBACK_HOST, 0).open_listener(shared_agent) as url:
        yield url


def get_close_code(url, token):
    with pytest.raises(ConnectionClosed) as error_info, open_console_client(url, token):
        pass
    return error_info.value.rcvd.code


@pytest.mark.parametrize("origin", [None, "null", "http://other.example", "http://127.0.0.1:1", "http://["])
def test_websocket_of_another_origin_is_rejected(url, origin):
    with pytest.raises(InvalidStatus) as error_info:
        open_websocket(url, origin=origin)
    assert error_info.value.response.status_code == HTTPStatus.FORBIDDEN


def test_host_name_that_resolves_to_loopback_is_rejected_without_a_token(url):
    port = urlsplit(url).port
    with socket.create_connection((LOOPBACK_HOST, port)) as connection, pytest.raises(InvalidStatus):
        open_websocket(f"http://rebound.example:{port}", sock=connection)  # The name is not resolved.


def test_token_is_required_once_it_is_set(shared_agent, monkeypatch):
    monkeypatch.setenv("GPL_TOKEN", TOKEN)
    with Console(LOOPBACK_HOST, 0).open_listener(shared_agent) as url:
        assert get_close_code(url, "") == INVALID_TOKEN_CODE
        assert get_close_code(url, "an-incorrect-tökén") == INVALID_TOKEN_CODE
        with open_console_client(url, TOKEN) as client:
            assert client.send_request(type="view")["robots"] == []


def test_page_cannot_be_embedded_or_load_from_another_host(url):
    with fetch_page(url) as response:
        policy = response.headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in policy
    assert "default-src 'self'" in policy


def test_browsers_beyond_the_limit_are_rejected(url):
    with ExitStack() as stack:
        for _ in range(MAX_BROWSERS):
            stack.enter_context(open_console_client(url))
        assert get_close_code(url, "") == TOO_MANY_BROWSERS_CODE


def test_invalid_request_gets_an_error_and_an_oversized_one_closes_the_connection(url):
    command_request = {"type": "command", "robot": "arm", "episode_id": ""}
    cases = [
        ({"type": "shutdown"}, "invalid"),
        (command_request | {"command": {"type": "seek", "recording": -1, "frame": 0}}, "invalid"),
        (command_request | {"command": {"type": "start"}}, "disconnected"),
        ({"type": "correction", "plan_id": "p0", "outcome": True}, "--outcomes"),
    ]
    with open_console_client(url) as client:
        for request, expected_error in cases:
            assert expected_error in client.send_request(**request)["error"]
        with pytest.raises(ConnectionClosed):
            client.send_request(type="view", robot="a" * MAX_MESSAGE_BYTES)


def test_port_in_use_is_refused(url, shared_agent):
    console = Console(LOOPBACK_HOST, urlsplit(url).port)
    with pytest.raises(gpl.ConfigError, match="another port"), console.open_listener(shared_agent):
        pass


def test_non_loopback_host_requires_a_token(run, run_cli_expecting_error, monkeypatch):
    # With the listener replaced, a regression fails the test and opens no socket.
    monkeypatch.setattr(Console, "open_listener", lambda *_: pytest.fail("The console tried to listen."))
    monkeypatch.delenv("GPL_TOKEN", raising=False)
    assert "GPL_TOKEN" in run_cli_expecting_error("console", run, "--task", "two-cubes", "--host", "0.0.0.0")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "lerobot_policy_gpl.web.app")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(gpl.ConfigError, match=r"uvicorn.*\[console\]"):
        Console(LOOPBACK_HOST, 0)
