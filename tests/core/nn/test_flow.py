"""Rectified flow toward a single point, for which the velocity is known exactly."""

import pytest
import torch

from gpl.nn import flow

TARGET = torch.tensor([[[2.0, -1.0]]])


def compute_exact_velocity(samples, time):
    return (samples - TARGET) / time[..., None]


def test_the_exact_velocity_has_zero_loss():
    time = torch.tensor([[0.2, 0.5, 1.0]])
    errors = flow.compute_squared_error(compute_exact_velocity, TARGET, torch.randn(1, 3, 2), time)
    torch.testing.assert_close(errors, torch.zeros(1, 3, 2))


@pytest.mark.parametrize("step_count", [1, 4])
def test_integration_maps_any_noise_to_the_target(step_count):
    samples = flow.integrate_velocity(compute_exact_velocity, torch.randn(1, 3, 2), step_count)
    torch.testing.assert_close(samples, TARGET.expand(1, 3, 2))
