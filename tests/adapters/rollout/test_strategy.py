"""The real `lerobot-rollout` and `lerobot-policy-server`, on LeRobot's simulated robot."""

import json
import os
import re
import select
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from lerobot.processor.relative_action_processor import to_relative_actions
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from gpl.inference.alarm import Alarm
from gpl.outcomes.store import OutcomeStore
from gpl.task import ACTION, STATE
from gpl_tasks.tabletop import MAX_STEP
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.fit_job import load_training_data
from support.console import ADDRESS_MARKER, open_console_client
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.envs import read_robot_log
from support.files import copy_base, copy_directory, edit_json
from support.processes import build_command, build_environment
from support.servers import LOOPBACK_HOST, find_free_port, run_until_listening

COMMAND_TIMEOUT_SECONDS = 300
PROMPT_TIMEOUT_SECONDS = 120
POSITION_CONTROL_TASK = "support.envs:PositionControlEnv"
ACTION_SEMANTICS = "gpl-delta-v1"


def build_rollout_command(env_name, *arguments):
    return build_command(
        "lerobot-rollout",
        "--robot.type=sim",
        "--robot.env.type=gpl",
        f"--robot.env.task=support.envs:{env_name}",
        "--fps=50",
        "--task=pick up a cube",
        "--play_sounds=false",
        *arguments,
    )


def build_strategy_command(run, directory, env_name, *arguments):
    return build_rollout_command(
        env_name,
        f"--policy.path={run}",
        "--strategy.type=gpl",
        f"--strategy.outcomes={directory / 'outcomes.db'}",
        *arguments,
    )


def run_unattended(run, directory, env_name, *arguments):
    """Return the exit code and the output. The outcome file and the robot's log are written to `directory`."""
    process = subprocess.run(
        build_strategy_command(run, directory, env_name, "--strategy.attended=false", *arguments),
        env=build_environment(ROBOT_LOG=str(directory / "log")),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    return process.returncode, process.stdout + process.stderr


def read_plan_rows(directory):
    with OutcomeStore(directory / "outcomes.db") as store:
        return store.query_plans()


class Terminal:
    """The controlling side of a process's pseudo-terminal."""

    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._unread_output = ""

    def wait_for_output(self, pattern):
        """Return the next match of `pattern`, and discard the output up to its end."""
        while True:
            match = re.search(pattern, self._unread_output)
            if match:
                self._unread_output = self._unread_output[match.end() :]
                return match
            readable, _, _ = select.select([self._descriptor], [], [], PROMPT_TIMEOUT_SECONDS)
            assert readable, self._unread_output
            try:
                self._unread_output += os.read(self._descriptor, 65536).decode(errors="replace")
            except OSError:  # The process has exited.
                pytest.fail(self._unread_output)

    def send_key(self, key):
        os.write(self._descriptor, key.encode())


@contextmanager
def run_in_terminal(command):
    descriptor, child_descriptor = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_descriptor)
    process = subprocess.Popen(command, env=build_environment(TERM="dumb"), **streams)
    os.close(child_descriptor)
    try:
        yield Terminal(process, descriptor)
    finally:
        process.kill()
        process.wait()
        os.close(descriptor)


def operate_episode(terminal, requests_left=False, is_void=False):
    """Start an episode, score it as a success only in the mode `right`, and return its mode."""
    if requests_left:
        terminal.wait_for_output("Plan: .*1: left.*quit")
        terminal.send_key("1")
    mode = terminal.wait_for_output(r"Plan: (\w+)\. Enter.*quit")[1]
    terminal.send_key("\n")
    terminal.wait_for_output("Enter the outcome")
    score_key = "s" if mode == "right" else "f"
    terminal.send_key("v" if is_void else score_key)
    return mode


