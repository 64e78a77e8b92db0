"""The websocket server: authentication, connection and size limits, and shutdown."""

import asyncio
import gc
import hmac
import logging
import signal
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as serve_websocket
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from gpl.data.rollouts import check_rollout_output
from gpl.errors import ConfigError, Refusal, summarize_error
from gpl.inference.agent import Agent
from gpl.requests.parser import RequestLike
from gpl.utils.validation import check_minimum, match_choice
from lerobot_policy_gpl.access import LOOPBACK_HOST, check_address, get_token
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.serving.robots import ClientDisconnectedError, Fleet, ServedRobot
from lerobot_policy_gpl.serving.session import Session
from lerobot_policy_gpl.web.console import Console

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 32_000_000
MAX_QUEUED_FRAMES = 2  # for each connection
MAX_CONNECTIONS = 64
HEALTH_PATHS = ("/healthz", "/health")
METRICS_PATH = "/metrics"
PROTOCOLS = ("openpi", "vla-eval")

type SessionFactory = Callable[[ServedRobot], Session]


class Server:
    """Accepts connections, and passes each one's messages to a session.

    Args:
        fleet: What all connections share.
        make_session: Creates the session of a new connection.
        token: The secret that clients must send. An empty string disables authentication.
    """

    def __init__(self, fleet: Fleet, make_session: SessionFactory, token: str) -> None:
        self._fleet = fleet
        self._make_session = make_session
        self._token = token
        self._connection_count = 0

    @asynccontextmanager
    async def open_listener(self, host: str, port: int) -> AsyncIterator[str]:
        """Serve clients inside the context, and yield the URL. A `port` of 0 selects a free port."""
        batching_task = asyncio.create_task(self._fleet.batcher.process_requests())
        try:
            async with serve_websocket(
                self._handle_connection,
                host,
                port,
                process_request=self._authorize_request,
                # Only browsers send an origin. Without this, a web page could reach its visitor's loopback server.
                origins=[None],
                max_size=MAX_MESSAGE_BYTES,
                max_queue=MAX_QUEUED_FRAMES,
                compression=None,
            ) as listener:
                bound_port = listener.sockets[0].getsockname()[1]
                yield f"ws://{host}:{bound_port}"
        finally:
            batching_task.cancel()
            self._fleet.batcher.stop_worker()

    async def run_until_signal(self, host: str, port: int) -> None:
        """Serve clients until SIGINT or SIGTERM."""
        stop_event = asyncio.Event()
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, stop_event.set)
        async with self.open_listener(host, port) as url:
            logger.info(f"Serving on {url}")
            await stop_event.wait()

    def _authorize_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return an HTTP response, or None to continue with the websocket handshake."""
        if request.path in HEALTH_PATHS:
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._token and not hmac.compare_digest(_read_token(request), self._token.encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The token is missing or incorrect.\n")
        if request.path == METRICS_PATH:
            response = connection.respond(HTTPStatus.OK, self._fleet.metrics.format_exposition())
            del response.headers["Content-Type"]  # An assignment would add a second header.
            response.headers["Content-Type"] = CONTENT_TYPE_LATEST
            return response
        if self._connection_count >= MAX_CONNECTIONS:
            message = f"The limit of {MAX_CONNECTIONS} connections is reached.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, message)
        return None

    async def _handle_connection(self, connection: ServerConnection) -> None:
        client_host, client_port, *_ = connection.remote_address
        disconnection = asyncio.create_task(connection.wait_closed())
        self._connection_count += 1
        try:
            async with self._fleet.open_robot(f"{client_host}:{client_port}", disconnection) as robot:
                with suppress(ConnectionClosed, ClientDisconnectedError):
                    await _exchange_messages(connection, self._make_session(robot), robot)
        finally:
            self._connection_count -= 1


def serve(
    run: Agent | str | Path,
    *,
    host: str = LOOPBACK_HOST,
    port: int = 8000,
    protocol: str = "openpi",
    outcomes: str | Path | None = None,
    steer: RequestLike = None,
    default_prompt: str = "",
    batch_size: int = 16,
    record: str | Path | None = None,
    fps: float | None = None,
    console: bool = False,
    console_port: int = 8080,
    **load_options: Any,
) -> None:
    """Serve an agent over a websocket until SIGINT or SIGTERM.

    Args:
        run: An agent, or a run or base as `load` accepts it.
        host: The address to listen on. Any but loopback requires a token in the environment variable GPL_TOKEN.
        port: The port to listen on. 0 selects a free one.
        protocol: "openpi" or "vla-eval".
        outcomes: The path of an outcome file to adapt from and to record in.
        steer: The request of episodes whose clients send none.
        default_prompt: The instruction of requests that have none. By default, that is the run's only task.
        batch_size: The maximum number of requests in one backbone pass.
        record: The directory of a LeRobot dataset to append each episode to.
        fps: With `record`, the clients' number of env steps in a second. The default is that of the run's demos.
        console: Whether to serve the web console, on the same host and with the same token.
        console_port: The console's port. 0 selects a free one.
        **load_options: Keyword arguments of `load`.

    Raises:
        ConfigError: If an argument is invalid, the token is too short or an optional package is not installed.
    """
    check_minimum(1, batch_size=batch_size)
    protocol = match_choice(protocol, PROTOCOLS, "protocol")
    token = get_token()
    check_address(host, port, token)
    session_class = _import_session_class(protocol)
    web_console = Console(host, console_port) if console else None
    if record is not None:
        check_rollout_output(Path(record).expanduser())
    elif fps is not None:
        raise ConfigError("--fps is the frame rate of a recording. Add --record DATASET.")

    agent = resolve_agent(run, steer, **load_options)
    if not agent.backbone.runner.is_eager:
        logger.info(f"Compiling and capturing the passes for batches of up to {batch_size}...")
        agent.warm_up(batch_size)
    # Python defers full collections in proportion to the number of tracked objects, and the libraries hold a million.
    # With those frozen, closed connections are collected promptly and in short pauses.
    gc.freeze()
    gc.collect()
    with ExitStack() as resources:
        if outcomes is not None:
            resources.enter_context(agent.adapting(outcomes))
        recorder = None
        if record is not None:
            from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder  # a slow import

            recorder = DeploymentRecorder(resources.enter_context(EpisodeRecorder(record, agent, fps)))
        if web_console is not None:
            resources.enter_context(web_console.open_listener(agent, recorder))
        make_session = partial(session_class, default_prompt=default_prompt)
        server = Server(Fleet(agent, batch_size, web_console, recorder), make_session, token)
        asyncio.run(server.run_until_signal(host, port))


def _import_session_class(protocol: str) -> Callable[..., Session]:
    """Import only the requested protocol, since each has optional dependencies."""
    try:
        if protocol == "openpi":
            from lerobot_policy_gpl.serving.openpi import OpenPiSession

            return OpenPiSession
        from lerobot_policy_gpl.serving.vla_eval import VlaEvalSession

        return VlaEvalSession
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The protocol {protocol} requires {error.name}. In GPL's source directory, run: pip install '.[serve]'"
        ) from error


def _read_token(request: Request) -> bytes:
    """Return the token in the Authorization header, or no bytes if it is missing or malformed.

    openpi's client sends `Api-Key TOKEN`. A URL of the form ws://gpl:TOKEN@host sends it as a Basic password.
    """
    headers = request.headers.get_all("Authorization")
    if not headers:
        return b""
    scheme, _, credentials = headers[0].partition(" ")
    try:
        if scheme.lower() != "basic":
            return credentials.encode()
        _, _, password = b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return password


async def _exchange_messages(connection: ServerConnection, session: Session, robot: ServedRobot) -> None:
    metadata_message = session.build_metadata_message()
    if metadata_message:
        await connection.send(metadata_message)
    async for data in connection:
        async with robot.lock:
            reply = await _compute_reply(session, robot, data)
        if reply:
            await connection.send(reply)


async def _compute_reply(session: Session, robot: ServedRobot, data: bytes | str) -> bytes | str | None:
    try:
        return await session.handle_message(data)
    except ClientDisconnectedError:
        raise
    except Refusal as error:
        robot.count_refusal(error)
        return session.build_error_message(str(error))
    except Exception as error:  # One client's error must not end the other clients' episodes.
        logger.exception("A request failed.")
        robot.count_refusal(error)
        return session.build_error_message(f"The server failed to handle the request: {summarize_error(error)}")
