"""One camera's whitened features on the heatmap's grid, on which keypoints are searched for and trained."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

from gpl.models.keypoints import COLOR_LEVELS, GRID_SIZE, blur_maps, look_up_colors, resample_patches

TOKEN_COMPONENT_COUNT = 32
COLOR_COMPONENT_COUNT = 32
MIN_RELATIVE_VARIANCE = 1e-2  # Weaker components are not amplified beyond this fraction of the strongest.
MIN_VARIANCE = 1e-6  # keeps a constant image from being amplified
SAMPLED_FRAME_COUNT = 32  # for the colors' covariance
COLOR_TABLE_SHAPE = (COLOR_LEVELS,) * 3


@dataclass(frozen=True)
class HeatmapFeatures:
    """The features of some frames, minus their mean over the first frames.

    Attributes:
        values: The tokens' principal components, then the colors', then the blurred colors'.
        background: The mean that was subtracted.
        color_deviations: The first frames' colors in [0, 1], minus their mean.
        token_projection: The projection from a token to its components.
        color_projection: For each color component, its lookup table.
    """

    values: Float[Tensor, "frame cell channel"]
    background: Float[Tensor, "cell channel"]
    color_deviations: Float[Tensor, "episode 3 size size"]
    token_projection: Float[Tensor, "width component"]
    color_projection: Float[Tensor, "component level level level"]

    @classmethod
    def from_frames(
        cls,
        tokens: Float[Tensor, "frame patch width"],
        pixels: UInt8[Tensor, "frame 3 size size"],
        is_first_frame: Bool[Tensor, "frame"],
    ) -> Self:
        """Compute the features of one camera.

        Args:
            tokens: The camera's image tokens in each frame.
            pixels: The camera's thumbnail in each frame.
            is_first_frame: The frames on which the whitening and the background are fitted.
        """
        tokens = tokens.float()
        first_pixels = pixels[is_first_frame]
        token_projection = _compute_whitening(tokens[is_first_frame], TOKEN_COMPONENT_COUNT)
        color_projection = _compute_color_projection(first_pixels[:SAMPLED_FRAME_COUNT])

        token_maps = resample_patches(tokens @ token_projection)
        color_maps = look_up_colors(color_projection, pixels)
        maps = torch.cat([token_maps, color_maps, blur_maps(color_maps)], dim=1)
        values = maps.flatten(2).mT.contiguous()
        background = values[is_first_frame].mean(dim=0)
        first_colors = first_pixels / 255
        return cls(
            values=values - background,
            background=background,
            color_deviations=first_colors - first_colors.mean(dim=0),
            token_projection=token_projection,
            color_projection=color_projection,
        )

    def export_weights(self, weights: Float[Tensor, "channel"]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the token weights, color tables and bias map of a detector whose logits are `values @ weights`."""
        token_component_count = self.token_projection.shape[1]
        token_weights = self.token_projection @ weights[:token_component_count]
        color_weights = weights[token_component_count:].view(2, -1)  # unblurred, blurred
        color_tables = torch.tensordot(color_weights, self.color_projection, dims=1)
        background_logits = self.background @ weights
        return token_weights, color_tables, -background_logits.view(GRID_SIZE, GRID_SIZE)


def _compute_color_projection(
    pixels: UInt8[Tensor, "frame 3 size size"],
) -> Float[Tensor, "component level level level"]:
    """Return lookup tables for the whitened principal components of the cells' weights on the table's nodes."""
    node_tables = torch.eye(COLOR_LEVELS**3).unflatten(1, COLOR_TABLE_SHAPE)
    node_weights = look_up_colors(node_tables, pixels)
    whitening = _compute_whitening(node_weights.flatten(2).mT, COLOR_COMPONENT_COUNT)
    return whitening.T.unflatten(1, COLOR_TABLE_SHAPE).contiguous()


def _compute_whitening(
    values: Float[Tensor, "frame cell width"],
    max_count: int,
) -> Float[Tensor, "width component"]:
    """Return the projection to unit-variance principal components of each cell's deviation from its mean."""
    deviations = (values - values.mean(dim=0)).flatten(0, 1)
    covariance = deviations.T @ deviations / len(deviations)
    variances, components = torch.linalg.eigh(covariance.double())  # In float32 it may not converge.
    max_variance = float(variances[-1])
    min_variance = max(MIN_VARIANCE, MIN_RELATIVE_VARIANCE * max_variance)
    stds = variances[-max_count:].clamp(min=min_variance).sqrt()
    return (components[:, -max_count:] / stds).float()
