"""The grouping of episodes by which arms grasp.

Two patterns are distinct only if their trajectories or gripper openings differ too. Otherwise the rarer one is
attributed to the detection of the gripper events.
"""

import numpy as np
from jaxtyping import Float

from gpl.modes.stability import MIN_CONFIDENCE, Cluster, iter_subsamples
from gpl.modes.trajectory_features import EpisodeIndices, TrajectoryFeatures

MIN_EFFECT_SIZE = 2  # the difference of two means, divided by the sum of the standard deviations
STD_REGULARIZER = 0.05


def group_by_grasp_pattern(features: TrajectoryFeatures, episodes: EpisodeIndices, min_size: int) -> list[Cluster]:
    """Return a cluster for each distinct grasp pattern of at least `min_size` of `episodes`. It may omit episodes."""
    _, patterns, pattern_counts = np.unique(
        features.has_events[episodes], axis=0, return_inverse=True, return_counts=True
    )
    signals = np.concatenate([features.trajectories[episodes], features.openings[episodes]], -1)

    confidences: dict[int, float] = {}
    for pattern in np.argsort(-pattern_counts, kind="stable").tolist():
        if pattern_counts[pattern] < min_size:
            break
        pair_confidences = {
            other_pattern: _compute_pair_confidence(signals[patterns == pattern], signals[patterns == other_pattern])
            for other_pattern in confidences
        }
        confidence = min(pair_confidences.values(), default=1.0)
        if confidence >= MIN_CONFIDENCE:
            confidences = {other: min(confidences[other], pair_confidences[other]) for other in confidences}
            confidences[pattern] = confidence
    return [Cluster(episodes[patterns == pattern], confidences[pattern]) for pattern in sorted(confidences)]


def _compute_pair_confidence(
    signals: Float[np.ndarray, "episode point signal"], other_signals: Float[np.ndarray, "other_episode point signal"]
) -> float:
    """Return the fraction of the subsamples in which some signal differs by `MIN_EFFECT_SIZE` at some point."""
    is_distinct = []
    for indices, other_indices in zip(iter_subsamples(len(signals)), iter_subsamples(len(other_signals)), strict=True):
        sample = signals[indices]
        other_sample = other_signals[other_indices]
        differences = np.abs(sample.mean(0) - other_sample.mean(0))
        effect_sizes = differences / (sample.std(0) + other_sample.std(0) + STD_REGULARIZER)
        is_distinct.append(effect_sizes.max() >= MIN_EFFECT_SIZE)
    return float(np.mean(is_distinct))
