"""The exclusion of aborted episodes and idle lead-in frames."""

import numpy as np
import pytest

from gpl.config import merge_configs
from gpl.data.exclusions import exclude_frames, format_episode_ids
from gpl.data.table import FrameTable
from gpl.errors import ConfigError
from support.datasets import SyntheticDemos


def make_episode(moving_count, idle_count=0):
    """Return states and absolute actions with a moving joint, and a joint that has only sensor noise."""
    positions = np.concatenate([np.zeros(idle_count), np.linspace(0, 1, moving_count + 1)])
    noise = np.random.default_rng(moving_count).normal(0, 1e-3, (len(positions) - 1, 2))
    states = np.column_stack([positions[:-1], np.zeros(len(noise))]) + noise
    return states, positions[1:, None]


def build_table(episodes, tasks=None, **overrides):
    return exclude_frames(FrameTable(SyntheticDemos(episodes, tasks=tasks)), merge_configs(overrides))


def test_idle_frames_are_trimmed_and_frame_indices_are_kept():
    table = build_table([make_episode(20), make_episode(20, idle_count=45), make_episode(20, idle_count=5)])
    assert (table.ends - table.starts).tolist() == [20, 20, 25]
    assert table.describe_row(table.starts[1]) == "episode 1, frame 45"
    assert table.exclusions == [
        "45 idle frames are left out at the start of episode 1, up to 1.5 s in each. `trim_idle: false` keeps them."
    ]


def test_slow_motion_under_a_constant_velocity_command_is_not_idle():
    states = np.linspace(0, 1, 900)[:, None]
    assert build_table([(states, np.ones_like(states))] * 3).exclusions == []


def test_gripper_motion_with_a_stationary_arm_is_not_idle():
    states, actions = make_episode(20, idle_count=45)
    openings = np.linspace(0, 0.04, len(states)).clip(max=0.01)[:, None]
    assert build_table([(np.hstack([states * 100, openings]), actions)]).exclusions == []


@pytest.mark.parametrize(
    ("lengths", "expected_ids"), [([11, 3, 8, 12, 13], {1}), ([400, 450, 60, 500], {2}), ([400, 450, 120, 500], set())]
)
def test_aborted_episodes_are_excluded(lengths, expected_ids):
    table = build_table([make_episode(length) for length in lengths])
    assert table.excluded_episode_ids == expected_ids
    assert set(table.episode_ids) == set(range(len(lengths))) - expected_ids
    assert len(table.exclusions) == len(expected_ids)


def test_motionless_episode_is_excluded():
    table = build_table([make_episode(20), make_episode(0, idle_count=40), make_episode(20)])
    assert table.episode_ids.tolist() == [0, 2]
    assert "never moves in episode 1" in table.exclusions[0]


def test_episodes_of_a_short_task_are_not_aborted():
    episodes = [make_episode(length) for length in [20] * 3 + [300] * 5]
    assert build_table(episodes, tasks=["press"] * 3 + ["fold"] * 5).exclusions == []


def test_config_keeps_all_frames():
    episodes = [make_episode(20, idle_count=45), make_episode(2), make_episode(20)]
    assert len(build_table(episodes, trim_idle=False, min_episode_frames=1)) == 87


def test_minimum_length_that_excludes_all_episodes_raises():
    with pytest.raises(ConfigError, match="`min_episode_frames` is 21, but the longest episode has 20"):
        build_table([make_episode(20)], min_episode_frames=21)


def test_long_list_of_episode_ids_is_truncated():
    assert format_episode_ids([7, 0, 1, 2]) == "episodes 0 to 2, 7"
    assert format_episode_ids(range(0, 40, 2)).endswith("20, 22 and 8 more")
