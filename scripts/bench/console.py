"""The web console in headless Chromium: the latency that it adds to a served chunk, and the delay of a click.

python scripts/bench/console.py outputs/demo/run --task two-cubes@variant0

On a busy machine a round trip mostly measures the scheduler, so the CPU time that all of the server's threads use
during each round trip is printed too. It needs Linux.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright
from scipy.stats import bootstrap
from websockets.sync.client import ClientConnection, connect

from gpl.rollout import add_task_text
from gpl.task import Observation, get_camera_keys
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.serving.openpi import pack_message

CHUNKS_PER_EPISODE = 20
EPISODES_PER_BLOCK = 5
SUCCESS_PROBABILITY = 0.7
CLOCK_NAMES = ("Round trip", "Server CPU time")
SETTLE_SECONDS = 0.3  # after the page opens or closes

# Resolves with the milliseconds from the next click to the first frame that shows a new selected plan.
CLICK_TIMER_SCRIPT = """() => {
    const ring = document.querySelector(".markers .selected");
    window.clickDelay = new Promise(resolve => addEventListener("click", event => {
        const checkRing = () => ring.isConnected ? requestAnimationFrame(checkRing)
                                                 : resolve(performance.now() - event.timeStamp);
        checkRing();
    }, {once: true, capture: true}));
}"""


@contextmanager
def run_command(*arguments: str, address_count: int) -> Iterator[tuple[int, list[str]]]:
    """Start a `gpl` command, and yield its process id and the first `address_count` addresses that it logs."""
    command = [sys.executable, "-m", "gpl_cli", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GPL_TOKEN": ""}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            assert process.stderr is not None
            address_lines = (line for line in process.stderr if "://127.0.0.1" in line)
            addresses = [next(address_lines).split()[-1] for _ in range(address_count)]
            pool.submit(process.stderr.read)
            yield process.pid, addresses
        finally:
            process.terminate()


def get_cpu_clock(process_id: int) -> int:
    """Return the id of the clock that counts a process's CPU time."""
    clock_id = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(process_id, ctypes.byref(clock_id))
    return clock_id.value


def measure_block(
    client: ClientConnection, cpu_clock: int, observations: list[Observation], episode_ids: Iterator[int]
) -> list[np.ndarray]:
    """Run scored episodes with no pause between requests, and return each chunk's `CLOCK_NAMES` in milliseconds."""

    def read_clocks() -> np.ndarray:
        return 1000 * np.array([time.perf_counter(), time.clock_gettime(cpu_clock)])

    durations = []
    for _ in range(EPISODES_PER_BLOCK):
        episode_id = next(episode_ids)
        for observation in observations:
            message = pack_message({**observation, "gpl": {"episode": episode_id, "seed": episode_id}})
            start_times = read_clocks()
            client.send(message)
            assert isinstance(client.recv(), bytes)  # An error is sent as text.
            durations.append(read_clocks() - start_times)
        is_success = np.random.default_rng(episode_id).random() < SUCCESS_PROBABILITY
        client.send(pack_message({"gpl": {"outcome": is_success}}))
        assert isinstance(client.recv(), bytes)
    return durations


def measure_chunks(page: Page, run: str, observations: list[Observation], pair_count: int) -> dict[bool, np.ndarray]:
    """Return the durations by block, episode, chunk and clock, with the page open and closed. The order alternates."""
    blocks: dict[bool, list[list[np.ndarray]]] = {False: [], True: []}
    episode_ids = count()
    with TemporaryDirectory() as directory:
        options = ("--port=0", "--console", "--console-port=0", f"--outcomes={directory}/outcomes.db")
        with (
            run_command("serve", run, *options, address_count=2) as (process_id, (url, address)),
            connect(address, compression=None, proxy=None) as client,
        ):
            client.recv()
            cpu_clock = get_cpu_clock(process_id)
            measure_block(client, cpu_clock, observations, episode_ids)  # warm-up
            for pair_index in range(pair_count):
                for is_open in (False, True) if pair_index % 2 else (True, False):
                    page.goto(url if is_open else "about:blank")
                    if is_open:
                        page.wait_for_selector("#episodes li")
                    time.sleep(SETTLE_SECONDS)
                    blocks[is_open].append(measure_block(client, cpu_clock, observations, episode_ids))
    shape = (pair_count, EPISODES_PER_BLOCK, CHUNKS_PER_EPISODE, len(CLOCK_NAMES))
    return {is_open: np.reshape(durations, shape) for is_open, durations in blocks.items()}


