"""Each request type, through a fitted policy."""

import json

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.data.trajectory import DemoTrajectory
from gpl.evaluation.closed_loop import evaluate_agent
from lerobot_policy_gpl import Away, Cost, Like, Mode, Near, Not
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.plan_functions import compute_negative_x

EPISODE_COUNT = 10
GRASP_AND_PUSH_TASKS = ["grasp-angle", "sweep"]
QUICK_RIDGE_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 100, "estimator": "ridge"}}


@pytest.fixture(scope="module")
def multitask_agent(tmp_path_factory):
    """One run, trained enough to succeed, for a grasping task and a pushing task."""
    directory = tmp_path_factory.mktemp("multitask")
    dataset = gpl.record(GRASP_AND_PUSH_TASKS, 40, directory / "demos", shift="hidden", false_starts=0.25)
    return gpl.fit("pi05-nano", dataset, directory / "run", config={"head": {"steps": 600}}, steps=300)


def count_successes(agent, make_env, mode, schedule=None):
    """Return how many of `EPISODE_COUNT` episodes succeed in `mode` and follow their request.

    `schedule` maps a step index to a function from the unwrapped env to the requests that start at that step.
    """

    def apply_schedule(env, episode):
        task = env.unwrapped
        if schedule and task.steps in schedule:
            make_requests = schedule[task.steps]
            episode.steer(*make_requests(task))

    results = evaluate_agent(agent, make_env, EPISODE_COUNT, operator=apply_schedule).episodes
    executed_modes = [result.executed_mode for result in results if result.success and result.followed]
    return executed_modes.count(mode)


RIGHT_CUBE_REQUESTS = {
    "not": lambda task: [Not("left")],
    "mode and text": lambda task: [Mode("left", "right"), "not left"],
    "near": lambda task: [Near(task.place("right") + 0.01)],
    "away from a point": lambda task: [Away(task.place("left"))],
    "away from a box": lambda task: ["away from -1,-1 to 0,1"],
    "cost": lambda task: [Cost(compute_negative_x)],
    "cost without a gradient": lambda task: [Cost(lambda plan: (plan["x"] < 0).float())],
    "limit against a cost": lambda task: [Cost(lambda plan: plan["x"]), Away([-1, -1], [0, 1])],
}


@pytest.mark.parametrize("request_name", RIGHT_CUBE_REQUESTS)
def test_request_selects_the_right_cube(agent, make_env, request_name):
    schedule = {0: RIGHT_CUBE_REQUESTS[request_name]}
    assert count_successes(agent, make_env, "right", schedule) >= 8


def test_like_reproduces_the_mode_of_a_dataset_episode(agent, make_env, tiny_dataset):
    right_episode = gpl.examples(tiny_dataset)[3]
    assert count_successes(agent.variant(Like(right_episode)), make_env, "right") >= 8


def test_like_reproduces_the_mode_of_an_agent_episode(agent, make_env):
    episodes = []
    evaluate_agent(agent.variant("left"), make_env, 1, operator=lambda _, episode: episodes.append(episode))
    assert count_successes(agent.variant(Like(episodes[0])), make_env, "left") >= 8


def test_like_raises_for_an_episode_that_matches_no_demo(agent):
    phases = np.linspace(0, 20, 50)[:, None] + np.arange(5)
    oscillating_states = 0.1 * np.sin(phases)
    single_frame_states = [[0, 0, 0.1, 0, 0.08]]
    wrong_size_states = np.zeros((9, 6))
    for states, expected_message in (
        (oscillating_states, "none of this run's modes"),
        (single_frame_states, "none of this run's modes"),
        (wrong_size_states, "5 finite numbers"),
    ):
        with pytest.raises(gpl.Refusal, match=expected_message):
            agent.steer(Like(DemoTrajectory("pick up a cube", states)))


def test_learned_class_spans_both_modes(agent, dataset, make_env, make_observation):
    demos = list(gpl.examples(dataset).values())[:16]
    back_demos = [demo for demo in demos if demo.states[-1, 1] > 0]
    front_demos = [demo for demo in demos if demo.states[-1, 1] < 0]
    agent.learn({"back": back_demos, "front": front_demos})

    selected_modes = set()
    with make_env() as env:
        for seed in range(30):
            env.reset(seed=seed)
            cube_y = {mode: env.unwrapped.place(mode)[1] for mode in agent.modes}
            has_cube_in_each_class = min(cube_y.values()) < -0.02 and max(cube_y.values()) > 0.02
            if has_cube_in_each_class:
                episode = agent.variant("Back").episode(seed)
                episode.act(make_observation(seed))
                assert cube_y[episode.mode] > 0
                selected_modes.add(episode.mode)
    assert selected_modes == {"left", "right"}


