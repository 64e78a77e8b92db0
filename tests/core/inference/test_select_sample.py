"""The selection of one plan among a scene's samples."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.inference.selection import select_sample


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.floats(0, 1, exclude_max=True))
def test_a_mode_of_zero_weight_is_never_selected(mode_indices, uniform_sample):
    modes = torch.tensor(mode_indices)
    plans = torch.randn(len(modes), 2)
    candidate_mask = torch.ones(len(modes), dtype=torch.bool)
    expected_mode = modes[len(modes) // 2]

    def compute_log_weights(draw_indices):
        return np.where(modes[draw_indices] == expected_mode, 0, -np.inf)

    selected_index = select_sample(plans, modes, candidate_mask, compute_log_weights, uniform_sample)
    assert modes[selected_index] == expected_mode


@pytest.mark.parametrize("uniform_sample", [0, 0.5, 0.99])
def test_the_medoid_is_selected_and_not_an_outlier(uniform_sample):
    plans = torch.tensor([[9.0], [1.0], [1.1], [1.2], [1.15]])
    modes = torch.zeros(len(plans), dtype=torch.long)
    candidate_mask = torch.ones(len(plans), dtype=torch.bool)
    assert select_sample(plans, modes, candidate_mask, None, uniform_sample) == 4
