"""The rule that the policy server and the console share: any address but loopback requires a token."""

import os
from ipaddress import ip_address

from gpl.errors import ConfigError

LOOPBACK_HOST = "127.0.0.1"
MAX_PORT = 65535
MIN_TOKEN_LENGTH = 16


def get_token() -> str:
    """Return the secret in the environment variable GPL_TOKEN. An empty string disables authentication."""
    return os.environ.get("GPL_TOKEN", "").strip()


def check_address(host: str, port: int, token: str) -> None:
    """Raise `ConfigError` if `port` is out of range, or `host` is not loopback and `token` is too short."""
    if not 0 <= port <= MAX_PORT:
        raise ConfigError(f"port must be from 0 to {MAX_PORT}, not {port}.")
    if not is_loopback(host) and len(token) < MIN_TOKEN_LENGTH:
        raise ConfigError(
            f"host {host!r} is reachable from other machines. "
            f"Set GPL_TOKEN to a secret of at least {MIN_TOKEN_LENGTH} characters."
        )


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. No name is resolved."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
