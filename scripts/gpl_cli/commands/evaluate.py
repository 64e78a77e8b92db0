"""`gpl eval`: in closed loop with `--task`, or offline with `--dataset`."""

from argparse import ArgumentParser

from gpl.errors import ConfigError
from gpl.utils.registry import import_function
from gpl_cli import arguments, prechecks
from gpl_cli.arguments import BASE_HELP, DATASET_HELP, RUN_HELP, TASK_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult, format_labeled_values

CLOSED_LOOP_OPTIONS = (
    "episodes",
    "seed",
    "batch_size",
    "shift",
    "judge",
    "convention",
    "outcomes",
    "record",
    "scorer",
    "beta",
    "replan",
    "execute",
    "steer",
    "cost",
    "like",
    "classes",
    "examples",
)


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command and its options."""
    summary = "evaluate a policy in closed loop on a task, or a run offline on a dataset"
    parser = arguments.add_subparser(subparsers, "eval", summary)
    parser.set_defaults(handler=run_command)
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}; or a base, for the stock policy: {BASE_HELP}")
    target_group = parser.add_mutually_exclusive_group(required=True)
    target_group.add_argument("--task", help=TASK_HELP)
    target_group.add_argument("--dataset", help=f"check plans and actions on held-out episodes: {DATASET_HELP}")
    arguments.add_report_option(parser)
    arguments.add_episode_options(parser)
    arguments.add_judge_option(parser)
    arguments.add_convention_option(parser)
    arguments.add_adaptation_options(parser)
    arguments.add_record_option(parser)
    arguments.add_load_options(parser)
    arguments.add_compile_option(parser)
    _add_request_options(parser)
    arguments.add_description_option(parser)
    arguments.add_settings_options(parser)


def _add_request_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("requests", "The plan must satisfy all of them.")
    group.add_argument(
        "--steer",
        action="append",
        metavar="REQUEST",
        help="modes, classes or positions, such as 'the left one', 'left or right', 'not left', 'pixel 320,240', "
        "'near 0.1,0 within 0.03' or 'away from 0,0 to 0.1,0.1'; repeatable",
    )
    group.add_argument("--cost", metavar="MODULE:FUNCTION", help="a differentiable cost of a plan, to minimize")
    group.add_argument("--like", type=int, metavar="N", help="imitate episode N of --examples")
    group.add_argument("--classes", metavar="FILE", help="a CSV file that labels --examples with classes for --steer")
    group.add_argument("--examples", metavar="DATASET", help=f"the episodes of --like and --classes: {DATASET_HELP}")


def run_command(options: Options) -> CommandResult:
    """Call `evaluate` or `evaluate_offline`, and return its metrics."""
    is_offline = "dataset" in options
    prechecks.check_count_options(options)
    if is_offline:
        _check_offline_options(options)
    else:
        prechecks.check_task_options(options)
    prechecks.check_report_option(options)
    prechecks.check_record_option(options)
    prechecks.check_function_options(options)
    prechecks.check_source_options(options)
    options["settings"] = arguments.pop_settings(options)
    if is_offline:
        return _evaluate_offline(options)
    return _evaluate_closed_loop(options)


def _check_offline_options(options: Options) -> None:
    invalid_names = [name for name in CLOSED_LOOP_OPTIONS if name in options]
    if invalid_names:
        flag = "--" + invalid_names[0].replace("_", "-")
        raise ConfigError(f"{flag} applies to --task. With --dataset, nothing is run in closed loop.")


def _evaluate_offline(options: Options) -> CommandResult:
    with freeze_imports():
        from lerobot_policy_gpl import evaluate_offline

    check = evaluate_offline(**options)
    return CommandResult(check.to_json(), check.format_text())


def _evaluate_closed_loop(options: Options) -> CommandResult:
    needs_examples = "like" in options or "classes" in options
    if needs_examples != ("examples" in options):
        raise ConfigError("--like and --classes go with --examples, the dataset that their episodes are in.")
    with freeze_imports():
        from lerobot_policy_gpl import evaluate

    arguments.set_default_episode_count(options)
    request_arguments = _pop_request_options(options)
    evaluation = evaluate(**options, **request_arguments)
    summary = format_labeled_values(evaluation.format_summary())
    return CommandResult(evaluation.to_json(), summary)


def _pop_request_options(options: Options) -> Options:
    """Remove the request options from `options`, and return them as the `steer` and `classes` arguments."""
    with freeze_imports():
        from lerobot_policy_gpl import Cost, Like, examples

    requests = options.pop("steer", [])
    if "cost" in options:
        cost_function = import_function(options.pop("cost"), "cost")
        requests.append(Cost(cost_function))

    classes = None
    if "examples" in options:
        episodes = examples(options.pop("examples"))
        if "like" in options:
            episode = episodes[options.pop("like")]
            requests.append(Like(episode))
        label_file = options.pop("classes", None)
        if label_file:
            classes = episodes.classes(label_file)
    return {"steer": requests, "classes": classes}
