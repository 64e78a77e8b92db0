"""Which sampled plans satisfy a compiled request, and which are selected."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpl.requests.parser import compile_requests
from gpl.requests.types import Away, Cost, Near
from support.plan_functions import compute_negative_x
from support.request_contexts import make_request_context


def test_only_upcoming_waypoints_and_the_lines_between_them_count():
    names = [f"event{slot}.{field}" for slot in (1, 2) for field in ("x", "y", "coming")]
    context = make_request_context(names)
    both_upcoming_plan = [-1.0, 0, 1, 1, 0, 1]
    second_upcoming_plan = [-1.0, 0, 0, 1, 0, 1]
    plans = torch.tensor([both_upcoming_plan, second_upcoming_plan])
    modes = torch.tensor([0, 0])

    away_from_midpoint = compile_requests([Away([0, 0], by=0.2)], context)
    assert away_from_midpoint.is_satisfied(plans, modes).tolist() == [False, True]
    near_first_waypoint = compile_requests([Near([-1, 0])], context)
    assert near_first_waypoint.is_satisfied(plans, modes).tolist() == [True, False]


def test_outlier_does_not_qualify_a_mode_that_violates_a_limit():
    plans = torch.zeros(5, 2)
    plans[:, 0] = torch.tensor([-0.1, -0.1, -0.2, 0.1, 0.1])
    modes = torch.tensor([0, 0, 0, 1, 1])
    requests = [Away([-0.1, 0]), Cost(lambda plan: plan["x"])]
    constraint = compile_requests(requests, make_request_context())
    candidate_mask = constraint.select_candidates(plans, modes)
    assert set(modes[candidate_mask].tolist()) == {1}


@settings(derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    radius=st.floats(0.01, 3),
    mode_request=st.sampled_from(["left", "not left", "left or right"]),
)
def test_cost_selects_a_nonempty_subset_of_the_other_requests_candidates(seed, radius, mode_request):
    generator = torch.Generator().manual_seed(seed)
    plans = torch.randn(16, 2, generator=generator)
    modes = torch.randint(4, (16,), generator=generator)
    context = make_request_context()
    requests = [mode_request, Near([0, 0], radius)]
    constraint = compile_requests(requests, context)
    constraint_with_cost = compile_requests([*requests, Cost(compute_negative_x)], context)

    candidate_mask = constraint.select_candidates(plans, modes)
    low_cost_mask = constraint_with_cost.select_candidates(plans, modes)
    assert not (low_cost_mask & ~candidate_mask).any()
    assert low_cost_mask.any() == candidate_mask.any()
