"""Constraint resolution and plan selection, on synthetic samples."""

import numpy as np
import pytest
import torch

from gpl.errors import RequestError
from gpl.inference.selection import PlanSamples, PlanSelection, find_medoid, resolve_constraint, select_plan
from gpl.inference.state import CurrentPlan
from gpl.requests.constraint import PlanConstraint

MODE_NAMES = ("left", "right", "push")
LEFT, RIGHT, PUSH = range(3)
TASK_MODES = [LEFT, RIGHT]

ANY_MODE = PlanConstraint("any plan", frozenset([LEFT, RIGHT, PUSH]))
LEFT_ONLY = PlanConstraint("left", frozenset([LEFT]))
RIGHT_ONLY = PlanConstraint("right", frozenset([RIGHT]))
PUSH_ONLY = PlanConstraint("push", frozenset([PUSH]))
MIN_X = PlanConstraint("min x", ANY_MODE.modes, costs=(lambda plans: plans[:, 0],))

PLANS = torch.tensor([[-9.0], [-1.0], [-1.1], [1.0]])
SAMPLES = PlanSamples(PLANS, PLANS, torch.tensor([LEFT, LEFT, LEFT, RIGHT]))
LEFT_MEDOID_INDEX = 2
RIGHT_INDEX = 3


def make_plan(mode, request=None, meets_request=True):
    return CurrentPlan(np.zeros(1), mode, request, meets_request)


def fail_if_called(*_):
    pytest.fail("The callback must not be called.")


@pytest.mark.parametrize(
    ("active_request", "current_plan", "should_switch", "expected_modes"),
    [
        pytest.param(None, None, False, ANY_MODE.modes, id="first plan"),
        pytest.param(None, make_plan(LEFT), False, {LEFT}, id="same mode"),
        pytest.param(None, make_plan(LEFT, LEFT_ONLY), False, {LEFT}, id="withdrawn request"),
        pytest.param(MIN_X, make_plan(LEFT, MIN_X), False, {LEFT}, id="unchanged request"),
        pytest.param(MIN_X, make_plan(LEFT), False, ANY_MODE.modes, id="new request"),
        pytest.param(None, make_plan(PUSH), False, ANY_MODE.modes, id="mode of another task"),
        pytest.param(None, make_plan(LEFT), True, {RIGHT}, id="switch"),
        pytest.param(LEFT_ONLY, make_plan(LEFT, LEFT_ONLY), True, {LEFT}, id="switch with no other mode"),
        pytest.param(MIN_X, make_plan(LEFT, MIN_X), True, {LEFT}, id="switch under a cost"),
    ],
)
def test_resolved_constraint_allows_the_expected_modes(active_request, current_plan, should_switch, expected_modes):
    constraint = resolve_constraint(active_request, current_plan, "pick", TASK_MODES, MODE_NAMES, should_switch)
    assert constraint.modes == expected_modes


def test_request_outside_the_task_modes_raises():
    with pytest.raises(RequestError, match=r"no mode of the task 'pick'\. Choose from: left, right"):
        resolve_constraint(PUSH_ONLY, None, "pick", TASK_MODES, MODE_NAMES)


@pytest.mark.parametrize(("uniform_sample", "expected_index"), [(0.74, LEFT_MEDOID_INDEX), (0.76, RIGHT_INDEX)])
def test_mode_probability_is_proportional_to_its_sample_count(uniform_sample, expected_index):
    selection = select_plan(SAMPLES, ANY_MODE, None, None, None, lambda: uniform_sample)
    assert selection == PlanSelection(expected_index, meets_request=True)


@pytest.mark.parametrize(("uniform_sample", "expected_index"), [(0.49, LEFT_MEDOID_INDEX), (0.51, RIGHT_INDEX)])
def test_scorer_receives_the_medoids_and_weights_their_modes(uniform_sample, expected_index):
    def compute_log_weights(sample_indices):
        assert sample_indices == [LEFT_MEDOID_INDEX, RIGHT_INDEX]
        return np.log([1, 3])

    selection = select_plan(SAMPLES, ANY_MODE, None, None, compute_log_weights, lambda: uniform_sample)
    assert selection.index == expected_index


def test_constraint_takes_precedence_over_the_current_mode_and_the_scorer():
    selection = select_plan(SAMPLES, RIGHT_ONLY, RIGHT_ONLY, make_plan(LEFT), fail_if_called, lambda: 0.0)
    assert selection == PlanSelection(RIGHT_INDEX, meets_request=True)


def test_current_mode_takes_precedence_over_the_scorer():
    selection = select_plan(SAMPLES, ANY_MODE, ANY_MODE, make_plan(RIGHT), fail_if_called, lambda: 0.0)
    assert selection.index == RIGHT_INDEX


@pytest.mark.parametrize(
    ("active_request", "met_request", "expected_meets_request"),
    [(PUSH_ONLY, True, True), (PUSH_ONLY, False, False), (None, False, True)],
)
def test_current_plan_is_kept_if_no_sample_satisfies_an_old_request(
    active_request, met_request, expected_meets_request
):
    current_plan = make_plan(PUSH, PUSH_ONLY, met_request)
    selection = select_plan(SAMPLES, PUSH_ONLY, active_request, current_plan, fail_if_called, fail_if_called)
    assert selection == PlanSelection(None, expected_meets_request)


@pytest.mark.parametrize("current_plan", [None, make_plan(RIGHT)])
def test_unsatisfied_new_request_selects_among_all_samples(current_plan):
    selection = select_plan(SAMPLES, PUSH_ONLY, PUSH_ONLY, current_plan, None, lambda: 0.0)
    assert selection == PlanSelection(LEFT_MEDOID_INDEX, meets_request=False)


def test_medoid_ignores_masked_plans():
    plans = np.array([[0.0], [0.1], [0.2], [5.0], [6.0], [9.0]])
    assert find_medoid(plans, plans[:, 0] > 1) == 4
