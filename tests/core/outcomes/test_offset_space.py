"""The directions and the bounds of plan offsets."""

import numpy as np
import pytest

from gpl.outcomes.offset_space import MAX_DIRECTION_COUNT, RANGE_MARGIN, ModeDemos, OffsetSpace

NAMES = ("grasp.x", "grasp.y", "lift.x", "grasp.z", "gripper")
DEMO_COUNT = 200


def make_demos(center_x, seed, is_height_predictable=False):
    """The lift repeats the grasp's x, and the gripper flag is estimated exactly."""
    rng = np.random.default_rng(seed)
    x, y, z = rng.normal([center_x, 0, 0.02], [0.02, 0.04, 0.005], (DEMO_COUNT, 3)).T
    plans = np.column_stack([x, y, x, z, rng.choice([-1, 1], DEMO_COUNT)])
    estimates = plans.copy()
    if not is_height_predictable:
        estimates[:, 3] = z.mean()
    return ModeDemos(plans, estimates)


@pytest.fixture
def space():
    return OffsetSpace.from_demos(NAMES, {"left": make_demos(-0.1, 0), "right": make_demos(0.1, 1)})


def test_directions_are_the_predictable_continuous_variation_within_a_mode(space):
    expected_directions = [[0.02, 0, 0.02, 0, 0], [0, 0.04, 0, 0, 0]]
    np.testing.assert_allclose(space.directions, expected_directions, rtol=0.1)


def test_plans_that_the_scene_does_not_determine_give_no_space():
    plans = make_demos(0, 0).plans
    assert OffsetSpace.from_demos(NAMES, {"left": ModeDemos(plans, np.roll(plans, 1, axis=0))}) is None


def test_mode_with_few_demos_has_no_bounds():
    demos = make_demos(0, 0)
    rare_demos = ModeDemos(demos.plans[:4], demos.estimates[:4])
    assert set(OffsetSpace.from_demos(NAMES, {"left": demos, "rare": rare_demos}).bounds) == {"left"}
    assert OffsetSpace.from_demos(NAMES, {"rare": rare_demos}) is None


def test_direction_count_is_limited():
    plans = np.random.default_rng(0).normal(size=(DEMO_COUNT, 10))
    space = OffsetSpace.from_demos(list("abcdefghij"), {"left": ModeDemos(plans, plans)})
    assert len(space.directions) == MAX_DIRECTION_COUNT


@pytest.mark.parametrize("max_norm", [0, 0.5, 1.5])
def test_coordinates_start_at_zero_and_reach_the_maximum_norm(space, max_norm):
    norms = np.linalg.norm(space.list_coordinates(max_norm), axis=1)
    assert norms[0] == 0
    assert norms.max() == pytest.approx(max_norm)


def test_height_has_no_margin_beyond_the_demos():
    demos = make_demos(0, 0, is_height_predictable=True)
    space = OffsetSpace.from_demos(NAMES, {"left": demos})
    lowest_plan = demos.plans.min(axis=0)
    small_offsets = -np.diag(0.9 * RANGE_MARGIN * demos.plans.std(axis=0))[[0, 3]]
    assert space.is_within_bounds("left", lowest_plan, small_offsets).tolist() == [True, False]
    assert not space.is_within_bounds("left", lowest_plan, 2 * small_offsets).any()


def test_plan_outside_the_bounds_may_only_move_inward(space):
    offsets = np.array([[-1, 0, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]]) * 0.01
    plan = np.array([5, 0, -0.1, 0.02, 1])
    assert space.is_within_bounds("left", plan, offsets).tolist() == [True, True, False]


def test_stored_offsets_give_back_their_coordinates(space):
    coordinates = space.list_coordinates(1.5)
    offsets = [dict(zip(NAMES, vector, strict=True)) for vector in coordinates @ space.directions]
    np.testing.assert_allclose(space.compute_coordinates(offsets), coordinates, atol=1e-9)
