"""`gpl doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from gpl.utils.validation import match_choice
from gpl_cli import arguments
from gpl_cli.arguments import SIMULATOR_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import EXIT_CHECK_FAILED, EXIT_SUCCESS, CommandResult

if TYPE_CHECKING:
    from lerobot_policy_gpl.api.doctor import CheckResult

# Column widths, in characters.
STATUS_WIDTH = 7
COMPONENT_WIDTH = 10


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "check the device, package versions, assets and rendering, and print a fix for each failure"
    parser = arguments.add_subparser(subparsers, "doctor", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("simulators", nargs="*", metavar="SIMULATOR", help=f"{SIMULATOR_HELP} (default: all)")


def run_command(options: Options) -> CommandResult:
    """Call `doctor`, and return its checks. The exit code is nonzero if a required check failed."""
    from gpl_tasks.catalog import SIMULATORS

    simulators = options.get("simulators", ())
    for name in simulators:
        match_choice(name, SIMULATORS, "simulator")
    with freeze_imports():
        from lerobot_policy_gpl import doctor

    checks = doctor(simulators)
    is_healthy = all(check.ok or check.optional for check in checks)
    return CommandResult(
        value=[asdict(check) for check in checks],
        text="\n".join(map(_format_check, checks)),
        exit_code=EXIT_SUCCESS if is_healthy else EXIT_CHECK_FAILED,
    )


def _format_check(check: "CheckResult") -> str:
    if check.ok:
        status = "ok"
    elif check.optional:
        status = "absent"
    else:
        status = "FAILED"
    line = f"{status:{STATUS_WIDTH}}{check.part:{COMPONENT_WIDTH}}{check.what}"
    if not check.mend:
        return line
    indent = " " * (STATUS_WIDTH + COMPONENT_WIDTH)
    return f"{line}\n{indent}{check.mend}."
