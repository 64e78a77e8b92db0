"""Detection of the one object near an image position, the anchor, among any number of identical objects.

Each sufficiently high local maximum of a heatmap is an object, and each cell belongs to the nearest object. Lowering
the other objects' cells to the background gives the heatmap of a scene that has only the anchored one.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import max_pool2d

from gpl.models.keypoints import GRID_SIZE, WINDOW_RADIUS, Heatmaps, Keypoints, blur_maps, locate_peaks, make_grid

ANCHOR_RADIUS = 0.18  # in image coordinates: the maximum distance from an anchor to its object's peak
SMOOTHING_STD = 0.05
PEAK_KERNEL_SIZE = 5  # A peak is the maximum of a square with this many cells on each side.
MIN_RELATIVE_HEIGHT = 0.5  # of a peak above the background, relative to the highest
MAX_PEAK_COUNT = 8  # The peaks nearest to the anchor include all that border on its object.


def locate_anchored_peaks(logits: Heatmaps, anchors: Float[Tensor, "*batch 2"]) -> Keypoints:
    """Return the keypoint of the object nearest to each anchor.

    Args:
        logits: The heatmaps.
        anchors: A position in each heatmap.

    Returns:
        The keypoints. The confidence is 0 where no object is within `ANCHOR_RADIUS`.
    """
    grid = make_grid(GRID_SIZE, logits.device).flatten(0, 1)
    cell_logits = logits.flatten(-2)
    background = cell_logits.median(dim=-1, keepdim=True).values
    is_peak = _find_peaks(logits - background[..., None]).flatten(-2)

    anchor_distances = (grid - anchors[..., None, :]).norm(dim=-1).masked_fill(~is_peak, torch.inf)
    peak_distances, peak_indices = anchor_distances.topk(MAX_PEAK_COUNT, largest=False)
    cell_distances = (grid - grid[peak_indices][..., None, :]).norm(dim=-1)
    cell_distances = cell_distances.masked_fill(peak_distances.isinf()[..., None], torch.inf)
    is_in_object = cell_distances[..., 0, :] <= cell_distances.amin(dim=-2).clamp(max=WINDOW_RADIUS)

    isolated_logits = torch.where(is_in_object, cell_logits, cell_logits.minimum(background))
    keypoints = locate_peaks(isolated_logits.view_as(logits))
    is_found = peak_distances[..., :1] < ANCHOR_RADIUS
    return torch.cat([keypoints[..., :2], keypoints[..., 2:] * is_found], dim=-1)


def _find_peaks(heights: Heatmaps) -> Bool[Tensor, "*batch grid grid"]:
    """Return the mask of the sufficiently high local maxima of `heights`, which are logits above the background."""
    smooth_heights = blur_maps(heights.relu(), SMOOTHING_STD)
    stacked_heights = smooth_heights.reshape(-1, 1, GRID_SIZE, GRID_SIZE)
    local_maxima = max_pool2d(stacked_heights, PEAK_KERNEL_SIZE, stride=1, padding=PEAK_KERNEL_SIZE // 2)
    min_heights = MIN_RELATIVE_HEIGHT * smooth_heights.amax(dim=(-2, -1), keepdim=True)
    return (smooth_heights == local_maxima.view_as(heights)) & (smooth_heights > min_heights)
