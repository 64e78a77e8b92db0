"""Parametrization of a test over devices."""

import pytest
import torch

parametrize_device = pytest.mark.parametrize(
    "device",
    [
        pytest.param(torch.device("cpu"), id="cpu"),
        pytest.param(torch.device("cuda:0"), id="cuda", marks=pytest.mark.cuda),
    ],
)
