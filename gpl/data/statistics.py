"""The statistics of a robot's states and actions, and their comparison with a base's and with a live state."""

from typing import Self

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel

from gpl.data.table import FrameTable
from gpl.errors import DatasetError, ObservationError
from gpl.nn.normalization import NormalizationMethod, Normalizer
from gpl.task import ACTION, STATE

# Limits on the demos' statistics, in spreads of the base's, for the two to be of one robot.
MAX_CENTER_OFFSET = 5
MAX_SPREAD_RATIO = 5
NARROW_SPREAD_QUANTILE = 0.75  # Demos may barely move some dimensions, so this fraction must be too narrow.

# Limits on a live state, for it to be in the demos' units.
MAX_STATE_HALF_WIDTHS = 3  # from the midpoint of the expected range
STATE_MARGIN_FRACTION = 0.05  # of the largest half width, for the dimensions that barely vary
STATE_TOLERANCE = 1e-6
MIN_STATE_NORM_FRACTION = 0.25  # of the smallest norm in the demos

type Vectors = Float[np.ndarray, "frame size"]


def compute_range(values: Vectors, scale: float = 1) -> Normalizer:
    """Return the midpoint of each dimension's range, and its half width times `scale`."""
    midpoints = (values.max(axis=0) + values.min(axis=0)) / 2
    half_widths = scale * np.ptp(values, axis=0) / 2
    return Normalizer(center=midpoints.tolist(), spread=half_widths.tolist())


class ActionExtremes(BaseModel, frozen=True):
    """The extremes of the demos' actions, in the robot's units, from which a robot's safety limits are computed.

    Attributes:
        range: The midpoint and half width of each action dimension.
        max_offsets: The largest distance from each action dimension to the state dimension with its name or, failing
            that, its index. It is None if there is no such dimension, and meaningful only for a position target.
    """

    range: Normalizer
    max_offsets: tuple[float | None, ...]

    @classmethod
    def from_table(cls, table: FrameTable) -> Self:
        """Compute the extremes over all frames of `table`."""
        state_size = table.state.shape[1]
        state_names = table.demos.get_dimension_names(STATE)[:state_size]
        state_indices = {name: index for index, name in enumerate(state_names)}
        action_names = dict(enumerate(table.demos.get_dimension_names(ACTION)))
        max_offsets: list[float | None] = []
        for action_index, values in enumerate(table.action.T):
            state_index = state_indices.get(action_names.get(action_index, ""), action_index)
            if state_index < state_size:
                max_offsets.append(float(np.abs(values - table.state[:, state_index]).max()))
            else:
                max_offsets.append(None)
        return cls(range=compute_range(table.action), max_offsets=tuple(max_offsets))


def choose_normalizer(
    key: str,
    values: Vectors,
    base_normalizer: Normalizer | None,
    method: NormalizationMethod,
    max_size: int,
) -> Normalizer:
    """Return the base's normalizer if it has one, and otherwise one computed from the demos.

    Args:
        key: The feature's name, for error messages.
        values: The feature in each frame of the demos.
        base_normalizer: The base's statistics of the feature.
        method: The base's normalization method.
        max_size: The number of dimensions that the base pads the feature to.

    Raises:
        DatasetError: If the base cannot take a feature of this size.
    """
    size = values.shape[1]
    if base_normalizer is None:
        if size > max_size:
            raise DatasetError(f"The dataset's {key} has {size} dimensions, but this base takes at most {max_size}.")
        return Normalizer.from_values(values, method)
    base_size = len(base_normalizer)
    if size != base_size:
        raise DatasetError(
            f"The dataset's {key} has {size} dimensions, but the base was tuned on {base_size}. Set `robot: new`."
        )
    return base_normalizer


def describe_mismatch(
    key: str,
    values: Vectors,
    base_normalizer: Normalizer | None,
    method: NormalizationMethod,
) -> str | None:
    """Return a clause that says how a feature differs from the base's in size or scale, or None if it does not.

    Args:
        key: The feature's name.
        values: The feature in each frame of the demos.
        base_normalizer: The base's statistics of the feature. Without them there is no mismatch.
        method: The base's normalization method.
    """
    if base_normalizer is None:
        return None
    size = values.shape[1]
    if size != len(base_normalizer):
        return f"{key} has {size} dimensions, and the base was tuned on {len(base_normalizer)}"

    demo_normalizer = Normalizer.from_values(values, method)
    center_differences = np.subtract(demo_normalizer.center, base_normalizer.center)
    center_offsets = np.abs(center_differences) / base_normalizer.spread
    is_varying = np.ptp(values, axis=0) > 0
    spread_ratios = np.divide(demo_normalizer.spread, base_normalizer.spread)[is_varying]

    is_shifted = center_offsets.max() > MAX_CENTER_OFFSET
    is_wider = (spread_ratios > MAX_SPREAD_RATIO).any()
    is_narrower = is_varying.any() and np.quantile(spread_ratios, NARROW_SPREAD_QUANTILE) < 1 / MAX_SPREAD_RATIO
    if is_shifted or is_wider or is_narrower:
        return f"{key} is on another scale than the base was tuned on"
    return None


def check_state_units(state: Float[np.ndarray, "state"], expected_range: Normalizer, min_demo_norm: float) -> None:
    """Check that a live state is plausible in the demos' units.

    Args:
        state: The state, in the robot's units.
        expected_range: The midpoint and half width of the expected states.
        min_demo_norm: The smallest norm of a state in the demos.

    Raises:
        ObservationError: If the state is far outside the range, or far smaller than any in the demos, as a state in
            radians is for demos in degrees.
    """
    advice = "Check the robot's units and calibration."
    midpoints = np.array(expected_range.center)
    half_widths = np.array(expected_range.spread)
    margin = STATE_MARGIN_FRACTION * half_widths.max()
    max_distances = MAX_STATE_HALF_WIDTHS * half_widths + margin + STATE_TOLERANCE
    is_outside = np.abs(state - midpoints) > max_distances
    if is_outside.any():
        index = np.flatnonzero(is_outside)[0]
        low = midpoints[index] - half_widths[index]
        high = midpoints[index] + half_widths[index]
        raise ObservationError(
            f"{STATE}[{index}] is {state[index]:.4g}, far outside the demos' {low:.4g} to {high:.4g}. {advice}"
        )

    norm = np.linalg.norm(state)
    if norm < MIN_STATE_NORM_FRACTION * min_demo_norm:
        raise ObservationError(
            f"{STATE} has norm {norm:.4g}, far below the demos' minimum of {min_demo_norm:.4g}, "
            f"as if it were in radians and the demos in degrees. {advice}"
        )