@pytest.mark.long
def test_operator_outcomes_steer_later_episodes_and_persist_after_a_restart(run, tmp_path):
    command = build_strategy_command(run, tmp_path, "LeftFailsEnv", "--strategy.mark=operator")
    with run_in_terminal(command) as terminal:
        first_mode = operate_episode(terminal, requests_left=True)
        adapted_modes = [operate_episode(terminal) for _ in range(8)]
        voided_mode = operate_episode(terminal, requests_left=True, is_void=True)
        terminal.wait_for_output("Plan: .*quit")
        terminal.send_key("q")
        assert terminal.process.wait(60) == 0
    assert first_mode == voided_mode == "left"
    assert adapted_modes.count("right") >= 7
    rows = read_plan_rows(tmp_path)
    outcomes = [(row["mode"], row["score"]) for row in rows if row["score"] is not None]
    assert outcomes == [(mode, mode == "right") for mode in [first_mode, *adapted_modes]]
    assert rows[-2]["void"]

    options = ("--strategy.episodes=4", "--strategy.reset_hook=support.envs:log_reset")
    exit_code, output = run_unattended(run, tmp_path, "LeftFailsEnv", *options)
    assert exit_code == 0, output
    assert re.findall(r"Episode \d: (\w+),", output) == ["right"] * 4
    assert output.count("right, success") >= 3
    assert output.count("reset hook on sim_robot") == 3


@pytest.mark.long
def test_console_operates_a_robot_without_a_terminal_and_its_episodes_are_recorded(run, tmp_path):
    options = (
        "--strategy.console=true",
        "--strategy.console_port=0",
        "--strategy.mark=operator",
        "--strategy.episodes=2",
        f"--strategy.record={tmp_path / 'rollouts'}",
    )
    command = build_strategy_command(run, tmp_path, "UnlimitedEnv", *options)
    with (
        run_until_listening(command, ADDRESS_MARKER, ROBOT_LOG=str(tmp_path / "log")) as robot,
        open_console_client(robot.address) as console,
    ):
        console.wait_for_status(phase="ready")
        console.send_command("steer", text="left")
        console.send_command("start")
        console.wait_for_status(lambda status: status["step"] > 0, phase="running", mode="left")
        console.send_command("steer", text="right")
        console.wait_for_status(phase="running", mode="right")
        console.send_command("stop")
        stopped_step = console.wait_for_status(phase="stopped")["step"]
        console.send_command("steer", text="near 5,5 within 0.01")
        console.wait_for_status(lambda status: "No draw met" in status["notice"], step=stopped_step)
        assert len(read_robot_log(tmp_path / "log")) == stopped_step
        console.send_command("start")
        plan_id = console.wait_for_status(lambda status: status["step"] > stopped_step, mode="right")["plan_id"]
        console.send_command("outcome", outcome=True)

        console.wait_for_status(episode_number=2, phase="ready")
        console.send_request(type="correction", plan_id=plan_id, outcome=False)
        console.send_command("start")
        console.wait_for_status(lambda status: status["step"] > 0)
        console.send_command("outcome", outcome="void")
        assert robot.process.wait(60) == 0, robot.read_log()
    assert [(row["mode"], row["score"]) for row in read_plan_rows(tmp_path)[:2]] == [("left", None), ("right", 0)]
    demos = LeRobotDemos(tmp_path / "rollouts")
    executed_actions = [step.action for step in read_robot_log(tmp_path / "log")]
    np.testing.assert_allclose(demos.get_column(ACTION), executed_actions, atol=1e-6)
    assert list(dict.fromkeys(demos.get_column("outcome"))) == ["failure", "void"]


@pytest.mark.long
def test_alarm_stops_an_unattended_arm_and_the_episode_is_a_failure(run, agent, tmp_path):
    alarmed_run = copy_directory(run, tmp_path / "run")
    Alarm(run=agent.fitted.id, threshold=0).save(alarmed_run)
    options = ("--strategy.episodes=1", "--strategy.mark=support.envs:report_success")
    exit_code, output = run_unattended(alarmed_run, tmp_path, "UnlimitedEnv", *options)
    assert exit_code == 0, output
    alarm_step = int(re.search(r"Failure alarm at step (\d+)", output)[1])
    assert re.search(rf"Episode 1: \w+, failure .* alarm_step={alarm_step} ", output)
    assert len(read_robot_log(tmp_path / "log")) == alarm_step + 1  # The first action of that pass is sent.
    assert read_plan_rows(tmp_path)[-1]["score"] == 0


