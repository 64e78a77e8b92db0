"""Keypoints: the image positions of the objects that a plan depends on, detected by their appearance.

A keypoint's heatmap is linear in the base's image tokens and in a lookup table over the pixels' colors:

    logit(u) = w · token(u) + table(color(u)) + blur(table'(color))(u) + prior(u | mode)

The appearance is the same at every position u, so the demos need not cover the workspace. The prior distinguishes
identical objects. Positions are (x, y) in [-1, 1], with x to the right and y down, in the base's input image.
"""

import math

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, embedding, grid_sample, interpolate

from gpl.backbone import THUMBNAIL_SIZE, Context

GRID_SIZE = 32  # cells on each side of a heatmap
COLOR_LEVELS = 6  # nodes of the lookup table on each of the red, green and blue axes
QUANTIZED_LEVELS = 32  # values of each color channel at which the table is evaluated
BLUR_STD = 0.07  # This and the radii are in image coordinates.
WINDOW_RADIUS = 0.22  # around the peak, for the soft-argmax
PRESENCE_SCALE = 0.5  # nats: the width of the transition from an absent object to a present one
MAX_KEYPOINTS = 6
CROP_SIZE = 6  # samples on each side of the crop around a keypoint
CROP_RADIUS = 0.16
CROP_FEATURE_COUNT = 3 * CROP_SIZE**2

type Heatmaps = Float[Tensor, "*batch grid grid"]
type Keypoints = Float[Tensor, "*batch 3"]
"""x, y, and a confidence in [0, 1]: the heatmap's probability within the window."""


def make_axis(size: int, device: torch.device | None = None) -> Float[Tensor, "size"]:
    """Return the centers of `size` equal cells that cover [-1, 1]."""
    return (2 * torch.arange(size, device=device) + 1) / size - 1


def make_grid(size: int, device: torch.device | None = None) -> Float[Tensor, "row column 2"]:
    """Return the (x, y) of each cell of a square grid."""
    axis = make_axis(size, device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)


def blur_maps(maps: Heatmaps, std: float = BLUR_STD) -> Heatmaps:
    """Apply a Gaussian filter whose standard deviation is in image coordinates."""
    axis = make_axis(GRID_SIZE, maps.device)
    scaled_distances = (axis[:, None] - axis) / std
    kernel = (-scaled_distances.square() / 2).softmax(dim=1)
    return kernel @ maps @ kernel.T


def resample_patches(values: Float[Tensor, "batch patch channel"]) -> Float[Tensor, "batch channel grid grid"]:
    """Interpolate values on a square, row-major grid of patches to the heatmap's grid."""
    side = math.isqrt(values.shape[1])
    patch_grid = values.mT.unflatten(2, (side, side))
    return interpolate(patch_grid, GRID_SIZE, mode="bilinear")


