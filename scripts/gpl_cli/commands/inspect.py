"""`gpl inspect`."""

from pathlib import Path

from gpl_cli import arguments, prechecks
from gpl_cli.arguments import BASE_HELP, DATASET_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult

DEFAULT_REPORT_PATTERN = "outputs/inspect-{name}.html"


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "show a dataset's grasps and modes, and estimate whether a plan will help"
    parser = arguments.add_subparser(subparsers, "inspect", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("dataset", metavar="DATASET", help=DATASET_HELP)
    parser.add_argument("--base", help=f"probe this base's features in place of pixels: {BASE_HELP}")
    default_report = DEFAULT_REPORT_PATTERN.format(name="NAME")
    parser.add_argument("--report", metavar="FILE", help=f"the HTML report to write (default: {default_report})")
    arguments.add_labeling_options(parser)
    arguments.add_model_options(parser)


def run_command(options: Options) -> CommandResult:
    """Call `inspect`, always with a report, and return its summary."""
    prechecks.check_report_option(options)
    prechecks.check_source_options(options)
    with freeze_imports():
        from lerobot_policy_gpl import inspect

    dataset_name = Path(options["dataset"]).resolve().name
    options.setdefault("report", DEFAULT_REPORT_PATTERN.format(name=dataset_name))
    inspection = inspect(**options)
    summary = "\n".join(inspection.format_summary())
    return CommandResult(
        value=inspection.to_json(),
        text=f"{summary}\n\nOpen {options['report']} for example frames and the gripper events.",
    )
