"""`gpl meta train`, `gpl meta eval` and `gpl meta calibrate`."""

from pathlib import Path

from gpl.utils.argument_checks import check_counts, check_meta_policy_output
from gpl.utils.validation import check_minimum
from gpl_cli import arguments, prechecks
from gpl_cli.arguments import RUN_HELP, TASK_HELP, Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult, format_labeled_values


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command, its actions and their options."""
    summary = "train or evaluate a meta-policy, which decides when to resample the plan, or calibrate the failure alarm"
    parser = arguments.add_subparser(subparsers, "meta", summary)
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _add_train_parser(actions)
    _add_eval_parser(actions)
    _add_calibrate_parser(actions)


def _add_train_parser(actions: Subparsers) -> None:
    parser = arguments.add_subparser(actions, "train", "train a meta-policy with PPO on a run and its tasks")
    parser.set_defaults(handler=_train_meta_policy)
    parser.add_argument("run", nargs="+", metavar="RUN", help=f"{RUN_HELP}; several runs take one --task each")
    parser.add_argument("--task", required=True, action="append", help=f"{TASK_HELP}; repeatable")
    parser.add_argument("--out", required=True, metavar="FILE", help="the .safetensors file to write")
    parser.add_argument(
        "--decisions",
        type=int,
        default=50_000,
        metavar="N",
        help="the number of decisions to train on; each takes one backbone pass",
    )
    parser.add_argument(
        "--price",
        type=float,
        default=100.0,
        metavar="P",
        help="the reward for a success, in units of the cost of one backbone pass",
    )
    parser.add_argument("--without", action="append", metavar="INPUT", help="mask an input for an ablation; repeatable")
    parser.add_argument("--envs", type=int, default=64, metavar="B", help="the number of concurrent envs")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the random seed")
    arguments.add_shift_option(parser)
    arguments.add_overwrite_option(parser)
    arguments.add_load_options(parser)


def _train_meta_policy(options: Options) -> CommandResult:
    check_minimum(1, decisions=options["decisions"], price=options["price"])
    check_counts(seed=options["seed"], batch_size=options["envs"])
    output_path = Path(options["out"]).expanduser()
    check_meta_policy_output(output_path, options.get("overwrite", False))
    prechecks.check_task_options(options)
    for run in options["run"]:
        prechecks.check_source_options(options | {"run": run})
    with freeze_imports():
        from lerobot_policy_gpl import train_meta

    path = train_meta(**options)
    return CommandResult({"meta": str(path)}, f"The meta-policy is in {path}. Use it with --replan meta:{path}")


def _add_eval_parser(actions: Subparsers) -> None:
    summary = "compare a meta-policy with fixed schedules of --replan and --execute"
    parser = arguments.add_subparser(actions, "eval", summary)
    parser.set_defaults(handler=_evaluate_meta_policy)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--task", required=True, help=TASK_HELP)
    parser.add_argument("--meta", metavar="FILE", help="the meta-policy's file (default: the bundled meta-policy)")
    arguments.add_report_option(parser)
    arguments.add_episode_options(parser)
    arguments.add_load_options(parser)


def _evaluate_meta_policy(options: Options) -> CommandResult:
    arguments.set_default_episode_count(options)
    prechecks.check_count_options(options)
    prechecks.check_task_options(options)
    prechecks.check_report_option(options)
    prechecks.check_source_options(options)
    with freeze_imports():
        from lerobot_policy_gpl import evaluate_meta

    comparison = evaluate_meta(**options)
    summary = format_labeled_values(comparison.format_summary())
    return CommandResult(comparison.to_json(), summary)


def _add_calibrate_parser(actions: Subparsers) -> None:
    summary = "calibrate a run's failure alarm on successful episodes, and store it in the run"
    parser = arguments.add_subparser(actions, "calibrate", summary)
    parser.set_defaults(handler=_calibrate_alarm)
    parser.add_argument("run", metavar="RUN", help="the run's directory")
    sources = parser.add_mutually_exclusive_group(required=True)
    sources.add_argument("--task", help=TASK_HELP)
    sources.add_argument("--dataset", metavar="D", help="the run's rollouts, as --record wrote them")
    parser.add_argument(
        "--false-alarm-rate",
        type=float,
        default=0.05,
        metavar="R",
        help="the maximum fraction of successful episodes that may raise the alarm",
    )
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="the number of episodes in --task")
    parser.add_argument("--seed", type=int, default=3_000_000, metavar="S", help="the first episode's seed")
    arguments.add_shift_option(parser)
    arguments.add_load_options(parser)
    arguments.add_settings_options(parser)


def _calibrate_alarm(options: Options) -> CommandResult:
    prechecks.check_count_options(options)
    if "task" in options:
        prechecks.check_task_options(options)
    prechecks.check_source_options(options)
    settings = arguments.pop_settings(options)
    with freeze_imports():
        from lerobot_policy_gpl import calibrate_alarm

    alarm = calibrate_alarm(**options, settings=settings)
    summary = (
        f"The alarm's threshold is {alarm.threshold:.1f}, from {alarm.episode_count} successful episodes, for a false "
        f"alarm rate of at most {alarm.false_alarm_rate:.1%}. It applies whenever {options['run']} is loaded."
    )
    return CommandResult(alarm.model_dump(), summary)
