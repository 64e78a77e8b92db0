"""The conventions of published checkpoints, by the actions that reach a mock simulator."""

import json
import sys

import numpy as np
import pytest
from lerobot.configs import parser
from lerobot.configs.eval import EvalPipelineConfig
from lerobot.envs import close_envs, make_env, validate_checkpoint
from lerobot.scripts.lerobot_eval import eval_main
from PIL import Image

import lerobot_policy_gpl as gpl
from gpl.errors import ConfigError, StorageError
from gpl.evaluation.suite import STOCK_ARM, UNSTEERED_ARM
from gpl.settings import Settings
from gpl.task import ACTION, STATE, TASK
from lerobot_policy_gpl.env_config import GPLEnvConfig
from support.constants import QUICK_FIT_CONFIG
from support.datasets import edit_frames
from support.files import edit_json
from support.mock_simulators import (
    INSTRUCTION,
    MOCK_TASKS,
    SIMULATOR_CLASSES,
    STATE_MEANS,
    MockSimulatorEnv,
    write_checkpoint,
)

ARM_FIRST_STATE = np.r_[7:14, 0:7, 14:16]  # indices into the env's state
ENV_ACTION = np.r_[7:12, 0:7]  # indices into an arm-first action
ROBOCASA_CAMERAS = list(SIMULATOR_CLASSES["robocasa"].cameras)
FRONT, WRIST = SIMULATOR_CLASSES["libero"].cameras
WRIST_IMAGE = "observation.images.wrist_image"
BRIDGE_CAMERAS = [f"observation.images.image_{index}" for index in range(4)]
PADDED_BRIDGE_MEANS = np.insert(STATE_MEANS["simpler"], 6, 0)
SMALL_ROBOCASA_TASK = MOCK_TASKS["robocasa"] + "@small"
SMALL_LIBERO_TASK = MOCK_TASKS["libero"] + "@small"


@pytest.fixture(autouse=True)
def clear_env_log(monkeypatch):
    monkeypatch.setattr(MockSimulatorEnv, "observations", [])
    monkeypatch.setattr(MockSimulatorEnv, "actions", [])


def write_arm_first_checkpoint(directory, cameras=ROBOCASA_CAMERAS, **options):
    return write_checkpoint(directory, STATE_MEANS["robocasa"][ARM_FIRST_STATE], 12, cameras, **options)


def fit_run(base, demos):
    return gpl.fit(base, demos, base.with_name("run"), config=QUICK_FIT_CONFIG)


@pytest.fixture(scope="module")
def arm_first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm-first")
    demos = gpl.record(SMALL_ROBOCASA_TASK, 4, directory / "demos")
    edit_frames(demos, STATE, lambda states: states[:, ARM_FIRST_STATE])
    edit_frames(demos, ACTION, lambda actions: actions[:, np.argsort(ENV_ACTION)])
    fit_run(write_arm_first_checkpoint(directory / "base", ROBOCASA_CAMERAS[:1]), demos)
    return directory / "run"


@pytest.fixture(scope="module")
def libero_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libero")
    demos = gpl.record(SMALL_LIBERO_TASK, 4, directory / "demos")
    fit_run(write_checkpoint(directory / "base", STATE_MEANS["libero"], 7, [FRONT]), demos)
    return directory / "run"


def compute_first_action(policy, observation):
    """Return the action of seed 0 for an observation in the policy's own layout."""
    return gpl.load(policy).episode(0).act(observation | {TASK: INSTRUCTION})


def assert_arm_first_action(policy, step_index=0):
    observation = MockSimulatorEnv.observations[0]
    action = compute_first_action(policy, observation | {STATE: observation[STATE][ARM_FIRST_STATE]})
    np.testing.assert_allclose(MockSimulatorEnv.actions[step_index], action[ENV_ACTION], atol=1e-5)


def assert_unconverted_action(policy, step_index=0):
    action = compute_first_action(policy, MockSimulatorEnv.observations[0])
    np.testing.assert_allclose(MockSimulatorEnv.actions[step_index], action, atol=1e-5)


def set_eval_arguments(monkeypatch, policy, task, *options):
    arguments = [
        f"--policy.path={policy}",
        "--env.type=gpl",
        f"--env.task={task}",
        "--eval.batch_size=1",
        "--eval.n_episodes=1",
        "--eval.use_async_envs=false",
    ]
    monkeypatch.setattr(sys, "argv", ["lerobot-eval", *arguments, *options])


@parser.wrap()
def parse_eval_config(cfg: EvalPipelineConfig):
    return cfg


