"""Frozen Transformers models as bases, under an action head from scratch."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from gpl.runs.manifest import CHECK_RESULT_FILE
from lerobot_policy_gpl.modeling_gpl import GPLPolicy
from support.agents import predict_first_chunk
from support.constants import QUICK_FIT_CONFIG, VARIANT_TASK
from support.envs import BLACK_CAMERA, NOISE_CAMERA
from support.small_models import save_encoder

THREE_CAMERA_TASK = "support.envs:three-camera-scara"
RIDGE_FIT_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32, "estimator": "ridge"}}


@pytest.mark.parametrize(
    ("architecture", "patch_count"), [("dinov2", 64), ("vit", 49), ("resnet", 784), ("siglip", 49), ("smolvlm", 49)]
)
def test_architecture_fits_loads_and_acts(architecture, patch_count, tiny_dataset, tmp_path, make_observation):
    base = save_encoder(architecture, tmp_path / "base")
    config = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32}}
    fitted_agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=config)
    agent = gpl.load(tmp_path / "run")
    observation = make_observation()
    chunk = predict_first_chunk(agent, observation)

    assert agent.backbone.patches == patch_count
    assert chunk.shape == (8, 5)
    np.testing.assert_allclose(chunk, predict_first_chunk(fitted_agent, observation), atol=1e-5)
    other_task_chunk = predict_first_chunk(agent, observation | {"task": "push the can"})
    assert not np.allclose(chunk, other_task_chunk)


@pytest.fixture(scope="module")
def encoder_run(tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    base = save_encoder("dinov2", directory / "base")
    gpl.fit(base, tiny_dataset, directory / "run", config=RIDGE_FIT_CONFIG)
    return directory / "run"


def test_plan_changes_the_actions_unless_it_is_masked(encoder_run, make_observation):
    agent = gpl.load(encoder_run)
    observation = make_observation()
    unguided_chunks = [predict_first_chunk(agent.variant(mode, guidance=0), observation) for mode in agent.modes]
    guided_chunks = [predict_first_chunk(agent.variant(mode), observation) for mode in agent.modes]
    np.testing.assert_allclose(*unguided_chunks, atol=1e-6)
    assert not np.allclose(*guided_chunks)


def test_rows_of_a_batch_are_independent(encoder_run, make_observation):
    agent = gpl.load(encoder_run)
    observations = [make_observation(0), make_observation(1)]
    chunks = agent.predict_chunks(observations, [agent.episode(0), agent.episode(1)])
    np.testing.assert_allclose(chunks[0], predict_first_chunk(agent, observations[0]), atol=1e-5)


def test_run_acts_as_a_lerobot_policy(encoder_run, make_observation):
    observation = make_observation()
    task = observation.pop("task")
    batch = {key: torch.from_numpy(value)[None] for key, value in observation.items()}
    policy = GPLPolicy.from_pretrained(encoder_run)
    assert policy.select_action(batch | {"task": [task]}).shape == (1, 5)


@pytest.mark.long
def test_keypoints_come_from_the_informative_camera_in_joint_space(tmp_path):
    dataset = gpl.record(THREE_CAMERA_TASK, 30, tmp_path / "demos")
    config = {"plan": "sketch", "head": {"steps": 300}, "executor": {"steps": 150}, "encoder": {"image_size": 56}}
    base = save_encoder("dinov2", tmp_path / "base")
    agent = gpl.fit(base, dataset, tmp_path / "run", config=config)
    check = json.loads((tmp_path / "run" / CHECK_RESULT_FILE).read_text())
    assert "joint space" in agent.fitted.planner.space.about
    assert set(check["keypoint_cameras"]) == {"observation.images.top"}
    assert check["plan_error"]["median"] < 0.35 * check["plan_error"]["blind_median"]
    assert f"The image of {BLACK_CAMERA} is constant" in check["problems"][0]
    assert NOISE_CAMERA not in " ".join(check["problems"])
    episodes = gpl.evaluate(tmp_path / "run", THREE_CAMERA_TASK, 2, steer="right").episodes
    assert [episode.planned_mode for episode in episodes] == ["right", "right"]


@pytest.mark.parametrize(("architecture", "message"), [("bert", "takes no images"), ("vit_mae", "no patch tokens")])
def test_model_without_patch_tokens_is_refused(architecture, message, tiny_dataset, tmp_path):
    base = save_encoder(architecture, tmp_path / "base")
    with pytest.raises(gpl.Refusal, match=message):
        gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    assert not (tmp_path / "run").exists()


def test_encoder_cannot_be_loaded_as_a_stock_policy(tmp_path):
    with pytest.raises(gpl.Refusal, match="has no action head"):
        gpl.load(save_encoder("dinov2", tmp_path / "base"))


def test_incomplete_or_pickled_weights_are_refused(tiny_dataset, tmp_path):
    base = save_encoder("dinov2", tmp_path / "base")
    weights_path = base / "model.safetensors"
    remaining_weights = {name: weight for name, weight in load_file(weights_path).items() if "fc1" not in name}
    save_file(remaining_weights, weights_path)
    with pytest.raises(gpl.Refusal, match="lacks 2 weights"):
        gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    weights_path.rename(base / "pytorch_model.bin")
    with pytest.raises(gpl.Refusal, match="does not load pickled weights"):
        gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)


@pytest.mark.long
@pytest.mark.parametrize(
    "base", ["facebook/dinov2-small", "google/siglip-base-patch16-224", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]
)
def test_published_encoder_fits_and_acts(base, tmp_path):
    dataset = gpl.record(VARIANT_TASK, 2, tmp_path / "demos")
    gpl.fit(base, dataset, tmp_path / "run", config=QUICK_FIT_CONFIG | {"encoder": {"image_size": 64}})
    result = gpl.evaluate(tmp_path / "run", VARIANT_TASK, 1, steer="left", settings=gpl.Settings(execute=8))
    assert result.episodes[0].planned_mode == "left"
