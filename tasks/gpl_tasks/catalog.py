"""Task lookup by name. Bundled and user-defined tasks both come from Gymnasium's registry.

Neither this module nor an env's constructor imports PyTorch, LeRobot or SciPy, so commands can check a task quickly.
"""

import re
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from gpl.errors import ConfigError, SimulatorError, summarize_error
from gpl.task import EnvFactory
from gpl.utils.validation import match_choice
from gpl_tasks import SUITES

SIMULATORS = ("libero", "simpler", "robocasa")
SUFFIX_PATTERN = re.compile(r"(?P<small>small)|variant[-_ ]?(?P<variant>[0-9]{1,9})|(?P<image_size>[0-9]{1,9}) ?px")
IMAGE_SIZE_RANGE = range(16, 1025)
ROBOCASA_PREFIX = "robocasa/"
ANY_ROBOCASA_TASK = "robocasa/stock"
MAX_LISTED_CHOICES = 20


def _get_task_ids() -> dict[str, str]:
    """Return the Gymnasium id of each task, by name."""
    namespaces = ("gpl/", *(f"gpl-{simulator}/" for simulator in SIMULATORS))
    env_ids = [env_id for env_id in gym.registry if env_id.startswith(namespaces)]
    return {env_id.removeprefix("gpl/").removeprefix("gpl-"): env_id for env_id in env_ids}


def list_tasks() -> list[dict[str, Any]]:
    """Return each task's `name`, `modes`, `shifts` and `suite`. The suite is None unless it is a stock task."""
    suite_by_task = {name: suite for suite, names in SUITES.items() for name in names}
    tasks = []
    for name, env_id in _get_task_ids().items():
        if name == ANY_ROBOCASA_TASK:
            continue
        env_class: Any = load_env_creator(str(gym.spec(env_id).entry_point))
        task = {
            "name": name,
            "modes": list(env_class.modes),
            "shifts": list(env_class.shifts),
            "suite": suite_by_task.get(name),
        }
        tasks.append(task)
    return tasks


def _split_suffix(task: str) -> tuple[str, str]:
    """Return the name in `task`, and its suffixes from the first `@` on, in lower case."""
    name, separator, suffixes = task.partition("@")
    return name.strip(), separator + suffixes.strip().lower()


def _parse_suffixes(suffixes: str) -> dict[str, Any]:
    """Return the constructor options for suffixes such as `@variant5@128px`.

    Raises:
        ConfigError: If a suffix is unknown or repeated, or an image size is out of range.
    """
    options: dict[str, Any] = {}
    for suffix in suffixes.split("@")[1:]:
        match = SUFFIX_PATTERN.fullmatch(suffix.strip())
        if match is None or match.lastgroup is None or match.lastgroup in options:
            raise ConfigError(f"Unknown or repeated task suffix @{suffix}. The forms are @variant5, @128px and @small.")
        option = match.lastgroup
        options[option] = True if option == "small" else int(match[option])
    image_size = options.get("image_size")
    if image_size is not None and image_size not in IMAGE_SIZE_RANGE:
        limits = f"{IMAGE_SIZE_RANGE[0]} to {IMAGE_SIZE_RANGE[-1]}"
        raise ConfigError(f"A task's image size must be {limits} pixels, not {image_size}.")
    return options


def is_suite(task: str) -> bool:
    """Return whether `task` names a bundled suite, or has the form of a RoboCasa group such as `atomic_seen`."""
    name, _ = _split_suffix(task)
    is_robocasa_group = name.startswith(ROBOCASA_PREFIX) and name.islower() and name not in _get_task_ids()
    return name.lower() in SUITES or is_robocasa_group


def expand_suite(task: str) -> list[str]:
    """Replace a suite with its tasks.

    Args:
        task: The name of a suite or of a task. Its suffixes apply to every result.

    Returns:
        The suite's tasks, or the one task.

    Raises:
        ConfigError: If `task` has the form of a RoboCasa group, and RoboCasa has no such group.
        SimulatorError: If `task` has that form, and RoboCasa is not installed.
    """
    name, suffix = _split_suffix(task)
    if not is_suite(name):
        return [name + suffix]
    if name.lower() in SUITES:
        return [member + suffix for member in SUITES[name.lower()]]

    from gpl_tasks.sims.robocasa_server import list_group_tasks

    members = list_group_tasks(name.removeprefix(ROBOCASA_PREFIX))
    return [ROBOCASA_PREFIX + member + suffix for member in members]


def make_env_factory(task: str, shift: str | None = None) -> EnvFactory:
    """Return a function that makes the task's env. One env is made here, so that an invalid task fails early.

    Args:
        task: A name from `list_tasks`, or a Gymnasium `module:id`.
        shift: The name of one of the task's shifts.

    Returns:
        A function of no arguments that returns a new env.

    Raises:
        ConfigError: If the task, a suffix or the shift is unknown.
        SimulatorError: If the env cannot be constructed, or its simulator is not installed.
    """
    env_id, options = _resolve_task(task)
    if shift is not None:
        options["shift"] = shift
    make_env = partial(gym.make, env_id, **options)
    try:
        with make_env() as env:
            env.get_wrapper_attr("task_description")
    except (gym.error.Error, ImportError, AttributeError, TypeError) as error:
        raise SimulatorError(f"Cannot make the task {task}: {summarize_error(error)}") from error
    return make_env


def _resolve_task(task: str) -> tuple[str, dict[str, Any]]:
    """Return a task's Gymnasium id and constructor options."""
    name, suffix = _split_suffix(task)
    options = _parse_suffixes(suffix)
    lowercase_name = name.lower()
    simulator_prefixes = tuple(f"{simulator}/" for simulator in SIMULATORS)
    if "variant" in options and lowercase_name.startswith(simulator_prefixes):
        raise ConfigError(f"{name} has no variants. The suffix @variantN applies to the tabletop tasks.")
    if ":" in name:
        return name, options
    if lowercase_name in SUITES:
        raise ConfigError(f"{name} is a suite. Run it with `gpl suite`, or name one of its tasks from `gpl tasks`.")

    task_ids = _get_task_ids()
    stock_name = name[len(ROBOCASA_PREFIX) :]
    if lowercase_name.startswith(ROBOCASA_PREFIX) and stock_name.isalnum() and stock_name[0].isupper():
        return task_ids[ANY_ROBOCASA_TASK], options | {"task": stock_name}
    return task_ids[_match_task_name(name)], options


def _match_task_name(name: str) -> str:
    """Return the registered spelling of `name`. If there is none, the error lists the tasks of the same simulator."""
    namespace = _get_namespace(name.lower())
    task_names = [task_name for task_name in _get_task_ids() if task_name != ANY_ROBOCASA_TASK]
    choices = [task_name for task_name in task_names if _get_namespace(task_name) == namespace]
    can_list_choices = 0 < len(choices) <= MAX_LISTED_CHOICES
    if name.lower() not in choices and not can_list_choices:
        raise ConfigError(f"Unknown task {name!r}. `gpl tasks` lists them.")
    return match_choice(name, choices, "task")


def _get_namespace(task_name: str) -> str:
    """Return the part of `task_name` before the slash, which is empty for a tabletop task."""
    return task_name.rpartition("/")[0]
