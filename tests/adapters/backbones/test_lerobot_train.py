"""Checkpoints from `lerobot-train` give stock LeRobot's actions, from a raw observation to the robot's units."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from draccus.wrappers.field_wrapper import FieldWrapper
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset
from lerobot.policies.factory import make_policy, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference

import lerobot_policy_gpl as gpl
from gpl.task import ACTION, STATE, TASK
from lerobot_policy_gpl.backbones.build import get_family
from lerobot_policy_gpl.backbones.nano import NanoModelConfig, patch_model_sizes
from support.agents import predict_first_chunk
from support.files import copy_base, copy_directory, edit_json

pytestmark = pytest.mark.long

FRONT, WRIST, TOP, SIDE, PLACEHOLDER = (
    f"observation.images.{name}" for name in ("front", "wrist", "top", "side", "empty_camera_0")
)
IMAGE_SHAPE = (48, 64, 3)
ROBOT_SIZE = 6
CONSTANT_INDEX = 2
CONSTANT_ACTION = 3.5
INSTRUCTION = "pick up a cube"


def sample_observation(rng):
    images = {key: rng.integers(256, size=IMAGE_SHAPE, dtype=np.uint8) for key in (FRONT, WRIST)}
    return images | {STATE: rng.normal(size=ROBOT_SIZE).astype(np.float32)}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    """A dataset with the cameras `FRONT` and `WRIST`, and one constant action column."""
    root = tmp_path_factory.mktemp("demos") / "dataset"
    image_feature = {"dtype": "image", "shape": IMAGE_SHAPE, "names": ["height", "width", "channels"]}
    vector_feature = {"dtype": "float32", "shape": (ROBOT_SIZE,), "names": None}
    features = dict.fromkeys((FRONT, WRIST), image_feature) | dict.fromkeys((STATE, ACTION), vector_feature)
    dataset = LeRobotDataset.create("local/demos", 10, features=features, root=root, use_videos=False)
    rng = np.random.default_rng(0)
    for _ in range(16):
        action = rng.normal(size=ROBOT_SIZE).astype(np.float32)
        action[CONSTANT_INDEX] = CONSTANT_ACTION
        dataset.add_frame(sample_observation(rng) | {ACTION: action, TASK: INSTRUCTION})
    dataset.save_episode()
    dataset.finalize()
    return LeRobotDataset("local/demos", root)


@pytest.fixture
def fine_tune(policy_type, demos, tmp_path):
    """Return a function that trains a nano with the camera `slots` for one step, and returns the checkpoint.

    Until the test ends, LeRobot builds its own `policy_type` at a nano's size.
    """
    from lerobot.scripts import lerobot_train

    def run_training(slots, *arguments):
        def convert_config(config):
            features = config["input_features"]
            config["input_features"] = dict.fromkeys(slots, features[FRONT]) | {STATE: features[STATE]}
            config["type"] = policy_type
            del config["sizes"]

        base = copy_base(f"{policy_type}-nano", tmp_path / "base")
        edit_json(base / "config.json", convert_config)
        command = [
            "lerobot-train",
            f"--policy.path={base}",
            "--policy.optimizer_lr=0.01",
            "--policy.push_to_hub=false",
            f"--dataset.repo_id={demos.repo_id}",
            f"--dataset.root={demos.root}",
            f"--output_dir={tmp_path / 'output'}",
            "--steps=1",
            "--batch_size=2",
            "--num_workers=0",
            "--trackio.enable=false",
            *arguments,
        ]
        # The entry point would replace the process's logging configuration.
        with patch("sys.argv", command), patch.object(lerobot_train, "init_logging"):
            lerobot_train.main()
        return tmp_path / "output/checkpoints/last/pretrained_model"

    with (
        patch_model_sizes(get_family(policy_type).modeling_module, NanoModelConfig()),
        patch.object(FieldWrapper, "help", "option"),  # Reading the options' help texts takes most of the time.
    ):
        yield run_training
    AcceleratorState._reset_state(reset_partial_state=True)


def load_stock_policy(checkpoint, demos):
    config = PreTrainedConfig.from_pretrained(checkpoint)
    config.pretrained_path = checkpoint
    rename_map = json.loads((checkpoint / "train_config.json").read_text())["rename_map"]
    return make_policy(config, ds_meta=demos.meta, rename_map=rename_map).eval()


def assert_stock_actions(checkpoint, policy):
    """Compare the chunk of `gpl.load(checkpoint)` with that of `policy` and the checkpoint's LeRobot processors."""
    config = policy.config
    observation = sample_observation(np.random.default_rng(1))
    noise = torch.randn(1, config.chunk_size, config.max_action_dim)
    preprocessor, postprocessor = make_pre_post_processors(config, pretrained_path=str(checkpoint))
    batch = prepare_observation_for_inference(dict(observation), torch.device("cpu"), INSTRUCTION)
    (expected,) = postprocessor(policy.predict_action_chunk(preprocessor(batch), noise=noise.clone()))

    agent = gpl.load(checkpoint)
    with patch("torch.randn", return_value=noise):
        actual = np.asarray(predict_first_chunk(agent, observation | {TASK: INSTRUCTION}))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert (actual[:, CONSTANT_INDEX] == CONSTANT_ACTION).all()


@pytest.mark.parametrize(
    ("policy_type", "slots", "rename_map", "empty_camera_count"),
    [
        pytest.param("pi0", (WRIST, TOP, FRONT), {}, 0, id="no-map-and-an-unfilled-slot"),
        pytest.param("pi05", (FRONT,), {}, 0, id="no-map-and-an-ignored-camera"),
        pytest.param("pi05", (SIDE, TOP), {FRONT: TOP, WRIST: SIDE}, 0, id="full-map"),
        pytest.param("pi0", (TOP, SIDE, WRIST), {FRONT: TOP}, 0, id="partial-map"),
        pytest.param("pi05", (WRIST,), {FRONT: PLACEHOLDER}, 2, id="map-to-an-empty-camera"),
    ],
)
def test_full_fine_tune_gives_stock_actions(fine_tune, demos, slots, rename_map, empty_camera_count):
    checkpoint = fine_tune(
        slots, f"--rename_map={json.dumps(rename_map)}", f"--policy.empty_cameras={empty_camera_count}"
    )
    assert_stock_actions(checkpoint, load_stock_policy(checkpoint, demos))


@pytest.mark.parametrize(
    ("policy_type", "arguments"),
    [
        pytest.param("pi05", ["--peft.r=4"], id="default-targets"),
        pytest.param(
            "pi0",
            ['--peft.target_modules=["q_proj", "fc1"]', '--peft.full_training_modules=["action_out_proj"]'],
            id="vlm-targets-and-a-fully-trained-layer",
        ),
    ],
)
def test_peft_fine_tune_gives_stock_actions_merged_or_not(fine_tune, demos, tmp_path, arguments):
    checkpoint = fine_tune((TOP, WRIST), f"--rename_map={json.dumps({FRONT: TOP})}", *arguments)
    policy = load_stock_policy(checkpoint, demos)
    assert_stock_actions(checkpoint, policy)
    with policy.disable_adapter(), pytest.raises(AssertionError, match="Not equal"):
        assert_stock_actions(checkpoint, policy)

    merged_checkpoint = copy_directory(checkpoint, tmp_path / "merged")
    for path in merged_checkpoint.glob("adapter_*"):
        path.unlink()
    merged_policy = policy.merge_and_unload()
    merged_policy.save_pretrained(merged_checkpoint)
    assert merged_policy.config.use_peft
    assert_stock_actions(merged_checkpoint, merged_policy)
