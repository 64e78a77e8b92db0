"""Several systems as one."""

import pytest

from gpl.errors import ConfigError
from gpl.meta.mdp import Option, play
from gpl.meta.mixture import SystemMixture
from support.meta_systems import PLAN, Corridor, make_constant_policy


class LongCorridor(Corridor):
    CELL_COUNT = 9


def test_each_episode_has_the_result_that_its_system_gives_alone():
    policy = make_constant_policy(PLAN)
    systems = [Corridor(), LongCorridor()]
    results = list(play(SystemMixture(systems), policy, range(20)))
    assert {result.episode.system for result in results} == set(systems)
    for seed, result in enumerate(results):
        (expected,) = play(result.episode.system, policy, [seed])
        assert result.total == expected.total
        assert [row.tolist() for row in result.history.signals] == [row.tolist() for row in expected.history.signals]


def test_systems_with_other_options_are_refused():
    other_system = Corridor()
    other_system.options = (Option("react", 0), Option("plan", 1))
    with pytest.raises(ConfigError, match="same signals and options"):
        SystemMixture([Corridor(), other_system])