@pytest.mark.long
def test_frozen_camera_stops_the_run_and_voids_the_episode(run, tmp_path):
    options = ("--strategy.frozen_s=0.1", "--strategy.episodes=3")
    exit_code, output = run_unattended(run, tmp_path, "FrozenCameraEnv", *options)
    assert exit_code == 2, output
    assert f"{CAMERA} is frozen" in output
    assert "Traceback" not in output
    assert [(row["score"], row["void"]) for row in read_plan_rows(tmp_path)] == [(None, 1)]


@pytest.mark.long
def test_real_time_chunking_moves_the_arm_and_consecutive_failures_stop_the_run(run, tmp_path, run_cli):
    options = (
        "--inference.type=rtc",
        "--inference.rtc.execution_horizon=4",
        "--inference.queue_threshold=4",
        "--strategy.mark=support.envs:report_failure",
        "--strategy.failures=3",
    )
    exit_code, output = run_unattended(run, tmp_path, "FastClockEnv", *options)
    assert exit_code == 2, output
    assert "3 consecutive episodes failed, in left, right" in output

    # The gripper starts within 0.03 m of x = 0 and above z = 0.085 m. The cubes are on the table, at |x| > 0.04 m.
    poses = np.array([step.pose for step in read_robot_log(tmp_path / "log")])
    grasp_x = poses[poses[:, 2] < 0.04, 0]
    assert (grasp_x < -0.03).any()
    assert (grasp_x > 0.03).any()

    void_arguments = re.search("gpl (outcomes void .*)", output)[1].split()
    exit_code, _, _ = run_cli(*void_arguments)
    assert exit_code == 0
    assert [row["void"] for row in read_plan_rows(tmp_path)] == [1] * 3


@pytest.fixture(scope="module")
def relative_base(tmp_path_factory):
    """pi0-nano with relative actions. Its first action is a delta, so in meters it is an offset from the state."""
    base = copy_base("pi0-nano", tmp_path_factory.mktemp("relative") / "base")
    edit_json(base / "config.json", lambda config: config.update(use_relative_actions=True, n_action_steps=1))
    step_config = {"enabled": True, "exclude_joints": ["gripper"], "action_names": [*"xyzw", "Gripper.close"]}
    step = {"registry_name": "relative_actions_processor", "config": step_config}
    edit_json(base / "policy_preprocessor.json", lambda pipeline: pipeline["steps"].append(step))

    (statistics_path,) = base.glob("policy_preprocessor*.safetensors")
    action_units = torch.tensor([*MAX_STEP, 1]).float()
    statistics = {}
    for key, values in load_file(statistics_path).items():
        statistics[key] = values * action_units if key.startswith("action.") else values
    save_file(statistics, statistics_path)
    return base


@pytest.fixture(scope="module")
def position_dataset(tmp_path_factory):
    return gpl.record(POSITION_CONTROL_TASK, 4, tmp_path_factory.mktemp("position") / "demos")


