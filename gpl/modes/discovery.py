"""The discovery and naming of one task's modes: routes through sequential decisions, or else clusters."""

from collections.abc import Sequence
from string import ascii_lowercase

import numpy as np

from gpl.modes.clustering import cluster_episodes
from gpl.modes.decisions import Decision, find_decisions
from gpl.modes.stability import Cluster
from gpl.modes.trajectory_features import EpisodeIndices, TrajectoryFeatures
from gpl.utils.mode_names import join_decisions

MAX_MODES = 64
MIN_CLUSTER_SIZE = 4  # episodes
MIN_CLUSTER_FRACTION = 0.03  # of the task's episodes


def discover_modes(features: TrajectoryFeatures, episodes: EpisodeIndices) -> dict[str, Cluster]:
    """Partition one task's episodes into modes.

    Args:
        features: The features of all episodes of the dataset.
        episodes: The task's episodes, as indices into `features`.

    Returns:
        The modes by name. Routes through several decisions are named like `1a/2c/3b`, with each decision's number and
        its option's letter. Other modes are named `mode-1`, `mode-2` and so on.
    """
    min_size = max(MIN_CLUSTER_SIZE, round(MIN_CLUSTER_FRACTION * len(episodes)))
    clusters = cluster_episodes(features, episodes, min_size)
    decisions = find_decisions(features.trajectories[episodes], min_size, MAX_MODES)
    routes = _group_by_route(decisions, episodes)
    if len(routes) >= len(clusters):
        return routes
    return {f"mode-{number}": cluster for number, cluster in enumerate(clusters, 1)}


def _group_by_route(decisions: Sequence[Decision], episodes: EpisodeIndices) -> dict[str, Cluster]:
    """Return a mode for each route that an episode takes, with the confidence of its least stable option."""
    if not decisions:
        return {}
    episode_options = np.column_stack([decision.options for decision in decisions])
    routes = {}
    for options in np.unique(episode_options, axis=0):
        name = join_decisions(f"{number}{_format_option(option)}" for number, option in enumerate(options, 1))
        confidence = min(decision.confidences[option] for decision, option in zip(decisions, options, strict=True))
        routes[name] = Cluster(episodes[(episode_options == options).all(1)], confidence)
    return routes


def _format_option(index: int) -> str:
    """Return `a` to `z`, and then `aa`, `bb` and so on."""
    repeat_count, letter_index = divmod(index, len(ascii_lowercase))
    return ascii_lowercase[letter_index] * (repeat_count + 1)