def print_growth(label: str, closed_blocks: np.ndarray, open_blocks: np.ndarray, percentile: float) -> None:
    """Print a percentile in both conditions, and its growth with a 95% bootstrap interval over pairs of blocks."""

    def compute_growth(pair_indices: np.ndarray) -> float:
        open_latency = np.percentile(open_blocks[pair_indices], percentile)
        return open_latency - np.percentile(closed_blocks[pair_indices], percentile)

    pair_indices = np.arange(len(open_blocks))
    result = bootstrap((pair_indices,), compute_growth, vectorized=False, n_resamples=1000, method="percentile", rng=0)
    low, high = result.confidence_interval
    print(
        f"{label}, percentile {percentile}: {np.percentile(closed_blocks, percentile):.1f} ms closed, "
        f"{compute_growth(pair_indices):+.2f} ms open ({low:+.2f} to {high:+.2f})"
    )


def measure_clicks(page: Page, run: str, task: str, click_count: int) -> np.ndarray:
    """Click the drawn plans of each mode in turn, and return the milliseconds of `CLOCK_NAMES` until each is shown."""
    delays = []
    with run_command("console", run, f"--task={task}", "--port=0", address_count=1) as (process_id, (url,)):
        cpu_clock = get_cpu_clock(process_id)
        page.goto(url)
        page.wait_for_selector(".markers .selected")
        modes = page.locator(".markers .label").all_text_contents()
        boxes = [page.locator(f".markers i[data-mode='{mode}']").first.bounding_box() for mode in modes]
        for click_index, pause_seconds in enumerate(np.random.default_rng(0).uniform(0.1, 0.3, click_count)):
            time.sleep(pause_seconds)
            box = boxes[click_index % len(boxes)]
            assert box is not None
            page.evaluate(CLICK_TIMER_SCRIPT)
            start_cpu_time = time.clock_gettime(cpu_clock)
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            delay = page.evaluate("window.clickDelay")
            delays.append((delay, 1000 * (time.clock_gettime(cpu_clock) - start_cpu_time)))
            assert (
                page.locator(".markers .selected").first.get_attribute("data-mode") == modes[click_index % len(modes)]
            )
    return np.array(delays)


def make_observations(task: str, scale: int) -> list[Observation]:
    """Return a different scene for each chunk, so that the page redraws. Its images are enlarged `scale` times."""
    observations: list[Observation] = []
    with make_env_factory(task)() as env:
        for seed in range(CHUNKS_PER_EPISODE):
            observation = add_task_text(env, env.reset(seed=seed)[0])
            images = {key: observation[key].repeat(scale, 0).repeat(scale, 1) for key in get_camera_keys(observation)}
            observations.append({**observation, **images})
    return observations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--task", default="two-cubes@variant0")
    parser.add_argument("--pairs", type=int, default=30, help="pairs of blocks of 100 chunks")
    parser.add_argument("--clicks", type=int, default=100)
    parser.add_argument("--scale", type=int, default=1, help="the factor by which the client enlarges its images")
    options = parser.parse_args()
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        blocks = measure_chunks(page, options.run, make_observations(options.task, options.scale), options.pairs)
        for clock_index, clock_name in enumerate(CLOCK_NAMES):
            closed_blocks = blocks[False][..., clock_index]
            open_blocks = blocks[True][..., clock_index]
            for percentile in (50, 99):
                print_growth(clock_name, closed_blocks, open_blocks, percentile)
            # An episode's first chunk also samples and stores its plan, so the first chunks make up the overall tail.
            print_growth(f"{clock_name} without first chunks", closed_blocks[..., 1:], open_blocks[..., 1:], 99)
        if options.clicks:
            delays = measure_clicks(page, options.run, options.task, options.clicks)
            for clock_name, values in zip(CLOCK_NAMES, delays.T, strict=True):
                print(f"{clock_name} of a click: median {np.median(values):.0f} ms, maximum {values.max():.0f} ms")


if __name__ == "__main__":
    main()
