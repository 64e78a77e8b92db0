"""Task names, suffixes and suites."""

import pytest

from gpl.errors import ConfigError, SimulatorError
from gpl_tasks.catalog import expand_suite, is_suite, list_tasks, make_env_factory


@pytest.mark.parametrize(
    ("task", "expected_message"),
    [
        ("two-cubes@variant", "Unknown or repeated"),
        ("two-cubes@variant-1x", "Unknown or repeated"),
        ("two-cubes@variant1@variant2", "Unknown or repeated"),
        ("two-cubes@9999px", "16 to 1024"),
        ("libero/two-bowls@variant1", "has no variants"),
        ("three-cubes", "Choose from: two-cubes, grasp-angle"),
        ("libero/goal-10", "`gpl tasks` lists them"),
        ("libero/goal", "is a suite"),
    ],
)
def test_invalid_task_raises_config_error(task, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        make_env_factory(task)


def test_env_without_a_task_description_raises_simulator_error():
    with pytest.raises(SimulatorError, match="task_description"):
        make_env_factory("gymnasium:CartPole-v1")


def test_suffix_applies_to_every_task_of_a_suite():
    assert is_suite("LIBERO/goal@small")
    assert expand_suite("LIBERO/goal@Small") == [f"libero/goal-{index}@small" for index in range(10)]


@pytest.mark.parametrize("task", ["maze@32px", "robocasa/two-drawers", "robocasa/OpenDrawer"])
def test_single_task_expands_to_itself(task):
    assert not is_suite(task)
    assert expand_suite(task) == [task]


def test_only_stock_tasks_are_listed_with_a_suite():
    suites = {task["name"]: task["suite"] for task in list_tasks()}
    assert suites["simpler/stack-cube"] == "simpler/bridge"
    assert suites["simpler/sweep"] is None
    assert suites["sweep"] is None
    assert "robocasa/stock" not in suites
