"""Full-size π0 and π0.5 with random weights, through the public functions."""

import gc
import json

import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi0.processor_pi0 import make_pi0_pre_post_processors
from safetensors.torch import save_file

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.backbones.build import build_meta_device_model
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from support.agents import predict_first_chunk
from support.files import copy_directory
from support.mock_hub import serve_mock_hub

pytestmark = pytest.mark.slow
PALIGEMMA_ID = "google/paligemma-3b-pt-224"


def save_pi0_metadata(directory):
    """Save the config and processors of LeRobot's default π0, with no statistics, and return its weights' shapes."""
    cameras = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, 224, 224)) for name in "abc"}
    config = PI0Config(input_features=cameras, device="cpu")
    config.validate_features()
    for component in (config, *make_pi0_pre_post_processors(config)):
        component.save_pretrained(directory)
    model = build_meta_device_model(config)
    return {name: weight.shape for name, weight in model.state_dict().items()}


def save_pi05_metadata(directory, shared_data):
    """Copy the metadata of `lerobot/pi05_base`, and return the weights' shapes in that checkpoint."""
    checkpoints = shared_data / "checkpoints"
    copy_directory(checkpoints / "pi05-base", directory)
    return json.loads((checkpoints / "pi05-weight-shapes.json").read_text())


def save_random_weights(shapes, path):
    weights = {name: torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.02) for name, shape in shapes.items()}
    save_file(weights, path)


@pytest.mark.parametrize(
    ("family", "scope", "precision"), [("pi0", "lora", "base"), ("pi05", "lora", "base"), ("pi05", "expert", "bf16")]
)
def test_one_fit_step_updates_the_weights_and_the_agent_acts(
    family, scope, precision, request, tiny_dataset, tmp_path, make_observation
):
    gc.collect()  # Two of these models do not fit in memory at once.
    base = tmp_path / "base"
    weights_path = base / "model.safetensors"
    config = {
        "held_out": 0,
        "precision": precision,
        "head": {"frames": 2, "steps": 2},
        "executor": {"priming_steps": 2, "batch": 1, "plan_dropout": 0, "scope": scope},
    }
    with serve_mock_hub({PALIGEMMA_ID: BUNDLED_BASE_PATHS["pi05-nano"] / "tokenizer"}, tmp_path):
        if family == "pi0":
            shapes = save_pi0_metadata(base)
        else:
            shapes = save_pi05_metadata(base, request.getfixturevalue("shared_data"))
        save_random_weights(shapes, weights_path)
        try:
            agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=config, steps=1)
        finally:
            weights_path.unlink()

    assert sum(weight.numel() for weight in agent.backbone.model.parameters()) > 3e9
    # A LoRA starts at zero and the expert at bfloat16 values, so any value that bfloat16 cannot hold is an update.
    weights = agent.run.executor.weights
    checked_names = [name for name in weights if ".lora_B" in name or name.endswith("q_proj.weight")]
    assert checked_names
    for name in checked_names:
        assert (weights[name] != weights[name].bfloat16()).any()
    chunk = predict_first_chunk(agent.variant("left"), make_observation())
    assert chunk.shape == (50, 5)
    assert np.isfinite(chunk).all()
