"""Rectified flow, for plans and for actions, with noise at t = 1 as in π0.

x_t = (1 - t) x_0 + t ε        v = dx_t/dt = ε - x_0
"""

from collections.abc import Callable

import torch
from torch import Tensor

type Velocity = Callable[[Tensor, Tensor], Tensor]
"""v(x_t, t), with the shape of x_t. The shape of t is a prefix of the shape of x_t."""


def add_noise(clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Return x_t.

    Args:
        clean: The data, x_0. It is broadcast against `noise`.
        noise: Standard normal samples, ε.
        time: The flow times, t. Their shape is a prefix of the result's.
    """
    trailing_shape = (1,) * (clean.ndim - time.ndim)
    return torch.lerp(clean, noise, time.reshape(time.shape + trailing_shape))


def compute_squared_error(velocity: Velocity, clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Return the flow-matching loss of each element, (v(x_t, t) - (ε - x_0))², for the arguments of `add_noise`."""
    predicted_velocity = velocity(add_noise(clean, noise, time), time)
    target_velocity = noise - clean
    return (predicted_velocity - target_velocity).square()


def integrate_velocity(velocity: Velocity, noise: Tensor, step_count: int) -> Tensor:
    """Integrate from noise at t = 1 to data at t = 0, with Euler steps.

    Args:
        velocity: The velocity field. It is evaluated at t = 1, 1 - 1 / step_count, ..., 1 / step_count.
        noise: The initial values, of shape [batch, sample, ...].
        step_count: The number of Euler steps.

    Returns:
        Samples of the data, with the shape of `noise`.
    """
    samples = noise
    for step in range(step_count):
        time = samples.new_full(samples.shape[:2], 1 - step / step_count)
        samples = torch.add(samples, velocity(samples, time), alpha=-1 / step_count)
    return samples