def test_unsatisfied_request_raises_in_act_and_counts_as_not_followed(agent, make_observation):
    agent.steer("near 0,0.3 within 0.05")
    with pytest.raises(gpl.Refusal, match=r"No draw met the request 'near 0,0\.3 within 0\.05'"):
        agent.act([make_observation()], [agent.episode()])

    result = gpl.evaluate(agent, "two-cubes", 3)
    assert result.followed_and_succeeded.value == 0
    assert "no draw met" in str(result.format_summary())


def test_new_request_keeps_the_current_mode_if_it_is_satisfied(agent, make_observation):
    observation = make_observation()
    for seed in range(6):
        episode = agent.episode(seed)
        episode.act(observation)
        initial_mode = episode.mode
        episode.steer("away from 1,1")
        episode.act(observation)
        assert episode.mode == initial_mode


def test_command_line_combines_all_request_options(run, dataset, tmp_path, run_cli):
    classes_path = tmp_path / "classes.csv"
    classes_path.write_text("Episode;Label\n0;West\n1;East\n2;west\n3;east\n")
    args = ["eval", run, "--task", "two-cubes", "--episodes", 3, "--json"]
    args += ["--examples", dataset, "--like", 5, "--classes", classes_path]
    args += ["--steer", "east", "--steer", "not left"]
    args += ["--cost", "support.plan_functions:compute_negative_x"]
    _, stdout, _ = run_cli(*args)

    episodes = json.loads(stdout)["episodes"]
    assert [episode["planned_mode"] for episode in episodes] == ["right"] * 3
    assert [episode["request_met"] for episode in episodes] == [True] * 3


def test_command_line_rejects_invalid_request_options(run, tiny_dataset, run_cli_expecting_error):
    args = ["eval", run, "--task", "two-cubes"]
    assert "--examples" in run_cli_expecting_error(*args, "--like", 5)
    assert "no episode 500" in run_cli_expecting_error(*args, "--like", 500, "--examples", tiny_dataset)
    assert "PYTHONPATH" in run_cli_expecting_error(*args, "--cost", "missing_module:cost")


def test_point_request_is_rejected_for_a_joint_space_plan(tmp_path, run_cli_expecting_error):
    dataset = gpl.record("gpl_tasks:gpl-variant/other-robot", 4, tmp_path / "demos")
    run_directory = tmp_path / "run"
    rename = {"observation.images.overhead": CAMERA}
    gpl.fit("pi0-nano", dataset, run_directory, config=QUICK_RIDGE_CONFIG, plan="sketch", rename=rename)
    message = run_cli_expecting_error("eval", run_directory, "--task", "two-cubes", "--steer", "near 0,0")
    assert "in joint space" in message


def test_modes_are_restricted_to_their_task_even_for_a_paraphrase(tmp_path):
    dataset = gpl.record(GRASP_AND_PUSH_TASKS, 4, tmp_path / "demos")
    agent = gpl.fit("pi05-nano", dataset, tmp_path / "run", config=QUICK_RIDGE_CONFIG)
    with make_env_factory("sweep")() as env:
        observation, _ = env.reset(seed=0)

    for task_text in ("sweep the puck to a corner", "sweep puck"):
        draws = agent.draw(observation | {"task": task_text})
        assert set(draws.modes) == {"left-corner", "right-corner"}
    with pytest.raises(gpl.Refusal, match="Choose from: left-corner, right-corner"):
        gpl.evaluate(agent, "sweep", 1, steer="clockwise")


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "mode"),
    [
        ("grasp-angle", "clockwise"),
        ("grasp-angle", "anticlockwise"),
        ("sweep", "left-corner"),
    ],
)
def test_one_contact_sketch_steers_several_tasks(multitask_agent, task, mode):
    assert len(multitask_agent.fitted.planner.space.names) == 54
    assert count_successes(multitask_agent.variant(mode), make_env_factory(task), mode) >= 8


@pytest.mark.long
def test_new_request_changes_the_mode_mid_episode(multitask_agent):
    schedule = {
        0: lambda task: ["left-corner"],
        2: lambda task: [Near([0.1, 0.08], within=0.09)],
    }
    assert count_successes(multitask_agent, make_env_factory("sweep"), "right-corner", schedule) >= 7
