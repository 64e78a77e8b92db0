"""The wrapper that applies a user-defined judge."""

import pytest

from gpl.errors import ConfigError
from gpl.evaluation.mode_judge import ModeJudgeWrapper
from support.evaluation_stubs import StubEnv


def make_judged_env(judge_results):
    result_iterator = iter(judge_results)
    env = ModeJudgeWrapper(StubEnv(), lambda env, info: next(result_iterator), modes=["up", "down"])
    env.reset(seed=0)
    return env


def step_and_get_mode(env):
    *_, info = env.step(None)
    return info["executed_mode"]


def test_last_mode_persists_until_the_reset():
    env = make_judged_env([None, "up", None, None])
    assert [step_and_get_mode(env) for _ in range(3)] == [None, "up", "up"]
    env.reset(seed=1)
    assert step_and_get_mode(env) is None


def test_judge_that_returns_a_number_raises():
    env = make_judged_env([1])
    with pytest.raises(ConfigError, match="returned 1"):
        env.step(None)
