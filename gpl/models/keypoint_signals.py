"""Two signals about the plan that is being executed, computed from the keypoints that it maps to.

    confidence   the visibility of the least visible keypoint, in [0, 1]
    drift        the largest distance of a visible keypoint from the plan's prediction, in that keypoint's standard
                 deviations over the demos

An occluded target lowers the confidence and leaves the drift at 0. A moved target raises the drift, also when the robot
moved it. A mode with no plan-to-pixel map has a confidence of -1, so that a meta-policy can tell that its drift of 0
confirms nothing.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.backbone import Context
from gpl.models.estimator import TRACKING_FEATURE_COUNT, PlanEstimator

MAX_DRIFT = 3.0
UNMAPPED_CONFIDENCE = -1


def compute_keypoint_signals(
    estimator: PlanEstimator | None,
    context: Context,
    plans: Float[Tensor, "batch plan"],
    modes: Int[Tensor, "batch"],
    is_anchored: Bool[Tensor, "batch"] | None,
) -> Float[Tensor, "batch 2"]:
    """Return each row's confidence and drift.

    Args:
        estimator: The run's estimator, or None for a run of format 2 or 3.
        context: The base's features, not standardized and with pixels.
        plans: The normalized plans that are being executed.
        modes: Their modes.
        is_anchored: As in `PlanEstimator.detect_for_plans`.
    """
    if estimator is None or not estimator.layout.keypoint_cameras:
        zeros = plans.new_zeros(len(plans))
        return torch.stack([zeros + UNMAPPED_CONFIDENCE, zeros], dim=1)

    keypoints = estimator.detect_for_plans(context, plans, modes, is_anchored)
    tracking = estimator.compute_tracking(keypoints, plans, modes)
    _, offsets, visibilities = tracking.unflatten(1, (-1, TRACKING_FEATURE_COUNT)).split([2, 2, 1], dim=-1)
    has_pixel_map = estimator.has_pixel_map[modes]
    confidence = torch.where(has_pixel_map, visibilities[..., 0], 1).amin(dim=1)
    confidence = torch.where(has_pixel_map.any(dim=1), confidence, UNMAPPED_CONFIDENCE)
    drift = torch.where(has_pixel_map, offsets.norm(dim=-1), 0).amax(dim=1)
    return torch.stack([confidence, drift.clamp(max=MAX_DRIFT)], dim=1)
