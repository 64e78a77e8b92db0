"""`gpl tasks`."""

from itertools import groupby
from typing import Any

from gpl_cli import arguments
from gpl_cli.arguments import Options, Subparsers
from gpl_cli.result import CommandResult, format_labeled_values

MAX_LISTED_TASKS = 4  # A larger suite is shown as a range.


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command."""
    parser = arguments.add_subparser(subparsers, "tasks", "list the tasks with their modes and shifts")
    parser.set_defaults(handler=run_command)


def run_command(options: Options) -> CommandResult:
    """Return the tasks. In the text, each suite of stock tasks takes one line."""
    from gpl_tasks.catalog import list_tasks

    tasks = list_tasks()
    descriptions = {}
    for suite, members in groupby(tasks, key=lambda task: task["suite"]):
        if suite:
            descriptions[suite] = _describe_suite([task["name"] for task in members])
        else:
            descriptions.update({task["name"]: _describe_task(task) for task in members})
    descriptions["robocasa/NAME"] = "a stock task such as OpenDrawer, or a suite such as atomic_seen"
    return CommandResult(tasks, format_labeled_values(descriptions))


def _describe_task(task: dict[str, Any]) -> str:
    modes = ", ".join(task["modes"])
    shifts = ", ".join(task["shifts"]) or "none"
    return f"modes {modes}; shifts {shifts}"


def _describe_suite(task_names: list[str]) -> str:
    if len(task_names) <= MAX_LISTED_TASKS:
        return f"a suite of stock tasks: {', '.join(task_names)}"
    return f"a suite of stock tasks: {task_names[0]} to {task_names[-1]}"