@pytest.mark.parametrize("base", ["pi0-nano", "pi05-nano"])
def test_arm_first_checkpoint_gets_reordered_states_and_actions(base, tmp_path, capsys):
    checkpoint = write_arm_first_checkpoint(tmp_path / "copy", base=base)
    gpl.evaluate(checkpoint, MOCK_TASKS["robocasa"], 1)
    assert_arm_first_action(checkpoint)
    assert "robocasa-arm-first, because state[10] and state[11]" in capsys.readouterr().err


def test_base_first_checkpoint_is_not_converted(tmp_path, capsys):
    checkpoint = write_checkpoint(tmp_path / "base", STATE_MEANS["robocasa"], 12, ROBOCASA_CAMERAS)
    gpl.evaluate(checkpoint, MOCK_TASKS["robocasa"], 1)
    assert_unconverted_action(checkpoint)
    assert "Convention" not in capsys.readouterr().err


def test_ambiguous_order_raises_until_a_convention_is_named(tmp_path, run_cli):
    state_means = STATE_MEANS["robocasa"][ARM_FIRST_STATE]
    state_means[10:12] = 0.05
    checkpoint = write_checkpoint(tmp_path / "base", state_means, 12, ROBOCASA_CAMERAS)
    with pytest.raises(ConfigError, match=r"--convention .* robocasa-arm-first or robocasa-base-first"):
        gpl.evaluate(checkpoint, MOCK_TASKS["robocasa"], 1)
    with pytest.raises(ConfigError, match="needs a simpler task"):
        gpl.evaluate(checkpoint, MOCK_TASKS["robocasa"], 1, convention="bridge")
    assert MockSimulatorEnv.actions == []
    run_cli("eval", checkpoint, "--task", MOCK_TASKS["robocasa"], "--episodes", 1, "--convention", "robocasa-arm-first")
    assert_arm_first_action(checkpoint)


@pytest.mark.parametrize(
    ("state_means", "camera_count", "image_shape"),
    [
        (PADDED_BRIDGE_MEANS, 1, (256, 256)),
        (PADDED_BRIDGE_MEANS, 4, (224, 224)),
        (PADDED_BRIDGE_MEANS, 1, (480, 640)),
        (STATE_MEANS["simpler"], 1, (224, 224)),
        (STATE_MEANS["simpler"], 1, (480, 640)),
    ],
)
def test_bridge_checkpoint_gets_the_state_and_images_of_its_training_data(
    state_means, camera_count, image_shape, tmp_path
):
    cameras = BRIDGE_CAMERAS[:camera_count]
    checkpoint = write_checkpoint(tmp_path / "base", state_means, 7, cameras, image_shape=image_shape)
    gpl.evaluate(checkpoint, MOCK_TASKS["simpler"], 1)

    task_observation = MockSimulatorEnv.observations[0]
    image = Image.fromarray(task_observation[cameras[0]]).resize(image_shape[::-1], Image.Resampling.LANCZOS)
    observation = dict.fromkeys(cameras, np.zeros_like(image)) | {cameras[0]: np.array(image)}
    state = task_observation[STATE]
    observation[STATE] = np.insert(state, 6, 0) if len(state_means) == 8 else state
    np.testing.assert_allclose(MockSimulatorEnv.actions[0], compute_first_action(checkpoint, observation), atol=1e-5)


@pytest.mark.parametrize(
    ("saved_execute", "options", "expected_pass_count"),
    [(50, {}, 2), (3, {}, 4), (50, {"settings": Settings(execute=50)}, 1), (50, {"convention": "none"}, 1)],
)
def test_libero_checkpoint_executes_at_most_ten_actions_by_default(
    saved_execute, options, expected_pass_count, tmp_path
):
    checkpoint = write_checkpoint(tmp_path / "base", STATE_MEANS["libero"], 7, [FRONT], execute=saved_execute)
    assert gpl.evaluate(checkpoint, SMALL_LIBERO_TASK, 1, **options).backbone_calls == expected_pass_count


@pytest.mark.parametrize(
    ("rename", "source_keys"), [({}, (FRONT, WRIST)), ({WRIST: FRONT, FRONT: WRIST_IMAGE}, (WRIST, FRONT))]
)
def test_libero_wrist_camera_is_renamed_unless_rename_is_given(rename, source_keys, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "base", STATE_MEANS["libero"], 7, [FRONT, WRIST_IMAGE])
    gpl.evaluate(checkpoint, MOCK_TASKS["libero"], 1, rename=rename)
    seen = MockSimulatorEnv.observations[0]
    observation = {FRONT: seen[source_keys[0]], WRIST_IMAGE: seen[source_keys[1]], STATE: seen[STATE]}
    np.testing.assert_allclose(MockSimulatorEnv.actions[0], compute_first_action(checkpoint, observation), atol=1e-5)


