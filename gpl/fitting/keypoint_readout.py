"""Fitting the readout from keypoints to a plan on first frames, of which a mode may have only a few dozen."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.models.ridge import RidgeFit, fit_robust_ridge

MAX_ERROR_RATIO = 0.8  # of the held-out error with all features to that with the keypoints alone, to use all


def fit_keypoint_readout(
    features: Float[Tensor, "frame feature"],
    plans: Float[Tensor, "frame plan"],
    episodes: Int[np.ndarray, "frame"],
    blocks: Sequence[int],
    keypoint_count: int,
    is_used: Bool[np.ndarray, "frame"],
) -> RidgeFit:
    """Fit each plan dimension on the keypoints' positions alone, unless the state and the crops clearly help.

    With few frames, a regression on all features fits the demos' noise: one of its many penalties and block scalings
    has a low held-out error by chance.

    Args:
        features: The result of `PlanEstimator.compute_features`.
        plans: The normalized plans.
        episodes: Each frame's episode.
        blocks: The sizes of the blocks of `features`: the state, each keypoint, the second-order terms, and any crops.
        keypoint_count: The number of keypoints.
        is_used: The frames to fit on.
    """
    full_fit = fit_robust_ridge(features, plans, episodes, blocks, is_used)
    if keypoint_count == 0:
        return full_fit
    state_size = blocks[0]
    position_blocks = blocks[1 : keypoint_count + 2]
    columns = slice(state_size, state_size + sum(position_blocks))
    position_fit = fit_robust_ridge(features[:, columns], plans, episodes, position_blocks, is_used)
    position_weight = torch.zeros_like(full_fit.weight)
    position_weight[columns] = position_fit.weight

    full_errors = (full_fit.held_out - plans)[is_used].abs().mean(dim=0)
    position_errors = (position_fit.held_out - plans)[is_used].abs().mean(dim=0)
    uses_all_features = full_errors < MAX_ERROR_RATIO * position_errors
    return RidgeFit(
        weight=torch.where(uses_all_features, full_fit.weight, position_weight),
        bias=torch.where(uses_all_features, full_fit.bias, position_fit.bias),
        held_out=torch.where(uses_all_features, full_fit.held_out, position_fit.held_out),
    )
