"""The plugin under LeRobot's unmodified commands and factories."""

import json

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDatasetMetadata
from lerobot.policies.factory import make_policy, make_pre_post_processors
from lerobot.policies.rtc.configuration_rtc import RTCConfig

import lerobot_policy_gpl as gpl
from gpl.task import STATE, TASK
from lerobot_policy_gpl.configuration_gpl import GPLConfig
from lerobot_policy_gpl.modeling_gpl import GPLPolicy
from support.agents import predict_first_chunk
from support.constants import CAMERA
from support.processes import run_lerobot

TRAINING_EPISODES = range(2, 50)
RECIPE = """
head: {steps: 300}
names: {mode-1: left, mode-2: right}
"""


def run_lerobot_eval(run, output_directory, *arguments):
    """Return the success percentage of 10 episodes."""
    run_lerobot(
        "eval",
        f"--policy.path={run}",
        "--env.type=gpl",
        "--eval.n_episodes=10",
        "--eval.batch_size=5",
        "--eval.use_async_envs=false",
        f"--output_dir={output_directory}",
        *arguments,
    )
    results = json.loads((output_directory / "eval_info.json").read_text())
    return results["overall"]["pc_success"]


@pytest.fixture(scope="module")
def checkpoint_directory(unlabelled_dataset, tmp_path_factory):
    """The checkpoints of `lerobot-train`, at steps 390 and 400."""
    directory = tmp_path_factory.mktemp("lerobot")
    recipe_path = directory / "recipe.yaml"
    recipe_path.write_text(RECIPE)
    run_lerobot(
        "train",
        "--policy.type=gpl",
        "--policy.base=pi0-nano",
        f"--policy.recipe_file={recipe_path}",
        "--dataset.repo_id=local/demos",
        f"--dataset.root={unlabelled_dataset}",
        f"--dataset.episodes={list(TRAINING_EPISODES)}",
        "--steps=400",
        "--save_freq=390",
        "--batch_size=24",
        "--num_workers=0",
        f"--output_dir={directory / 'output'}",
    )
    return directory / "output/checkpoints"


@pytest.mark.long
def test_run_from_lerobot_train_is_steerable(checkpoint_directory):
    run = checkpoint_directory / "last/pretrained_model"
    assert gpl.load(run).run.manifest.config.episodes == tuple(TRAINING_EPISODES)
    assert not (run / "model.safetensors").exists()
    for mode in ("left", "right"):
        evaluation = gpl.evaluate(run, "two-cubes", 20, steer=mode)
        assert evaluation.followed_and_succeeded.value >= 0.75


@pytest.mark.long
def test_resumed_lerobot_train_matches_and_runs_in_lerobot_eval(checkpoint_directory, make_observation, tmp_path):
    def predict_chunk(run):
        return predict_first_chunk(gpl.load(run), make_observation())

    earlier_run = checkpoint_directory / "000390/pretrained_model"
    config_path = earlier_run / "train_config.json"
    run_lerobot("train", f"--config_path={config_path}", "--resume=true", f"--output_dir={tmp_path / 'output'}")
    resumed_run = tmp_path / "output/checkpoints/last/pretrained_model"
    expected = predict_chunk(checkpoint_directory / "last/pretrained_model")
    np.testing.assert_allclose(predict_chunk(resumed_run), expected, atol=1e-5)
    assert np.abs(predict_chunk(earlier_run) - expected).max() > 1e-5
    assert run_lerobot_eval(resumed_run, tmp_path / "eval") >= 80


@pytest.mark.long
def test_run_from_gpl_fit_is_steerable_in_lerobot_eval(run, tmp_path):
    shift = "--env.shift=left-unreliable"
    assert run_lerobot_eval(run, tmp_path / "left", shift, "--policy.steer=left") <= 50
    assert run_lerobot_eval(run, tmp_path / "right", shift, "--policy.steer=right") >= 70


def test_policy_gives_the_actions_of_the_agent(run, agent, make_observation):
    policy = GPLPolicy.from_pretrained(run)
    preprocessor, postprocessor = make_pre_post_processors(policy.config, run)
    observation = make_observation()
    tensors = {
        CAMERA: torch.from_numpy(observation[CAMERA]).permute(2, 0, 1) / 255,
        STATE: torch.from_numpy(observation[STATE]),
    }
    batch = preprocessor(observation | tensors)
    policy.pin_episode(policy.agent.episode(0))
    policy.reset()
    with torch.inference_mode():
        chunks = postprocessor(policy.predict_action_chunk(batch))
        expected = predict_first_chunk(agent, observation)
        np.testing.assert_allclose(chunks, expected[None], atol=1e-5)
        assert policy.select_action(batch).shape == (1, 5)
    assert policy.count_queued_actions() == 1
    policy.drop_queued_actions()
    assert policy.count_queued_actions() == 0
    assert not policy.config.push_to_hub


def test_real_time_chunking_continues_the_previous_chunk(run, make_observation):
    policy = GPLPolicy.from_pretrained(run)
    policy.config.rtc_config = RTCConfig(execution_horizon=4)
    observation = make_observation()
    batch = {key: torch.from_numpy(observation[key])[None] for key in (CAMERA, STATE)}
    batch[TASK] = [observation[TASK]]

    def predict_chunk(mode, remaining_actions=None):
        policy.agent.steer(mode)
        return policy.predict_action_chunk(batch, inference_delay=2, prev_chunk_left_over=remaining_actions)[0]

    previous_actions = predict_chunk("left")[:4]
    guided_difference = predict_chunk("right", previous_actions)[:2] - previous_actions[:2]
    unguided_difference = predict_chunk("right")[:2] - previous_actions[:2]
    assert guided_difference.abs().max() < 0.3 * unguided_difference.abs().max()


def test_run_from_gpl_fit_trains_further_only_on_its_dataset(run, dataset, tiny_dataset):
    config = PreTrainedConfig.from_pretrained(run)
    policy = make_policy(config, LeRobotDatasetMetadata("local/demos", dataset))
    frame_indices = [0, 7]
    images = policy.training_data.table.demos.read_images(frame_indices, [CAMERA])
    loss, _ = policy({"index": torch.tensor(frame_indices), **images})
    loss.backward()
    assert all(weight.grad is not None for weight in policy.parameters())
    with pytest.raises(gpl.Refusal, match="other demos"):
        make_policy(config, LeRobotDatasetMetadata("local/demos", tiny_dataset))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, None), ({"compile_model": True}, True), ({"compile_model": True, "eager": True}, False)],
)
def test_config_maps_its_flags_to_the_compile_argument(options, expected):
    assert GPLConfig(device="cpu", **options).compile is expected


@pytest.mark.parametrize(("replan", "expected"), [("once", 4), ("meta", None)])
def test_meta_policy_overrides_the_saved_action_count(replan, expected):
    config = GPLConfig(device="cpu", replan=replan, n_action_steps=4)
    assert config.settings.execute == expected
