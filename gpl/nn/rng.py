"""Seeded random number generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def make_generator(*keys: int) -> torch.Generator:
    """Return a CPU generator that is seeded by the non-negative `keys`. Different keys give independent streams.

    NumPy pads short keys with zeros, so (1,) and (1, 0) give the same stream.
    """
    (seed,) = np.random.SeedSequence(keys).generate_state(1)
    return torch.Generator().manual_seed(int(seed))


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed the global CPU generator, which initializes the weights of new modules, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
