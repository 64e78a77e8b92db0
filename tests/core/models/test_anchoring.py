"""Isolating one of several identical objects in a heatmap."""

import pytest
import torch

from gpl.models.anchoring import ANCHOR_RADIUS, isolate_objects
from gpl.models.keypoints import GRID_SIZE, locate_peaks, make_grid

OBJECT_STD = 0.06


def make_heatmap(centers, heights):
    squared_distances = (make_grid(GRID_SIZE) - centers[:, None, None]).square().sum(dim=-1)
    return (heights[:, None, None] * torch.exp(-squared_distances / (2 * OBJECT_STD**2))).amax(dim=0)


@pytest.mark.parametrize("seed", range(5))
def test_each_of_sixteen_objects_is_located_from_an_inexact_anchor(seed):
    generator = torch.Generator().manual_seed(seed)
    centers = 0.7 * make_grid(4).flatten(0, 1) + 0.04 * torch.rand(16, 2, generator=generator)
    heights = 8 + 4 * torch.rand(16, generator=generator)
    anchors = centers + 0.14 * (torch.rand(16, 2, generator=generator) - 0.5)
    logits, is_found = isolate_objects(make_heatmap(centers, heights).expand(16, -1, -1), anchors)
    assert is_found.all()
    torch.testing.assert_close(locate_peaks(logits)[:, :2], centers, atol=0.025, rtol=0)


def test_distant_object_and_low_peak_are_not_found():
    centers = torch.tensor([[-0.5, 0], [0.5, 0]])
    heatmap = make_heatmap(centers, torch.tensor([10.0, 3.0]))
    anchors = torch.tensor([[-0.5, 0], [-0.5, 1.5 * ANCHOR_RADIUS], [0.5, 0]])
    _, is_found = isolate_objects(heatmap.expand(3, -1, -1), anchors)
    assert is_found.tolist() == [True, False, False]


def test_constant_heatmap_has_no_object():
    logits, is_found = isolate_objects(torch.zeros(GRID_SIZE, GRID_SIZE), torch.zeros(2))
    assert not is_found
    assert logits.isfinite().all()
