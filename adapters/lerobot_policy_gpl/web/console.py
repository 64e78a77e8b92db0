"""`Console`: what `gpl console`, `gpl serve` and the rollout strategy attach their robots to."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from gpl.errors import ConfigError
from gpl.inference.agent import Agent
from gpl.outcomes.store import OutcomeStore
from lerobot_policy_gpl.access import check_address, get_token
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.web.browser_session import BrowserSession
from lerobot_policy_gpl.web.history import OutcomeHistory
from lerobot_policy_gpl.web.panel import RobotPanel

logger = logging.getLogger(__name__)


class Console:
    """A web console. The constructor only checks its arguments, so that it can precede the loading of a run.

    Args:
        host: The address to listen on. Any but loopback requires a token in the environment variable GPL_TOKEN.
        port: The port to listen on. 0 selects a free one.

    Raises:
        ConfigError: If the address is invalid, the token is too short, or the extra `console` is not installed.
    """

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._token = get_token()
        self._panels: dict[str, RobotPanel] = {}
        check_address(host, port, self._token)
        try:
            from lerobot_policy_gpl.web.app import ConsoleApp
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"The console requires {error.name}. In GPL's source directory, run: pip install '.[console]'"
            ) from error
        self._app_class = ConsoleApp

    @contextmanager
    def open_listener(self, agent: Agent, recorder: DeploymentRecorder | None = None) -> Iterator[str]:
        """Serve browsers inside this context, and yield the URL. Enter it after any `agent.adapting`.

        Args:
            agent: The agent of all robots.
            recorder: The recording that receives corrected outcomes, if there is one.

        Raises:
            ConfigError: If the address is in use or does not exist.
        """
        with ExitStack() as resources:
            listener = resources.enter_context(self._bind_socket())
            history = None
            if agent.outcomes is not None:
                store = resources.enter_context(OutcomeStore(agent.outcomes.path))
                history = OutcomeHistory(store, recorder)
            make_session = partial(BrowserSession, agent, self._panels, history)
            resources.enter_context(self._app_class(make_session, self._token).serve_in_thread(listener))
            url_host = f"[{self._host}]" if listener.family == socket.AF_INET6 else self._host
            url = f"http://{url_host}:{listener.getsockname()[1]}"
            logger.info(f"Open the console at {url}")
            yield url

    @contextmanager
    def attach_panel(self, panel: RobotPanel) -> Iterator[None]:
        """Show a robot inside this context."""
        self._panels[panel.name] = panel
        try:
            yield
        finally:
            del self._panels[panel.name]

    def _bind_socket(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, self._port), family=family)
        except OSError as error:
            raise ConfigError(
                f"The console cannot listen on {self._host}, port {self._port}: {error.strerror}. Choose another port."
            ) from error
