"""Sequential decisions, and the inputs that must not add or hide a mode."""

from dataclasses import replace
from itertools import pairwise, permutations, product

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.fitting.labelling import Labelling
from gpl.modes.assignment import ModeAssignment
from gpl.modes.trajectory_features import TrajectoryFeatures
from gpl.plans.arms import find_arms
from support.datasets import SyntheticDemos
from support.pick_and_place import DIMENSION_NAMES, make_table, simulate_episode

TWO_OBJECTS = [{"object_offset": -0.3}, {"object_offset": 0.3}]


def find_episode_modes(table, arms=None):
    features = TrajectoryFeatures.from_table(table, arms or find_arms(table))
    modes = ModeAssignment.from_clusters(table, features, labels={})
    return [modes.names[mode] for mode in modes.mode[table.starts]]


def make_path_table(episode_waypoints):
    """Return the demos of an arm with no gripper that passes through each episode's perturbed waypoints."""
    rng = np.random.default_rng(0)
    episodes = []
    for waypoints in episode_waypoints:
        perturbed_waypoints = waypoints + rng.uniform(-0.02, 0.02, np.shape(waypoints))
        segments = [np.linspace(start, end, rng.integers(8, 16)) for start, end in pairwise(perturbed_waypoints)]
        positions = np.concatenate(segments)
        episodes.append((positions, positions))
    names = ["x", "y", "z"][: positions.shape[1]]
    return FrameTable(SyntheticDemos(episodes, (names, names)))


def make_route_waypoints(gap_xs):
    waypoints = [(0, 0)]
    for row, x in enumerate(gap_xs):
        waypoints += [(x, 0.4 * row + 0.2), (x, 0.4 * row + 0.4)]
    return waypoints


def test_routes_with_three_demos_each_are_named_by_their_decisions():
    rows = [{"1a": -0.15, "1b": 0.15}, {"2a": -0.25, "2b": 0, "2c": 0.25}, {"3a": -0.15, "3b": 0.15}]
    routes = list(product(*(row.items() for row in rows))) * 3
    table = make_path_table([make_route_waypoints(dict(route).values()) for route in routes])
    assert find_episode_modes(table) == ["/".join(dict(route)) for route in routes]


def test_rows_that_are_always_passed_on_the_same_side_are_one_choice():
    table = make_path_table([make_route_waypoints([x, x]) for x in (-0.15, 0.15)] * 15)
    assert find_episode_modes(table) == ["mode-1", "mode-2"] * 15


def test_object_and_bin_are_two_decisions():
    routes = list(product((-0.2, 0.2), repeat=2)) * 8
    table = make_path_table([[(0, 0, 0.3), (x, 0.3, 0), (0, 0.5, 0.3), (bin_x, 0.8, 0)] for x, bin_x in routes])
    assert find_episode_modes(table) == ["1a/2a", "1a/2b", "1b/2a", "1b/2b"] * 8


def test_orders_of_three_button_presses_are_six_clusters():
    rng = np.random.default_rng(0)
    episode_waypoints = []
    for order in list(permutations((-0.3, 0, 0.3))) * 12:
        buttons = [(x, rng.uniform(-0.2, 0.2)) for x in order]
        episode_waypoints.append([(0, 0, 0.2), *((x, y, z) for x, y in buttons for z in (0.2, 0, 0.2))])
    modes = find_episode_modes(make_path_table(episode_waypoints))
    assert adjusted_rand_score(modes, list(range(6)) * 12) == 1
    assert sorted(set(modes)) == [f"mode-{number}" for number in range(1, 7)]


def test_return_to_the_home_pose_is_not_a_decision():
    rng = np.random.default_rng(0)
    episodes = []
    for index in range(60):
        states, actions = simulate_episode(rng, **TWO_OBJECTS[index % 2])
        frame_count = len(states) * 5 // 6 + 2 if index % 4 >= 2 else len(states)
        episodes.append((states[:frame_count], actions[:frame_count]))
    table = FrameTable(SyntheticDemos(episodes, (DIMENSION_NAMES, DIMENSION_NAMES)))
    assert find_episode_modes(table) == ["mode-1", "mode-2"] * 30


def test_retry_is_not_a_decision():
    strategies = [strategy | {"transport_count": count} for count in (1, 2) for strategy in TWO_OBJECTS]
    assert find_episode_modes(make_table(strategies)) == ["mode-1", "mode-2"] * 30


@pytest.mark.parametrize("error_period", [3, 7])
def test_missed_gripper_events_add_no_mode(error_period):
    table = make_table(TWO_OBJECTS)
    (arm,) = find_arms(table)
    events = list(arm.events)
    for episode in range(0, len(events), error_period):
        events[episode] = []
    assert adjusted_rand_score(find_episode_modes(table, [replace(arm, events=events)]), [0, 1] * 30) == 1


def test_jitter_in_an_unnamed_dimension_hides_no_mode():
    rng = np.random.default_rng(0)
    episodes = [simulate_episode(rng, **TWO_OBJECTS[index % 2]) for index in range(60)]
    for states, _ in episodes:
        states[:, 3] = rng.normal(0, 0.1, len(states))
    assert find_episode_modes(FrameTable(SyntheticDemos(episodes))) == ["mode-1", "mode-2"] * 30


@pytest.mark.parametrize("frame_stride", [1, 2, 3])
def test_avoiding_has_a_pure_mode_for_each_route(shared_data, frame_stride):
    frames = pd.read_csv(shared_data / "d3il-avoiding/trajectories.csv")
    paths = [rows[["x", "y"]].to_numpy() for _, rows in frames.groupby("episode")]
    obstacle_rows = {-0.1: [0.5], 0.08: [0.425, 0.575], 0.26: [0.35, 0.5, 0.65]}
    expected_modes = []
    for path in paths:
        gaps = [np.searchsorted(xs, path[np.argmax(path[:, 1] > y), 0]) for y, xs in obstacle_rows.items()]
        expected_modes.append("/".join(f"{number}{'abcd'[gap]}" for number, gap in enumerate(gaps, 1)))
    table = FrameTable(SyntheticDemos([(path[::frame_stride],) * 2 for path in paths], (["x", "y"], ["x", "y"])))
    assert find_episode_modes(table) == expected_modes


def test_default_plan_of_a_route_is_nearest_to_those_of_the_same_route():
    routes = list(product((-0.15, 0.15), (-0.25, 0, 0.25), (-0.15, 0.15))) * 3
    table = make_path_table([make_route_waypoints(route) for route in routes])
    labelling = Labelling(table, FitConfig())
    assert "along the path" in labelling.format.about
    first_plans = labelling.plans[table.starts]
    distances = np.linalg.norm(first_plans[:, None] - first_plans, axis=-1)
    np.fill_diagonal(distances, np.inf)
    nearest_routes = np.array(routes)[distances.argmin(1)]
    assert (nearest_routes == routes).all(axis=1).mean() > 0.9
