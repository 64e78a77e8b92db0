"""The keypoint detector, with a lookup table that responds to red."""

import torch

from gpl.backbone import THUMBNAIL_SIZE, Context
from gpl.models.keypoints import KeypointDetector

MODES = torch.zeros(1, 1, dtype=torch.long)


def make_context(pixels):
    return Context(torch.zeros(1, 4, 1), torch.ones(1, 4, dtype=torch.bool), pixels)


def test_a_red_square_is_located_and_its_absence_gives_low_confidence():
    detector = KeypointDetector(cameras=(0,), mode_count=1, context_width=1, patch_count=4)
    detector.color_tables[0, 0, -1, 0, 0] = 20
    pixels = torch.zeros(1, 1, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE, dtype=torch.uint8)
    *_, confidence = detector(make_context(pixels), MODES).flatten()
    assert confidence < 0.1

    pixels[0, 0, 0, 14:18, 46:50] = 255
    keypoint = detector(make_context(pixels), MODES).flatten()
    torch.testing.assert_close(keypoint, torch.tensor([0.5, -0.5, 1.0]), atol=0.01, rtol=0)


def test_a_detector_without_keypoints_returns_empty_results():
    detector = KeypointDetector(cameras=(), mode_count=1, context_width=1, patch_count=4)
    keypoints = detector(make_context(None), MODES)
    assert keypoints.shape == (1, 1, 0, 3)
    assert detector.sample_crops(None, keypoints).shape == (1, 1, 0)
