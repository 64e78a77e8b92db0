"""`EpisodeState` and its staged updates."""

import numpy as np
import pytest
import torch

from gpl.inference.state import CurrentPlan, EpisodeRngs, EpisodeState
from gpl.requests.constraint import PlanConstraint

PLAN = CurrentPlan(np.zeros(2), mode=0)
REQUEST = PlanConstraint("left", frozenset([0]))


@pytest.fixture
def state():
    return EpisodeState(EpisodeRngs.from_seed(0))


def sample_each_generator(rngs):
    return [
        float(torch.rand(1, generator=rngs.plan)),
        float(torch.rand(1, generator=rngs.action)),
        rngs.scorer.random(),
        rngs.meta_policy.random(),
    ]


def commit_plan(state):
    update = state.begin_update(None)
    update.replace_plan(PLAN)
    state.commit_update(update)


def test_update_has_no_effect_until_it_is_committed(state):
    state.advance_steps(3)
    update = state.begin_update(None)
    update.replace_plan(PLAN)
    assert state.plan is None
    assert state.plan_age == 3
    state.commit_update(update)
    assert state.plan is PLAN
    assert state.plan_age == 0
    assert state.step_count == 3


def test_rollback_restores_every_generator(state):
    update = state.begin_update(None)
    expected = sample_each_generator(update.rngs)
    state.roll_back_update(update)
    assert sample_each_generator(state.rngs) == expected
    assert len(set(expected)) == 4


def test_plan_expires_by_request_age_or_refresh(state):
    assert state.needs_plan(None, max_age=None)
    commit_plan(state)
    state.advance_steps(2)
    assert not state.needs_plan(None, max_age=None)
    assert not state.needs_plan(None, max_age=3)
    assert state.needs_plan(None, max_age=2)
    assert state.needs_plan(REQUEST, max_age=None)
    state.mark_plan_stale()
    assert state.needs_plan(None, max_age=None)
    commit_plan(state)
    assert not state.needs_plan(None, max_age=2)
