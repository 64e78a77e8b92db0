"""The backbone of LeRobot's multi-task DiT, for checkpoints that were trained by flow matching.

The DiT attends to no VLM token. It reads one conditioning vector through adaptive norms:

    conditioning = [state, CLIP's class token for each camera, instruction embedding + mean of the plan tokens]

A masked plan adds zero, which gives the stock policy. LeRobot's flow runs from noise at τ = 0 to actions at τ = 1, so

    v(x, t) = -DiT(x, τ = 1 - t, conditioning)
"""

import math
from collections.abc import Collection, Mapping
from copy import copy
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from jaxtyping import Bool, Float, Int
from lerobot.policies.common.vla_utils import pad_vector
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from gpl.backbone import BackboneSpec, Prefix
from gpl.errors import CheckpointError, ObservationError, summarize_error
from gpl.nn.flow import Velocity
from lerobot_policy_gpl.backbones.base import LeRobotBackbone, Pixels, compute_beta_quantiles
from lerobot_policy_gpl.backbones.lora import WeightGroups
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig
from lerobot_policy_gpl.backbones.protocol import LicenseTerms
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe


class MultiTaskDiT(LeRobotBackbone):
    """A diffusion transformer on CLIP's image and text encoders.

    The plan head reads CLIP's patch and text tokens. The DiT reads only the class tokens and the instruction embedding,
    called the features here. A cache has one row for each context token, so the features are split across the patches'
    rows, in the channels after `context_width`.
    """

    default_recipe = get_bundled_recipe("multi_task_dit")
    new_robot_recipe = get_bundled_recipe("new-robot")
    weight_groups = WeightGroups(
        vlm=("observation_encoder.",),
        projections=("noise_predictor.input_proj", "noise_predictor.output_proj"),
    )
    required_options: ClassVar[Mapping[str, Any]] = {
        "objective": "flow_matching",
        "n_obs_steps": 1,
        "integration_method": "euler",
        "sigma_min": 0.0,  # Any other value changes the interpolation path that a fit must train on.
        "tokenizer_padding_side": "right",
    }
    preprocessor_steps = ("multi_task_dit_task_tokenizer",)
    license_terms = LicenseTerms("other", "The base is built on CLIP. The terms on its page and the base's apply.")

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self.encoder = model.observation_encoder
        camera_encoders = self.encoder.vision_encoders or [self.encoder.vision_encoder] * len(self.spec.slots)
        self.vision_models = [camera_encoder.model for camera_encoder in camera_encoders]
        vision_config = self.vision_models[0].config
        self.patches = (self.spec.image_size // vision_config.patch_size) ** 2
        self.context_width = vision_config.hidden_size
        self.token_width = self.encoder.text_dim
        self.feature_count = self.encoder.conditioning_dim - self.spec.max_state

    @classmethod
    def build_spec(cls, config: Any, preprocessor: PreprocessorConfig) -> BackboneSpec:
        config = _validate_features(config)
        camera_shape = next(iter(config.image_features.values())).shape[1:]
        height, width = config.image_crop_shape or config.image_resize_shape or camera_shape
        if height != width:
            raise CheckpointError(
                f"This base passes images of {height} × {width} pixels to CLIP, which reads only squares. "
                "Check image_crop_shape and image_resize_shape in its config.json."
            )
        return preprocessor.build_spec(
            slots=list(config.image_features),
            image_size=height,
            max_state=config.robot_state_feature.shape[0],
            max_action=config.action_feature.shape[0],
            chunk=config.horizon,
            execute=min(config.n_action_steps, config.horizon),
            denoising_steps=config.num_integration_steps,
        )

    @classmethod
    def build_model(cls, config: Any) -> Any:
        """Return the stock policy's two modules. The policy class requires `diffusers`, which the flow does not use."""
        from lerobot.policies.multi_task_dit import modeling_multi_task_dit as modeling  # It imports CLIP, slowly.

        config = _validate_features(config)
        model: Any = nn.Module()
        model.config = config
        with patch.multiple(
            modeling,
            CLIPVisionModel=_make_config_only_loader(modeling.CLIPVisionModel),
            CLIPTextModel=_make_config_only_loader(modeling.CLIPTextModel),
        ):
            model.observation_encoder = modeling.ObservationEncoder(config)
        model.noise_predictor = modeling.DiffusionTransformer(config, model.observation_encoder.conditioning_dim)
        return model

    @classmethod
    def prepare_model(cls, model: Any, config: Any, bf16: bool) -> None:
        """The DiT stays in float32, since its time embedding and rotary tables are computed in that dtype."""
        if bf16:
            model.observation_encoder.bfloat16()

    @classmethod
    def map_weight_names(cls, stored_names: Collection[str]) -> dict[str, str]:
        """Earlier versions of Transformers nest CLIP's layers in `vision_model` and `text_model`."""
        return {name.replace(".vision_model.", ".").replace(".text_model.", "."): name for name in stored_names}

    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        if self.encoder.do_resize:
            images = self.encoder.resize(images)
        size = self.spec.image_size
        if self.encoder.do_crop and min(images.shape[2:]) >= size:  # The crop would pad a smaller image.
            images = self.encoder.center_crop(images)
        height, width = images.shape[2:]
        if height != size or width != size:
            raise ObservationError(
                f"This base reads images of {size} × {size} pixels and does not resize them, but a camera gives "
                f"{height} × {width}. Use the resolution that the base was trained on."
            )
        return images

    def embed_images(self, pixels: Pixels) -> Float[Tensor, "batch camera 1+patch width"]:
        """Return each camera's class token, followed by its patch tokens."""
        camera_tokens = []
        for vision_model, images in zip(self.vision_models, pixels.unbind(1), strict=True):
            outputs = vision_model(pixel_values=images.to(vision_model.dtype))
            camera_tokens.append(outputs.last_hidden_state)
        return torch.stack(camera_tokens, dim=1)

    def prefix_cache(
        self, images: Tensor, token_ids: Int[Tensor, "batch prompt"], mask: Bool[Tensor, "batch token"]
    ) -> Float[Tensor, "batch token channel"]:
        # CLIP's text attention is causal, so padding on the right needs no mask. A mask would be read on the host.
        text_outputs = self.encoder.text_encoder.text_encoder(input_ids=token_ids)
        instruction_embedding = self.encoder.text_encoder.projection(text_outputs.pooler_output)
        class_tokens = images[:, :, 0].flatten(1)
        features = torch.cat([class_tokens, instruction_embedding], dim=1)

        patch_tokens = images[:, :, 1:].flatten(1, 2)
        patch_tokens = layer_norm(patch_tokens, [self.context_width])  # CLIP applies no final norm to these.
        text_tokens = _resize_last_dimension(text_outputs.last_hidden_state, self.context_width)
        context_tokens = torch.cat([patch_tokens, text_tokens], dim=1)

        channel_count = math.ceil(self.feature_count / patch_tokens.shape[1])
        token_count = context_tokens.shape[1]
        padded_features = _resize_last_dimension(features, token_count * channel_count)
        feature_rows = padded_features.unflatten(1, (token_count, channel_count))
        return torch.cat([context_tokens, feature_rows], dim=2)

    def get_context_tokens(self, cache: Tensor) -> Float[Tensor, "batch token width"]:
        return cache[..., : self.context_width]

    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        conditioning = self._build_conditioning(prefix, state, plan, sees_plan)

        def compute_velocity(actions: Tensor, time: Tensor) -> Tensor:
            sample_count = max(actions.shape[1], conditioning.shape[1])
            sample_shape = (len(actions), sample_count)
            forward_velocity = self.model.noise_predictor(
                actions.expand(*sample_shape, -1, -1).flatten(0, 1),
                (1 - time).expand(sample_shape).flatten(),
                conditioning.expand(*sample_shape, -1).flatten(0, 1),
            )
            return -forward_velocity.float().unflatten(0, sample_shape)

        return compute_velocity

    def _build_conditioning(
        self, prefix: Prefix, state: Tensor, plan: Tensor | None, sees_plan: Tensor | None
    ) -> Float[Tensor, "batch #sample conditioning"]:
        feature_rows = prefix.cache[..., self.context_width :]
        features = _resize_last_dimension(feature_rows.flatten(1), self.feature_count)
        padded_state = pad_vector(state.to(self.device), self.spec.max_state)
        conditioning = torch.cat([padded_state, features.float()], dim=1)[:, None]
        if plan is None:
            return conditioning

        plan_embedding = plan.mean(dim=1, keepdim=True)
        if sees_plan is not None:
            plan_embedding = plan_embedding * sees_plan[:, :, None]
        instruction_start = conditioning.shape[2] - self.token_width
        return conditioning + pad(plan_embedding, (instruction_start, 0))

    def training_times(self, uniform: Tensor) -> Tensor:
        config = self.config
        if config.timestep_sampling_strategy == "uniform":
            return super().training_times(uniform)
        quantiles = compute_beta_quantiles(uniform, config.timestep_sampling_alpha, config.timestep_sampling_beta)
        return 1 - config.timestep_sampling_s * (1 - quantiles)


def _validate_features(config: Any) -> Any:
    """Return a copy of `config` as the stock policy uses it: without a crop that is larger than the images."""
    if not (config.image_features and config.robot_state_feature and config.action_feature):
        raise CheckpointError(
            "GPL needs a multi-task DiT with a camera and a state in input_features, and an action in output_features."
        )
    config = copy(config)
    try:
        config.validate_features()
    except ValueError as error:
        raise CheckpointError(f"LeRobot rejects this base's input_features: {summarize_error(error)}") from error
    return config


def _make_config_only_loader(model_class: Any) -> SimpleNamespace:
    """Return a substitute for a CLIP class whose `from_pretrained` downloads no weights, since a checkpoint has all."""

    def build_from_config(name: str) -> nn.Module:
        try:
            clip_config = model_class.config_class.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"Cannot read config.json of {name}, this base's CLIP encoder: {summarize_error(error)}\n"
                "Check vision_encoder_name and text_encoder_name in the base's config.json."
            ) from error
        return model_class(clip_config)

    return SimpleNamespace(from_pretrained=build_from_config)


def _resize_last_dimension(values: Tensor, size: int) -> Tensor:
    """Append zeros to the last dimension, or truncate it, so that it has `size` elements."""
    return pad(values, (0, size - values.shape[-1]))
