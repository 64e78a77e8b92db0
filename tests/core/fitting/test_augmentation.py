"""Image augmentation."""

import pytest
import torch

from gpl.fitting.augmentation import MAX_COLOR_CHANGE, augment_image
from gpl.nn.rng import make_generator


def test_result_depends_on_the_generator_and_the_input_is_unchanged():
    image = torch.rand(3, 48, 64)
    original_image = image.clone()
    augmented_image = augment_image(image, make_generator(0))
    assert augmented_image.shape == image.shape
    assert torch.equal(image, original_image)
    assert torch.equal(augment_image(image, make_generator(0)), augmented_image)
    assert not torch.equal(augment_image(image, make_generator(1)), augmented_image)


@pytest.mark.parametrize("seed", range(3))
def test_brightness_change_is_bounded(seed):
    gray_image = torch.full((3, 48, 64), 0.5)
    ratios = augment_image(gray_image, make_generator(seed)) / gray_image
    assert (ratios - 1).abs().max() <= MAX_COLOR_CHANGE + 1e-3
