"""How the plan estimator combines its candidates, and the keypoint features that it computes for the executor."""

from types import SimpleNamespace

import pytest
import torch

from gpl.models.estimator import EstimatorLayout, PlanEstimator

INDICES = torch.zeros(1, dtype=torch.long)  # of the only mode and the only group


def build_estimator(is_new_scene):
    layout = EstimatorLayout(keypoint_cameras=(0,), episode_count=1, is_new_scene=is_new_scene)
    space = SimpleNamespace(modes=["mode"], groups=[(None, 0)], full_group_count=1, compact_estimates=(), size=1)
    backbone = SimpleNamespace(context_width=1, patches=4)
    return PlanEstimator(layout, space, backbone, state_size=1)


@pytest.mark.parametrize(("is_new_scene", "state", "expected"), [(False, 0.0, 2), (False, 50.0, 10), (True, 50.0, 2)])
def test_only_later_frames_of_a_known_scene_use_the_ridge_estimate_alone(is_new_scene, state, expected):
    estimator = build_estimator(is_new_scene)
    candidates = torch.tensor([10.0, 0, 0, 0, 0]).view(1, 5, 1)
    gate_inputs = estimator.compute_gate_inputs(torch.tensor([[state]]), torch.ones(1, 1, 1, 3))
    estimate = estimator.combine_estimates(candidates, gate_inputs[:, 0], INDICES)
    assert estimate.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("confidence", "expected"), [(1.0, [0.5, 0.5, 0.4, 0.3, 1.0]), (0.0, [0.1, 0.2, 0.0, 0.0, 0.0])]
)
def test_tracking_uses_the_predicted_position_for_a_missing_keypoint(confidence, expected):
    estimator = build_estimator(is_new_scene=True)
    estimator.pixel_biases[:] = torch.tensor([0.1, 0.2])
    keypoints = torch.tensor([[[0.5, 0.5, confidence]]])
    tracking = estimator.compute_tracking(keypoints, torch.zeros(1, 1), INDICES)
    assert tracking.shape == (1, estimator.layout.tracking_size)
    assert tracking[0].tolist() == pytest.approx(expected)
