"""The map between a camera's pixels and the base's input, under each kind of resizing."""

from types import SimpleNamespace

import pytest
import torch
from lerobot.policies.pi0.modeling_pi0 import resize_with_pad_torch
from torch.nn.functional import interpolate

from gpl.inference.image_geometry import ImageGeometry
from gpl.models.keypoints import make_grid

SIZE = 64
RESIZE_FUNCTIONS = {
    "pad": lambda images: resize_with_pad_torch(images, SIZE, SIZE),
    "stretch": lambda images: interpolate(images, SIZE, mode="bilinear", antialias=True),
    "crop": lambda images: interpolate(images, SIZE + 16, mode="bilinear", antialias=True)[..., 8:-8, 8:-8],
    "flip": lambda images: resize_with_pad_torch(images, SIZE, SIZE).flip(2, 3),
}


@pytest.mark.parametrize("kind", RESIZE_FUNCTIONS)
@pytest.mark.parametrize(("height", "width"), [(480, 640), (200, 90), (48, 48)])
def test_pixel_maps_to_its_position_in_the_resized_image(kind, height, width):
    resize = RESIZE_FUNCTIONS[kind]
    pixel = torch.tensor([0.3 * width, 0.65 * height])
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    squared_distances = (columns - pixel[0]) ** 2 + (rows - pixel[1]) ** 2
    spot = torch.exp(-squared_distances / (0.04 * max(height, width)) ** 2)
    weights = resize(spot.expand(1, 3, -1, -1))[0, 0, ..., None]
    expected_position = (weights * make_grid(SIZE)).sum(dim=(0, 1)) / weights.sum()

    geometry = ImageGeometry.from_backbone(SimpleNamespace(resize=resize), height, width)
    position = geometry.convert_to_positions(pixel)
    torch.testing.assert_close(position, expected_position, atol=0.005, rtol=0)
    torch.testing.assert_close(geometry.convert_to_pixels(position), pixel, atol=0.01, rtol=0)
