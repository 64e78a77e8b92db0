"""The selection of offsets, for simulated plans that succeed within a tolerance of a hidden offset."""

import numpy as np
import pytest

from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.offset_space import OffsetSpace
from gpl.outcomes.offsets import OffsetCandidates, select_offset
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import OutcomeSummary

TASK = "task"
SPACE = OffsetSpace(("x", "y"), np.eye(2), bounds={})
COORDINATES = SPACE.list_coordinates(1.5)
TOLERANCE = 0.6
SHIFT = np.array([0.8, -0.7])


@pytest.fixture
def store():
    with OutcomeStore(":memory:", "run") as store:
        yield store


def select_coordinates(store, rng, mode="left", scene=()):
    plan = CandidatePlans(np.array([mode]), np.zeros((1, 2)), np.array(scene))
    return COORDINATES[select_offset(store, TASK, OffsetCandidates(plan, SPACE, COORDINATES), rng)]


def add_plan(store, coordinates=(0, 0), mode="left", scene=None):
    offset = {name: value for name, value in zip(SPACE.names, coordinates, strict=True) if value}
    return store.add_plan(TASK, mode, list(coordinates), scene, offset)


def run_episodes(store, episode_count, shift=0, tolerance=TOLERANCE, peak_rate=1.0, seed=0):
    """Return whether each episode succeeded, and whether it had an offset."""
    rng = np.random.default_rng(seed)
    results = []
    for _ in range(episode_count):
        coordinates = select_coordinates(store, rng)
        is_success = np.linalg.norm(coordinates - shift) < tolerance and rng.random() < peak_rate
        store.report(add_plan(store, coordinates), is_success)
        results.append((is_success, coordinates.any()))
    return np.transpose(results)


def has_any_offset(store, mode="left", scene=()):
    return any(select_coordinates(store, np.random.default_rng(seed), mode, scene).any() for seed in range(3))


@pytest.mark.parametrize("angle", [0.3, 1.5, 2.7, 3.9, 5.1])
def test_shift_in_any_direction_is_found(store, angle):
    successes, _ = run_episodes(store, 40, shift=1.1 * np.array([np.cos(angle), np.sin(angle)]))
    assert not successes[:3].any()
    assert successes[20:].mean() >= 0.85


@pytest.mark.parametrize("seed", range(3))
def test_run_with_occasional_failures_is_left_alone(store, seed):
    successes, has_offset = run_episodes(store, 150, peak_rate=0.93, seed=seed)
    assert (~successes).sum() >= 5
    assert not has_offset.any()


def test_offset_ends_when_it_starts_to_fail(store):
    run_episodes(store, 40, SHIFT)
    assert OutcomeSummary.from_store(store).tasks[0].offset is not None
    successes, has_offset = run_episodes(store, 20)
    assert has_offset[0]
    assert successes[4:].all()
    assert not has_offset[4:].any()
    assert OutcomeSummary.from_store(store).tasks[0].offset is None


def test_offset_that_still_succeeds_ends_after_a_probe(store):
    run_episodes(store, 30, SHIFT)
    successes, has_offset = run_episodes(store, 150, tolerance=np.inf, seed=1)
    assert successes.all()
    assert has_offset[0]
    assert not has_offset[has_offset.argmin() :].any()


def test_restart_selects_the_same_offset(tmp_path):
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        run_episodes(store, 25, SHIFT)
        expected_coordinates = select_coordinates(store, np.random.default_rng(0))
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        coordinates = select_coordinates(store, np.random.default_rng(0))
    np.testing.assert_array_equal(coordinates, expected_coordinates)
    assert np.linalg.norm(coordinates - SHIFT) < TOLERANCE


@pytest.mark.parametrize(
    ("outcomes", "is_search_expected"),
    [([False] * 6, True), ([0] * 6, True), ([False] * 2, False), ([9, 8, 3, 2, 1, 1], False), ([-1, -9] * 3, False)],
)
def test_only_repeated_failures_start_a_search(store, outcomes, is_search_expected):
    for outcome in outcomes:
        store.report(add_plan(store), outcome)
    assert has_any_offset(store) == is_search_expected


def test_failures_of_plans_with_no_selected_offset_start_no_search(store):
    for _ in range(10):
        store.report(store.add_plan(TASK, "left", [0, 0]), False)
    assert not has_any_offset(store)


def test_voided_failures_start_no_search(store):
    for _ in range(6):
        store.report(add_plan(store), False)
    store.void_span("1h")
    assert not has_any_offset(store)


def test_blocked_mode_gives_no_offset_to_the_others(store):
    for _ in range(6):
        store.report(add_plan(store, mode="blocked"), False)
    assert not has_any_offset(store, "untried")
    for mode in ["open"] * 3 + ["blocked"]:
        store.report(add_plan(store, mode=mode), mode == "open")
    assert not has_any_offset(store, "open")


def test_failures_that_the_scene_explains_give_no_offset_in_a_favorable_scene(store):
    is_favorable = np.random.default_rng(0).random(40) < 0.4
    for is_success in [*is_favorable, False, False, False]:
        store.report(add_plan(store, scene=np.array([is_success])), is_success)
    assert not has_any_offset(store, scene=[1.0])
    assert has_any_offset(store, scene=[0.0])


def test_offset_that_is_stopped_repeatedly_is_abandoned(store):
    run_episodes(store, 25, SHIFT)
    rng = np.random.default_rng(0)
    distances = []
    for _ in range(5):
        coordinates = select_coordinates(store, rng)
        store.void(add_plan(store, coordinates))
        distances.append(np.linalg.norm(coordinates - SHIFT))
    assert distances[0] < TOLERANCE < max(distances)
