"""The `avoiding` task: its expert, judge, shift and dynamics."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lerobot_policy_gpl as gpl
from gpl.errors import ConfigError
from gpl.task import MODE
from gpl_tasks.avoiding import (
    CAMERA,
    MAX_TARGET_STEP,
    ROUTES,
    SUBSTEP_COUNT,
    Avoiding,
    find_route,
)
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory
from support.experts import collect_expert_rollouts


def list_successful_routes(shift=None):
    """Return the routes that the expert completes, and check that the judge detects each of them."""
    routes = []
    for route in ROUTES:
        (rollout,) = collect_expert_rollouts("avoiding@16px", route, 1, shift)
        if rollout.success:
            assert rollout.info["executed_mode"] == route
            routes.append(route)
    return routes


def execute_actions(env, actions):
    """Reset `env`, execute `actions` until the episode ends, and return the last `info`."""
    env.reset()
    for action in actions:
        _, _, terminated, _, info = env.step(action)
        if terminated:
            break
    return info


def test_env_passes_the_gymnasium_checker():
    check_env(make_env_factory("avoiding")().unwrapped)


def test_expert_completes_all_24_routes():
    assert len(list_successful_routes()) == 24


def test_blocked_shift_leaves_four_routes():
    assert list_successful_routes("blocked") == ["1b/2a/3b", "1b/2a/3d", "1b/2c/3b", "1b/2c/3d"]


def test_open_gaps_select_the_walls_and_the_camera_does_not_show_them():
    env = Avoiding("blocked", open_gaps=["1A", "2b", "3c"])
    np.testing.assert_array_equal(env.reset()[0][CAMERA], Avoiding().reset()[0][CAMERA])
    for route, expected_success in [("1a/2b/3c", True), ("1a/2b/3b", False)]:
        actions = (env.expert(route) for _ in range(60))
        assert execute_actions(env, actions)["is_success"] == expected_success


def test_contact_ends_the_episode_with_no_route():
    env = Avoiding()
    info = execute_actions(env, np.tile([0, 1], (60, 1)))
    assert info == {"is_success": False, "executed_mode": None}
    assert -0.14 < env.position[1] < -0.1


def test_image_shows_the_rod_with_x_to_the_right_and_y_up():
    env = Avoiding()
    image = env.make_observation(np.array([0.8, 0.45]), np.zeros(2))[CAMERA]
    row, column = np.unravel_index(image.sum(axis=2).argmin(), image.shape[:2])
    assert (row, column) == pytest.approx((7, 53), abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": "hidden"}, "blocked"),
        ({"shift": "blocked", "open_gaps": ["1c"]}, "1a"),
        ({"open_gaps": ["1a"]}, "requires shift"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ConfigError, match=message):
        Avoiding(**options)


def test_record_writes_the_routes_as_modes(tmp_path):
    demos = LeRobotDemos(gpl.record("avoiding@16px", 2, tmp_path / "demos"))
    assert set(demos.get_column(MODE)) == {"1a/2a/3a", "1a/2a/3b"}


def test_recorded_commands_reproduce_the_recorded_paths(shared_data):
    rows = np.loadtxt(shared_data / "d3il-avoiding/trajectories.csv", delimiter=",", skiprows=1)
    env = Avoiding(image_size=16)
    routes = []
    errors = []
    for episode_index in np.unique(rows[:, 0]):
        positions, targets = np.hsplit(rows[rows[:, 0] == episode_index, 2:], 2)
        info = execute_actions(env, np.diff(targets[::SUBSTEP_COUNT], axis=0) / MAX_TARGET_STEP)
        errors.extend(np.linalg.norm(positions[: len(env.path)] - env.path, axis=1))
        if info["is_success"] and info["executed_mode"] == find_route(positions):
            routes.append(info["executed_mode"])
    assert len(routes) >= 93
    assert set(routes) == set(ROUTES)
    assert np.sqrt(np.square(errors).mean()) < 0.0125  # A rod with no lag is 0.022 m from the recorded one.
