"""The operator's keyboard input: single keys that request a mode, or start or score an episode."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event

from lerobot.utils.keyboard_input import TerminalKeyListener

from gpl.errors import ConfigError, UsageError
from lerobot_policy_gpl.episode_log import VOID
from lerobot_policy_gpl.web.commands import Command, OutcomeCommand, StartCommand, SteerCommand
from lerobot_policy_gpl.web.panel import Phase, RobotPanel

COMMANDS_BY_KEY: dict[str, Command] = {
    "enter": StartCommand(),
    "s": OutcomeCommand(outcome=True),
    "f": OutcomeCommand(outcome=False),
    "v": OutcomeCommand(outcome=VOID),
}
OUTCOME_KEYS_HELP = "s: success, f: failure, v: void, q: quit"
QUIT_KEY = "q"
MODE_KEYS = "123456789"


class KeyboardOperator:
    """Submits the operator's keys to a panel, as commands. A key that the robot does not accept is discarded.

    Args:
        panel: The robot's panel.
        shutdown_event: The event that ends the run. `QUIT_KEY` sets it.
    """

    def __init__(self, panel: RobotPanel, shutdown_event: Event) -> None:
        self._panel = panel
        self._shutdown_event = shutdown_event
        self._modes_by_key: dict[str, str] = {}

    @contextmanager
    def open_listener(self) -> Iterator[None]:
        """Read keys on a background thread inside this context, and restore the terminal on exit.

        Raises:
            ConfigError: If standard input is not a terminal.
        """
        if not sys.stdin.isatty():
            raise ConfigError(
                "Cannot read keys: standard input is not a terminal. "
                "Add --strategy.console=true, or --strategy.attended=false to run unattended."
            )
        listener = TerminalKeyListener(self._handle_key)
        listener.start()
        try:
            yield
        finally:
            listener.stop()

    def bind_modes(self, modes: Sequence[str]) -> str:
        """Make a digit request each of `modes`, and return the help of the keys that start an episode."""
        self._modes_by_key = dict(zip(MODE_KEYS, modes, strict=False))
        menu = ", ".join(f"{key}: {mode}" for key, mode in self._modes_by_key.items())
        return f"Enter: start, {menu}, {QUIT_KEY}: quit"

    def _handle_key(self, key: str) -> None:
        key = key.lower()
        if key == QUIT_KEY:
            self._shutdown_event.set()
            return
        snapshot = self._panel.snapshot
        if snapshot is None:
            return
        command = COMMANDS_BY_KEY.get(key)
        if key in self._modes_by_key and snapshot.phase is not Phase.RUNNING:
            command = SteerCommand(mode=self._modes_by_key[key])
        if command is not None:
            with suppress(UsageError):
                self._panel.submit_command(command, snapshot.episode_id)
