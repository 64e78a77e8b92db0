"""The web console on a free loopback port, and a client of its websocket that needs no browser."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

from websockets.sync.client import connect

from lerobot_policy_gpl.serving.openpi import OpenPiSession
from lerobot_policy_gpl.web.console import Console
from lerobot_policy_gpl.web.players import SimulatorPlayer
from support.servers import LOOPBACK_HOST, run_server_thread

ADDRESS_MARKER = "Open the console at"
WAIT_TIMEOUT_SECONDS = 60
FAST_FPS = 1000


@contextmanager
def run_player(player):
    """Run `player` and its console on other threads, and yield the URL."""
    console = Console(LOOPBACK_HOST, 0)
    stop_event = Event()
    player.start_episode()
    with console.attach_panel(player.panel), console.open_listener(player.agent) as url, ThreadPoolExecutor(1) as pool:
        player_future = pool.submit(player.run_until, stop_event)
        try:
            yield url
        finally:
            stop_event.set()
            player_future.result()


@contextmanager
def run_simulator(agent, make_env, outcomes_path, fps=FAST_FPS):
    """Yield the URL of a console that drives an env from seed 0, and the outcome store."""
    with (
        agent.adapting(outcomes_path) as store,
        make_env() as env,
        run_player(SimulatorPlayer(agent, "simulator", env, fps, seed=0)) as url,
    ):
        yield url, store


@contextmanager
def run_fleet(agent, outcomes_path, session_class=OpenPiSession, recorder=None):
    """Yield the address of a policy server, the URL of its console, and the outcome store."""
    console = Console(LOOPBACK_HOST, 0)
    with ExitStack() as resources:
        store = resources.enter_context(agent.adapting(outcomes_path))
        url = resources.enter_context(console.open_listener(agent, recorder))
        address = resources.enter_context(run_server_thread(agent, session_class, console, recorder))
        yield address, url, store


def open_websocket(url, **options):
    """Open the console's websocket, by default with the origin of its own page."""
    return connect(url.replace("http:", "ws:") + "/socket", proxy=None, **{"origin": url, **options})


class ConsoleClient:
    """Sends the page's requests. `view` has the merged replies to its view requests."""

    def __init__(self, websocket):
        self._websocket = websocket
        self.view = {"robot": None, "status": None}

    def send_request(self, **request):
        self._websocket.send(json.dumps(request))
        return json.loads(self._websocket.recv(WAIT_TIMEOUT_SECONDS))

    def wait_for_status(self, predicate=lambda _: True, **expected):
        """Return the robot's first status that has the `expected` values and satisfies `predicate`."""
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while True:
            self.view |= self.send_request(type="view")
            status = self.view["status"]
            if status is not None and expected.items() <= status.items() and predicate(status):
                return status
            assert time.monotonic() < deadline, status

    def send_command(self, command_type, **fields):
        """Send a command for the episode of the latest status, and return the reply."""
        target = {"robot": self.view["robot"], "episode_id": self.view["status"]["episode_id"]}
        return self.send_request(type="command", command={"type": command_type, **fields}, **target)


@contextmanager
def open_console_client(url, token=""):
    with open_websocket(url) as websocket:
        websocket.send(token)
        websocket.recv(WAIT_TIMEOUT_SECONDS)  # the description of the run
        yield ConsoleClient(websocket)
