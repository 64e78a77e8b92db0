"""Requests by pixel and in free text, through the agent and the command line."""

import json
from dataclasses import replace

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.requests.parser import compile_requests
from gpl.rollout import add_task_text
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.fit_job import FitJob
from support.constants import CAMERA, QUICK_FIT_CONFIG, STORED_DIRECTORY
from support.request_contexts import make_request_context

MAX_PLAN_ERROR = 0.015  # meters


@pytest.fixture
def env():
    with make_env_factory("gpl_tasks:gpl-variant/four-cubes")() as env:
        yield env


def reset_env(env, seed=1):
    return add_task_text(env, env.reset(seed=seed)[0])


def locate_cube(env, mode):
    task = env.unwrapped
    return task.project_plans(task.plan(mode)[None])[0]


def start_episode(agent, request):
    episode = agent.episode(0)
    episode.steer(request)
    return episode


def measure_plan_error(episode, env, mode):
    return np.linalg.norm(episode.plan - env.unwrapped.plan(mode))


def test_pixel_selects_each_of_more_cubes_than_the_demos_had(agent, env):
    errors = []
    for seed in range(5):
        observation = reset_env(env, seed)
        for mode in env.unwrapped.modes:
            episode = start_episode(agent, gpl.Pixel(*(locate_cube(env, mode) + np.array([2, -1]))))
            agent.act([observation], [episode], strict=False)
            is_selected = episode.meets_request and mode.endswith(episode.mode)
            errors.append(measure_plan_error(episode, env, mode) if is_selected else np.inf)
    assert np.mean(np.array(errors) < MAX_PLAN_ERROR) >= 0.9


@pytest.mark.parametrize(("scale", "padding"), [(1, 0), (5, 0), (2, 40)])
def test_pixel_is_in_the_coordinates_of_the_image_as_it_is_passed(agent, env, scale, padding):
    observation = reset_env(env)
    image = observation[CAMERA].repeat(scale, axis=0).repeat(scale, axis=1)
    observation[CAMERA] = np.pad(image, ((0, 0), (padding, padding), (0, 0)))
    x, y = (locate_cube(env, "front-right") + 0.5) * scale - 0.5
    episode = start_episode(agent, f"Pixel ({x + padding:.0f}, {y:.0f}) in front")
    assert episode.preview(observation) == "right"
    assert measure_plan_error(episode, env, "front-right") < MAX_PLAN_ERROR


@pytest.mark.parametrize("replan", ["every:1", "meta"])
def test_redraw_keeps_the_plan_and_a_new_pixel_replaces_it(agent, env, replan):
    observation = reset_env(env)
    episode = start_episode(agent.variant(replan=replan), gpl.Pixel(*locate_cube(env, "back-left")))
    episode.preview(observation)
    first_plan = episode.plan
    for _ in range(4):
        observation = add_task_text(env, env.step(episode.act(observation))[0])
        episode.refresh()
    np.testing.assert_array_equal(episode.plan, first_plan)

    episode.steer(gpl.Pixel(*locate_cube(env, "front-right")))
    episode.act(observation)
    assert measure_plan_error(episode, env, "front-right") < MAX_PLAN_ERROR


def test_same_pixel_is_read_again_in_a_new_request(agent, env):
    observation = reset_env(env)
    pixel = gpl.Pixel(*locate_cube(env, "front-left"))
    episode = start_episode(agent, pixel)
    episode.act(observation)
    empty_table = np.broadcast_to(observation[CAMERA][0, 0], observation[CAMERA].shape)
    episode.steer(pixel)
    with pytest.raises(gpl.RequestError, match="No plan is near"):
        episode.act(observation | {CAMERA: empty_table})


def test_draws_are_at_the_pixel(agent, env):
    observation = reset_env(env)
    draws = agent.variant(gpl.Pixel(*locate_cube(env, "front-left"))).draw(observation)
    assert np.abs(draws.plans - env.unwrapped.plan("front-left")).max() < MAX_PLAN_ERROR


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("pixel 2,60", "No plan is near"), ("pixel 65,3", "64 pixels wide"), ("right and pixel {},{}", "No plan is near")],
)
def test_pixel_without_a_plan_is_refused(agent, env, text, expected_message):
    observation = reset_env(env)
    episode = start_episode(agent, text.format(*locate_cube(env, "front-left")))
    with pytest.raises(gpl.RequestError, match=expected_message):
        episode.act(observation)
    assert episode.plan is None


def test_run_without_a_pixel_map_refuses_a_pixel():
    with pytest.raises(gpl.RequestError, match="no plan-to-pixel map"):
        gpl.load(STORED_DIRECTORY / "run-3", steer="pixel 20,30")


@pytest.mark.parametrize(
    ("invalid_request", "expected_message"),
    [
        ("pixel 1,2", "Name the pixel's camera"),
        ("pixel 1,2 in wrist", "Choose from: top, side"),
        ("pixel 1,2,3", "Write `pixel X,Y"),
        ("pixel -3,2 in top", "from 0"),
        ("pixel 1,2 in top and pixel 3,4 in side", "at most one pixel"),
        (gpl.Pixel(np.nan, 0, "top"), "from 0"),
        (gpl.Pixel("1", 0, "top"), "from 0"),
        (gpl.Pixel(1, 0, 0), "key of an image"),
    ],
)
def test_invalid_pixel_raises(invalid_request, expected_message):
    context = replace(make_request_context(), mapped_cameras=["observation.images.top", "observation.images.side"])
    with pytest.raises(gpl.RequestError, match=expected_message):
        compile_requests([invalid_request], context)


def test_command_line_matches_a_description(run, run_cli):
    options = ["--describe", "right=the cube near the window", "--steer", "the one by the window", "--json"]
    _, output, _ = run_cli("eval", run, "--task", "two-cubes", "--episodes", 4, *options)
    assert {episode["planned_mode"] for episode in json.loads(output)["episodes"]} == {"right"}


@pytest.mark.long
def test_identical_objects_share_a_keypoint_in_joint_space(tmp_path):
    dataset = gpl.record("gpl_tasks:gpl-variant/scara@variant2", 40, tmp_path / "demos")
    job = FitJob(open_base("pi0-nano"), dataset, QUICK_FIT_CONFIG, {"plan": "sketch", "head": {"frames": 100}})
    estimator = job.planner_trainer(job.config.head).estimator
    assert estimator.has_pixel_map.tolist() == [[True], [True]]
