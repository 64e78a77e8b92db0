"""Clustering of one task's episodes into strategies.

Episodes are partitioned by which arms grasp, and then split recursively at density gaps. Gaps are searched for in the
contact poses, and in the paths after the contact poses, and therefore the objects' positions, are regressed out.

A missed or spurious gripper event changes an episode's contact poses by as much as another strategy does, and
resampling does not reveal that. So each split must also be visible in the trajectories, which no event affects.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

from gpl.modes.grasp_patterns import group_by_grasp_pattern
from gpl.modes.projections import Projection, compute_mean_difference, compute_principal_components, iter_gap_splits
from gpl.modes.stability import Cluster, Split, compute_unsplit_confidence, split_once, split_recursively
from gpl.modes.trajectory_features import EpisodeIndices, TrajectoryFeatures, flatten_poses

# The means of two clusters must differ by both of these in some feature.
MIN_SEPARATION = 0.5  # times `Arm.scale`
MIN_SEPARATION_STEPS = 1.5  # times `TrajectoryFeatures.step_sizes`
MIN_VISIBLE_FRACTION = 0.6  # of that difference, which must remain in the trajectories

MIN_GROUPED_FRACTION = 0.8  # If the only distinct grasp pattern has fewer of the episodes, the events are ignored.

CONTACT_COMPONENT_COUNT = 6
PATH_COMPONENT_COUNT = 2
RESIDUAL_COMPONENT_COUNT = 3
OBLIQUE_DIRECTION_COUNT = 24
EPISODES_PER_REGRESSOR = 5
MIN_REGRESSOR_SINGULAR_RATIO = 0.15


def cluster_episodes(features: TrajectoryFeatures, episodes: EpisodeIndices, min_size: int) -> list[Cluster]:
    """Partition one task's episodes into clusters.

    Args:
        features: The features of all episodes of the dataset.
        episodes: The task's episodes, as indices into `features`.
        min_size: The minimum number of episodes in a cluster.
    """
    clusters = group_by_grasp_pattern(features, episodes, min_size)
    grouped_count = sum(len(cluster.episodes) for cluster in clusters)
    if len(clusters) <= 1 and grouped_count < MIN_GROUPED_FRACTION * len(episodes):
        features = features.drop_events()
        clusters = [Cluster(episodes)]

    # Oblique directions are tested only for the first split, since within a mode they give false positives.
    if len(clusters) == 1:
        find_first_splits = _ContactSplitFinder(features, has_oblique_directions=True)
        clusters = split_once(clusters[0], find_first_splits, min_size)
        if len(clusters) == 1:
            return [Cluster(episodes, compute_unsplit_confidence(clusters[0].episodes, find_first_splits, min_size))]

    find_splits = _ContactSplitFinder(features, has_oblique_directions=False)
    clusters = [part for cluster in clusters for part in split_recursively(cluster, find_splits, min_size)]
    return _assign_outliers(features, episodes, clusters)


def find_nearest_centers(
    points: Float[np.ndarray, "point feature"], centers: Float[np.ndarray, "center feature"]
) -> Int[np.ndarray, "point"]:
    """Return the index of the nearest of `centers` to each of `points`, by Euclidean distance."""
    return cdist(points, centers).argmin(1)


def _assign_outliers(features: TrajectoryFeatures, episodes: EpisodeIndices, clusters: list[Cluster]) -> list[Cluster]:
    """Add each of `episodes` that is in no cluster to the cluster with the nearest mean trajectory."""
    outliers = np.setdiff1d(episodes, np.concatenate([cluster.episodes for cluster in clusters]))
    centers = np.array([features.trajectories[cluster.episodes].mean(0) for cluster in clusters])
    nearest_clusters = find_nearest_centers(flatten_poses(features.trajectories[outliers]), flatten_poses(centers))
    return [
        replace(cluster, episodes=np.union1d(cluster.episodes, outliers[nearest_clusters == index]))
        for index, cluster in enumerate(clusters)
    ]


@dataclass(frozen=True)
class _ContactSplitFinder:
    """The `SplitFinder` that tests the contact poses and the paths."""

    features: TrajectoryFeatures
    has_oblique_directions: bool

    def __call__(self, episodes: EpisodeIndices, min_size: int) -> Iterator[Split]:
        contacts = self.features.contacts[episodes]
        paths = self.features.paths[episodes]
        families = [self._list_axis_projections(contacts), self._list_principal_projections(contacts, paths)]
        splits = iter_gap_splits(families, min_size)
        if self.has_oblique_directions:
            splits = chain(splits, iter_gap_splits([self._list_oblique_projections(contacts)], min_size))
        return (split for split in splits if self._is_visible_in_trajectories(episodes, split))

    @property
    def _min_separations(self) -> Float[np.ndarray, "pose"]:
        return np.maximum(MIN_SEPARATION, MIN_SEPARATION_STEPS * self.features.step_sizes)

    def _is_visible_in_trajectories(self, episodes: EpisodeIndices, split: Split) -> bool:
        """Return whether the dimension in which the sides differ most also differs without the gripper events."""
        poses = np.concatenate([self.features.contacts[episodes], self.features.paths[episodes]], 1)
        differences = np.abs(compute_mean_difference(poses, split)).max(0)
        visible_differences = np.abs(compute_mean_difference(self.features.trajectories[episodes], split)).max(0)
        dimension = np.argmax(differences / self._min_separations)
        return bool(visible_differences[dimension] >= MIN_VISIBLE_FRACTION * differences[dimension])

    def _list_axis_projections(self, contacts: Float[np.ndarray, "episode contact pose"]) -> list[Projection]:
        """Return each distinct contact feature whose range exceeds its minimum separation."""
        columns = flatten_poses(contacts / self._min_separations).T
        distinct_columns = {column.tobytes(): column for column in columns[np.ptp(columns, axis=1) >= 1]}
        return [Projection(column, column) for column in distinct_columns.values()]

    def _list_principal_projections(
        self, contacts: Float[np.ndarray, "episode contact pose"], paths: Float[np.ndarray, "episode point pose"]
    ) -> list[Projection]:
        """Return the principal components of the contacts, the paths and the path residuals."""
        contacts = _drop_repeated_contacts(contacts)
        initial_poses = paths[:, :1]
        regressors = compute_principal_components(
            flatten_poses(np.concatenate([contacts, initial_poses], 1)),
            max_count=len(paths) // EPISODES_PER_REGRESSOR,
            min_singular_ratio=MIN_REGRESSOR_SINGULAR_RATIO,
        )
        predicted_paths = regressors @ (regressors.T @ flatten_poses(paths))
        residuals = paths - predicted_paths.reshape(paths.shape)

        projections = []
        for poses, component_count in (
            (contacts, CONTACT_COMPONENT_COUNT),
            (paths, PATH_COMPONENT_COUNT),
            (residuals, RESIDUAL_COMPONENT_COUNT),
        ):
            source_features = poses / self._min_separations
            components = compute_principal_components(flatten_poses(poses), component_count)
            projections += [Projection(component, source_features) for component in components.T]
        return projections

    def _list_oblique_projections(self, contacts: Float[np.ndarray, "episode contact pose"]) -> list[Projection]:
        """Return evenly spaced directions in the contacts' principal plane. Joint space has few axis-aligned gaps."""
        plane = compute_principal_components(flatten_poses(contacts), max_count=2)
        if plane.shape[1] < 2:
            return []
        angles = np.linspace(0, np.pi, OBLIQUE_DIRECTION_COUNT, endpoint=False)
        directions = np.column_stack([np.cos(angles), np.sin(angles)])
        source_features = contacts / self._min_separations
        return [Projection(values, source_features) for values in directions @ plane.T]


def _drop_repeated_contacts(
    contacts: Float[np.ndarray, "episode contact pose"],
) -> Float[np.ndarray, "episode distinct_contact pose"]:
    """Drop each contact that equals the one before it in every episode, as the last grasp does if there is only one."""
    is_distinct = np.diff(contacts, axis=1, prepend=np.inf).any((0, 2))
    return contacts[:, is_distinct]
