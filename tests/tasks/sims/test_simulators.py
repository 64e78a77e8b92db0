"""What holds in all three simulators. Each convention is checked by its effect on the robot or the image."""

import json
import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import lerobot_policy_gpl as gpl
from gpl.task import STATE, get_camera_keys
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.experts import run_expert
from support.processes import run_lerobot
from support.simulators import CLOSE_COMMANDS, OPEN_COMMANDS, SIMULATOR_TASKS, get_image, repeat_action

pytestmark = pytest.mark.sims

POSITION_INDICES = {"libero": 0, "simpler": 0, "robocasa": 7}  # of the gripper's x in the state
TRANSLATION_INDICES = {"libero": 0, "simpler": 0, "robocasa": 5}  # of dx in the action
MODERATE_TRANSLATIONS = {"libero": 0.5, "simpler": 0.008, "robocasa": 0.5}
MODERATE_ROTATIONS = {"libero": 0.4, "simpler": 0.05, "robocasa": 0.4}
WIDOWX_MAX_GAP = 0.074  # meters, at an openness of 1
MIN_PIXEL_CHANGE = 60  # summed over the channels


@pytest.fixture(scope="module", params=SIMULATOR_TASKS)
def simulator(request):
    return request.param


@pytest.fixture(scope="module")
def env(simulator):
    with make_env_factory(SIMULATOR_TASKS[simulator])() as env:
        yield env


