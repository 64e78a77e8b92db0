"""The poses at which every episode reverses direction, such as the bottom of each button press.

They take the role of the contact poses in episodes that have no gripper event.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.signal import find_peaks

MIN_PROMINENCE = 0.25  # times `Arm.scale`
PEAK_WIDTH_DEPTH = 0.2  # the fraction of its prominence at which a peak's width is measured
MIN_CONSISTENT_FRACTION = 0.9  # of the episodes, which must have the same number of peaks


def find_turning_poses(
    trajectories: Float[np.ndarray, "episode point pose"],
) -> Float[np.ndarray, "episode turning_point pose"]:
    """Return the poses at the maxima and minima of each dimension that has as many of them in nearly all episodes."""
    dimension_signals = np.moveaxis(trajectories, -1, 0)
    peak_points = [_find_common_peaks(signals) for signals in (*dimension_signals, *-dimension_signals)]
    return np.take_along_axis(trajectories, np.concatenate(peak_points, 1)[..., None], axis=1)


def _find_common_peaks(signals: Float[np.ndarray, "episode point"]) -> Int[np.ndarray, "episode peak"]:
    """Return the points of each signal's peaks. A signal with an atypical number of peaks gets the median points."""
    peaks = [_find_peak_centers(signal) for signal in signals]
    peak_count = np.bincount(list(map(len, peaks))).argmax()
    typical_peaks = [points for points in peaks if len(points) == peak_count]
    if len(typical_peaks) < MIN_CONSISTENT_FRACTION * len(signals):
        return np.zeros((len(signals), 0), int)
    median_points = np.median(typical_peaks, 0).astype(int)
    return np.array([points if len(points) == peak_count else median_points for points in peaks])


def _find_peak_centers(signal: Float[np.ndarray, "point"]) -> Int[np.ndarray, "peak"]:
    """Return the midpoint of each peak's width, since on a plateau noise determines the position of the maximum."""
    _, properties = find_peaks(signal, prominence=MIN_PROMINENCE, width=0, rel_height=PEAK_WIDTH_DEPTH)
    midpoints = (properties["left_ips"] + properties["right_ips"]) / 2
    return midpoints.round().astype(int)
