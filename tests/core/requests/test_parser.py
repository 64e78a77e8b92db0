"""Parsing and validation of requests."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gpl.errors import RequestError
from gpl.requests.parser import compile_requests
from gpl.requests.types import Away, Cost, Like, Near
from support.plan_functions import compute_negative_x
from support.request_contexts import make_request_context

ALL_MODES = {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_modes"),
    [
        ("LEFT or right", "left or right", {0, 1}),
        ("right|left", "left or right", {0, 1}),
        (" left, Right ", "left or right", {0, 1}),
        ("not left AND not right", "not left and not right", {2, 3}),
        ("!left", "not left", {1, 2, 3}),
        ("Pick and Place", "pick and place", {2}),
        ("near side or pick and place & not left", "near side or pick and place and not left", {2, 3}),
        ("near (0.1, −.2)", "near 0.1,-0.2 within 0.05", ALL_MODES),
        ("Near: 1e-1 0 within 2", "near 0.1,0 within 2", ALL_MODES),
        ("left and away from 0,0 to [1,1] by 0.1", "left and away from 0,0 to 1,1 by 0.1", {0}),
    ],
)
def test_text_compiles_to_canonical_text_and_modes(text, expected_text, expected_modes):
    constraint = compile_requests([text], make_request_context())
    assert constraint.text == expected_text
    assert constraint.modes == expected_modes


@pytest.mark.parametrize(
    ("invalid_request", "expected_message"),
    [
        ("", "Choose from: left"),
        ("left or lfet", "'lfet'"),
        ("left and right", "leaves none"),
        ("near 10cm, 5cm", "no units"),
        ("near 0,1 0,2", "points for decimals"),
        ("near 0,0,0", "no z"),
        ("near 0,0 within -1", "at least 0"),
        pytest.param("left " * 500, "at most 1000", id="too long"),
        (compute_negative_x, "A request is"),
        (Near([0, np.nan]), "A point is"),
        (Away([0, 0], [1, 1, 1]), "same number of coordinates"),
        (Cost(lambda plan: plan["z"]), "Choose from: x, y"),
        (Cost(lambda plan: plan["x"].sum()), "for each draw"),
        (Like(SimpleNamespace(task="a", states=[])), "none of"),
    ],
)
def test_invalid_request_raises(invalid_request, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        compile_requests([invalid_request], make_request_context())


def make_route_context(*modes):
    context = make_request_context()
    return replace(context, space=context.space.model_copy(update={"modes": modes}))


@pytest.mark.parametrize(
    ("text", "expected_modes"),
    [
        ("2C", {1, 3}),
        ("not 2c", {0, 2, 4}),
        ("1a and 3b", {1}),
        ("1b and not 2a", {3}),
        ("2a or 1a/2c/3b", {0, 1, 2}),
        ("2:2c", {1, 3}),
    ],
)
def test_option_fixes_one_decision(text, expected_modes):
    context = make_route_context("1a/2a/3a", "1a/2c/3b", "1b/2a/3b", "1b/2c/3a", "mode-1")
    assert compile_requests([text], context).modes == expected_modes


def test_option_of_several_decisions_must_be_qualified():
    context = make_route_context("left/left", "left/near side", "up and over/left")
    with pytest.raises(RequestError, match="'1:left' or '2:left'"):
        compile_requests(["left"], context)
    with pytest.raises(RequestError, match="Unknown mode '3:left'"):
        compile_requests(["3:left"], context)
    assert compile_requests(["2:Left"], context).modes == {0, 2}
    assert compile_requests(["near side"], context).modes == {1}
    assert compile_requests(["up and over and 2:left"], context).modes == {2}


def test_mode_takes_precedence_over_an_option_of_the_same_name():
    context = make_route_context("left", "left/up")
    assert compile_requests(["left"], context).modes == {0}
    assert compile_requests(["1:left"], context).modes == {1}
