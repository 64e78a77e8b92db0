"""Classification of straight paths, which end on the left or on the right at a height that is the plan."""

import numpy as np
import pytest
import torch

from gpl.models.trajectory_classifier import TrajectoryClassifier

GROUPS = torch.tensor([0, 1])


def make_path(end_x, end_y, frame_count=30):
    return np.linspace([0, 0], [end_x, end_y], frame_count)


@pytest.fixture
def classifier():
    classifier = TrajectoryClassifier(group_count=2, state_size=2, plan_size=1)
    heights = torch.linspace(-1, 1, 20)
    for group, end_x in enumerate([-3, 3]):
        traces = [classifier.compute_trace(make_path(end_x, height)) for height in heights.tolist()]
        classifier.fit_group(group, torch.stack(traces), heights[:, None])
    return classifier


def test_group_and_plan_are_recovered_at_another_speed(classifier):
    trace = classifier.compute_trace(make_path(3, 0.5, frame_count=70))
    group_index, plan = classifier(trace, GROUPS)
    assert group_index == 1
    assert plan.item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("end_x", [0.1, 9])
def test_a_path_of_a_very_different_length_matches_no_group(classifier, end_x):
    assert classifier(classifier.compute_trace(make_path(end_x, 0)), GROUPS) is None
