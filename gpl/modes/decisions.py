"""Sequential decisions: the cross-sections at which the trajectories separate into options, and later recombine.

Each decision is tested on all of the task's episodes, so a route needs far fewer demos than a cluster does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
from jaxtyping import Float, Int

from gpl.modes.cross_sections import compute_cross_sections
from gpl.modes.projections import Projection, compute_principal_components, iter_gap_splits
from gpl.modes.stability import Cluster, Split, split_recursively
from gpl.modes.trajectory_features import EpisodeIndices

MIN_SEPARATION = 0.25  # times `Arm.scale`, between the means of two options
SECTION_COMPONENT_COUNT = 2
MIN_SECTION_COUNT = 2  # consecutive sections with the same options
MIN_AGREEMENT = 0.97  # the fraction of the episodes on which two equal partitions agree
MAX_PREDICTABILITY = 0.7  # the proportional reduction in error, of predicting a decision from the others
MIN_COMBINATION_COVERAGE = 0.8  # of the option pairs that two independent decisions would have

type Options = Int[np.ndarray, "episode"]
"""The index of each episode's option."""


@dataclass(frozen=True)
class Decision:
    """A cross-section at which the episodes separate.

    Attributes:
        section: The index of the cross-section.
        options: The index of each episode's option.
        confidences: The confidence of each option.
    """

    section: int
    options: Options
    confidences: list[float]


def find_decisions(
    trajectories: Float[np.ndarray, "episode point pose"], min_size: int, max_route_count: int
) -> list[Decision]:
    """Return the decisions in temporal order, or an empty list unless at least two of them are independent.

    Args:
        trajectories: The trajectories of one task's episodes.
        min_size: The minimum number of episodes that take an option.
        max_route_count: The maximum number of distinct routes. A decision that would exceed it is omitted.
    """
    if len(trajectories) < 4 * min_size:  # Two binary decisions have four routes.
        return []
    sections = compute_cross_sections(trajectories)
    unverified_decisions = [_partition_section(sections, index, min_size, is_resampled=False) for index in range(len(sections))]

    decisions: list[Decision] = []
    routes = np.zeros(len(trajectories), int)
    for candidate in _list_candidates(unverified_decisions):
        if _is_predictable(candidate.options, routes):
            continue
        decision = _partition_section(sections, candidate.section, min_size, is_resampled=True)
        new_routes = _combine_options(routes, decision.options)
        if not _is_predictable(decision.options, routes) and new_routes.max() < max_route_count:
            decisions.append(decision)
            routes = new_routes

    if not any(_are_independent(first.options, second.options) for first, second in combinations(decisions, 2)):
        return []
    return sorted(decisions, key=lambda decision: decision.section)


def _partition_section(
    sections: Float[np.ndarray, "section episode pose"], index: int, min_size: int, is_resampled: bool
) -> Decision:
    offsets = sections[index]
    find_splits = partial(_iter_section_splits, offsets)
    clusters = split_recursively(Cluster(np.arange(len(offsets))), find_splits, min_size, is_resampled)
    options = np.zeros(len(offsets), int)
    for option, cluster in enumerate(clusters):
        options[cluster.episodes] = option
    return Decision(index, options, [cluster.confidence for cluster in clusters])


def _iter_section_splits(
    offsets: Float[np.ndarray, "episode pose"], episodes: EpisodeIndices, min_size: int
) -> Iterator[Split]:
    source_features = offsets[episodes] / MIN_SEPARATION
    components = compute_principal_components(source_features, SECTION_COMPONENT_COUNT)
    projections = [Projection(component, source_features) for component in components.T]
    return iter_gap_splits([projections], min_size)


def _list_candidates(section_decisions: Sequence[Decision]) -> list[Decision]:
    """Return the middle section of each run with equal options, by descending option count and then run length."""
    runs = [[section_decisions[0]]]
    for decision in section_decisions[1:]:
        if _are_equal(runs[-1][0].options, decision.options):
            runs[-1].append(decision)
        else:
            runs.append([decision])
    long_runs = [run for run in runs if len(run) >= MIN_SECTION_COUNT]
    long_runs.sort(key=lambda run: (run[0].options.max(), len(run)), reverse=True)
    return [run[len(run) // 2] for run in long_runs]


def _count_pairs(options: Options, other_options: Options) -> Int[np.ndarray, "option other_option"]:
    counts = np.zeros((options.max() + 1, other_options.max() + 1), int)
    np.add.at(counts, (options, other_options), 1)
    return counts


def _combine_options(options: Options, other_options: Options) -> Options:
    """Return the index of each episode's pair of options, among the pairs that occur."""
    pairs = options * (other_options.max() + 1) + other_options
    return np.unique(pairs, return_inverse=True)[1]


def _are_equal(options: Options, other_options: Options) -> bool:
    """Return whether two partitions agree, up to the order of their options."""
    counts = _count_pairs(options, other_options)
    agreement_count = min(counts.max(0).sum(), counts.max(1).sum())
    return bool(options.max() == other_options.max() and agreement_count >= MIN_AGREEMENT * len(options))


def _is_predictable(options: Options, routes: Options) -> bool:
    """Return whether `routes` nearly determine `options`. A single option is always predictable."""
    error_count = len(options) - _count_pairs(routes, options).max(1).sum()
    baseline_error_count = len(options) - np.bincount(options).max()
    return bool(error_count <= (1 - MAX_PREDICTABILITY) * baseline_error_count)


def _are_independent(options: Options, other_options: Options) -> bool:
    """Return whether nearly all of the option pairs occur that independent decisions would give in as many episodes.

    This is false for the branches of a tree, and for the positions of a permutation.
    """
    counts = _count_pairs(options, other_options)
    probabilities = np.outer(counts.sum(1), counts.sum(0)) / len(options) ** 2
    expected_pair_count = np.sum(1 - (1 - probabilities) ** len(options))
    return bool(np.count_nonzero(counts) >= MIN_COMBINATION_COVERAGE * expected_pair_count)
