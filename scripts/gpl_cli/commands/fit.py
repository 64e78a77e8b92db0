"""`gpl fit`."""

import json
from pathlib import Path

from gpl.utils.argument_checks import check_fit_arguments
from gpl.utils.files import check_writable
from gpl_cli import arguments, prechecks
from gpl_cli.arguments import BASE_HELP, DATASET_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "fit a plan head and fine-tune the action expert, with the VLM frozen"
    parser = arguments.add_subparser(subparsers, "fit", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("--base", help=f"a policy or a Transformers image encoder: {BASE_HELP}")
    parser.add_argument("--dataset", action="append", help=f"demos or recorded rollouts: {DATASET_HELP}; repeatable")
    parser.add_argument("--init", metavar="RUN", help="continue from this run, with its base, datasets and mode names")
    parser.add_argument("--out", required=True, metavar="RUN", help="the output directory")
    parser.add_argument("--steps", type=int, metavar="N", help="the number of training steps for the action expert")
    parser.add_argument("--seed", type=int, metavar="S", help="the random seed (default: set by the config)")
    parser.add_argument("--trackio", metavar="PROJECT", help="log the losses to this local Trackio project")
    parser.add_argument(
        "--resume", action="store_true", help="resume the fit in --out, or continue it with more --steps"
    )
    arguments.add_overwrite_option(parser)
    arguments.add_labeling_options(parser)
    arguments.add_model_options(parser)
    arguments.add_compile_option(parser)


def run_command(options: Options) -> CommandResult:
    """Call `fit`, and return the run's description together with the result of its offline check."""
    output_directory = Path(options["out"]).expanduser()
    check_fit_arguments(**prechecks.select_options(options, "base", "dataset", "out", "init"))
    check_writable(output_directory, is_directory=True)
    prechecks.check_source_options(options)
    with freeze_imports():
        from gpl.runs.manifest import CHECK_RESULT_FILE
        from lerobot_policy_gpl import fit

    agent = fit(**options)
    value = {
        "run": options["out"],
        "id": agent.fitted.id,
        "modes": agent.modes,
        "cameras": agent.interface.cameras,
        "metrics": agent.fitted.manifest.metrics,
    }
    check_path = output_directory / CHECK_RESULT_FILE
    if check_path.exists():
        value |= json.loads(check_path.read_bytes())
    mode_list = ", ".join(agent.modes)
    return CommandResult(value, f"The run is in {options['out']}. Its modes: {mode_list}.")
