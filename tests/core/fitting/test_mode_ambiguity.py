"""The ambiguity of a frame's mode, on synthetic demos."""

import numpy as np
import pytest

from gpl.data.table import FrameTable
from gpl.fitting.mode_ambiguity import compute_mode_ambiguity
from support.datasets import SyntheticDemos

EPISODE_COUNT = 40
EPISODE_MODES = np.arange(EPISODE_COUNT) % 2


def make_table(tasks=None):
    """Return episodes of two frames. All start near 0, and end near -1 or 1 according to their mode."""
    rng = np.random.default_rng(0)
    episodes = []
    for mode in EPISODE_MODES:
        states = np.array([[0], [2 * mode - 1]]) + rng.normal(0, 0.01, (2, 1))
        episodes.append((states, states))
    return FrameTable(SyntheticDemos(episodes, tasks=tasks))


def test_frames_are_ambiguous_only_before_the_modes_diverge():
    table = make_table()
    ambiguity = compute_mode_ambiguity(table, EPISODE_MODES[table.episode])
    assert ambiguity[table.starts].mean() == pytest.approx(0.5, abs=0.15)
    assert not ambiguity[table.ends - 1].any()


def test_mode_that_the_task_determines_is_unambiguous():
    table = make_table(tasks=[f"task {mode}" for mode in EPISODE_MODES])
    assert not compute_mode_ambiguity(table, EPISODE_MODES[table.episode]).any()
