"""GPL's server on a free loopback port, in a subprocess or a thread, and a client for it."""

import asyncio
import socket
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from urllib.request import ProxyHandler, Request, build_opener

from websockets.sync.client import connect

from lerobot_policy_gpl.serving.robots import Fleet
from lerobot_policy_gpl.serving.server import Server
from support.processes import build_command, build_environment

TOKEN = "a-secret-of-sixteen"
LOOPBACK_HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ServerProcess:
    address: str
    process: subprocess.Popen
    log_future: Future

    def read_log(self):
        """Wait for the process to exit, and return its standard error after the line with its address."""
        return self.log_future.result()


@contextmanager
def run_until_listening(command, address_marker, **environment):
    """Start `command`, yield a `ServerProcess` once it has logged its address, and kill it on exit."""
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen(command, env=build_environment(**environment), text=True, **streams) as process,
        ThreadPoolExecutor(1) as executor,
    ):
        try:
            startup_lines = []
            for line in process.stderr:
                if address_marker in line:
                    break
                startup_lines.append(line)
            else:
                raise AssertionError("".join(startup_lines))
            # A pipe that is not read would block the process after a few hundred log lines.
            yield ServerProcess(line.split()[-1], process, executor.submit(process.stderr.read))
        finally:
            process.kill()


def run_server(run, *arguments, token=TOKEN):
    """Return the context of a `gpl serve` process."""
    command = build_command("gpl", "serve", run, "--port=0", *arguments)
    return run_until_listening(command, "Serving on", GPL_TOKEN=token)


@contextmanager
def run_server_thread(agent, session_class, console=None, recorder=None):
    """Serve `agent` from a thread, which avoids the imports of a subprocess, and yield the address."""
    address_future = Future()
    stop_event = Event()

    async def serve_until_stopped():
        server = Server(Fleet(agent, 16, console, recorder), session_class, TOKEN)
        async with server.open_listener(LOOPBACK_HOST, 0) as address:
            address_future.set_result(address)
            await asyncio.to_thread(stop_event.wait)

    with ThreadPoolExecutor(1) as executor:
        server_future = executor.submit(asyncio.run, serve_until_stopped())
        try:
            yield address_future.result(STARTUP_TIMEOUT_SECONDS)
        finally:
            stop_event.set()
            server_future.result()


def open_connection(address):
    """Return an authenticated websocket connection."""
    headers = {"Authorization": f"Api-Key {TOKEN}"}
    return connect(address, additional_headers=headers, compression=None, proxy=None)


def fetch_page(url, token=TOKEN):
    """Return the response to an HTTP GET of `url`, whose scheme may be `ws`."""
    request = Request(url.replace("ws:", "http:"), headers={"Authorization": f"Bearer {token}"})
    return build_opener(ProxyHandler({})).open(request)


def find_free_port():
    """Return a loopback port that is unused now."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK_HOST, 0))
        return probe.getsockname()[1]
