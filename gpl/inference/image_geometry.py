"""The affine map between the pixels of a camera's image and positions in the base's input image."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from gpl.backbone import Backbone
from gpl.models.keypoints import make_axis, make_grid

SAMPLES_PER_SIDE = 32
MAX_SAMPLED_POSITION = 0.75  # Interpolation is not linear at an image's edges.
MIN_COVERAGE = 0.999  # Below it, a pixel of the base's input includes padding.

type Points = Float[Tensor, "*batch 2"]


@dataclass(frozen=True)
class ImageGeometry:
    """The map `pixel = position @ matrix + offset`. Both are (x, y), and the center of the top left pixel is (0, 0).

    A position is in [-1, 1] of the base's input.
    """

    matrix: Float[Tensor, "2 2"]
    offset: Float[Tensor, "2"]

    @classmethod
    def from_backbone(cls, backbone: Backbone, height: int, width: int) -> Self:
        """Measure how `backbone` scales, pads, crops or flips an image, by resizing one of its own coordinates."""
        x, y = torch.meshgrid(make_axis(width), make_axis(height), indexing="xy")
        coordinate_image = torch.stack([(x + 1) / 2, (y + 1) / 2, torch.ones_like(x)])
        resized_image = backbone.resize(coordinate_image[None])[0].double()

        size = resized_image.shape[-1]
        stride = max(1, size // SAMPLES_PER_SIDE)
        samples = resized_image[:, ::stride, ::stride].permute(1, 2, 0)
        fractions = samples[..., :2]
        is_interior = (2 * fractions - 1).abs().amax(dim=-1) < MAX_SAMPLED_POSITION
        is_used = is_interior & (samples[..., 2] > MIN_COVERAGE)

        positions = make_grid(size)[::stride, ::stride][is_used].double()
        pixels = fractions[is_used] * torch.tensor([width, height]) - 0.5
        solution = torch.linalg.lstsq(pad(positions, (0, 1), value=1), pixels).solution.float()
        return cls(solution[:2], solution[2])

    def convert_to_pixels(self, positions: Points) -> Points:
        """Return the pixel of each of `positions`."""
        return positions @ self.matrix + self.offset

    def convert_to_positions(self, pixels: Points) -> Points:
        """Return the position of each of `pixels`. It is outside [-1, 1] for a pixel that the base crops away."""
        return (pixels - self.offset) @ self.matrix.inverse()
