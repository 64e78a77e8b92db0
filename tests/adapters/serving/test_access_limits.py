"""The token, the limits and the errors of `gpl serve`, on loopback."""

from contextlib import ExitStack
from http import HTTPStatus
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from lerobot_policy_gpl.serving.server import MAX_CONNECTIONS, Server
from support.served_episodes import OVERLONG_PROMPT, OVERSIZED_MESSAGE_BYTES, build_request, open_client
from support.servers import TOKEN, run_server


@pytest.fixture(scope="module")
def server(run):
    with run_server(run) as server:
        yield server
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.read_log()


def test_invalid_message_gets_an_error_and_keeps_the_connection_open(server, make_observation):
    valid_request = build_request(make_observation())
    object_array = {b"__ndarray__": True, b"data": b"0" * 8, b"dtype": "|O", b"shape": [1]}
    cases = [
        (b"\xc1", "msgpack"),
        ("text", "msgpack"),
        (b"\x91" * 100_000, "msgpack"),
        (valid_request | {"observation/state": object_array}, "integer or float dtype"),
        (valid_request | {"observation/state": np.full(5, np.nan)}, "NaN"),
        (valid_request | {"observation/state": np.full(5, 90.0)}, "units"),
        (valid_request | {"observation/state": np.zeros(4)}, "reads 5"),
        (valid_request | {"observation/image": None}, "None"),
        (valid_request | {"observation/image": np.ones((48, 64, 3))}, "aspect ratio"),
        (valid_request | {"prompt": OVERLONG_PROMPT}, "tokens"),
        (valid_request | {"gpl": {"request": "lfet"}}, "left, right"),
        (valid_request | {"gpl": {"request": "near 5,5 within 0.01"}}, "No draw met"),
        (valid_request | {"gpl": {"epsiode": 1}}, "epsiode"),
        (valid_request | {"gpl": {"outcome": True}}, "separate message"),
        ({"gpl": {"outcome": float("nan")}}, "gpl.outcome"),
        ({"gpl": {"outcome": True}}, "--outcomes"),
    ]
    with open_client(server.address) as send_request:
        for message, expected_error in cases:
            assert expected_error in send_request(message)
        assert send_request(valid_request)["actions"].shape == (8, 5)


def test_oversized_message_closes_the_connection(server):
    with open_client(server.address) as send_request, pytest.raises(ConnectionClosed):
        send_request(b"0" * OVERSIZED_MESSAGE_BYTES)


def get_handshake_status(address, token=None, **options):
    if token is not None:
        address = address.replace("//", f"//gpl:{token}@")
    try:
        with connect(address, proxy=None, **options):
            return HTTPStatus.SWITCHING_PROTOCOLS
    except InvalidStatus as error:
        return error.response.status_code


def test_handshake_requires_the_token_and_no_origin(server):
    address = server.address
    assert address.startswith("ws://127.0.0.1:")
    assert get_handshake_status(address) == HTTPStatus.UNAUTHORIZED
    assert get_handshake_status(address, "an-incorrect-token") == HTTPStatus.UNAUTHORIZED
    assert get_handshake_status(address, TOKEN) == HTTPStatus.SWITCHING_PROTOCOLS
    assert get_handshake_status(address, TOKEN, origin="http://a") == HTTPStatus.FORBIDDEN


def test_health_endpoint_needs_no_token(server):
    url = server.address.replace("ws", "http") + "/healthz"
    with build_opener(ProxyHandler({})).open(url) as response:
        assert response.status == HTTPStatus.OK


def test_connections_beyond_the_limit_are_rejected(server):
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(open_client(server.address))
        assert get_handshake_status(server.address, TOKEN) == HTTPStatus.SERVICE_UNAVAILABLE


def test_non_loopback_host_requires_a_token(run, run_cli_expecting_error, monkeypatch):
    # With the listener replaced, a regression fails the test and opens no socket.
    monkeypatch.setattr(Server, "open_listener", lambda *_: pytest.fail("The server tried to listen."))
    monkeypatch.delenv("GPL_TOKEN", raising=False)
    assert "GPL_TOKEN" in run_cli_expecting_error("serve", run, "--host", "0.0.0.0")
