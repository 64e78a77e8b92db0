"""An adapting agent offers its scorer every sequence of decisions."""

from itertools import product

import pytest

from gpl.inference.engine import InferenceEngine
from gpl.utils.mode_names import join_decisions

ROUTES = tuple(join_decisions(options) for options in product("ab", "abc", "abcd"))
INDEPENDENT_MODES = tuple(f"mode-{index}" for index in range(24))


@pytest.mark.parametrize(("mode_names", "expected_draw_count"), [(ROUTES, 24), (INDEPENDENT_MODES, 16)])
def test_draws_cover_the_routes_only_while_adapting(agent, monkeypatch, mode_names, expected_draw_count):
    monkeypatch.setattr(InferenceEngine, "mode_names", mode_names)
    assert agent.engine.make_plan_sampler().settings.draws == 16
    with agent.adapting(":memory:"):
        assert agent.engine.make_plan_sampler().settings.draws == expected_draw_count
