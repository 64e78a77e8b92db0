"""Statistics and intervals of state and action dimensions over time."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.ndimage import median_filter

from gpl.data.table import FrameTable

MIN_WITHIN_EPISODE_STD_RATIO = 0.2  # to the standard deviation over all frames
MAX_STATIONARY_MOTION = 0.02  # of the travel, between two motion samples
MOTION_SAMPLES_PER_SECOND = 10
MEDIAN_FILTER_SIZE = 3

BINARY_TOLERANCE = 0.1  # of a command's range, from either limit
MIN_BINARY_FRACTION = 0.98  # of all frames

MAX_LAG_SECONDS = 0.5  # from a command to its fingers
LAG_COUNT = 6
MAX_CORRELATION_ROWS = 50_000
MIN_COMMAND_CORRELATION = 0.6  # between a command and its fingers

COPY_TOLERANCE = 1e-5  # of a command's range
MIN_COPY_FRACTION = 0.999  # of the frames that are not an episode's first or last

type Signal = Float[np.ndarray, "frame"]


def compute_within_episode_std(table: FrameTable, values: Float[np.ndarray, "frame size"]) -> Float[np.ndarray, "size"]:
    """Return the root mean square, over the episodes, of each dimension's standard deviation in an episode."""
    episode_variances = [values[span].var(0, dtype=float) for span in table.spans]
    return np.sqrt(np.mean(episode_variances, 0))


def find_moving_dimensions(table: FrameTable, values: Float[np.ndarray, "frame size"]) -> list[int]:
    """Return the dimensions that vary within episodes. One that varies only between them is an idle joint."""
    total_std = values.std(0, dtype=float)
    is_varying = np.ptp(values, 0) > 0
    is_moving = compute_within_episode_std(table, values) > MIN_WITHIN_EPISODE_STD_RATIO * total_std
    return np.flatnonzero(is_varying & is_moving).tolist()


def compute_step_sizes(table: FrameTable, values: Float[np.ndarray, "frame size"]) -> Float[np.ndarray, "step size"]:
    """Return the absolute differences between the consecutive frames of each episode."""
    is_within_episode = np.diff(table.episode) == 0
    return np.abs(np.diff(values, axis=0))[is_within_episode]


def is_binary(command: Signal) -> bool:
    """Return whether `command` is nearly always at its minimum or its maximum."""
    distance_to_limit = np.minimum(command - command.min(), command.max() - command)
    is_at_limit = distance_to_limit < BINARY_TOLERANCE * np.ptp(command)
    return bool(np.mean(is_at_limit) > MIN_BINARY_FRACTION)


def is_copy_of_state(table: FrameTable, action: int, state: int) -> bool:
    """Return whether an action dimension equals a state dimension of the same frame, or of the next."""
    rows = np.flatnonzero(np.diff(table.episode) == 0)
    command = table.action[rows, action]
    tolerance = COPY_TOLERANCE * np.ptp(table.action[:, action])
    errors = [np.abs(table.state[rows + lag, state] - command) for lag in (0, 1)]
    return any(np.mean(error <= tolerance) > MIN_COPY_FRACTION for error in errors)


def shift_rows(table: FrameTable, rows: Int[np.ndarray, "row"], offsets: np.ndarray | int) -> np.ndarray:
    """Return `rows + offsets`, clipped to each row's episode."""
    episodes = table.episode[rows]
    return np.clip(rows + offsets, table.starts[episodes], table.ends[episodes] - 1)


def sample_lagged_states(table: FrameTable, action: int, state: int) -> tuple[Signal, Float[np.ndarray, "lag frame"]]:
    """Return a subsample of a command, and a state dimension at each of `LAG_COUNT` delays after it."""
    stride = len(table) // MAX_CORRELATION_ROWS + 1
    rows = np.arange(0, len(table), stride)
    lags = np.linspace(0, MAX_LAG_SECONDS * table.fps, LAG_COUNT).round().astype(int)
    lagged_rows = shift_rows(table, rows, lags[:, None])
    return table.action[rows, action], table.state[lagged_rows, state]


def compute_correlation(first: Signal, second: Signal) -> float:
    """Return Pearson's correlation, or 0 if either signal is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def compute_lagged_correlation(table: FrameTable, action: int, state: int) -> float:
    """Return the correlation of a state dimension with a command, at the lag that maximizes its magnitude."""
    command, lagged_states = sample_lagged_states(table, action, state)
    return max((compute_correlation(command, states) for states in lagged_states), key=abs)


def find_tracking_state(table: FrameTable, action: int, candidates: list[int]) -> int | None:
    """Return the state dimension of `candidates` that best correlates with a command, or None if none tracks it."""
    correlations = [abs(compute_lagged_correlation(table, action, state)) for state in candidates]
    if max(correlations, default=0) < MIN_COMMAND_CORRELATION:
        return None
    return candidates[int(np.argmax(correlations))]


def compute_filtered_limits(values: Signal) -> Float[np.ndarray, "2"]:
    """Return the minimum and the maximum without single-frame spikes, unless those are the only variation."""
    filtered_values = median_filter(values.astype(float), MEDIAN_FILTER_SIZE)
    if np.ptp(filtered_values) == 0:
        filtered_values = values
    return np.array([filtered_values.min(), filtered_values.max()])


def normalize_signal(values: Signal) -> Signal:
    """Map the filtered limits of `values`, which must not be constant, to 0 and 1."""
    low, high = compute_filtered_limits(values)
    return (values - low) / (high - low)


def compute_stationary_mask(values: Signal, fps: float) -> Bool[np.ndarray, "frame"]:
    """Return the frames after which `values`, in fractions of the travel, do not change."""
    stride = max(1, round(fps / MOTION_SAMPLES_PER_SECOND))
    motion = np.abs(values[stride:] - values[:-stride])
    is_stationary = np.zeros(len(values), bool)
    is_stationary[:-stride] = motion < MAX_STATIONARY_MOTION
    # The final frames repeat the last measured value, since a demo may end just after its grasp.
    is_stationary[-stride:] = is_stationary[-stride - 1 :][0]
    return is_stationary


def fill_short_gaps(mask: Bool[np.ndarray, "frame"], max_gap_length: int) -> Bool[np.ndarray, "frame"]:
    """Return a copy of `mask` in which each short false interval between two true values is true."""
    filled_mask = mask.copy()
    for start, end in find_true_intervals(~mask):
        is_interior = start > 0 and end < len(mask)
        if is_interior and end - start <= max_gap_length:
            filled_mask[start:end] = True
    return filled_mask


def find_true_intervals(mask: Bool[np.ndarray, "frame"]) -> list[list[int]]:
    """Return the start and the exclusive end of each interval of consecutive true values."""
    is_edge = np.diff(mask, prepend=False, append=False)
    return np.flatnonzero(is_edge).reshape(-1, 2).tolist()
