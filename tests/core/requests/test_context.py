"""Classes that are learned from example episodes."""

import pytest
import torch

from gpl.data.trajectory import DemoTrajectory
from gpl.errors import RequestError
from gpl.requests.context import RequestContext
from gpl.requests.parser import compile_requests
from support.request_contexts import make_request_context

BACK_EPISODE = DemoTrajectory("task", [[0.0, 1.0]])
FRONT_EPISODE = DemoTrajectory("task", [[0.0, -1.0]])


@pytest.fixture
def context():
    """A context with the classes `back` and `front`, in which an episode's plan is its final state."""

    def match_trajectory(episode):
        return 0, torch.tensor(episode.states[-1])

    base_context = RequestContext(make_request_context().space, match_trajectory)
    return base_context.with_classes({"back": [BACK_EPISODE], "front": [FRONT_EPISODE]})


@pytest.mark.parametrize(("text", "expected_mask"), [("Back", [True, False]), ("not back", [False, True])])
def test_class_request_applies_to_plans_of_any_mode(context, text, expected_mask):
    plans = torch.tensor([[0, 0.1], [0, -0.1]])
    modes = torch.tensor([2, 3])
    assert compile_requests([text], context).is_satisfied(plans, modes).tolist() == expected_mask


@pytest.mark.parametrize(
    ("text", "expected_message"), [("back or left", "only modes"), ("back or front", "not all or none")]
)
def test_invalid_class_disjunction_raises(context, text, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        compile_requests([text], context)


@pytest.mark.parametrize(
    ("examples", "expected_message"),
    [
        ({"only": [BACK_EPISODE]}, "two classes"),
        ({"a": [BACK_EPISODE], "b": []}, "at least one episode each"),
        ({"Left": [BACK_EPISODE], "b": [FRONT_EPISODE]}, "already a mode"),
    ],
)
def test_invalid_classes_raise(context, examples, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        context.with_classes(examples)