@pytest.fixture(scope="module")
def relative_run(relative_base, position_dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("relative_run")
    gpl.fit(relative_base, position_dataset, run, config=QUICK_FIT_CONFIG | {"robot": "known"})
    return run


def check_relative_training_actions(agent, dataset):
    """Check that the training targets are LeRobot's relative actions, and return the dataset's frame table."""
    training_data = load_training_data(agent, dataset, False)
    table = training_data.table
    rows = np.arange(6)
    absolute_chunks = table.get_action_chunks(rows, 8)[0]
    states = torch.from_numpy(table.state[rows])
    is_relative = [True, True, True, True, False]
    expected = agent.interface.action.normalize(to_relative_actions(absolute_chunks, states, is_relative))
    torch.testing.assert_close(training_data.get_action_chunks(rows, 8)[0], expected)
    return table


def test_relative_base_controls_a_position_controlled_arm(relative_base):
    assert gpl.evaluate(relative_base, POSITION_CONTROL_TASK, 10).success.value >= 0.9


def test_fit_on_a_relative_base_trains_on_relative_actions(relative_run, position_dataset):
    check_relative_training_actions(gpl.load(relative_run), position_dataset)


def test_relative_actions_option_trains_on_relative_actions(position_dataset, tmp_path):
    gpl.fit("pi0-nano", position_dataset, tmp_path, config=QUICK_FIT_CONFIG | {"relative_actions": True})
    agent = gpl.load(tmp_path)
    table = check_relative_training_actions(agent, position_dataset)
    mean_height = table.action[:, 2].mean()
    assert agent.interface.action.center[2] < 0.02 < mean_height


@pytest.mark.long
def test_max_step_limits_the_distance_to_each_target(relative_run, tmp_path):
    options = ("--strategy.episodes=1", "--strategy.max_step=0.02")
    exit_code, output = run_unattended(relative_run, tmp_path, "PositionControlEnv", *options)
    assert exit_code == 0, output
    offsets = [np.subtract(step.action[:4], step.pose) for step in read_robot_log(tmp_path / "log")]
    max_distances = np.abs(offsets).max(axis=0)
    half_ranges = np.array(gpl.load(relative_run).interface.state_range.spread[:4])
    expected_limits = 0.02 * half_ranges.clip(min=0.1 * half_ranges.max())
    np.testing.assert_allclose(max_distances[:3], expected_limits[:3], rtol=0.01)


def build_policy_server_config(run, endpoint):
    vector_feature = {"semantics": ACTION_SEMANTICS, "dtype": "float32", "shape": [5]}
    return {
        "deployment": "cubes",
        "semantics": ACTION_SEMANTICS,
        "model": {"repo_or_path": str(run), "device": "cpu"},
        "execution": {"action_fps": 50, "n_action_steps": 8},
        "zenoh": {"listen_endpoints": [endpoint]},
        "features": [
            vector_feature | {"name": STATE, "names": ["x", "y", "z", "yaw", "gap"]},
            {"name": CAMERA, "semantics": ACTION_SEMANTICS, "dtype": "uint8", "kind": "rgb", "shape": [64, 64, 3]},
        ],
        "action_feature": vector_feature | {"name": ACTION, "names": ["dx", "dy", "dz", "dyaw", "close"]},
    }


@pytest.mark.long
def test_lerobot_policy_server_applies_the_request_and_records_its_plans(run, tmp_path):
    endpoint = f"tcp/{LOOPBACK_HOST}:{find_free_port()}"
    config_path = tmp_path / "server.yaml"
    config_path.write_text(json.dumps(build_policy_server_config(run, endpoint)))
    environment = build_environment(
        GPL_STEER="right",
        GPL_OUTCOMES=str(tmp_path / "outcomes.db"),
        ROBOT_LOG=str(tmp_path / "log"),
    )
    server_command = build_command("lerobot-policy-server", f"--config_path={config_path}")
    client_command = build_rollout_command(
        "FastClockEnv",
        "--inference.type=remote",
        f"--inference.endpoint={endpoint}",
        "--inference.deployment=cubes",
        f"--inference.semantics={ACTION_SEMANTICS}",
        "--inference.refill_seconds=0.05",
        "--duration=2",
    )
    with subprocess.Popen(server_command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Deployment warmed" in line for line in server.stderr)
            assert read_plan_rows(tmp_path) == []  # The warm-up call is not recorded.
            subprocess.run(client_command, env=environment, check=True, timeout=COMMAND_TIMEOUT_SECONDS)
        finally:
            server.kill()
    assert {row["mode"] for row in read_plan_rows(tmp_path)} == {"right"}
    x_positions = [step.pose[0] for step in read_robot_log(tmp_path / "log")]
    assert np.mean(x_positions) > 0.02
