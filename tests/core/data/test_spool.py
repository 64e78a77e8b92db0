"""Storing demos on disk, and resuming a collection from them."""

from unittest.mock import Mock

import numpy as np

from gpl.data.collection import SceneDemos
from gpl.data.spool import iter_spooled_demos


def make_demo(mode, frame_count):
    return [{"action": np.full(2, index), "mode": mode} for index in range(frame_count)]


def test_second_iteration_reads_the_stored_demos_and_resumes_after_them(tmp_path):
    demos = [make_demo("left", 2), make_demo("right", 3), make_demo("left", 1)]
    scenes = [SceneDemos(9, demos[:2]), SceneDemos(10, demos[2:])]  # As text, "10" sorts before "9".
    first_collection = Mock(return_value=iter(scenes))
    np.testing.assert_equal(list(iter_spooled_demos(tmp_path, 9, first_collection)), demos)
    first_collection.assert_called_once_with(9, 0)

    second_collection = Mock(return_value=iter([]))
    stored_demos = list(iter_spooled_demos(tmp_path, 9, second_collection))
    np.testing.assert_equal(stored_demos, demos)
    assert type(stored_demos[0][0]["mode"]) is str
    second_collection.assert_called_once_with(11, 3)
