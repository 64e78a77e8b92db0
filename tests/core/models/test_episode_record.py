"""Matching a dataset's episodes to a run's training episodes."""

import numpy as np

from gpl.data.table import FrameTable
from gpl.models.episode_record import EpisodeRecord, hash_episodes
from support.datasets import SyntheticDemos


def make_table(episode_values):
    """Return a table with one frame for each episode."""
    states = np.array(episode_values, np.float32)[:, None, None]
    return FrameTable(SyntheticDemos([(state, -state) for state in states]))


def test_episodes_are_matched_by_content_in_any_order():
    record = EpisodeRecord(episode_count=3, plan_size=1)
    record.hashes[:] = hash_episodes(make_table([10, 11, 12]))
    assert record.find_episodes(make_table([12, 99, 10])).tolist() == [2, -1, 0]
