"""Recursive partitioning that keeps a split only if it is found again in random subsamples of the episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from gpl.modes.trajectory_features import EpisodeIndices

SUBSAMPLE_COUNT = 20
SUBSAMPLE_FRACTION = 0.8  # drawn without replacement, since duplicates would be dense groups to the gap test
SUBSAMPLE_SEED = 0  # It is constant, so that the modes depend only on the demos.
MIN_CONFIDENCE = 0.5
MIN_JACCARD_INDEX = 0.8  # of each side of two splits that count as equal

type Split = Bool[np.ndarray, "episode"]
"""The mask of the episodes on the upper side of a split."""


class SplitFinder(Protocol):
    """A search for the splits of a set of episodes."""

    def __call__(self, episodes: EpisodeIndices, min_size: int) -> Iterator[Split]:
        """Yield the significant splits with at least `min_size` episodes on each side, from the most significant."""


@dataclass(frozen=True)
class Cluster:
    """The episodes of one mode, or of one option of a decision.

    Attributes:
        episodes: Their sorted indices.
        confidence: The fraction of the subsamples that reproduce the least stable of the splits that delimit them.
    """

    episodes: EpisodeIndices
    confidence: float = 1.0


def split_once(cluster: Cluster, find_splits: SplitFinder, min_size: int, is_resampled: bool = True) -> list[Cluster]:
    """Split a cluster at its most significant split, if that is stable.

    Args:
        cluster: The episodes to split.
        find_splits: The search for splits.
        min_size: The minimum number of episodes on each side.
        is_resampled: Whether `MIN_CONFIDENCE` of the subsamples must reproduce the split.

    Returns:
        The lower and the upper side, or only `cluster`.
    """
    episodes = cluster.episodes
    split = next(find_splits(episodes, min_size), None) if len(episodes) >= 2 * min_size else None
    if split is None:
        return [cluster]

    confidence = cluster.confidence
    if is_resampled:
        confidence = min(confidence, _compute_split_confidence(episodes, split, find_splits, min_size))
    if confidence < MIN_CONFIDENCE:
        return [cluster]
    return [Cluster(episodes[~split], confidence), Cluster(episodes[split], confidence)]


def split_recursively(
    cluster: Cluster, find_splits: SplitFinder, min_size: int, is_resampled: bool = True
) -> list[Cluster]:
    """Apply `split_once`, with the same arguments, until no part can be split."""
    sides = split_once(cluster, find_splits, min_size, is_resampled)
    if len(sides) == 1:
        return sides
    return [part for side in sides for part in split_recursively(side, find_splits, min_size, is_resampled)]


def iter_subsamples(episode_count: int) -> Iterator[EpisodeIndices]:
    """Yield `SUBSAMPLE_COUNT` random subsets of `range(episode_count)`."""
    rng = np.random.default_rng(SUBSAMPLE_SEED)
    for _ in range(SUBSAMPLE_COUNT):
        yield rng.choice(episode_count, round(SUBSAMPLE_FRACTION * episode_count), replace=False)


def compute_unsplit_confidence(episodes: EpisodeIndices, find_splits: SplitFinder, min_size: int) -> float:
    """Return the fraction of the subsamples of `episodes` that have no split."""
    if len(episodes) < 2 * min_size:
        return 1.0
    subsample_min_size = int(SUBSAMPLE_FRACTION * min_size)
    unsplit_count = 0
    for indices in iter_subsamples(len(episodes)):
        unsplit_count += next(find_splits(episodes[indices], subsample_min_size), None) is None
    return unsplit_count / SUBSAMPLE_COUNT


def _compute_split_confidence(episodes: EpisodeIndices, split: Split, find_splits: SplitFinder, min_size: int) -> float:
    subsample_min_size = int(SUBSAMPLE_FRACTION * min_size)
    reproduced_count = 0
    for indices in iter_subsamples(len(episodes)):
        reproduced_count += _is_reproduced(episodes[indices], split[indices], find_splits, subsample_min_size)
    return reproduced_count / SUBSAMPLE_COUNT


def _is_reproduced(episodes: EpisodeIndices, split: Split, find_splits: SplitFinder, min_size: int) -> bool:
    """Return whether a search finds `split`, either directly or after splits that are nested in one of its sides.

    Three groups on a line have two gaps, and chance determines which of them a search finds first.
    """
    found_splits = []
    for found_split in find_splits(episodes, min_size):
        if _is_same_split(split, found_split):
            return True
        found_splits.append(found_split)
    if not found_splits:
        return False
    for side in (found_splits[0], ~found_splits[0]):
        is_other_side_nested = len(np.unique(split[~side])) == 1
        smaller_count = min(np.sum(split[side]), np.sum(~split[side]))
        if is_other_side_nested and smaller_count >= min_size:
            return _is_reproduced(episodes[side], split[side], find_splits, min_size)
    return False


def _is_same_split(split: Split, other_split: Split) -> bool:
    """Return whether both sides match, in either order."""
    if np.mean(split == other_split) < 0.5:
        other_split = ~other_split
    mismatch_count = np.sum(split != other_split)
    smaller_intersection = min(np.sum(split & other_split), np.sum(~split & ~other_split))
    return bool(smaller_intersection >= MIN_JACCARD_INDEX * (smaller_intersection + mismatch_count))
