"""The meta-MDP, on a system with no VLA."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.meta.mdp import HISTORY_LENGTH, DecisionHistory, MetaEnv, play
from support.meta_systems import PLAN, Corridor, make_constant_policy

OPTION_COUNT = 3
SIGNALS = st.integers(-9, 9)
OPTION_INDICES = st.integers(0, OPTION_COUNT - 1)


def test_meta_env_passes_the_gymnasium_checker():
    check_env(MetaEnv(Corridor()), skip_render_check=True)


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.tuples(SIGNALS, OPTION_INDICES), min_size=1, max_size=9))
def test_observation_has_the_last_four_signals_each_with_the_previous_option(decisions):
    history = DecisionHistory()
    history.signals = [np.array([signal]) for signal, _ in decisions]
    history.taken = [option for _, option in decisions[:-1]]

    rows = [[0] * (1 + OPTION_COUNT)] * HISTORY_LENGTH
    previous_option = None
    for signal, option in decisions:
        one_hot = [index == previous_option for index in range(OPTION_COUNT)]
        rows.insert(0, [signal, *one_hot])
        previous_option = option

    expected = np.ravel(rows[:HISTORY_LENGTH])
    np.testing.assert_array_equal(history.build_observation(OPTION_COUNT), expected)


def test_return_subtracts_the_cost_of_each_option():
    (result,) = play(Corridor(), make_constant_policy(PLAN), [0])
    total_cost = Corridor.CELL_COUNT * Corridor.options[PLAN].cost
    assert result.success
    assert result.total == pytest.approx(Corridor.SUCCESS_REWARD - total_cost)


def test_results_do_not_depend_on_the_batch_size():
    def sample_option(_history, rng):
        return rng.integers(2)

    def run_episodes(batch_size):
        results = play(Corridor(), sample_option, range(10), at_once=batch_size)
        return [(result.total, result.history.taken) for result in results]

    assert run_episodes(1) == run_episodes(4)
