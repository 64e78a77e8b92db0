"""The five envs of *When to Plan*, and their planners."""

import json
import subprocess
import sys
from collections import deque
from functools import partial
from math import inf

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.envs import DoorKeyEnv

from gpl.errors import ConfigError
from gpl.meta.mdp import play
from gpl_tasks import WHEN_TO_PLAN_ENVS
from gpl_tasks.when_to_plan.door_key import MINIGRID_ACTIONS, ROOM_SIZE
from gpl_tasks.when_to_plan.world import STEP_LIMIT
from support.constants import REPOSITORY_ROOT
from support.meta_systems import PLAN, REACT, make_constant_policy, make_world, make_world_system
from support.processes import build_environment


def run_breadth_first_search(task, start_state):
    """Return the depth of each visited state, and the depth of the nearest goal."""
    depths = {start_state: 0}
    queue = deque([start_state])
    while True:
        state = queue.popleft()
        if task.estimate_distance(state) == 0:
            return depths, depths[state]
        for _, next_state in task.list_successors(state):
            if next_state not in depths and task.estimate_distance(next_state) < inf:
                depths[next_state] = depths[state] + 1
                queue.append(next_state)


@pytest.mark.parametrize("env_name", WHEN_TO_PLAN_ENVS)
def test_env_passes_the_gymnasium_checker_and_its_planner_solves_20_tasks(env_name):
    task_count = 20
    env = make_world(env_name, range(task_count))
    check_env(env, skip_render_check=True)
    with make_world_system(lambda: env, horizons=[STEP_LIMIT]) as system:
        results = list(play(system, make_constant_policy(PLAN), range(task_count), at_once=1))

    assert all(result.success for result in results)
    assert env.observation_space.contains(results[-1].episode.observation)
    plan_count = sum(len(result.history.taken) for result in results)
    assert plan_count <= task_count + 1  # A wall can block a gripper that lags behind its path.


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    env_name=st.sampled_from(["box-push", "door-key", "maze"]),
    seed=st.integers(0, 99),
    horizon=st.integers(1, 25),
)
def test_plan_is_a_shortest_path_up_to_its_horizon(env_name, seed, horizon):
    env = make_world(env_name)
    env.reset(seed=seed)
    depths, goal_depth = run_breadth_first_search(env.task, env.state)
    assert env.distance() <= goal_depth

    plan = env.plan(None, horizon)
    for action in plan:
        env.step(action)
    assert len(plan) == min(horizon, goal_depth)
    assert depths[env.state] == len(plan)
    assert (env.distance() == 0) == (horizon >= goal_depth)


def test_door_key_plan_succeeds_in_an_unmodified_minigrid_env():
    task = make_world("door-key").task
    minigrid = DoorKeyEnv(size=ROOM_SIZE)
    minigrid.reset(seed=task.minigrid.np_random_seed)
    for action in task.find_plan(task.start_state, STEP_LIMIT):
        _, reward, terminated, _, _ = minigrid.step(MINIGRID_ACTIONS[action])
    assert terminated
    assert reward > 0


@pytest.mark.parametrize("env_name", ["fetch", "navigation"])
def test_obstacles_block_straight_line_motion(env_name):
    blocked_count = 0
    for task_number in range(10):
        task = make_world(env_name, [task_number]).task
        state = task.start_state
        for _ in range(STEP_LIMIT):
            offset = task.goal - task.get_position(state)
            offset /= max(1, np.abs(offset).max())
            state = task.apply_action(state, task.compute_action(state, offset))
            cell = tuple(task.get_position(state).round())
            assert cell in task.free_cells
        if task.estimate_distance(state) > 0:
            blocked_count += 1
    assert blocked_count >= 5


def test_unsolvable_box_push_episode_ends_early_with_the_timeout_return():
    make_env = partial(make_world, "box-push", noise=1)
    with make_world_system(make_env) as system:
        results = list(play(system, make_constant_policy(REACT), range(20)))
    failures = [result for result in results if not result.success]
    assert {result.total for result in failures} == {-STEP_LIMIT}
    assert min(result.episode.steps for result in failures) < STEP_LIMIT / 2


@pytest.mark.parametrize(("parameter", "value"), [("noise", 1.5), ("tasks", []), ("tasks", [0, -1])])
def test_invalid_env_option_raises(parameter, value):
    with pytest.raises(ConfigError, match=parameter):
        make_world("maze", **{parameter: value})


@pytest.mark.long
def test_study_prints_the_return_of_each_strategy(tmp_path):
    script = REPOSITORY_ROOT / "scripts/reproduce/when_to_plan.py"
    command = [sys.executable, script, "--env", "maze", "--seeds", "1", "--json"]
    environment = build_environment(GPL_STUDIES=str(tmp_path))
    returns = json.loads(subprocess.check_output(command, env=environment))
    assert list(returns) == ["meta", "react", "plan-5", "plan-10", "plan-20"]
    assert max(returns, key=returns.get) == "meta"
