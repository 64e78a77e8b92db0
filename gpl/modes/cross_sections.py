"""The cross-sections of a bundle of trajectories: where each passes each point of their mean trajectory."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

SECTION_COUNT = 48
TANGENT_HALF_WINDOW = 4  # sections
MIN_TANGENT_NORM = 1e-9


def compute_cross_sections(
    trajectories: Float[np.ndarray, "episode point pose"],
) -> Float[np.ndarray, "section episode pose"]:
    """Return each trajectory's lateral offset from the mean trajectory, at `SECTION_COUNT` points along it.

    Trajectories are aligned by dynamic time warping, so a detour does not shift the sections that follow it.
    """
    template_points = np.linspace(0, trajectories.shape[1] - 1, SECTION_COUNT).round().astype(int)
    template = trajectories[:, template_points].mean(0)
    crossing_points = _find_crossing_points(trajectories, template)
    poses = trajectories[np.arange(len(trajectories)), crossing_points]

    # The component along the template measures only how far an episode got, or where it stopped.
    offsets = poses - template[:, None]
    tangents = _compute_tangents(template)[:, None]
    return offsets - (offsets * tangents).sum(-1, keepdims=True) * tangents


def _find_crossing_points(
    trajectories: Float[np.ndarray, "episode point pose"], template: Float[np.ndarray, "section pose"]
) -> Int[np.ndarray, "section episode"]:
    """Return the first point of each trajectory that is aligned with each section or a later one, else its last."""
    episode_count, point_count, _ = trajectories.shape
    total_costs = np.zeros((point_count + 1, episode_count, len(template)))
    for point in range(point_count):
        costs = cdist(trajectories[:, point], template, "sqeuclidean")
        total_costs[point + 1] = costs + np.minimum.accumulate(total_costs[point], axis=1)

    # The backward pass selects the non-decreasing sequence of sections with the minimum total cost.
    sections = np.arange(len(template))
    aligned_sections = np.full(episode_count, sections[-1])
    crossing_points = np.full((len(template), episode_count), point_count - 1)
    for point in reversed(range(point_count)):
        is_reachable = sections <= aligned_sections[:, None]
        aligned_sections = np.where(is_reachable, total_costs[point + 1], np.inf).argmin(1)
        crossing_points[sections[:, None] <= aligned_sections] = point
    return crossing_points


def _compute_tangents(template: Float[np.ndarray, "section pose"]) -> Float[np.ndarray, "section pose"]:
    sections = np.arange(len(template))
    later_poses = template.take(sections + TANGENT_HALF_WINDOW, axis=0, mode="clip")
    earlier_poses = template.take(sections - TANGENT_HALF_WINDOW, axis=0, mode="clip")
    chords = later_poses - earlier_poses
    return chords / np.linalg.norm(chords, axis=1, keepdims=True).clip(MIN_TANGENT_NORM)
