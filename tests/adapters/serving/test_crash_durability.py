"""`gpl serve` loses no acknowledged outcome when it is killed under load."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidMessage

from gpl.outcomes.store import OutcomeStore
from support.served_episodes import OVERLONG_PROMPT, OVERSIZED_MESSAGE_BYTES, build_request, open_client
from support.servers import run_server


class LoadTest:
    """Clients that run episodes, reconnect and send invalid messages. Client 0 kills the server in mid-traffic."""

    CLIENT_COUNT = 16
    REQUESTS_PER_EPISODE = 4
    DISCONNECT_PROBABILITY = 0.15
    INVALID_MESSAGE_PROBABILITY = 0.3
    OVERSIZED_MESSAGE_PROBABILITY = 0.1

    def __init__(self, server, observation, request_count):
        self.server = server
        self.observation = observation
        self.request_count = request_count
        valid_request = build_request(observation)
        self.invalid_messages = {  # by a fragment of the expected error
            "msgpack": b"\xc1junk",
            "NaN": valid_request | {"observation/state": np.full(5, np.nan)},
            "tokens": valid_request | {"prompt": OVERLONG_PROMPT},
        }
        self.episodes_by_plan_id = {}
        self.acknowledged_scores = {}
        self.reply_plan_ids = []
        self.matched_errors = []
        self.memory_samples = []

    def run_clients(self):
        with ThreadPoolExecutor(self.CLIENT_COUNT) as executor:
            futures = [executor.submit(self._run_client, index) for index in range(self.CLIENT_COUNT)]
            futures[0].add_done_callback(lambda _: self.server.process.kill())  # in case client 0 raises
            for future in futures:
                future.result()

    def _run_client(self, client_index):
        rng = np.random.default_rng(client_index)
        episode_index = 0
        while self.server.process.poll() is None:
            with (
                suppress(ConnectionClosed, InvalidMessage, OSError, EOFError),
                open_client(self.server.address) as send_request,
            ):
                while rng.random() > self.DISCONNECT_PROBABILITY:
                    episode_index += 1
                    self._run_episode(send_request, client_index, episode_index)
                    if rng.random() < self.INVALID_MESSAGE_PROBABILITY:
                        self._send_invalid_message(send_request, rng)
                    if client_index == 0:
                        self._monitor_server()
                if rng.random() < self.OVERSIZED_MESSAGE_PROBABILITY:
                    send_request(b"0" * OVERSIZED_MESSAGE_BYTES)

    def _run_episode(self, send_request, client_index, episode_index):
        mode = ("left", "right")[client_index % 2]
        episode_key = (client_index, episode_index)
        request = build_request(self.observation, episode=episode_index, request=mode)
        for _ in range(self.REQUESTS_PER_EPISODE):
            plan = send_request(request)["gpl"]
            assert plan["mode"] == mode
            assert self.episodes_by_plan_id.setdefault(plan["plan_id"], episode_key) == episode_key
            self.reply_plan_ids.append(plan["plan_id"])
        reply = send_request({"gpl": {"outcome": client_index}})
        self.acknowledged_scores[reply["gpl"]["recorded"]] = client_index

    def _send_invalid_message(self, send_request, rng):
        expected_error = str(rng.choice(list(self.invalid_messages)))
        reply = send_request(self.invalid_messages[expected_error])
        assert isinstance(reply, str)
        assert expected_error in reply
        self.matched_errors.append(expected_error)

    def _monitor_server(self):
        process = self.server.process
        self.memory_samples.append(psutil.Process(process.pid).memory_info().rss)
        if len(self.reply_plan_ids) >= self.request_count:
            assert process.poll() is None
            process.kill()


@pytest.mark.parametrize(
    "request_count", [pytest.param(1600, marks=pytest.mark.long), pytest.param(20_000, marks=pytest.mark.slow)]
)
def test_acknowledged_outcomes_persist_after_sigkill_with_16_clients(run, make_observation, tmp_path, request_count):
    outcomes_path = tmp_path / "outcomes.db"
    with run_server(run, "--outcomes", outcomes_path) as server:
        load_test = LoadTest(server, make_observation(), request_count)
        load_test.run_clients()
    with OutcomeStore(outcomes_path) as store:
        stored_scores = {row["id"]: row["score"] for row in store.query_plans()}

    reply_count = len(load_test.reply_plan_ids)
    error_counts = Counter(load_test.matched_errors)
    _, early_samples, _, late_samples = np.array_split(load_test.memory_samples, 4)
    early_megabytes = np.median(early_samples) / 1e6
    late_megabytes = np.median(late_samples) / 1e6
    deciles = [round(np.median(samples) / 1e6) for samples in np.array_split(load_test.memory_samples, 10)]
    print(f"{reply_count} requests, {len(load_test.acknowledged_scores)} outcomes, errors: {dict(error_counts)}")
    print(f"Memory: {early_megabytes:.0f} to {late_megabytes:.0f} MB, by tenth of the run: {deciles}")

    assert reply_count >= request_count
    assert error_counts.keys() == load_test.invalid_messages.keys()
    assert load_test.acknowledged_scores.items() <= stored_scores.items()
    assert late_megabytes < early_megabytes + 30
