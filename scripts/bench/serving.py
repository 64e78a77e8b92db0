"""`gpl serve` on a run of two-cubes: the latency that it adds to a request, and its throughput by number of clients.

python scripts/bench/serving.py outputs/demo/run
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import torch
from websockets.sync.client import connect

import lerobot_policy_gpl as gpl
from gpl.rollout import add_task_text
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.serving.openpi import pack_message

REQUEST_COUNT = 300
THROUGHPUT_SECONDS = 6
CLIENT_COUNTS = (1, 8, 16)


def measure_overhead(address: str, agent: Any, observation: Any, message: bytes) -> tuple[float, float]:
    """Return the median seconds of a chunk in this process, and by how much a request is slower. The two alternate."""
    episode = agent.episode(0)
    direct_durations = []
    overheads = []
    with connect(address, compression=None) as client:
        client.recv()
        for _ in range(REQUEST_COUNT):
            started_at = time.perf_counter()
            agent.predict_chunks([observation], [episode])
            direct_durations.append(time.perf_counter() - started_at)

            started_at = time.perf_counter()
            client.send(message)
            assert isinstance(client.recv(), bytes)  # An error is sent as text.
            overheads.append(time.perf_counter() - started_at - direct_durations[-1])
    return median(direct_durations), median(overheads)


def measure_throughput(address: str, message: bytes) -> float:
    """Return one client's successful requests per second."""
    with connect(address, compression=None) as client:
        client.recv()
        reply_count = 0
        started_at = time.perf_counter()
        while time.perf_counter() - started_at < THROUGHPUT_SECONDS:
            client.send(message)
            if isinstance(client.recv(), bytes):
                reply_count += 1
        return reply_count / (time.perf_counter() - started_at)


def print_measurements(address: str, run: str) -> None:
    with make_env_factory("two-cubes")() as env:
        observation = add_task_text(env, env.reset(seed=0)[0])
    message = pack_message({**observation, "gpl": {"episode": 0}})
    direct_seconds, overhead = measure_overhead(address, gpl.load(run), observation, message)
    print(
        f"A chunk takes {direct_seconds * 1e3:.1f} ms in Python, and {overhead * 1e3:.2f} ms more through the server."
    )
    rates = {}
    for count in CLIENT_COUNTS:
        with ThreadPoolExecutor(count) as pool:
            rates[count] = sum(pool.map(measure_throughput, [address] * count, [message] * count))
        print(
            f"{count} clients: {rates[count]:.0f} requests a second, {rates[count] / rates[1]:.1f} times one client's."
        )


def main(run: str) -> None:
    torch.set_num_threads(1)
    command = [sys.executable, "-m", "gpl_cli", "serve", run, "--port=0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr or () if "Serving on" in line)
            print_measurements(address, run)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
