"""What a checkpoint's files imply about its cameras, its constant actions and its LeRobot version."""

import json
import logging
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from gpl.backbone import ObservationBatch
from gpl.data.robot import RobotInterface
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.backbones.tuned_cameras import resolve_tuned_cameras
from support.agents import predict_first_chunk
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.files import copy_base, edit_json

PLACEHOLDER = "images.empty_camera_0"
YAW_INDEX = 3
CONSTANT_YAW = 0.25


@pytest.fixture(scope="module")
def nano():
    return Checkpoint("pi0-nano")


@pytest.mark.parametrize(
    ("rename_map", "dataset_keys", "expected"),
    [
        ({}, ["a", "b"], {"a": "a", "b": "b"}),
        ({}, ["b"], {"b": "b"}),
        ({}, ["a", "b", "extra"], {"a": "a", "b": "b", "extra": ""}),
        ({"top": "a"}, ["a", "b"], {"top": "a", "b": "b"}),
        ({"top": "a"}, ["top", "b"], {"top": "a", "b": "b"}),  # LeRobot 0.4 does not rename statistics.
        ({"top": "a"}, [], {"top": "a", "b": "b"}),
        ({"top": "a", "absent": "b"}, ["a"], {"top": "a"}),
        ({"top": "a", "side": "typo"}, ["a", "typo"], {"top": "a", "side": ""}),
        ({"a": "b", "b": "a"}, ["a", "b"], {"a": "b", "b": "a"}),
        ({"a": "b"}, ["b"], {"a": "b"}),
        ({"top": PLACEHOLDER}, ["a", PLACEHOLDER], {"a": "a", "top": PLACEHOLDER}),
        ({"joints": "observation.state"}, ["a"], {"a": "a"}),
    ],
)
def test_cameras_are_those_of_the_training_dataset(nano, rename_map, dataset_keys, expected):
    statistics = {f"{key}.mean": torch.zeros(3, 1, 1) for key in dataset_keys}
    preprocessor = replace(nano.preprocessor, statistics=statistics)
    spec = replace(nano.spec, slots=("a", "b", PLACEHOLDER), renames=rename_map)
    spec = resolve_tuned_cameras(spec, preprocessor, requires_all=False)
    assert RobotInterface.from_base(spec).cameras == expected
    assert (PLACEHOLDER in spec.slots) == (PLACEHOLDER in expected.values())


def test_stock_base_that_replaces_the_state_is_refused(tmp_path):
    base = copy_base("pi0-nano", tmp_path / "base")
    rename_map = {"observation.state": "observation.joints", "observation.pose": "observation.state"}
    edit_json(
        base / "policy_preprocessor.json", lambda pipeline: pipeline["steps"][0]["config"].update(rename_map=rename_map)
    )
    with pytest.raises(gpl.Refusal, match="rename_map"):
        gpl.load(base)


@pytest.mark.parametrize("name", ["pi0-nano", "pi05-nano"])
def test_constant_action_column_of_a_base_gives_the_constant(name, tmp_path, make_observation):
    base = copy_base(name, tmp_path / "base")
    (path,) = base.glob("policy_preprocessor_*.safetensors")
    statistics = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key, tensor in statistics.items():
        if key in ("action.mean", "action.q01", "action.q99"):
            tensor[YAW_INDEX] = CONSTANT_YAW
        elif key == "action.std":
            tensor[YAW_INDEX] = 0
    save_file(statistics, path)
    chunk = np.asarray(predict_first_chunk(gpl.load(base), make_observation()))
    assert (chunk[:, YAW_INDEX] == CONSTANT_YAW).all()
    assert np.ptp(chunk[:, 0]) > 0


def test_fit_on_a_known_robot_keeps_only_the_constants_of_its_demos(nano):
    spec = replace(nano.spec, constant_actions={0: 0.5})
    states, actions = np.random.default_rng(0).normal(size=(2, 20, 5)).astype(np.float32)
    actions[:, YAW_INDEX] = CONSTANT_YAW
    interface = RobotInterface.from_demos(spec, [CAMERA], {}, states, actions)
    interface = RobotInterface.model_validate_json(interface.model_dump_json())
    chunks = torch.randn(1, 4, 5)
    chunks[0, 0, YAW_INDEX] = torch.nan
    (decoded,) = interface.decode_actions(chunks, torch.zeros(1, 5))
    assert decoded[0, YAW_INDEX].isnan()
    assert (decoded[1:, YAW_INDEX] == CONSTANT_YAW).all()
    assert decoded[:, 0].std() > 0


@pytest.fixture
def lerobot_04_base(tmp_path):
    base = copy_base("pi05-nano", tmp_path / "base")
    (base / "train_config.json").write_text(json.dumps({"policy": {}, "eval_freq": 20_000, "wandb": {}}))
    return base


def capture_model_inputs(backbone):
    """Return the pixels that the vision tower reads for a white 32 × 64 image, its thumbnail, and the prompt."""
    inputs = ObservationBatch({CAMERA: torch.ones(1, 3, 32, 64)}, torch.ones(1, 5), ["lift"])
    encoder = backbone.prompt_encoder
    with (
        patch.object(backbone, "embed_images", wraps=backbone.embed_images) as embed_images,
        patch.object(encoder, "tokenizer", wraps=encoder.tokenizer, model_max_length=200, pad_token_id=0) as tokenizer,
    ):
        prefix = backbone.encode(inputs)
    (prompt,) = tokenizer.call_args.args[0]
    return embed_images.call_args.args[0], prefix.context.pixels, prompt


def test_lerobot_04_inputs_pad_the_image_and_the_prompt_state(lerobot_04_base):
    pixels, thumbnails, prompt = capture_model_inputs(gpl.load(lerobot_04_base).backbone)
    assert pixels.unique().tolist() == [-3, 1]
    assert prompt == f"Task: lift, State: {' '.join(['255'] * 5 + ['128'] * 27)};\nAction: "

    current_backbone = gpl.load(lerobot_04_base, base_inputs="current").backbone
    pixels, current_thumbnails, prompt = capture_model_inputs(current_backbone)
    assert pixels.unique().tolist() == [-1, 1]
    assert prompt == "Task: lift, State: 255 255 255 255 255;\nAction: "
    assert torch.equal(thumbnails, current_thumbnails)


def test_lerobot_04_inputs_can_be_selected_for_any_pi0(nano):
    assert nano.with_inputs("auto").spec.image_padding == 0
    spec = nano.with_inputs("lerobot-0.4").spec
    assert (spec.image_padding, spec.prompt_state_size) == (-1, 0)


def test_fit_prints_and_stores_its_inputs(lerobot_04_base, tiny_dataset, tmp_path, caplog):
    run = tmp_path / "run"
    config = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32, "estimator": "ridge"}}
    with caplog.at_level(logging.INFO, logger="lerobot_policy_gpl"):
        fitted_agent = gpl.fit(lerobot_04_base, tiny_dataset, run, config=config)
    assert "Inputs: as in LeRobot 0.4 (images padded with -3, the prompt's state padded to 32 values)" in caplog.text
    assert fitted_agent.backbone.spec.prompt_state_size == 32
    assert gpl.load(run).backbone.spec == fitted_agent.backbone.spec
    with pytest.raises(gpl.Refusal, match="inputs of its fit"):
        gpl.load(run, base_inputs="current")

    edit_json(run / "run.json", lambda manifest: manifest["config"].pop("base_inputs"))
    assert gpl.load(run).backbone.spec.prompt_state_size == 0
