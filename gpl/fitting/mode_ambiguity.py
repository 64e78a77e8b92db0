"""How much a frame's state leaves its mode undetermined. A plan matters most in the ambiguous frames."""

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import NearestNeighbors

from gpl.data.table import FrameTable
from gpl.nn.normalization import Normalizer

NEIGHBOR_COUNT = 10
MAX_FOLD_COUNT = 5
MAX_REFERENCE_ROWS = 10_000  # among which a frame's neighbors are searched


def compute_mode_ambiguity(table: FrameTable, modes: Int[np.ndarray, "frame"]) -> Float[np.ndarray, "frame"]:
    """Return the fraction of each frame's nearest states, in other episodes of its task, that have another mode.

    Args:
        table: The demos.
        modes: Each frame's mode.

    Returns:
        Values in [0, 1]. They are 0 in a task with one episode or one mode.
    """
    normalizer = Normalizer.from_values(table.state)
    states = normalizer.normalize(torch.from_numpy(table.state)).numpy()
    ambiguity = np.zeros(len(table))
    for task in range(len(table.tasks)):
        rows = np.flatnonzero(table.task == task)
        ambiguity[rows] = _compute_task_ambiguity(states[rows], modes[rows], table.episode[rows])
    return ambiguity


def _compute_task_ambiguity(states: np.ndarray, modes: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    ambiguity = np.zeros(len(states))
    episode_count = len(np.unique(episodes))
    if episode_count == 1 or np.ptp(modes) == 0:
        return ambiguity

    folds = GroupKFold(min(MAX_FOLD_COUNT, episode_count))
    for other_indices, query_indices in folds.split(states, groups=episodes):
        stride = len(other_indices) // MAX_REFERENCE_ROWS + 1
        reference_indices = other_indices[::stride]
        neighbor_count = min(NEIGHBOR_COUNT, len(reference_indices))
        neighbor_search = NearestNeighbors(n_neighbors=neighbor_count)
        neighbor_search.fit(states[reference_indices])
        neighbors = neighbor_search.kneighbors(states[query_indices], return_distance=False)
        neighbor_modes = modes[reference_indices[neighbors]]
        has_other_mode = neighbor_modes != modes[query_indices, None]
        ambiguity[query_indices] = has_other_mode.mean(axis=1)
    return ambiguity
