"""The image augmentation of a frame's views."""

import torch
from jaxtyping import Float
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

MAX_CROP_FRACTION = 0.04  # of the height and of the width, over both edges
MAX_COLOR_CHANGE = 0.25  # relative, for each of `COLOR_ADJUSTMENTS`
COLOR_ADJUSTMENTS = (
    transforms.adjust_brightness,
    transforms.adjust_contrast,
    transforms.adjust_saturation,
)
EDGE_COUNT = 4

type Image = Float[Tensor, "3 height width"]


def augment_image(image: Image, generator: torch.Generator) -> Image:
    """Apply a random crop and color jitter, which simulate a small camera displacement and a change of lighting.

    Args:
        image: An image in [0, 1].
        generator: The source of the crop and the color factors.

    Returns:
        A new image of the same size.
    """
    sample_count = EDGE_COUNT + len(COLOR_ADJUSTMENTS)
    uniform_samples = torch.rand(sample_count, generator=generator).tolist()
    image = _crop_edges(image, uniform_samples[:EDGE_COUNT])
    color_samples = uniform_samples[EDGE_COUNT:]
    for adjust_color, sample in zip(COLOR_ADJUSTMENTS, color_samples, strict=True):
        factor = 1 + MAX_COLOR_CHANGE * (2 * sample - 1)
        image = adjust_color(image, factor)
    return image


def _crop_edges(image: Image, uniform_samples: list[float]) -> Image:
    """Crop the top, bottom, left and right edges in proportion to `uniform_samples`, and restore the size."""
    _, height, width = image.shape
    side_lengths = (height, height, width, width)
    max_edge_fraction = MAX_CROP_FRACTION / 2
    margins = []
    for sample, length in zip(uniform_samples, side_lengths, strict=True):
        margins.append(round(max_edge_fraction * (sample * length)))
    top, bottom, left, right = margins
    cropped_image = image[:, top : height - bottom, left : width - right]
    return transforms.resize(cropped_image, [height, width])
