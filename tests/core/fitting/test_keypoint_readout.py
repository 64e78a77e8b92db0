"""The readout from keypoints on a few first frames."""

import numpy as np
import torch

from gpl.fitting.keypoint_readout import fit_keypoint_readout

FRAME_COUNT = 25
BLOCKS = [4, 2, 3, 20]  # the state, one keypoint, its second-order terms and its crop


def test_state_is_read_only_for_the_dimension_that_depends_on_it():
    features = torch.randn(FRAME_COUNT, sum(BLOCKS))
    plans = features[:, [4, 0]] + 0.1 * torch.randn(FRAME_COUNT, 2)
    fit = fit_keypoint_readout(features, plans, np.arange(FRAME_COUNT), BLOCKS, 1, np.ones(FRAME_COUNT, bool))
    assert fit.weight[:, 0].nonzero().flatten().tolist() == [4, 5, 6, 7, 8]
    assert fit.weight[4, 0] > 0.9
    assert fit.weight[0, 1] > 0.9
