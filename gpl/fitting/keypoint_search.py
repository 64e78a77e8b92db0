"""Proposing keypoints without pixel labels or camera calibration.

If two components of a plan follow an object, some affine map takes them to that object's position in every demo's
first frame. Under that map the features at the mapped positions agree, so their mean is far from zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from gpl.models.keypoints import GRID_SIZE
from gpl.models.ridge import fit_ridge

MIN_EPISODES = 8  # that one search needs
MAX_SEARCH_EPISODES = 64
MAX_EPISODE_SETS = 8
MIN_STATE_GAIN = 0.2  # of a contact's variance. If the state explains more, the remainder is searched too.
MAX_TARGET_SIMILARITY = 0.95  # the canonical correlation above which two targets count as one
COMPONENT_COUNT = 2
MIN_SINGULAR_VALUE_RATIO = 1e-3  # to the largest. A weaker component is set to zero.
# A contact is constant if its standard deviation is below these tolerances.
CONSTANT_RELATIVE_TOLERANCE = 1e-6
CONSTANT_ABSOLUTE_TOLERANCE = 1e-12

MAP_SHAPE = (3, 2)  # The first two rows of an affine map are its linear part, and the last is its offset.
INITIAL_MAP_COUNT = 8000
MIN_INITIAL_SCALE = 0.1
INITIAL_SCALE_RANGE = 0.4
MAX_INITIAL_OFFSET = 0.7
KEPT_MAP_COUNT = 20
MUTATION_COUNT = 30  # of each kept map, at each radius
MUTATION_RADII = (0.1, 0.05, 0.03, 0.02, 0.01)

type Components = Float[Tensor, "episode 2"]
type AffineMaps = Float[Tensor, "map 3 2"]


@dataclass(frozen=True)
class SearchTarget:
    """Two standardized components of one contact, in some of the episodes.

    Attributes:
        episodes: The episodes' indices.
        values: The components in each of those episodes.
        dimensions: The contact's dimensions in a normalized plan.
    """

    episodes: Int[Tensor, "episode"]
    values: Components
    dimensions: list[int]

    @property
    def homogeneous_values(self) -> Float[Tensor, "episode 3"]:
        """`values` with a column of ones, as the input of an affine map."""
        ones = torch.ones(len(self.values), 1)
        return torch.cat([self.values, ones], dim=1)


def iter_targets(
    plans: Float[Tensor, "episode plan"],
    states: Float[Tensor, "episode state"],
    tasks: Int[Tensor, "episode"],
    modes: Int[Tensor, "episode"],
    contacts: Sequence[list[int]],
) -> Iterator[SearchTarget]:
    """Yield the distinct targets to search for: each contact, in each task's episodes and then in each mode's.

    Args:
        plans: The first frames' plans. The dimensions of one contact must have one unit.
        states: The first frames' normalized states.
        tasks: Each episode's task.
        modes: Each episode's mode.
        contacts: The dimensions of `plans` that may follow one object.
    """
    for episodes in _list_episode_sets(tasks, modes):
        earlier_values: list[Tensor] = []
        for dimensions in contacts:
            poses = plans[episodes][:, dimensions]
            for values in _iter_components(poses, states[episodes], modes[episodes]):
                similarities = [_compute_similarity(values, other) for other in earlier_values]
                if max(similarities, default=0) < MAX_TARGET_SIMILARITY:
                    earlier_values.append(values)
                    yield SearchTarget(episodes, values, dimensions)


def _compute_similarity(values: Components, other_values: Components) -> Float[Tensor, ""]:
    """Return the smallest canonical correlation between two sets of standardized components."""
    correlations = values.T @ other_values / len(values)
    return torch.linalg.svdvals(correlations)[-1]


def _list_episode_sets(tasks: Tensor, modes: Tensor) -> list[Int[Tensor, "episode"]]:
    """Return the largest sets among each task's episodes and, in a task with several modes, each mode's."""
    task_masks = []
    mode_masks = []
    for task in tasks.unique():
        is_in_task = tasks == task
        task_masks.append(is_in_task)
        task_modes = modes[is_in_task].unique()
        if len(task_modes) > 1:
            mode_masks += [is_in_task & (modes == mode) for mode in task_modes]
    episode_sets = [mask.nonzero()[:, 0] for mask in task_masks + mode_masks]
    large_sets = [episodes for episodes in episode_sets if len(episodes) >= MIN_EPISODES]
    large_sets.sort(key=len, reverse=True)
    return large_sets[:MAX_EPISODE_SETS]


def _iter_components(poses: Tensor, states: Tensor, modes: Tensor) -> Iterator[Components]:
    """Yield the poses along their two main directions within a mode, and again without the state's effect."""
    mode_means = [poses[modes == mode].mean(dim=0) for mode in modes]
    deviations = poses - torch.stack(mode_means)
    max_std = float(deviations.std(dim=0).max())
    magnitude = float(poses.abs().max())
    if max_std < CONSTANT_RELATIVE_TOLERANCE * magnitude + CONSTANT_ABSOLUTE_TOLERANCE:
        return
    yield _compute_components(poses, deviations)

    episodes = np.arange(len(poses))
    state_fit = fit_ridge(states, deviations, episodes, [states.shape[1]])
    residuals = deviations - state_fit.held_out
    state_gain = 1 - residuals.square().sum() / deviations.square().sum()
    if state_gain > MIN_STATE_GAIN:
        state_effect = states @ state_fit.weight + state_fit.bias
        yield _compute_components(poses - state_effect, deviations - state_effect)


