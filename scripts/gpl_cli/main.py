"""The entry point of the `gpl` command."""

import argparse
import atexit
import gc
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any, NoReturn

from gpl.errors import ConfigError, Refusal
from gpl_cli.arguments import add_json_option
from gpl_cli.commands import (
    compare,
    console,
    demo,
    doctor,
    evaluate,
    fit,
    inspect,
    meta,
    outcomes,
    push,
    record,
    serve,
    sims,
    suite,
    tasks,
)
from gpl_cli.result import EXIT_INTERRUPTED, EXIT_REFUSED

# In the order of `gpl --help`.
COMMAND_MODULES = (
    demo,
    tasks,
    record,
    inspect,
    fit,
    evaluate,
    compare,
    console,
    serve,
    suite,
    doctor,
    sims,
    meta,
    outcomes,
    push,
)
STDERR_DESCRIPTOR = 2


class _StoreOnceAction(argparse.Action):
    """Refuses a second name or path for one option, which would silently drop the first. A number may be overridden."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        previous = getattr(namespace, self.dest, self.default)
        if isinstance(values, str) and previous not in (self.default, values):
            raise argparse.ArgumentError(self, f"takes one value, but got both {previous!r} and {values!r}")
        setattr(namespace, self.dest, values)


class _RaisingArgumentParser(argparse.ArgumentParser):
    """Raises `ConfigError` on invalid arguments, in place of printing the usage and exiting."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _StoreOnceAction)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. It stores the selected command's `run_command` as `handler`."""
    parser = _RaisingArgumentParser(
        prog="gpl",
        description="Plan sampling, steering and adaptation for a frozen π0, π0.5 or SmolVLA robot policy.",
    )
    parser.add_argument("--version", action="version", version=version("lerobot_policy_gpl"))
    add_json_option(parser)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in COMMAND_MODULES:
        module.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and print its result.

    Args:
        argv: The arguments after the program's name. The default is the process's.

    Returns:
        The exit code.
    """
    # Collecting the objects that `freeze_imports` froze would add seconds to the exit, but Triton reports them as leaks
    # if they stay frozen. As the process's entry point, discard that report, which comes after every exit handler.
    atexit.register(_discard_stderr if argv is None else gc.unfreeze)
    try:
        options = vars(make_parser().parse_args(argv))
        run_command = options.pop("handler")
        is_json_requested = options.pop("json")
        with redirect_stdout(sys.stderr):  # Standard output is reserved for the result, but libraries may print.
            result = run_command(options)
    except (Refusal, OSError) as error:
        print(f"gpl: {error}", file=sys.stderr)
        return EXIT_REFUSED
    except KeyboardInterrupt:
        print("gpl: interrupted.", file=sys.stderr)
        return EXIT_INTERRUPTED
    if os.environ.get("RANK", "0") == "0":  # `accelerate launch` runs the command once in each process.
        print(json.dumps(result.value) if is_json_requested else result.text)
    return result.exit_code


def _discard_stderr() -> None:
    """Redirect standard error to the null device for the rest of the process."""
    sys.stderr.flush()
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, STDERR_DESCRIPTOR)
