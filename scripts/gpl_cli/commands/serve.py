"""`gpl serve`."""

from argparse import ArgumentParser

from gpl_cli import arguments, prechecks
from gpl_cli.arguments import RUN_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "serve a policy to openpi clients or the vla-eval harness over a WebSocket"
    parser = arguments.add_subparser(subparsers, "serve", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}; or a base, for the stock policy")
    add_host_option(parser)
    parser.add_argument("--port", type=int, default=8000, metavar="P", help="the TCP port")
    parser.add_argument("--protocol", default="openpi", metavar="NAME", help="openpi or vla-eval")
    parser.add_argument(
        "--steer",
        action="append",
        metavar="REQUEST",
        help="the steering request for clients that send none; repeatable",
    )
    parser.add_argument(
        "--default-prompt",
        metavar="TEXT",
        help="the instruction for clients that send none (default: the run's only task)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=16,
        metavar="B",
        help="the maximum number of observations in one backbone pass",
    )
    arguments.add_record_option(parser)
    parser.add_argument("--fps", type=float, help="the clients' frame rate, for --record (default: that of the demos)")
    parser.add_argument("--console", action="store_true", help="also serve the web console, on the same host")
    parser.add_argument("--console-port", type=int, default=8080, metavar="P", help="the console's TCP port")
    arguments.add_adaptation_options(parser)
    arguments.add_load_options(parser)
    arguments.add_description_option(parser)
    arguments.add_compile_option(parser)
    arguments.add_settings_options(parser)


def add_host_option(parser: ArgumentParser) -> None:
    """Add `--host`."""
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="H",
        help="the address to bind; any but loopback requires a token in GPL_TOKEN",
    )


def run_command(options: Options) -> CommandResult:
    """Call `serve`, which returns on SIGINT or SIGTERM."""
    prechecks.check_record_option(options)
    prechecks.check_source_options(options)
    settings = arguments.pop_settings(options)
    with freeze_imports():
        from lerobot_policy_gpl import serve

    serve(**options, settings=settings)
    return CommandResult({"stopped": True}, "Stopped.")
