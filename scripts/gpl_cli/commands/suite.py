"""`gpl suite`."""

from gpl_cli import arguments, prechecks
from gpl_cli.arguments import RUN_HELP, TASK_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "compare a run with its stock base on several tasks and requests; repeat the command to resume"
    parser = arguments.add_subparser(subparsers, "suite", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--task", required=True, action="append", help=f"{TASK_HELP}, or a suite; repeatable")
    parser.add_argument(
        "--request",
        dest="requests",
        action="append",
        metavar="REQUEST",
        help="a request to evaluate separately, in the syntax of `gpl eval --steer`; repeatable",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory, for episodes and the report")
    arguments.add_episode_options(parser)
    arguments.add_judge_option(parser)
    arguments.add_convention_option(parser)
    arguments.add_load_options(parser)
    arguments.add_settings_options(parser)


def run_command(options: Options) -> CommandResult:
    """Call `evaluate_suite`, and return its rows, with a Markdown table as the text."""
    arguments.set_default_episode_count(options)
    prechecks.check_count_options(options)
    prechecks.check_source_options(options, run_kind="run")
    prechecks.check_task_options(options, allow_suites=True)
    prechecks.check_function_options(options)
    settings = arguments.pop_settings(options)
    with freeze_imports():
        from gpl.report.suite import SUITE_REPORT_FILE, format_suite_table
        from lerobot_policy_gpl import evaluate_suite

    rows = evaluate_suite(**options, settings=settings)
    table = format_suite_table(rows)
    return CommandResult(
        value=[row.to_json() for row in rows],
        text=f"{table}\n\nOpen {options['out']}/{SUITE_REPORT_FILE} for videos of the rollouts.",
    )
