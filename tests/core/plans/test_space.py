"""Plan normalization, and the selection of task-specific estimates."""

import numpy as np
import torch

from gpl.plans.formats import PrecomputedFormat
from gpl.plans.space import PlanSpace

PLANS = np.array([[0, 5, 1], [2, 5, 7]], np.float32)


def make_space(segments):
    plan_format = PrecomputedFormat("a test", ["x", "constant", "y"], PLANS)
    return PlanSpace.from_format(plan_format, ["left", "right"], ["a", "b", "c"], np.array(segments))


def test_constant_dimensions_are_dropped_and_restored():
    space = make_space([(0, 0)])
    normalized_plans = space.normalize_plans(torch.from_numpy(PLANS))
    assert normalized_plans.tolist() == [[-1, -1], [1, 1]]
    np.testing.assert_array_equal(space.unnormalize_plans(normalized_plans), PLANS)


def test_only_frequent_tasks_of_a_shared_mode_get_an_estimate():
    shared_mode_segments = [(0, 0)] * 10 + [(1, 0)] * 12 + [(2, 0)] * 9
    single_task_mode_segments = [(0, 1)] * 20
    space = make_space(shared_mode_segments + single_task_mode_segments)
    assert space.groups == [(None, 0), (None, 1), (1, 0), (0, 0)]


def test_every_frequent_task_gets_an_estimate_within_a_limit_on_full_groups():
    pairs = [(task, mode) for task in range(400) for mode in range(2)]
    space = make_space(pairs * 10).limit_full_groups(5)
    assert space.groups == [(None, 0), (None, 1), *pairs]
    assert space.full_group_count == 5
