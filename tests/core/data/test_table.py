"""The table of frames, on synthetic demos."""

import numpy as np
import pytest

from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from support.datasets import SyntheticDemos


@pytest.fixture
def demos():
    """Episodes 4 and 7, with 3 and 2 frames. A frame's state and action are its row."""
    values = np.arange(5.0)[:, None]
    episodes = [(rows, rows) for rows in np.split(values, [3])]
    demos = SyntheticDemos(episodes, names=(["x"], []), tasks=["push ", "push"])
    demos.data["episode_index"] = np.array([4, 4, 4, 7, 7])
    return demos


def test_episodes_are_indexed_from_zero(demos):
    table = FrameTable(demos)
    assert table.episode.tolist() == [0, 0, 0, 1, 1]
    assert table.episode_ids.tolist() == [4, 7]
    assert table.spans == [slice(0, 3), slice(3, 5)]


def test_tasks_that_differ_in_surrounding_whitespace_are_merged(demos):
    table = FrameTable(demos)
    assert table.tasks == ["push"]
    assert not table.task.any()


def test_progress_is_the_preceding_fraction_of_the_episode(demos):
    progress = FrameTable(demos).compute_progress(np.arange(5))
    np.testing.assert_allclose(progress, [0, 1 / 3, 2 / 3, 0, 1 / 2])


def test_action_chunk_repeats_the_last_action_of_its_episode(demos):
    chunks, valid_mask = FrameTable(demos).get_action_chunks(np.array([0, 2]), 2)
    assert chunks[..., 0].tolist() == [[0, 1], [2, 2]]
    assert valid_mask.tolist() == [[True, True], [True, False]]


def test_unnamed_dimensions_are_numbered(demos):
    table = FrameTable(demos)
    assert table.get_dimension_names("observation.state", 1) == ["x"]
    assert table.get_dimension_names("action", 1) == ["action[0]"]


def test_hash_depends_on_the_actions_and_the_extra_arrays(demos):
    table = FrameTable(demos)
    original_hash = table.compute_sha256()
    assert FrameTable(demos).compute_sha256() == original_hash
    assert table.compute_sha256(np.ones(1)) != original_hash
    table.action[0] += 1
    assert table.compute_sha256() != original_hash


def test_infinite_value_error_names_the_episode_and_the_frame(demos):
    demos.data["action"][4] = np.inf
    with pytest.raises(DatasetError, match=r"'action' .* episode 7, frame 1"):
        FrameTable(demos)


def test_text_column_raises(demos):
    demos.data["action"] = np.full(5, "left")
    with pytest.raises(DatasetError, match="numeric vector"):
        FrameTable(demos)


def test_unknown_column_error_lists_the_columns(demos):
    with pytest.raises(DatasetError, match=r"no column 'goal'.* observation\.state, action"):
        FrameTable(demos).get_column("goal")
