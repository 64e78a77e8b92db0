"""The console's HTTP server: the static page, and access control for its websocket. It needs the extra `console`."""

import asyncio
import hmac
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket, WebSocketDisconnect

from lerobot_policy_gpl.access import is_loopback
from lerobot_policy_gpl.web.browser_session import BrowserSession

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_BROWSERS = 8
MAX_MESSAGE_BYTES = 16_000
MIN_MESSAGE_INTERVAL_SECONDS = 0.01  # for each browser
TOKEN_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 2

# The page reads these websocket close codes.
INVALID_TOKEN_CODE = 4401
TOO_MANY_BROWSERS_CODE = 4503

# The page can load nothing from another host, and no other page can embed it to capture the operator's clicks.
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; form-action 'none'; frame-ancestors 'none'"
RESPONSE_HEADERS = [
    ("Content-Security-Policy", CONTENT_SECURITY_POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


class ConsoleApp:
    """Serves the page, which contains no data, and a websocket whose first message is the token.

    Args:
        make_session: Creates the session of an authenticated browser.
        token: The secret that browsers must send. An empty string disables authentication.
    """

    def __init__(self, make_session: Callable[[], BrowserSession], token: str) -> None:
        self._make_session = make_session
        self._token = token
        self._browser_count = 0

    @contextmanager
    def serve_in_thread(self, listener: socket.socket) -> Iterator[None]:
        """Inside this context, serve the connections of a listening socket on another thread."""
        routes = [
            WebSocketRoute("/socket", self._handle_websocket),
            Mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True)),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            headers=RESPONSE_HEADERS,
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=([listener],), name="gpl-console", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()

    async def _handle_websocket(self, websocket: WebSocket) -> None:
        if not self._is_own_page(websocket):
            await websocket.close()  # Before `accept`, this responds with 403.
            return
        await websocket.accept()
        with suppress(WebSocketDisconnect, TimeoutError):
            token = await asyncio.wait_for(_receive_bytes(websocket), TOKEN_TIMEOUT_SECONDS)
            if self._token and not hmac.compare_digest(token, self._token.encode()):
                await websocket.close(INVALID_TOKEN_CODE)
            elif self._browser_count >= MAX_BROWSERS:
                await websocket.close(TOO_MANY_BROWSERS_CODE, f"The limit of {MAX_BROWSERS} browsers is reached.")
            else:
                await self._serve_browser(websocket)

    def _is_own_page(self, websocket: WebSocket) -> bool:
        """Return whether the websocket was opened by the console's page. A page cannot set either header."""
        try:
            origin = urlsplit(websocket.headers.get("origin", ""))
        except ValueError:
            return False
        if origin.netloc != websocket.headers.get("host"):
            return False
        # Another site can make its own name resolve to loopback. Its page then has the same origin, but no token.
        return bool(self._token) or is_loopback(origin.hostname or "")

    async def _serve_browser(self, websocket: WebSocket) -> None:
        session = self._make_session()
        self._browser_count += 1
        try:
            await websocket.send_json(session.describe_run())
            while True:
                reply = await session.handle_message(await _receive_bytes(websocket))
                await websocket.send_json(reply)
                await asyncio.sleep(MIN_MESSAGE_INTERVAL_SECONDS)
        finally:
            self._browser_count -= 1


async def _receive_bytes(websocket: WebSocket) -> bytes:
    """Return the next text or binary message, or raise `WebSocketDisconnect`."""
    event = await websocket.receive()
    if event["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return event.get("bytes") or (event.get("text") or "").encode()
