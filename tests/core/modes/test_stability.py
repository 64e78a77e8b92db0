"""The confidence of a split under resampling."""

import numpy as np

from gpl.modes.stability import Cluster, compute_unsplit_confidence, split_once

EPISODES = np.arange(40)


def make_split_finder(required_episodes):
    """Return a finder that splits at episode 20, but only if all of `required_episodes` are present."""

    def find_splits(episodes, min_size):
        if np.isin(required_episodes, episodes).all():
            yield episodes >= 20

    return find_splits


def test_split_that_every_subsample_reproduces_has_full_confidence():
    lower, upper = split_once(Cluster(EPISODES), make_split_finder([]), min_size=4)
    assert lower.episodes.tolist() == list(range(20))
    assert lower.confidence == upper.confidence == 1


def test_confidence_is_the_fraction_of_subsamples_that_reproduce_the_split():
    find_splits = make_split_finder([3])
    lower, _ = split_once(Cluster(EPISODES), find_splits, min_size=4)
    assert 0.5 < lower.confidence < 1
    assert round(lower.confidence + compute_unsplit_confidence(EPISODES, find_splits, min_size=4), 6) == 1


def test_split_that_depends_on_particular_episodes_is_rejected():
    find_splits = make_split_finder(range(8))
    assert len(split_once(Cluster(EPISODES), find_splits, min_size=4, is_resampled=False)) == 2
    assert len(split_once(Cluster(EPISODES), find_splits, min_size=4)) == 1


def test_split_is_reproduced_when_a_neighboring_gap_is_found_first():
    def find_splits(episodes, min_size):
        """Yield one of two equally significant gaps. Only the whole set and subsets without the other get the first."""
        has_second_gap = episodes.max() >= 28
        threshold = 28 if has_second_gap and len(episodes) < len(EPISODES) else 14
        yield episodes >= threshold

    lower, _ = split_once(Cluster(EPISODES), find_splits, min_size=4)
    assert lower.episodes.tolist() == list(range(14))
    assert lower.confidence == 1