def test_libero_run_inherits_the_horizon_and_keeps_its_request(libero_run):
    agent = gpl.load(libero_run)
    for mode in ("left", "right"):
        agent.steer(mode)
        evaluation = gpl.evaluate(agent, SMALL_LIBERO_TASK, 1)
        assert evaluation.backbone_calls == 2
        assert evaluation.episodes[0].planned_mode == mode
    assert agent.settings.execute is None


def test_suite_applies_the_horizon_to_both_arms_and_does_not_mix_conventions(libero_run, tmp_path):
    rows = gpl.evaluate_suite(libero_run, SMALL_LIBERO_TASK, 1, tmp_path)
    assert {row.arm: row.evaluation.backbone_calls for row in rows} == {STOCK_ARM: 2, UNSTEERED_ARM: 2}
    with pytest.raises(StorageError, match="convention"):
        gpl.evaluate_suite(libero_run, SMALL_LIBERO_TASK, 2, tmp_path, convention="none")


def test_suite_reorders_for_a_run_on_arm_first_demos(arm_first_run, tmp_path):
    gpl.evaluate_suite(arm_first_run, SMALL_ROBOCASA_TASK, 1, tmp_path)
    assert_arm_first_action(arm_first_run)
    assert_arm_first_action(arm_first_run.with_name("base"), step_index=12)


def test_suite_reorders_only_for_the_stock_base_of_a_run_on_recorded_demos(tmp_path):
    demos = gpl.record(SMALL_ROBOCASA_TASK, 4, tmp_path / "demos")
    base = write_arm_first_checkpoint(tmp_path / "base", ROBOCASA_CAMERAS[:1])
    fit_run(base, demos)
    MockSimulatorEnv.observations.clear()
    MockSimulatorEnv.actions.clear()
    gpl.evaluate_suite(tmp_path / "run", SMALL_ROBOCASA_TASK, 1, tmp_path / "suite")
    assert_unconverted_action(tmp_path / "run")
    assert_arm_first_action(base, step_index=12)


def test_lerobot_eval_reorders_for_a_run_on_arm_first_demos(arm_first_run, tmp_path, monkeypatch):
    options = ["--seed=0", "--policy.seed=0", f"--output_dir={tmp_path}"]
    set_eval_arguments(monkeypatch, arm_first_run, SMALL_ROBOCASA_TASK, *options)
    eval_main()
    assert_arm_first_action(arm_first_run)


@pytest.mark.parametrize(
    ("directory_name", "options", "expected_step_count"),
    [("base", [], 10), ("run", [], 10), ("run", ["--policy.n_action_steps=25"], 25)],
)
def test_lerobot_eval_executes_ten_actions_unless_overridden(
    libero_run, directory_name, options, expected_step_count, monkeypatch, capsys
):
    set_eval_arguments(monkeypatch, libero_run.with_name(directory_name), SMALL_LIBERO_TASK, *options)
    assert parse_eval_config().policy.n_action_steps == expected_step_count
    assert capsys.readouterr().err.count("actions per pass: 10") == (0 if options else 1)


def test_lerobot_eval_admits_a_bridge_checkpoint_with_its_saved_rename_map(tmp_path, monkeypatch):
    slot = "observation.images.base_0_rgb"
    checkpoint = write_checkpoint(tmp_path / "base", PADDED_BRIDGE_MEANS, 7, [slot])
    rename_config = {"rename_map": {BRIDGE_CAMERAS[0]: slot}}
    edit_json(
        checkpoint / "policy_preprocessor.json", lambda pipeline: pipeline["steps"][0].update(config=rename_config)
    )
    for options in ([], [f"--rename_map={json.dumps(rename_config['rename_map'])}"]):
        set_eval_arguments(monkeypatch, checkpoint, MOCK_TASKS["simpler"], *options)
        config = parse_eval_config()
        envs = make_env(config.env, n_envs=1)
        (env,) = (env for group in envs.values() for env in group.values())
        validate_checkpoint(env.descriptor, config.policy, config.rename_map)
        observation, _ = env.reset(seed=0)
        close_envs(envs)
        assert observation[BRIDGE_CAMERAS[0] if options else slot].shape == (1, 256, 256, 3)
        np.testing.assert_array_equal(observation[STATE][0], np.insert(MockSimulatorEnv.observations[-1][STATE], 6, 0))


def test_lerobot_train_does_not_apply_the_convention_of_its_initial_checkpoint(tmp_path, monkeypatch):
    checkpoint = write_arm_first_checkpoint(tmp_path / "base")
    monkeypatch.setattr(sys, "argv", ["lerobot-train", f"--policy.path={checkpoint}"])
    settings = GPLEnvConfig(task=MOCK_TASKS["robocasa"]).sim_settings()
    assert settings["action_names"][0] == "base.x"
