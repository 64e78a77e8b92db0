"""Checks that several commands run before they import PyTorch and LeRobot, which takes seconds.

This module defines no rules. It calls the checks that a command's Python function calls again later. Each function
skips the options that were not given, and raises `Refusal` for an invalid one.
"""

from pathlib import Path

from gpl.data.rollouts import check_rollout_output
from gpl.utils.argument_checks import check_counts
from gpl.utils.registry import import_function
from gpl.utils.sources import BUNDLED_BASES, BUNDLED_BASES_HINT, find_directory
from gpl_cli.arguments import Options


def select_options(options: Options, *names: str) -> Options:
    """Return those of the named options that were given."""
    return {name: options[name] for name in names if name in options}


def check_count_options(options: Options) -> None:
    """Check `--episodes`, `--seed` and `--batch-size`."""
    counts = select_options(options, "episodes", "seed", "batch_size")
    check_counts(**counts)


def check_task_options(options: Options, allow_suites: bool = False) -> None:
    """Check each bundled task and its `--shift` by creating its env.

    Args:
        options: The command's options.
        allow_suites: Whether a name may be that of a suite, which is not checked.
    """
    from gpl_tasks.catalog import is_suite, make_env_factory

    tasks = options["task"]
    if isinstance(tasks, str):
        tasks = [tasks]
    for task in tasks:
        is_external = ":" in task  # Its constructor may be slow, or depend on what LeRobot registers.
        if is_external or (allow_suites and is_suite(task)):
            continue
        make_env_factory(task, options.get("shift"))


def check_report_option(options: Options) -> None:
    """Check `--report`."""
    if "report" in options:
        from gpl.report import check_report

        check_report(options["report"])


def check_record_option(options: Options) -> None:
    """Check `--record`."""
    if "record" in options:
        check_rollout_output(Path(options["record"]).expanduser())


def check_function_options(options: Options) -> None:
    """Check that `--cost` and `--judge` can be imported."""
    function_names = select_options(options, "cost", "judge")
    for kind, name in function_names.items():
        import_function(name, kind)


def check_source_options(options: Options, run_kind: str = "run or base") -> None:
    """Check that each run, base and dataset is a directory, a Hub id or a bundled name.

    Args:
        options: The command's options.
        run_kind: What the `run` argument may be, for the error message.
    """
    kinds = {"run": run_kind, "base": "base"}
    for name, source in select_options(options, *kinds).items():
        if source not in BUNDLED_BASES:
            find_directory(source, kinds[name], BUNDLED_BASES_HINT)
    for source in select_options(options, "dataset", "examples").values():
        find_directory(source, "dataset")
