"""`gpl console`."""

from gpl_cli import arguments, prechecks
from gpl_cli.arguments import DATASET_HELP, RUN_HELP, TASK_HELP, Options, Subparsers
from gpl_cli.commands.serve import add_host_option
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "see a run's plans on the camera images in a browser, steer them and score the episodes"
    parser = arguments.add_subparser(subparsers, "console", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument("--task", help=f"drive a simulator: {TASK_HELP}")
    source_group.add_argument("--dataset", help=f"step through recordings: {DATASET_HELP}")
    arguments.add_shift_option(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the first seed; episode i has seed S + i")
    parser.add_argument(
        "--steer",
        action="append",
        metavar="REQUEST",
        help="the steering request of episodes for which the operator gives none; repeatable",
    )
    arguments.add_description_option(parser)
    add_host_option(parser)
    parser.add_argument("--port", type=int, default=8080, metavar="P", help="the TCP port")
    arguments.add_adaptation_options(parser)
    arguments.add_load_options(parser)
    arguments.add_compile_option(parser)
    arguments.add_settings_options(parser)


def run_command(options: Options) -> CommandResult:
    """Call `console`, which returns on SIGINT or SIGTERM."""
    prechecks.check_count_options(options)
    if "task" in options:
        prechecks.check_task_options(options)
    prechecks.check_source_options(options, run_kind="run")
    settings = arguments.pop_settings(options)
    with freeze_imports():
        from lerobot_policy_gpl import console

    console(**options, settings=settings)
    return CommandResult({"stopped": True}, "Stopped.")
