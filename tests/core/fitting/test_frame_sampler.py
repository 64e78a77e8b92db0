"""The executor's split of the episodes and its sequence of frames, on synthetic demos."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.fitting.frame_sampler import MAX_HELD_OUT_EPISODES, FrameSampler
from support.datasets import SyntheticDemos

EPISODE_LENGTH = 4
FIRST_FRAME_WEIGHT = 3


def make_sampler(episode_count, **config):
    values = np.zeros((EPISODE_LENGTH, 1))
    table = FrameTable(SyntheticDemos([(values, values)] * episode_count))
    weights = torch.ones(len(table))
    weights[table.starts] = FIRST_FRAME_WEIGHT
    training_data = SimpleNamespace(table=table, weights=weights, config=FitConfig(**config))
    return FrameSampler.from_training_data(training_data)


@pytest.mark.parametrize(
    ("episode_count", "fraction", "expected_count"),
    [(4, 0.1, 0), (5, 0.1, 1), (1, 0.5, 0), (300, 0.1, MAX_HELD_OUT_EPISODES)],
)
def test_held_out_episode_count_is_rounded_and_bounded(episode_count, fraction, expected_count):
    sampler = make_sampler(episode_count, held_out=fraction)
    assert len(sampler.held_out_episodes) == expected_count


def test_held_out_rows_are_in_held_out_episodes():
    sampler = make_sampler(10, held_out=0.2, held_out_frames=5)
    assert len(set(sampler.held_out_rows)) == 5
    assert np.isin(sampler.held_out_rows // EPISODE_LENGTH, sampler.held_out_episodes).all()


def test_groups_sample_the_training_episodes_by_weight():
    sampler = make_sampler(10, held_out=0.2)
    views = np.concatenate([sampler.sample_group(index) for index in range(100)])
    episodes, frame_indices = np.divmod(views[:, 0], EPISODE_LENGTH)
    assert set(episodes) == set(range(10)) - set(sampler.held_out_episodes.tolist())
    episode_weight = FIRST_FRAME_WEIGHT + EPISODE_LENGTH - 1
    assert np.mean(frame_indices == 0) == pytest.approx(FIRST_FRAME_WEIGHT / episode_weight, abs=0.03)


def test_group_depends_only_on_the_seed_and_its_index():
    group = make_sampler(10).sample_group(3)
    assert make_sampler(10).sample_group(3) == group
    assert make_sampler(10).sample_group(4) != group
    assert make_sampler(10, seed=1).sample_group(3) != group
