"""An agent that offsets its plans."""

import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.inference.offsets import build_offset_space
from support.agents import predict_first_chunk
from support.constants import STORED_DIRECTORY
from support.previews import PLAN_SHIFT, PLAN_TOLERANCE, is_near_shifted_cube, preview_episodes

TASK = "pick up a cube"
SCENE_SEED = 0


@pytest.fixture(scope="module")
def deployment(run, make_env, tmp_path_factory):
    """The outcome file, the episodes and the outcomes of a deployment under `PLAN_SHIFT`."""
    path = tmp_path_factory.mktemp("shifted") / "outcomes.db"
    agent = gpl.load(run)
    with agent.adapting(path), make_env() as env:
        return path, *preview_episodes(agent, env, range(100, 140), is_near_shifted_cube)


@pytest.fixture
def outcomes_path(deployment, tmp_path):
    return shutil.copy(deployment[0], tmp_path)


@pytest.fixture
def observation(make_observation):
    return make_observation(SCENE_SEED)


def start_episode(agent, observation):
    episode = agent.episode(0)
    episode.act(observation)
    return episode


def get_offset(episode):
    return episode.state.plan.offset.vector


def test_agent_learns_the_shift_within_its_bounds(deployment, agent):
    _, episodes, outcomes = deployment
    assert not any(outcomes[:3])
    assert np.mean(outcomes[20:]) >= 0.85
    space = build_offset_space(agent.fitted.planner, TASK)
    coordinates = space.compute_coordinates([episode.state.plan.offset.to_dict() for episode in episodes])
    assert np.linalg.norm(coordinates, axis=1).max() <= agent.settings.max_offset + 1e-6


def test_another_agent_resumes_the_offset_and_executes_the_offset_plan(agent, outcomes_path, observation):
    agent.steer("left")
    unadapted_plan = start_episode(agent, observation).plan
    unadapted_chunk = predict_first_chunk(agent, observation)
    with agent.adapting(outcomes_path):
        episode = start_episode(agent, observation)
        chunk = predict_first_chunk(agent, observation)
    assert np.linalg.norm(episode.plan - unadapted_plan - PLAN_SHIFT) < PLAN_TOLERANCE
    fixed_episode = agent.episode(0)
    fixed_episode.set_plan(episode.plan)
    np.testing.assert_allclose(chunk, agent.predict_chunks([observation], [fixed_episode])[0], atol=1e-4)
    assert not np.allclose(chunk, unadapted_chunk, atol=1e-3)


@pytest.mark.parametrize("settings", [{"max_offset": 0}, {"scorer": "table"}, {"scorer": "critic"}])
def test_settings_disable_the_offset(agent, outcomes_path, observation, settings):
    agent = agent.variant("left", **settings)
    expected_plan = start_episode(agent, observation).plan
    with agent.adapting(outcomes_path):
        np.testing.assert_array_equal(start_episode(agent, observation).plan, expected_plan)


def test_offset_stays_within_a_requests_limits(agent, outcomes_path, observation):
    agent.steer("left")
    unadapted_plan = start_episode(agent, observation).plan
    request = gpl.Near(unadapted_plan.tolist(), within=0.015)
    with agent.adapting(outcomes_path):
        running_episode = start_episode(agent, observation)
        assert np.linalg.norm(running_episode.plan - unadapted_plan) > 0.015
        agent.steer("left", request)
        running_episode.act(observation)
        new_episode = start_episode(agent, observation)
    for episode in (running_episode, new_episode):
        assert np.linalg.norm(episode.plan - unadapted_plan) <= 0.015


def test_resampled_plan_keeps_its_offset_and_its_row(agent, outcomes_path, observation):
    with agent.adapting(outcomes_path):
        episode = start_episode(agent, observation)
        first_plan = episode.state.plan
        plan_id = episode.plan_id
        episode.refresh()
        episode.act(observation)
    assert episode.state.plan is not first_plan
    assert episode.plan_id == plan_id
    assert get_offset(episode).any()
    np.testing.assert_array_equal(get_offset(episode), first_plan.offset.vector)


def test_fixed_plan_is_not_offset_and_its_outcome_does_not_end_the_offset(agent, outcomes_path, observation):
    fixed_plan = np.array([-0.08, 0], np.float32)
    with agent.adapting(outcomes_path):
        episode = agent.episode(0)
        episode.set_plan(fixed_plan)
        episode.act(observation)
        episode.report(True)
        np.testing.assert_array_equal(episode.plan, fixed_plan)
        assert get_offset(start_episode(agent, observation)).any()


def test_monitor_reads_the_plan_without_its_offset(agent, outcomes_path, observation):
    agent = agent.variant("left", replan="meta")
    expected_signals = start_episode(agent, observation).trail.signals
    with agent.adapting(outcomes_path):
        episode = start_episode(agent, observation)
    assert get_offset(episode).any()
    np.testing.assert_allclose(episode.trail.signals, expected_signals, atol=1e-4)


def test_show_gives_the_offset_in_the_datasets_units(outcomes_path, run_cli):
    _, stdout, _ = run_cli("outcomes", "show", outcomes_path, "--json")
    values = json.loads(stdout)["tasks"][0]["offset"]["values"]
    assert np.linalg.norm([values.get("x", 0), values["y"]] - PLAN_SHIFT) < PLAN_TOLERANCE
    _, stdout, _ = run_cli("outcomes", "show", outcomes_path)
    assert f"y {values['y']:+.3g}" in stdout


def test_keypoints_are_displaced_with_the_plan_in_a_new_scene(observation):
    agent = gpl.load(STORED_DIRECTORY / "run-4")
    episode = agent.episode(0)
    context = agent.engine.encode_observations([observation], [episode.state]).prefix.context
    plans, modes = agent.engine.stack_plans([episode.state])
    offsets = torch.ones_like(plans)
    executor = agent.fitted.executor

    def compute_tracking(plans, offsets=None):
        conditions = executor.append_tracking(plans, context, torch.tensor(modes), offsets=offsets)
        return conditions[0, plans.shape[1] :].view(-1, 5)

    keypoint_errors = compute_tracking(plans)[:, 2:4]
    assert not torch.allclose(compute_tracking(plans + offsets)[:, 2:4], keypoint_errors, atol=1e-3)
    assert torch.allclose(compute_tracking(plans, offsets)[:, 2:4], keypoint_errors, atol=1e-4)


def test_run_that_stores_no_demo_plans_has_no_offsets():
    assert build_offset_space(gpl.load(STORED_DIRECTORY / "run-3").fitted.planner, TASK) is None


def test_tasks_that_share_a_mode_have_the_bounds_of_their_own_demos(agent):
    """The demos of the mode `left` are split by their y between two tasks."""
    planner = agent.fitted.planner
    record = planner.estimator.record
    left_plans = record.plans[record.modes == 0]
    is_far = left_plans[:, 1] > left_plans[:, 1].median()
    task_means = torch.stack([left_plans[is_far].mean(dim=0), left_plans[~is_far].mean(dim=0)])
    planner.recogniser.plans = torch.cat([planner.recogniser.plans, task_means])
    planner.space = planner.space.model_copy(update={"tasks": ("far", "near"), "own_estimates": ((0, 0), (1, 0))})

    far_bounds = build_offset_space(planner, "far").bounds
    near_bounds = build_offset_space(planner, "near").bounds
    assert set(far_bounds) == {"left"}  # The run has no mean plan of `right` for each task.
    assert (far_bounds["left"][:, 1] > near_bounds["left"][:, 1] + 0.03).all()
