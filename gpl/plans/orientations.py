"""Removal of the discontinuities between equal orientations: the quaternions q and -q, and the angles π and -π."""

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import circmean

from gpl.data.table import FrameTable
from gpl.plans.signals import compute_step_sizes

QUATERNION_SIZE = 4
QUATERNION_NORM_TOLERANCE = 0.05
MAX_NORM_ERROR_RATIO = 10  # to the smallest error of any four adjacent dimensions
MIN_NORM_ERROR = 1e-6  # the rounding error of float32
MAX_SIGN_CHANGE_DOT_PRODUCT = -0.5  # between the quaternions of two consecutive rows
ANGLE_PERIODS = (2 * np.pi, 360)
MIN_WRAPPED_RANGE = 0.9  # periods
MAX_WRAPPED_RANGE = 1.01  # periods


def unwrap_orientations(angles: Float[np.ndarray, "frame angle"]) -> Float[np.ndarray, "frame angle"]:
    """Return a continuous copy of dimensions that are known to be one quaternion, or angles."""
    if angles.shape[1] == QUATERNION_SIZE and _find_quaternions(angles):
        return _align_quaternion_signs(angles)

    angles = angles.copy()
    for column in angles.T:
        for period in ANGLE_PERIODS:
            if _is_about_one_period(np.ptp(column), period):
                column[:] = _move_branch_cut(column, period)
    return angles


def unwrap_states(table: FrameTable) -> Float[np.ndarray, "frame state"]:
    """Return a copy of the states without sign changes of quaternions and wraps of angles. It needs no names."""
    states = table.state.copy()
    for dimensions in _find_quaternions(states):
        quaternions = states[:, dimensions]
        dot_products = (quaternions[1:] * quaternions[:-1]).sum(1)
        if dot_products.min(initial=1) < MAX_SIGN_CHANGE_DOT_PRODUCT:
            states[:, dimensions] = _align_quaternion_signs(quaternions)

    max_steps = compute_step_sizes(table, states).max(0, initial=0)
    for column, max_step in zip(states.T, max_steps, strict=True):
        for period in ANGLE_PERIODS:
            if _is_about_one_period(max_step, period) and _is_about_one_period(np.ptp(column), period):
                column[:] = _move_branch_cut(column, period)
    return states


def _find_quaternions(values: Float[np.ndarray, "frame size"]) -> list[slice]:
    """Return disjoint slices of four adjacent dimensions that have unit norm in every frame."""
    if values.shape[1] < QUATERNION_SIZE:
        return []
    norms = np.sqrt(sliding_window_view(values**2, QUATERNION_SIZE, axis=1).sum(-1))
    errors = np.abs(norms - 1).max(0)
    # A window that replaces a small component by an adjacent dimension has nearly unit norm too.
    max_error = min(QUATERNION_NORM_TOLERANCE, MAX_NORM_ERROR_RATIO * max(errors.min(), MIN_NORM_ERROR))
    quaternions: list[slice] = []
    for start in np.flatnonzero(errors <= max_error):
        if not quaternions or start >= quaternions[-1].stop:
            quaternions.append(slice(start, start + QUATERNION_SIZE))
    return quaternions


def _align_quaternion_signs(quaternions: Float[np.ndarray, "frame 4"]) -> Float[np.ndarray, "frame 4"]:
    _, eigenvectors = np.linalg.eigh(quaternions.T @ quaternions)
    mean_quaternion = eigenvectors[:, -1]
    return np.where(quaternions @ mean_quaternion[:, None] < 0, -quaternions, quaternions)


def _is_about_one_period(difference: float | np.number, period: float) -> bool:
    return MIN_WRAPPED_RANGE * period < float(difference) < MAX_WRAPPED_RANGE * period


def _move_branch_cut(angles: Float[np.ndarray, "frame"], period: float) -> Float[np.ndarray, "frame"]:
    """Wrap `angles` to the period that is centered on their circular mean."""
    branch_cut = circmean(angles, period) - period / 2
    return (angles - branch_cut) % period + branch_cut