def _compute_components(poses: Tensor, deviations: Tensor) -> Components:
    """Project `poses` onto the main directions of `deviations`, and whiten the result."""
    _, _, directions = torch.linalg.svd(deviations, full_matrices=False)
    components = poses @ directions[:COMPONENT_COUNT].T
    centered_components = components - components.mean(dim=0)
    left_vectors, singular_values, _ = torch.linalg.svd(centered_components, full_matrices=False)
    is_significant = singular_values > MIN_SINGULAR_VALUE_RATIO * singular_values[0]
    values = len(poses) ** 0.5 * left_vectors * is_significant
    missing_count = COMPONENT_COUNT - values.shape[1]
    return pad(values, (0, missing_count))


def search_positions(
    features: Float[Tensor, "frame cell channel"],
    target: SearchTarget,
    generator: torch.Generator,
) -> tuple[Float[Tensor, "episode 2"], float]:
    """Find the affine map from `target.values` to the image by random search. Gradient descent finds poor optima.

    Args:
        features: Whitened features, of which frame i is the first of episode i.
        target: The values to map.
        generator: The source of the candidate maps.

    Returns:
        The mapped position in each of the target's episodes, and the norm of the mean feature at those positions.
    """
    maps = _sample_initial_maps(generator)
    for radius in MUTATION_RADII:
        scores = _score_maps(maps, features, target)
        best_maps = maps[scores.topk(KEPT_MAP_COUNT).indices]
        parent_maps = best_maps.repeat(MUTATION_COUNT, 1, 1)
        noise = torch.randn(parent_maps.shape, generator=generator)
        maps = torch.cat([best_maps, parent_maps + radius * noise])
    best_score, best_index = _score_maps(maps, features, target).max(dim=0)
    positions = target.homogeneous_values @ maps[best_index]
    return positions, float(best_score)


def _sample_initial_maps(generator: torch.Generator) -> AffineMaps:
    maps = 2 * torch.rand(INITIAL_MAP_COUNT, *MAP_SHAPE, generator=generator) - 1
    uniform_samples = torch.rand(INITIAL_MAP_COUNT, 1, 1, generator=generator)
    maps[:, :2] *= MIN_INITIAL_SCALE + INITIAL_SCALE_RANGE * uniform_samples
    maps[:, 2] *= MAX_INITIAL_OFFSET
    return maps


def _score_maps(maps: AffineMaps, features: Tensor, target: SearchTarget) -> Float[Tensor, "map"]:
    """Return the norm of the mean feature at each map's positions. A position outside the image contributes zero."""
    episodes = target.episodes[:MAX_SEARCH_EPISODES]
    positions = target.homogeneous_values[:MAX_SEARCH_EPISODES] @ maps
    is_inside = (positions.abs() < 1).all(dim=-1)
    grid_positions = (positions + 1) / 2 * GRID_SIZE
    cells = grid_positions.long().clamp(0, GRID_SIZE - 1)
    columns, rows = cells.unbind(dim=-1)
    cell_indices = (episodes * GRID_SIZE + rows) * GRID_SIZE + columns
    mean_features = embedding_bag(
        cell_indices,
        features.flatten(0, 1),
        mode="sum",
        per_sample_weights=is_inside / len(episodes),
    )
    return mean_features.norm(dim=1)
