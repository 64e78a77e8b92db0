"""What is specific to one simulator: its stock tasks, shifts, server and installation."""

import json
import os
import subprocess

import numpy as np
import psutil
import pytest
from scipy.spatial.transform import Rotation

import lerobot_policy_gpl as gpl
from gpl.data.statistics import compute_range
from gpl.errors import ConfigError, SimulatorConnectionError, SimulatorError
from gpl.outcomes.store import OutcomeStore
from gpl.rollout import roll_out
from gpl.task import STATE, get_camera_keys
from gpl_tasks.sims.installation import get_robocasa_python
from gpl_tasks.sims.robocasa_server import SERVER_PACKAGE, SERVER_PACKAGE_DIRECTORY, RoboCasaServer, find_free_endpoint
from lerobot_policy_gpl.convention_wrapper import ConventionWrapper
from lerobot_policy_gpl.conventions import CONVENTIONS
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import expand_suites, make_env_factory
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.experts import run_expert
from support.processes import build_command
from support.servers import TOKEN, run_server
from support.simulators import SIMULATOR_TASKS, get_image, repeat_action

pytestmark = pytest.mark.sims

LIBERO_TASK = SIMULATOR_TASKS["libero"]
ROBOCASA_TASK = SIMULATOR_TASKS["robocasa"]
MAX_MEMORY_GROWTH_BYTES = 200e6
EXIT_TIMEOUT_SECONDS = 10
# Prints the options that reach RoboCasa, with the working directory as its asset root.
MOCK_KITCHEN_PROGRAM = """
import json, os, sys
from unittest.mock import patch
from gpl_robosuite_envs.kitchen import RoboCasaServerEnv

served_options = json.loads(sys.argv[1])
with patch("robocasa.models.assets_root", "."), patch("robocasa.wrappers.gym_wrapper.RoboCasaGymEnv") as env_class:
    try:
        RoboCasaServerEnv(**served_options[0])
    except FileNotFoundError as error:
        print(error)
    os.makedirs("objects/objaverse/mug")
    for options in served_options:
        RoboCasaServerEnv(**options).backend._ensure_env()
        print(env_class.call_args.kwargs["split"], *env_class.call_args.kwargs["obj_registries"])
"""


def run_expert_for_outcome(env, mode, seed=0):
    """Return whether the expert succeeded, and the mode that the judge detected."""
    _, info = run_expert(env, mode, seed)
    return info["is_success"], info["executed_mode"]


def compute_image_difference(observation, other_observation):
    return np.abs(get_image(observation) - get_image(other_observation)).mean()


def list_moved_parts(initial_state, final_state):
    """Return the action names of the parts of RoboCasa's robot that moved between two states."""
    change = final_state - initial_state
    initial_base = Rotation.from_quat(initial_state[3:7])
    final_base = Rotation.from_quat(final_state[3:7])
    forward_distance, lateral_distance, _ = initial_base.inv().apply(change[:3])
    base_rotation = (final_base * initial_base.inv()).magnitude()
    has_moved = {
        "base.x": forward_distance < -0.01,
        "base.y": lateral_distance > 0.01 and base_rotation < 0.03,
        "base.yaw": base_rotation > 0.03,
        "torso": change[2] > 0.01,
        "dx": change[7] > 0.015,
        "gripper": change[14] < 0,
    }
    return [part for part in has_moved if has_moved[part]]


