"""Checkpoints with the layout of published ones, at a small size and with random weights."""

import json
from unittest.mock import patch

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.policies.smolvla.processor_smolvla import make_smolvla_pre_post_processors
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    SmolVLMConfig,
    SmolVLMForConditionalGeneration,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
)

from lerobot_policy_gpl.backbones.build import build_model
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.backbones.policy_config import read_policy_config
from support.constants import CAMERA
from support.files import copy_directory, edit_json

NANO_TOKENIZER_PATH = BUNDLED_BASE_PATHS["pi0-nano"] / "tokenizer"
TRANSFORMER_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TABLETOP_SIZE = 5  # of the state and of the action, in the bundled tasks


def save_weights(model, directory):
    """Save every weight of `model` as a separate tensor, even those that are tied."""
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    save_file(weights, directory / "model.safetensors")


def perturb_weights(model):
    """Add noise to every weight, so that no zero-initialized layer hides an error."""
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)


def make_smolvla_config(vlm_directory, dtype=torch.float32, **options):
    """Save a SmolVLM in `vlm_directory`, and return the config of a SmolVLA on it."""
    image_tokens = {"fake_image_token": "<fake>", "global_image_token": "<global>", "image_token": "<image>"}
    tokenizer = AutoTokenizer.from_pretrained(NANO_TOKENIZER_PATH, extra_special_tokens=image_tokens)
    processor = SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor())
    processor.save_pretrained(vlm_directory)

    widths = {"hidden_size": 48, "intermediate_size": 64}
    text_config = widths | {
        "model_type": "llama",
        "dtype": dtype,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "vocab_size": 360,
    }
    vision_config = widths | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
    vlm_config = SmolVLMConfig(text_config=text_config, vision_config=vision_config, scale_factor=2, pad_token_id=0)
    SmolVLMForConditionalGeneration(vlm_config).save_pretrained(vlm_directory)
    return SmolVLAConfig(
        device="cpu",
        vlm_model_name=str(vlm_directory),
        load_vlm_weights=dtype == torch.bfloat16,  # LeRobot loads a VLM's weights in bfloat16.
        resize_imgs_with_padding=(64, 64),
        **options,
    )


def save_smolvla_base(directory, **options):
    """Save a small SmolVLA checkpoint with one camera in `directory / "base"`, and return that path."""
    cameras = {"observation.images.camera1": PolicyFeature(FeatureType.VISUAL, (3, 64, 64))}
    config = make_smolvla_config(directory / "vlm", input_features=cameras, **options)
    for component in (SmolVLAPolicy(config), *make_smolvla_pre_post_processors(config)):
        component.save_pretrained(directory / "base")
    return directory / "base"


def save_small_pi05(source, directory):
    """Copy the config and the processors of the π0.5 checkpoint `source`, and add random weights of nano's width."""
    copy_directory(source, directory)
    config_path = directory / "config.json"
    edit_json(config_path, lambda config: config.update(type="pi05_nano", sizes={"patch": 56}))
    policy = build_model(read_policy_config(config_path, "small π0.5"), policy=True)
    save_weights(policy, directory)
    return directory


def save_clip_encoder(directory):
    """Save a CLIP for images of 48 pixels. Like the published one, it ends and pads a prompt with the same token."""
    tokenizer = AutoTokenizer.from_pretrained(NANO_TOKENIZER_PATH)
    special_tokens = [("<bos>", tokenizer.bos_token_id), ("<pad>", tokenizer.pad_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A <pad>", special_tokens=special_tokens)
    tokenizer.save_pretrained(directory)

    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.pad_token_id}
    text_config = TRANSFORMER_SIZES | token_ids | {"vocab_size": 400}
    vision_config = TRANSFORMER_SIZES | {"hidden_size": 24, "image_size": 48, "patch_size": 8}
    config = AutoConfig.for_model("clip", text_config=text_config, vision_config=vision_config)
    AutoModel.from_config(config).save_pretrained(directory)
    return directory


def allow_dit_without_diffusers():
    """Return a context in which LeRobot's DiT policy does not require `diffusers`, which only its diffusion uses."""
    return patch("lerobot.policies.multi_task_dit.modeling_multi_task_dit.require_package")


def save_multi_task_dit_base(directory, cameras=(CAMERA,), statistics=None, **options):
    """Save a small multi-task DiT checkpoint in `directory / "base"`, and return that path.

    Args:
        directory: The parent of the checkpoint and of its CLIP encoder.
        cameras: The camera keys. Each image has 64 × 64 pixels.
        statistics: LeRobot's statistics of the features, or None for a base that is tuned to no robot.
        options: Overrides of the config.
    """
    clip_name = str(save_clip_encoder(directory / "clip"))
    input_features = dict.fromkeys(cameras, PolicyFeature(FeatureType.VISUAL, (3, 64, 64)))
    input_features["observation.state"] = PolicyFeature(FeatureType.STATE, (TABLETOP_SIZE,))
    defaults = {
        "device": "cpu",
        "input_features": input_features,
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (TABLETOP_SIZE,))},
        "objective": "flow_matching",
        "n_obs_steps": 1,
        "horizon": 8,
        "n_action_steps": 6,
        "num_integration_steps": 5,
        "hidden_dim": 32,
        "num_layers": 2,
        "num_heads": 2,
        "timestep_embed_dim": 16,
        "vision_encoder_name": clip_name,
        "text_encoder_name": clip_name,
        "image_resize_shape": (52, 56),
        "image_crop_shape": (48, 48),
    }
    config = make_policy_config("multi_task_dit", **(defaults | options))
    with allow_dit_without_diffusers():
        policy = build_model(config, policy=True)
    perturb_weights(policy)
    for component in (policy, *make_pre_post_processors(config, dataset_stats=statistics)):
        component.save_pretrained(directory / "base")
    return directory / "base"


def save_encoder(architecture, directory):
    """Save a Transformers model of this type with random weights, at a few thousand parameters."""
    vision_config = TRANSFORMER_SIZES | {"image_size": 64, "patch_size": 16}
    text_config = TRANSFORMER_SIZES | {"vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    llama_config = text_config | {"model_type": "llama"}
    options = {
        "dinov2": vision_config | {"patch_size": 14},
        "vit": vision_config,
        "vit_mae": vision_config,
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "siglip": {"vision_config": vision_config, "text_config": text_config},
        "smolvlm": {"vision_config": vision_config, "text_config": llama_config, "pad_token_id": 0},
        "bert": text_config,
    }[architecture]
    config = AutoConfig.for_model(architecture, **options)
    AutoModel.from_config(config).save_pretrained(directory)
    statistics = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(statistics))
    if "text_config" in options:
        AutoTokenizer.from_pretrained(NANO_TOKENIZER_PATH).save_pretrained(directory)
    return directory
