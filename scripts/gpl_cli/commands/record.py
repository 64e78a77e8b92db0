"""`gpl record`."""

from pathlib import Path

from gpl.utils.argument_checks import check_dataset_output, check_fractions
from gpl_cli import arguments, prechecks
from gpl_cli.arguments import TASK_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    parser = arguments.add_subparser(subparsers, "record", "record a task's scripted expert as a LeRobot dataset")
    parser.set_defaults(handler=run_command)
    parser.add_argument("task", nargs="+", metavar="TASK", help=f"{TASK_HELP}; several tasks share one dataset")
    parser.add_argument("--out", required=True, metavar="DATASET", help="the output directory")
    parser.add_argument("--episodes", type=int, default=300, metavar="N", help="the number of episodes for each task")
    parser.add_argument(
        "--seed",
        type=int,
        default=1_000_000,
        metavar="S",
        help="the first scene's seed; keep it above the seeds used for evaluation",
    )
    arguments.add_shift_option(parser)
    parser.add_argument(
        "--shifted",
        type=float,
        default=0.25,
        metavar="FRACTION",
        help="the fraction of episodes that --shift applies to",
    )
    parser.add_argument(
        "--false-starts",
        type=float,
        default=0,
        metavar="FRACTION",
        help="the fraction of episodes that start in another mode",
    )
    parser.add_argument(
        "--modes",
        default="turns",
        metavar="SCHEDULE",
        help="how modes are assigned: turns (round-robin), pairs (every mode on each scene) "
        "or habit (determined by the scene)",
    )
    arguments.add_overwrite_option(parser)


def run_command(options: Options) -> CommandResult:
    """Call `record`, and return the dataset's path and size."""
    _check_options(options)
    with freeze_imports():
        from lerobot_policy_gpl import record

    dataset_path = record(**options)
    episode_count = options["episodes"] * len(options["task"])
    return CommandResult(
        value={"dataset": str(dataset_path), "episodes": episode_count},
        text=f"Recorded {episode_count} episodes in {options['out']}.",
    )


def _check_options(options: Options) -> None:
    from gpl.data.collection import check_mode_schedule

    prechecks.check_count_options(options)
    check_mode_schedule(options["modes"])
    check_fractions(shifted=options["shifted"], false_starts=options["false_starts"])
    prechecks.check_task_options(options)
    output_directory = Path(options["out"]).expanduser().resolve()
    check_dataset_output(output_directory, options.get("overwrite", False))