@pytest.mark.parametrize("simulator", SIMULATOR_TASKS)
def test_twelve_envs_render_without_a_display_or_a_memory_leak(simulator, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    make_env = make_env_factory(SIMULATOR_TASKS[simulator])
    simulator_process = psutil.Process()
    if simulator == "robocasa":
        task = make_env().unwrapped
        server = RoboCasaServer(task.served, task.fps)
        monkeypatch.setenv("ROBOCASA_SERVER", server.endpoint)
        simulator_process = psutil.Process(server.process.pid)

    resident_sizes = []
    for seed in range(12):
        with make_env() as env:
            observation, _ = env.reset(seed=seed)
            assert get_image(observation).std() > 10
        resident_sizes.append(simulator_process.memory_info().rss)
    memory_growth = max(resident_sizes[-4:]) - max(resident_sizes[:4])
    assert memory_growth < MAX_MEMORY_GROWTH_BYTES, resident_sizes


@pytest.mark.parametrize(
    ("task", "scene_count", "expected_shapes"),
    [
        ("libero/goal-3", 50, {"observation.images.image": (256, 256, 3), "observation.images.image2": (256, 256, 3)}),
        ("simpler/carrot-on-plate", 24, {"observation.images.image_0": (480, 640, 3)}),
    ],
)
def test_stock_task_has_the_benchmark_cameras_and_cycles_scenes_by_seed(task, scene_count, expected_shapes):
    with make_env_factory(task)() as env:
        observation, _ = env.reset(seed=1)
        other_scene, _ = env.reset(seed=2)
        same_scene, _ = env.reset(seed=1 + scene_count)
        *_, info = env.step(np.zeros(7, np.float32))
        assert info["scene"] == 1
        assert len(env.unwrapped.task_description) > 10
    assert {key: observation[key].shape for key in get_camera_keys(observation)} == expected_shapes
    assert compute_image_difference(observation, same_scene) < compute_image_difference(observation, other_scene)


@pytest.mark.parametrize(
    ("task", "worst_success_ranges"),
    [
        ("two-cubes", {"left-unreliable": (0, 0.5), "too-large": (0.1, 0.9)}),
        ("grasp-angle", {"barrier": (0.1, 0.9)}),
        ("pick-or-push", {"wider": (0, 0), "lying": (0, 0), "raised": (0, 0)}),
        ("sweep", {"lip": (0.1, 0.9)}),
    ],
)
def test_widowx_expert_executes_each_mode_and_each_shift_blocks_one(task, worst_success_ranges):
    with make_env_factory(f"simpler/{task}@small")() as env:
        modes = env.unwrapped.modes
        for mode in modes:
            assert run_expert_for_outcome(env, mode) == (True, mode)

        for shift, (min_rate, max_rate) in worst_success_ranges.items():
            env.unwrapped.shift = shift  # A new env would take ten seconds to compile its shaders.
            seed_count = 6 if max_rate > 0 else 1
            successes = np.zeros((len(modes), seed_count), bool)
            for mode_index, seed in np.ndindex(successes.shape):
                successes[mode_index, seed], _ = run_expert_for_outcome(env, modes[mode_index], seed)
            worst_mode_rate = successes.mean(axis=1).min()
            solvable_fraction = successes.any(axis=0).mean()
            assert min_rate <= worst_mode_rate <= max_rate, shift
            assert solvable_fraction > 0.6, shift


def test_stuck_drawer_fails_and_the_other_opens():
    with make_env_factory(ROBOCASA_TASK, "left-stuck")() as env:
        assert run_expert_for_outcome(env, "left") == (False, "left")
        assert run_expert_for_outcome(env, "right") == (True, "right")


def test_hidden_spoon_disappears_from_the_image_and_can_be_lifted():
    with make_env_factory("simpler/hidden-spoon@small")() as env:
        for mode in env.unwrapped.modes:
            observations, info = run_expert(env, mode, seed=0)
            green_channels = [get_image(observation)[..., 1] for observation in observations]
            spoon_pixel_counts = [(green > 220).sum() for green in green_channels]
            assert spoon_pixel_counts[0] > 10
            assert max(spoon_pixel_counts[2:]) < 3
            assert info["is_success"]
            assert info["executed_mode"] == mode


def test_libero_habit_recording_takes_the_nearest_bowl(tmp_path):
    demos = LeRobotDemos(gpl.record(LIBERO_TASK, 2, tmp_path / "demos", seed=0, modes="habit"))
    is_first_frame = demos.get_column("frame_index") == 0
    recorded_modes = demos.get_column("mode")[is_first_frame]
    with make_env_factory(LIBERO_TASK)() as env:
        task = env.unwrapped
        for seed, recorded_mode in enumerate(recorded_modes):
            observation, _ = env.reset(seed=seed)
            gripper_position = observation[STATE][:2]
            distances = {mode: np.linalg.norm(task.plan(mode) - gripper_position) for mode in task.modes}
            assert recorded_mode == min(distances, key=distances.get)


def test_full_size_robocasa_action_moves_only_the_named_part():
    action_values = {"base.x": -1, "base.y": 1, "base.yaw": 1, "torso": 1, "dx": 1, "gripper": 1}
    with make_env_factory("robocasa/two-drawers")() as env:
        observation, _ = env.reset(seed=0)
        assert [observation[key].shape for key in get_camera_keys(observation)] == [(256, 256, 3)] * 3
        for part, value in action_values.items():
            action_index = env.unwrapped.action_names.index(part)
            initial_state, final_state = repeat_action(env, {action_index: value}, step_count=4)
            assert list_moved_parts(initial_state, final_state) == [part], final_state - initial_state


def test_server_crash_raises_connection_error():
    def get_server_process(env, seed):
        return env.unwrapped.server.process

    def kill_server(observations, server_processes):
        server_processes[0].kill()
        server_processes[0].wait()
        return [np.zeros(12, np.float32)]

    with pytest.raises(SimulatorConnectionError, match="env server died"):
        list(roll_out(make_env_factory(ROBOCASA_TASK), [0], get_server_process, kill_server))


def test_closing_an_env_stops_its_running_server():
    initial_children = set(psutil.Process().children())
    with make_env_factory(ROBOCASA_TASK)() as env:
        env.reset(seed=0)
        server = env.unwrapped.server  # This reference keeps garbage collection from stopping it.
        assert not server.has_exited()
    assert server.has_exited()
    assert not server.log_path.exists()
    assert set(psutil.Process().children()) <= initial_children


def test_server_rejects_another_task_and_exits_with_its_parent(monkeypatch):
    endpoint = find_free_endpoint()
    command = build_command("gpl", "sims", "serve", ROBOCASA_TASK, "--listen", endpoint)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        try:
            assert any("ROBOCASA_SERVER" in line for line in parent.stderr)
            monkeypatch.setenv("ROBOCASA_SERVER", endpoint)
            make_shifted_env = make_env_factory(ROBOCASA_TASK, "left-stuck")
            with pytest.raises(SimulatorError, match="left"), make_shifted_env() as env:
                env.reset(seed=0)
            (server_process,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    exited_processes, _ = psutil.wait_procs([server_process], EXIT_TIMEOUT_SECONDS)
    assert exited_processes or server_process.status() == psutil.STATUS_ZOMBIE


def test_robocasa_group_expands_to_its_tasks():
    assert "robocasa/OpenDrawer" in expand_suites(["robocasa/atomic_seen"])
    with pytest.raises(ConfigError, match="no group"):
        expand_suites(["robocasa/atomic"])


def test_stock_robocasa_task_gets_its_split_and_requires_both_object_registries(tmp_path):
    (tmp_path / SERVER_PACKAGE).symlink_to(SERVER_PACKAGE_DIRECTORY)
    (tmp_path / "objects/lightwheel/kettle").mkdir(parents=True)
    served_options = [make_env_factory(f"robocasa/OpenDrawer{suffix}")().unwrapped.served for suffix in ("", "@target")]
    command = [get_robocasa_python(), "-c", MOCK_KITCHEN_PROGRAM, json.dumps(served_options)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    error_message, *option_lines = process.stdout.splitlines()[-3:]
    assert "object registry objaverse" in error_message
    assert option_lines == ["pretrain objaverse lightwheel", "target objaverse lightwheel"]


def test_arm_first_convention_moves_the_arm_and_not_the_base():
    (convention,) = (convention for convention in CONVENTIONS if convention.name == "robocasa-arm-first")
    action = np.zeros(12, np.float32)
    action[[0, 6]] = 1  # dx, and the gripper
    with ConventionWrapper(make_env_factory(ROBOCASA_TASK)(), convention) as env:
        states = [env.reset(seed=0)[0][STATE]]
        states += [env.step(action)[0][STATE] for _ in range(5)]
    change = states[-1] - states[0]
    assert change[0] > 0.015
    assert change[14] < 0
    assert np.abs(change[7:10]).max() < 0.005
    assert states[0][9] == pytest.approx(0.7, abs=0.01)  # the base's height in the statistics of pi05_robocasa
    assert convention.signature.matches_statistics(compute_range(np.array(states)))


def test_doctor_passes_a_working_simulator(run_cli):
    exit_code, stdout, _ = run_cli("doctor", "libero")
    assert exit_code == 0
    assert "renders" in stdout


def test_doctor_reports_a_missing_vulkan_driver(run_cli, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", os.devnull)
    exit_code, stdout, _ = run_cli("doctor", "simpler")
    assert exit_code == 1
    assert "Vulkan driver" in stdout


def test_vla_eval_runs_a_libero_task_and_the_server_stores_its_outcomes(tmp_path):
    run_directory = tmp_path / "run"
    outcomes_path = tmp_path / "outcomes.db"
    config_path = tmp_path / "eval.yaml"
    recording = gpl.record(LIBERO_TASK, 2, tmp_path / "demos")
    gpl.fit("pi0-nano", recording, run_directory, config=QUICK_FIT_CONFIG, rename={"observation.images.image": CAMERA})
    benchmark = {
        "benchmark": "vla_eval.benchmarks.libero.benchmark:LIBEROBenchmark",
        # The nano tokenizes most words by character, so the other suites' instructions are too long.
        "params": {"suite": "libero_goal"},
        "max_tasks": 1,
        "max_steps": 5,
        "episodes_per_task": 2,
    }
    with run_server(run_directory, "--protocol=vla-eval", "--outcomes", outcomes_path) as server:
        config = {
            "server": {"url": server.address.replace("//", f"//gpl:{TOKEN}@")},
            "output_dir": str(tmp_path / "out"),
            "benchmarks": [benchmark],
        }
        config_path.write_text(json.dumps(config))
        command = build_command("vla-eval", "run", "--no-docker", "--render=cpu", "--config", config_path)
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, cwd=tmp_path)
        server.process.terminate()
        assert "open the middle drawer" in server.read_log()  # It is logged with its matched task.

    with OutcomeStore(outcomes_path) as store:
        rows = list(store.query_plans())
    assert [row["score"] for row in rows] == [0, 0]
    assert {row["task"] for row in rows} == {"pick up a black bowl"}
