"""The options that several commands share."""

import argparse
from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from gpl.settings import Settings

type Options = dict[str, Any]
"""A command's parsed options, by the name of its Python function's parameter."""

type Subparsers = argparse._SubParsersAction[Any]

DEFAULT_EPISODE_COUNT = 50

BASE_HELP = "pi0-nano, pi05-nano, a directory or a Hub id"
DATASET_HELP = "a LeRobot dataset's directory or Hub id"
RUN_HELP = "a run's directory or Hub id"
TASK_HELP = "a name from `gpl tasks`, such as two-cubes or two-cubes@variant5, or a Gymnasium module:id"
SIMULATOR_HELP = "libero, simpler or robocasa"


class _UpdateMappingAction(argparse.Action):
    """Collects repeated KEY=VALUE options in a dict."""

    def __call__(
        self, parser: ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        key, separator, value = values.partition("=")
        if not separator:
            raise argparse.ArgumentError(self, f"{values!r} should be two names joined by =")
        mapping = getattr(namespace, self.dest, {})
        mapping[key.strip()] = value.strip()
        setattr(namespace, self.dest, mapping)


def add_subparser(subparsers: Subparsers, name: str, summary: str) -> ArgumentParser:
    """Add and return the parser of a command, or of one of its actions.

    An option that is not given and declares no `default` is absent from the parsed options, so the Python function's
    default applies. A declared `default` is shown in the help.

    Args:
        subparsers: The parent's subparsers.
        name: The name of the command or the action.
        summary: One line of help.
    """
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=summary,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_json_option(parser)
    return parser


def add_json_option(parser: ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print one JSON value on standard output")


def add_overwrite_option(parser: ArgumentParser) -> None:
    """Add `--overwrite`, for a command that has `--out`."""
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier command's output in --out")


def add_record_option(parser: ArgumentParser) -> None:
    """Add `--record`."""
    parser.add_argument(
        "--record",
        metavar="DATASET",
        help="append each episode, with its plan, mode and outcome, to a LeRobot dataset in this directory",
    )


def add_report_option(parser: ArgumentParser) -> None:
    """Add `--report`."""
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")


def add_shift_option(parser: ArgumentParser) -> None:
    """Add `--shift`."""
    parser.add_argument("--shift", metavar="NAME", help="a distribution shift of the task, from `gpl tasks`")


def add_convention_option(parser: ArgumentParser) -> None:
    """Add `--convention`."""
    parser.add_argument(
        "--convention",
        metavar="NAME",
        help="the policy's convention in a simulator, or none; by default its metadata identifies it",
    )


def add_judge_option(parser: ArgumentParser) -> None:
    """Add `--judge`."""
    parser.add_argument(
        "--judge",
        metavar="MODULE:FUNCTION",
        help="a function that determines the executed mode, in place of the task's",
    )


def add_compile_option(parser: ArgumentParser) -> None:
    """Add `--compile` and `--no-compile`."""
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="run compiled layers in CUDA graphs, or eager layers (default: compiled on a CUDA GPU)",
    )


def add_model_options(parser: ArgumentParser) -> None:
    """Add the options of every command that loads a model: `--device` and `--rename`."""
    parser.add_argument("--device", help="the PyTorch device (default: cuda if available, else cpu)")
    parser.add_argument(
        "--rename",
        action=_UpdateMappingAction,
        metavar="SOURCE=TARGET",
        help="map a key to one of the policy's cameras or to its state, or exclude it with SOURCE=; repeatable",
    )


def add_load_options(parser: ArgumentParser) -> None:
    """Add the options of a command that loads a run: `--base`, `--device` and `--rename`."""
    parser.add_argument("--base", help="the location of the run's base, if it has moved")
    add_model_options(parser)


def add_description_option(parser: ArgumentParser) -> None:
    """Add `--describe`, the `descriptions` of `load`."""
    parser.add_argument(
        "--describe",
        dest="descriptions",
        action=_UpdateMappingAction,
        metavar="MODE=TEXT",
        help="words for a mode, which free-text requests are matched to; repeatable",
    )


def add_labeling_options(parser: ArgumentParser) -> None:
    """Add the options that determine a dataset's plans and modes."""
    parser.add_argument("--config", metavar="FILE", help="a YAML config, or a simulator's name for its bundled config")
    parser.add_argument(
        "--plan",
        help="a registered plan format such as sketch or learned, a dataset column, or module:function "
        "(default: selected from the data)",
    )
    parser.add_argument("--labels", metavar="FILE", help="a CSV file with the modes of some episodes")
    parser.add_argument(
        "--name",
        dest="names",
        action=_UpdateMappingAction,
        metavar="MODE=NAME",
        help="rename a mode; repeatable",
    )


def add_episode_options(parser: ArgumentParser) -> None:
    """Add the options of a closed-loop evaluation.

    None declares a `default`, so that `gpl eval --dataset` can detect them. See `set_default_episode_count`.
    """
    parser.add_argument(
        "--episodes",
        type=int,
        metavar="N",
        help=f"the number of episodes (default: {DEFAULT_EPISODE_COUNT})",
    )
    parser.add_argument("--seed", type=int, metavar="S", help="the first seed; episode i has seed S + i")
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="B",
        help="the number of concurrent envs (default: set by the task, or 1 when adapting to outcomes)",
    )
    add_shift_option(parser)


def set_default_episode_count(options: Options) -> None:
    """Set `episodes` in `options`, unless it was given."""
    options.setdefault("episodes", DEFAULT_EPISODE_COUNT)


def add_adaptation_options(parser: ArgumentParser) -> None:
    """Add `--outcomes` and `--scorer`."""
    parser.add_argument("--outcomes", metavar="FILE", help="adapt to the outcomes in this SQLite file, and add to it")
    parser.add_argument(
        "--scorer",
        metavar="NAME",
        help=f"a registered scorer, such as auto, table or critic (default: {Settings.scorer})",
    )


def add_settings_options(parser: ArgumentParser) -> None:
    """Add an option for each field of `Settings` except `scorer`."""
    group = parser.add_argument_group("inference settings")
    group.add_argument(
        "--replan",
        metavar="RULE",
        help=f"when to sample a new plan: once, every:N env steps, meta or meta:FILE (default: {Settings.replan})",
    )
    group.add_argument(
        "--execute",
        type=int,
        metavar="K",
        help="the number of actions to execute between backbone passes (default: set by the base)",
    )
    group.add_argument(
        "--draws",
        type=int,
        metavar="K",
        help=f"the number of sampled plans to select from (default: {Settings.draws})",
    )
    group.add_argument(
        "--denoising-steps",
        type=int,
        metavar="N",
        help="the number of Euler steps for one action chunk (default: set by the run)",
    )
    group.add_argument(
        "--steering",
        type=float,
        metavar="W",
        help=f"the weight of the request's gradient (default: {Settings.steering:g})",
    )
    group.add_argument(
        "--guidance",
        type=float,
        metavar="W",
        help=f"the weight of plan guidance in the action expert (default: {Settings.guidance:g})",
    )
    group.add_argument(
        "--beta",
        type=float,
        metavar="W",
        help=f"the inverse temperature of the table and critic scorers (default: {Settings.beta:g})",
    )


def pop_settings(options: Options) -> Settings:
    """Remove the fields of `Settings` from `options`, and return them.

    Raises:
        Refusal: If a value is invalid.
    """
    names = [field.name for field in fields(Settings) if field.name in options]
    values = {name: options.pop(name) for name in names}
    return Settings(**values)
