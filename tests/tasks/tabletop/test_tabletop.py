"""The tabletop tasks: their experts, their judges and their shifts."""

from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lerobot_policy_gpl as gpl
from gpl.evaluation.closed_loop import evaluate_agent
from gpl_tasks import TABLETOP_STEP_LIMITS
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA
from support.experts import collect_expert_rollouts

TASK_MODES = {task["name"]: task["modes"] for task in gpl.tasks() if task["name"] in TABLETOP_STEP_LIMITS}


def collect_successes(task, mode, shift=None, episode_count=8):
    """Return whether the expert succeeds on each seed, and check that the judge detects `mode` in each success."""
    rollouts = collect_expert_rollouts(f"{task}@16px", mode, episode_count, shift)  # An expert reads no image.
    assert all(rollout.info["executed_mode"] == mode for rollout in rollouts if rollout.success)
    return np.array([rollout.success for rollout in rollouts])


def render_first_image(task, shift=None):
    with make_env_factory(task, shift)() as env:
        observation, _ = env.reset(seed=0)
    return observation[CAMERA]


@pytest.mark.parametrize("task", TASK_MODES)
def test_env_passes_the_gymnasium_checker(task):
    with make_env_factory(task)() as env:
        check_env(env.unwrapped, skip_render_check=True)


@pytest.mark.parametrize("task", TASK_MODES)
def test_expert_succeeds_in_every_mode_and_the_judge_detects_it(task):
    for mode in TASK_MODES[task]:
        assert collect_successes(task, mode).all(), mode


@pytest.mark.parametrize(
    ("task", "shift", "blocked_mode"),
    [
        ("pick-or-push", "wider", "pick"),
        ("pick-or-push", "lying", "pick"),
        ("pick-or-push", "raised", "push"),
        ("maze", "left-forbidden", "left"),
    ],
)
def test_fixed_shift_blocks_the_same_mode_in_every_scene(task, shift, blocked_mode):
    for mode in TASK_MODES[task]:
        successes = collect_successes(task, mode, shift, episode_count=5)
        should_succeed = mode != blocked_mode
        assert set(successes) == {should_succeed}, mode


@pytest.mark.parametrize(("task", "shift"), [("two-cubes", "too-large"), ("grasp-angle", "barrier"), ("sweep", "lip")])
def test_random_shift_blocks_exactly_one_mode_in_each_scene(task, shift):
    first_mode, second_mode = TASK_MODES[task]
    first_successes = collect_successes(task, first_mode, shift)
    second_successes = collect_successes(task, second_mode, shift)
    assert (first_successes != second_successes).all()
    assert first_successes.any()
    assert second_successes.any()


def test_glass_in_the_maze_is_invisible():
    np.testing.assert_array_equal(render_first_image("maze"), render_first_image("maze", "left-forbidden"))


@pytest.mark.parametrize("base", ["pi0-nano", "pi05-nano"])
def test_nano_executes_the_mode_that_the_instruction_names(base):
    agent = gpl.load(base)
    for task, modes in TASK_MODES.items():
        requested_mode = modes[1]
        make_env = partial(make_env_factory(task), naming=requested_mode)
        episodes = evaluate_agent(agent, make_env, 4).episodes
        success_count = sum(episode.success and episode.executed_mode == requested_mode for episode in episodes)
        assert success_count >= 3, task
