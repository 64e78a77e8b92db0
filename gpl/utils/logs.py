"""The default logging configuration: GPL's messages go to standard error, from the level INFO up."""

import logging
import sys

LOGGER_NAMES = ("gpl", "gpl_cli", "gpl_tasks", "lerobot_policy_gpl")


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, so that it follows a redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def install_default_handler() -> None:
    """Give GPL's loggers their handler. They do not propagate, or LeRobot's root handler would repeat each message."""
    handler = _StandardErrorHandler()
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.propagate = False
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)


def set_log_level(level: int | str) -> None:
    """Set the level of all of GPL's loggers. Above INFO, progress bars are hidden too.

    Args:
        level: A level of the `logging` module, or its name.
    """
    for name in LOGGER_NAMES:
        logging.getLogger(name).setLevel(level)
