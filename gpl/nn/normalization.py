"""Normalization: x ↦ (x - center) / spread, for each dimension."""

from typing import Literal, Self

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, FiniteFloat
from torch import Tensor

type NormalizationMethod = Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]
"""The names of LeRobot's normalization modes."""

PERCENTILES = {"MIN_MAX": (0, 100), "QUANTILES": (1, 99), "QUANTILE10": (10, 90)}  # mapped to -1 and 1
MAX_NORMALIZED_VALUE = 10.0  # in magnitude, over the data that the statistics come from
MIN_SPREAD = 1e-7  # At or below this, a dimension is constant and is not scaled.


class Normalizer(BaseModel, frozen=True):
    """An affine map of each dimension of a vector.

    Attributes:
        center: The value that maps to 0.
        spread: The distance from `center` that maps to 1, such as a standard deviation or half of a range.
    """

    center: tuple[FiniteFloat, ...]
    spread: tuple[FiniteFloat, ...]

    @classmethod
    def from_values(cls, values: Float[np.ndarray, "frame size"], method: NormalizationMethod = "MEAN_STD") -> Self:
        """Compute the statistics over all frames.

        The spread of a nearly constant dimension is increased until no outlier exceeds `MAX_NORMALIZED_VALUE`.

        Args:
            values: One row for each frame.
            method: Which statistics to use. `IDENTITY` leaves every value unchanged.
        """
        values = values.astype(np.float64)
        if method == "IDENTITY":
            size = values.shape[1]
            return cls(center=(0,) * size, spread=(1,) * size)
        if method == "MEAN_STD":
            center = values.mean(axis=0)
            spread = values.std(axis=0)
        else:
            low, high = np.percentile(values, PERCENTILES[method], axis=0)
            center = (high + low) / 2
            spread = (high - low) / 2
        max_deviation = np.abs(values - center).max(axis=0)
        spread = np.maximum(spread, max_deviation / MAX_NORMALIZED_VALUE)
        spread = np.where(spread > MIN_SPREAD, spread, 1)
        return cls(center=center.tolist(), spread=spread.tolist())

    def __len__(self) -> int:
        return len(self.center)

    def normalize(self, values: Float[Tensor, "*batch size"]) -> Float[Tensor, "*batch size"]:
        """Map `values` from the data's units to normalized units."""
        center = values.new_tensor(self.center)
        spread = values.new_tensor(self.spread)
        return (values - center) / spread

    def unnormalize(self, values: Float[Tensor, "*batch size"]) -> Float[Tensor, "*batch size"]:
        """Map `values` from normalized units to the data's units."""
        center = values.new_tensor(self.center)
        spread = values.new_tensor(self.spread)
        return values * spread + center
