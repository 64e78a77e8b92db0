"""`gpl demo`."""

import shlex
import shutil
import sys
from pathlib import Path

from gpl_cli import arguments
from gpl_cli.arguments import Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult, format_labeled_values


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "record, fit, steer and adapt on a small backbone, and write a report"
    parser = arguments.add_subparser(subparsers, "demo", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("--out", default="outputs/demo", metavar="DIR", help="the output directory")
    arguments.add_overwrite_option(parser)


def run_command(options: Options) -> CommandResult:
    """Call `demo`, and return its metrics."""
    with freeze_imports():
        from lerobot_policy_gpl import demo

    result = demo(**options)
    metrics = format_labeled_values(result["figures"])
    console_command = shlex.join([_get_program_name(), "console", result["run"], "--task", result["task"]])
    next_steps = f"Open {result['report']} in a browser. To see the plans and steer them, run:\n{console_command}"
    return CommandResult(result | {"console": console_command}, f"\n{metrics}\n\n{next_steps}")


def _get_program_name() -> str:
    """Return `gpl`, or its path if its environment is not activated, as under `make demo`."""
    path = Path(sys.executable).with_name("gpl")
    is_on_search_path = shutil.which("gpl") == str(path)
    return "gpl" if is_on_search_path or not path.exists() else str(path)