@pytest.fixture(scope="module")
def recording(simulator, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp(simulator) / "demos"
    return gpl.record(SIMULATOR_TASKS[simulator], 2, output_directory, seed=0, modes="pairs")


@pytest.fixture(scope="module")
def simulator_run(recording):
    (camera,) = LeRobotDemos(recording).cameras
    run_directory = recording.with_name("run")
    gpl.fit("pi0-nano", recording, run_directory, config=QUICK_FIT_CONFIG, rename={camera: CAMERA})
    return run_directory


def get_finger_gap(simulator, state):
    if simulator == "simpler":
        return state[-1] * WIDOWX_MAX_GAP
    return state[-2] - state[-1]


def get_orientation(simulator, state):
    if simulator == "libero":
        return Rotation.from_rotvec(state[3:6])
    if simulator == "simpler":
        return Rotation.from_euler("xyz", state[3:6])
    return Rotation.from_quat(state[10:14])


def compute_change_mask(image, other_image):
    return np.abs(image - other_image).sum(axis=2) > MIN_PIXEL_CHANGE


def assert_along_axis(change, axis, min_change):
    assert change[axis] > min_change
    assert np.abs(np.delete(change, axis)).max() < change[axis] / 2


def test_gripper_commands_open_and_close_the_fingers(env, simulator):
    _, open_state = repeat_action(env, {-1: OPEN_COMMANDS[simulator]}, step_count=10)
    _, closed_state = repeat_action(env, {-1: CLOSE_COMMANDS[simulator]}, step_count=10)
    assert get_finger_gap(simulator, open_state) > 0.07
    assert get_finger_gap(simulator, closed_state) < 0.03


@pytest.mark.parametrize("axis", range(3))
def test_translation_action_moves_along_the_same_state_axis(env, simulator, axis):
    action_index = TRANSLATION_INDICES[simulator] + axis
    initial_state, final_state = repeat_action(env, {action_index: MODERATE_TRANSLATIONS[simulator]})
    position_index = POSITION_INDICES[simulator]
    displacement = (final_state - initial_state)[position_index : position_index + 3]
    assert_along_axis(displacement, axis, min_change=0.02)


@pytest.mark.parametrize("axis", range(3))
def test_rotation_action_turns_about_the_same_state_axis(env, simulator, axis):
    action_index = TRANSLATION_INDICES[simulator] + 3 + axis
    initial_state, final_state = repeat_action(env, {action_index: MODERATE_ROTATIONS[simulator]})
    rotation = get_orientation(simulator, final_state) * get_orientation(simulator, initial_state).inv()
    assert_along_axis(rotation.as_rotvec(), axis, min_change=0.15)
    if simulator == "simpler":
        assert np.abs(initial_state[3:6]).max() < 0.1  # Its angles are relative to the initial top-down pose.


def test_experts_succeed_and_the_left_mode_changes_the_left_of_the_image(env):
    mean_columns = {}
    for mode in ("left", "right"):
        observations, info = run_expert(env, mode, seed=1)
        assert info["is_success"]
        assert info["executed_mode"] == mode
        assert set(observations[0]) == {STATE, *get_camera_keys(observations[0])}
        change_mask = compute_change_mask(get_image(observations[-1]), get_image(observations[0]))
        _, columns = np.nonzero(change_mask[24:])
        mean_columns[mode] = columns.mean()
    assert mean_columns["left"] < mean_columns["right"] - 5


def test_positive_z_translation_moves_up_in_the_image(env, simulator):
    initial_observation, _ = env.reset(seed=0)
    z_index = TRANSLATION_INDICES[simulator] + 2
    mean_rows = {}
    for sign in (1, -1):
        repeat_action(env, {z_index: sign * MODERATE_TRANSLATIONS[simulator] * 1.5}, step_count=8)
        rows, _ = np.nonzero(compute_change_mask(env.unwrapped.render(), get_image(initial_observation)))
        mean_rows[sign] = rows.mean()
    assert mean_rows[1] < mean_rows[-1]


def test_seed_determines_the_episode_regardless_of_earlier_episodes(env):
    first_episode, _ = run_expert(env, "left", seed=5)
    other_episode, _ = run_expert(env, "right", seed=6)
    repeated_episode, _ = run_expert(env, "left", seed=5)
    assert (get_image(first_episode[0]) != get_image(other_episode[0])).any()
    assert len(repeated_episode) == len(first_episode)
    for expected, actual in zip(first_episode, repeated_episode, strict=True):
        np.testing.assert_allclose(expected[STATE], actual[STATE], atol=1e-4)
    np.testing.assert_array_equal(get_image(first_episode[0]), get_image(repeated_episode[0]))


def test_recorded_image_equals_the_live_image(env, recording):
    demos = LeRobotDemos(recording)
    (images,) = demos.read_images([0], demos.cameras).values()
    observation, _ = env.reset(seed=0)
    np.testing.assert_allclose(images[0].permute(1, 2, 0) * 255, get_image(observation), atol=0.01)


def test_bundled_config_detects_one_grasp_in_each_demo(simulator, recording):
    events = gpl.inspect(recording, config=simulator).to_json()["events"]
    assert [(event["episode"], event["kind"]) for event in events] == [(0, "grasp"), (1, "grasp")]


def test_eval_runs_a_steered_policy_and_reports_a_video(simulator, simulator_run, run_cli, tmp_path):
    report_path = tmp_path / "page.html"
    options = ["--task", SIMULATOR_TASKS[simulator], "--episodes", 1, "--steer", "left", "--execute", 8]
    _, stdout, _ = run_cli("eval", simulator_run, *options, "--json", "--report", report_path)
    (episode,) = json.loads(stdout)["episodes"]
    assert episode["planned_mode"] == "left"
    assert episode["backbone_calls"] == math.ceil(episode["steps"] / 8)
    assert episode["backbone_calls"] > 1
    assert "image/webp" in report_path.read_text()


def test_lerobot_eval_runs_the_task(simulator, simulator_run, tmp_path):
    run_lerobot(
        "eval",
        f"--policy.path={simulator_run}",
        "--policy.n_action_steps=8",
        "--env.type=gpl",
        f"--env.task={SIMULATOR_TASKS[simulator]}",
        "--eval.n_episodes=1",
        "--eval.batch_size=1",
        "--eval.use_async_envs=false",
        f"--output_dir={tmp_path}",
    )
    evaluation = json.loads((tmp_path / "eval_info.json").read_text())
    assert evaluation["overall"]["n_episodes"] == 1


def test_policy_for_another_robot_raises_before_any_action(env, simulator_run):
    with pytest.raises(gpl.Refusal, match="the policy gives 5"):
        gpl.load("pi0-nano").start_env_episode(env, 0)

    observation, _ = env.reset(seed=0)
    observation |= {"task": "go"}
    agent = gpl.load(simulator_run)
    with pytest.raises(gpl.Refusal, match="--rename"):
        agent.episode().act(observation | {"observation.images.wrist": get_image(observation) / 255})
    with pytest.raises(gpl.Refusal, match="reads"):
        agent.episode().act(observation | {STATE: observation[STATE][:5]})


def test_second_env_does_not_change_the_images_of_the_first(env, simulator):
    def render_next_step():
        observation, *_ = env.step(env.unwrapped.expert("left"))
        return get_image(observation)

    env.reset(seed=2)
    expected_image = render_next_step()
    # Each RoboCasa env has a separate process, so closing one cannot affect another.
    close_cases = [False] if simulator == "robocasa" else [False, True]
    for should_close in close_cases:
        env.reset(seed=2)
        with make_env_factory(SIMULATOR_TASKS[simulator])() as second_env:
            second_env.reset(seed=3)
            if should_close:
                second_env.close()
            np.testing.assert_array_equal(render_next_step(), expected_image)
