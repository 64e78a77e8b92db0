"""An episode's states, as a request or a classifier reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float


class Trajectory(Protocol):
    """An episode of a dataset, or one that an agent ran."""

    @property
    def task(self) -> str:
        """The task's text."""

    @property
    def states(self) -> Sequence[np.ndarray] | np.ndarray:
        """The state at each step, in the robot's units."""


@dataclass(frozen=True)
class DemoTrajectory:
    """The `Trajectory` of one episode of a dataset."""

    task: str
    states: Float[np.ndarray, "frame state"]
