"""`gpl compare`: in closed loop with `--task`, or offline with `--dataset`."""

from gpl.utils.argument_checks import check_compared_runs
from gpl_cli import arguments, prechecks
from gpl_cli.arguments import DATASET_HELP, RUN_HELP, TASK_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    parser = arguments.add_subparser(subparsers, "compare", "compare runs on paired scenes, or offline on a dataset")
    parser.set_defaults(handler=run_command)
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"{RUN_HELP}; the first is the baseline")
    target_group = parser.add_mutually_exclusive_group(required=True)
    target_group.add_argument("--task", help=TASK_HELP)
    target_group.add_argument("--dataset", help=f"compare on episodes that no run was trained on: {DATASET_HELP}")
    parser.add_argument("--steer", action="append", metavar="REQUEST", help="a request for every run; repeatable")
    arguments.add_report_option(parser)
    arguments.add_episode_options(parser)
    arguments.add_judge_option(parser)
    arguments.add_convention_option(parser)
    arguments.add_load_options(parser)
    arguments.add_compile_option(parser)
    arguments.add_settings_options(parser)


def run_command(options: Options) -> CommandResult:
    """Call `compare` or `compare_offline`, and return a table for each metric."""
    check_compared_runs(options["runs"])
    prechecks.check_evaluation_options(options)
    options["settings"] = arguments.pop_settings(options)
    with freeze_imports():
        from gpl.report.markdown import format_markdown_table
        from lerobot_policy_gpl import compare, compare_offline

    if "dataset" in options:
        comparison = compare_offline(**options)
    else:
        arguments.set_default_episode_count(options)
        comparison = compare(**options)
    paragraphs = [comparison.format_method()]
    for metric in comparison.metrics:
        rows = comparison.format_rows(metric)
        paragraphs.append(format_markdown_table(rows[0], [row.values() for row in rows]))
    return CommandResult(comparison.to_json(), "\n\n".join(paragraphs))
