"""The adapter's access to `gpl_tasks`.

Every LeRobot command imports this module, so each function imports `gpl_tasks` on first use.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from gpl.evaluation.mode_judge import Judge, ModeJudgeWrapper
from gpl.task import EnvFactory


def tasks() -> list[dict[str, Any]]:
    """List the bundled tasks and those of the simulators.

    Returns:
        For each task, its `name`, `modes`, `shifts` and `suite`. The suite is None unless it is a stock task.
    """
    from gpl_tasks.catalog import list_tasks

    return list_tasks()


def expand_suites(names: Sequence[str]) -> list[str]:
    """Return `names` with each suite replaced by its tasks, and without duplicates."""
    from gpl_tasks.catalog import expand_suite

    task_names = [task for name in names for task in expand_suite(name)]
    return list(dict.fromkeys(task_names))


def make_env_factory(task: str, shift: str | None = None) -> EnvFactory:
    """Return a function that makes the env of `task`. See `gpl_tasks.catalog.make_env_factory`."""
    from gpl_tasks import catalog

    return catalog.make_env_factory(task, shift)


def add_judge(make_env: EnvFactory, judge: Judge | None, modes: Sequence[str]) -> EnvFactory:
    """Return a factory of envs whose executed mode comes from `judge`.

    Args:
        make_env: The factory to wrap.
        judge: The replacement for the task's judge. If it is None, `make_env` is returned.
        modes: The mode names that `judge` may return.
    """
    if judge is None:
        return make_env

    def make_judged_env() -> gym.Env:
        return ModeJudgeWrapper(make_env(), judge, modes)

    return make_judged_env
