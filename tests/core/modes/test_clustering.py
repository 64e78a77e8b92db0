"""Clustering of synthetic demos into strategies."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from gpl.modes.assignment import ModeAssignment
from gpl.modes.clustering import find_nearest_centers
from gpl.modes.trajectory_features import TrajectoryFeatures
from gpl.plans.arms import find_arms
from support.pick_and_place import make_table

ROTATED = {"yaw": 1.57}
PUSH = {"is_grasped": False}


@pytest.mark.parametrize(
    ("strategies", "expected_modes"),
    [
        pytest.param([{}], [0], id="one strategy"),
        pytest.param([{}, {}, {}, {"transport_count": 2}], [0], id="retry"),
        pytest.param([{"object_offset": -0.25}, {"object_offset": 0.25}], [0, 1], id="object"),
        pytest.param([{}, ROTATED], [0, 1], id="angle"),
        pytest.param([{"detour": -0.08}, {"detour": 0.08}], [0, 1], id="route"),
        pytest.param([{}, PUSH], [0, 1], id="pick or push"),
        pytest.param([{}, ROTATED, PUSH], [0, 1, 2], id="three strategies"),
        pytest.param([{}] * 9 + [ROTATED], [0] * 9 + [1], id="rare strategy"),
    ],
)
def test_clusters_match_the_strategies_under_random_object_positions(strategies, expected_modes):
    scores = []
    for seed in range(5):
        table = make_table(strategies, seed=seed)
        features = TrajectoryFeatures.from_table(table, find_arms(table))
        modes = ModeAssignment.from_clusters(table, features, labels={}).mode[table.starts]
        scores.append(adjusted_rand_score(modes, np.resize(expected_modes, len(modes))))
    assert scores.count(1) >= 4  # Random positions occasionally add or hide a gap.


def test_nearest_center_is_by_euclidean_distance():
    centers = np.array([[0.0, 0], [3, 0]])
    points = np.array([[1.0, 5], [2, -5]])
    assert find_nearest_centers(points, centers).tolist() == [0, 1]
    assert find_nearest_centers(points[:0], centers).tolist() == []