def look_up_colors(
    tables: Float[Tensor, "channel level level level"],
    pixels: UInt8[Tensor, "batch 3 size size"],
) -> Float[Tensor, "batch channel grid grid"]:
    """Return each table's trilinear interpolation at each pixel's color, averaged over each cell.

    The tables are interpolated once for every quantized color, which is several times faster than for every pixel.
    """
    dense_tables = interpolate(tables[None], QUANTIZED_LEVELS, mode="trilinear", align_corners=True)[0]
    quantized_pixels = pixels // (256 // QUANTIZED_LEVELS)
    red, green, blue = quantized_pixels.int().unbind(1)
    color_indices = (red * QUANTIZED_LEVELS + green) * QUANTIZED_LEVELS + blue
    values_by_color = dense_tables.flatten(1).T.contiguous()
    pixel_values = embedding(color_indices, values_by_color).permute(0, 3, 1, 2)
    return avg_pool2d(pixel_values, THUMBNAIL_SIZE // GRID_SIZE)


def locate_peaks(logits: Heatmaps) -> Keypoints:
    """Return the mean position within a window around the most probable region of each heatmap."""
    grid = make_grid(GRID_SIZE, logits.device).flatten(0, 1)
    probabilities = logits.flatten(-2).softmax(dim=-1)
    blurred_probabilities = blur_maps(probabilities.view_as(logits))
    peak_indices = blurred_probabilities.flatten(-2).argmax(dim=-1, keepdim=True)
    squared_distances = (grid[peak_indices] - grid).square().sum(dim=-1)
    window_probabilities = probabilities * (squared_distances < WINDOW_RADIUS**2)
    confidences = window_probabilities.sum(dim=-1, keepdim=True)
    positions = window_probabilities @ grid / confidences
    return torch.cat([positions, confidences], dim=-1)


def compute_peak_logits(logits: Heatmaps, keypoints: Keypoints) -> Float[Tensor, "*batch"]:
    """Return the log-sum-exp of each heatmap within the window of its `locate_peaks`. It is not normalized."""
    return logits.flatten(-2).logsumexp(dim=-1) + keypoints[..., 2].log()


class KeypointDetector(nn.Module):
    """Locates each keypoint in its camera's image.

    Args:
        cameras: For each keypoint, the index of its camera in a context.
        mode_count: The number of modes.
        context_width: The width of a token.
        patch_count: The number of tokens of one camera.

    Attributes:
        token_weights: Each keypoint's weights on an image token.
        color_tables: Each keypoint's two lookup tables: one is used directly, and the other's result is blurred.
        biases: Each mode's position prior, minus the logits of the demos' mean image.
        min_peak_logits: The peak below which each keypoint's object counts as absent, or None for no such threshold.
            Without one, the heatmap of a scene that lacks the object can be confident about anything else.
    """

    def __init__(self, cameras: tuple[int, ...], mode_count: int, context_width: int, patch_count: int) -> None:
        super().__init__()
        self.cameras = cameras
        self.patch_count = patch_count
        keypoint_count = len(cameras)
        table_shape = (COLOR_LEVELS, COLOR_LEVELS, COLOR_LEVELS)
        self.token_weights = nn.Buffer(torch.zeros(keypoint_count, context_width))
        self.color_tables = nn.Buffer(torch.zeros(keypoint_count, 2, *table_shape))
        self.biases = nn.Buffer(torch.zeros(mode_count, keypoint_count, GRID_SIZE, GRID_SIZE))
        self.min_peak_logits: Tensor | None
        self.register_buffer("min_peak_logits", None, persistent=False)  # A run stores it in its manifest.

    def forward(self, context: Context, modes: Int[Tensor, "batch mode"]) -> Float[Tensor, "batch mode keypoint 3"]:
        """Return the keypoints under the position prior of each of `modes`. The context is not standardized."""
        if not self.cameras:
            return self.biases.new_zeros(*modes.shape, 0, 3)
        logits = self.compute_heatmaps(context, modes)
        keypoints = locate_peaks(logits)
        if self.min_peak_logits is None:
            return keypoints
        margins = compute_peak_logits(logits, keypoints) - self.min_peak_logits
        confidences = keypoints[..., 2] * (margins / PRESENCE_SCALE).sigmoid()
        return torch.cat([keypoints[..., :2], confidences[..., None]], dim=-1)

    def compute_heatmaps(
        self, context: Context, modes: Int[Tensor, "batch mode"]
    ) -> Float[Tensor, "batch mode keypoint grid grid"]:
        """Return each keypoint's logits under the position prior of each of `modes`."""
        return self._compute_appearance_logits(context)[:, None] + self.biases[modes]

    def compute_shared_heatmaps(self, context: Context) -> Float[Tensor, "batch keypoint grid grid"]:
        """Return each keypoint's logits with the highest prior of any mode, so that all identical objects are peaks."""
        return self._compute_appearance_logits(context) + self.biases.amax(dim=0)

    def _compute_appearance_logits(self, context: Context) -> Float[Tensor, "batch keypoint grid grid"]:
        heatmaps = [self._compute_logits(context, index) for index in range(len(self.cameras))]
        return torch.stack(heatmaps, dim=1)

    def _compute_logits(self, context: Context, keypoint_index: int) -> Float[Tensor, "batch grid grid"]:
        assert context.pixels is not None
        camera = self.cameras[keypoint_index]
        first_token = camera * self.patch_count
        tokens = context.tokens[:, first_token : first_token + self.patch_count]
        patch_logits = tokens.float() @ self.token_weights[keypoint_index, :, None]
        token_logits = resample_patches(patch_logits)[:, 0]
        color_logits = look_up_colors(self.color_tables[keypoint_index], context.pixels[:, camera])
        sharp_logits, coarse_logits = color_logits.unbind(1)
        return token_logits + sharp_logits + blur_maps(coarse_logits)

    def sample_crops(
        self,
        pixels: UInt8[Tensor, "batch camera 3 size size"],
        keypoints: Float[Tensor, "batch mode keypoint 3"],
    ) -> Float[Tensor, "batch mode feature"]:
        """Return the colors around each keypoint, which show its object's orientation and what occludes it."""
        offsets = CROP_RADIUS * make_grid(CROP_SIZE, keypoints.device).flatten(0, 1)
        crops = [keypoints.new_zeros(*keypoints.shape[:2], 0)]  # There may be no keypoints.
        for index, camera in enumerate(self.cameras):
            positions = keypoints[:, :, index, None, :2] + offsets
            images = pixels[:, camera] / 255
            colors = grid_sample(images, positions, padding_mode="border", align_corners=False)
            crops.append(colors.transpose(1, 2).flatten(2))
        return torch.cat(crops, dim=-1)
