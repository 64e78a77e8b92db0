"""The SmolVLA backbone, on the weights of LeRobot's own modules."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from lerobot.policies.common.vla_utils import pad_vector, resize_with_pad
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy, VLAFlowMatching
from lerobot.processor import NewLineTaskProcessorStep
from torch import Tensor
from torch.nn.functional import pad

from gpl.backbone import BackboneSpec, Prefix
from gpl.errors import CheckpointError
from gpl.nn.flow import Velocity
from lerobot_policy_gpl.backbones.decoder import DecoderTower, extend_past, stack_cache, unstack_cache
from lerobot_policy_gpl.backbones.decoder_layer import KeyValues, Norm
from lerobot_policy_gpl.backbones.expert import ExpertContext, ExpertVelocity
from lerobot_policy_gpl.backbones.joint_attention import NEWLINE_STEPS, JointAttentionBackbone
from lerobot_policy_gpl.backbones.linear import apply_linear, get_linear_weights
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig
from lerobot_policy_gpl.backbones.protocol import LicenseTerms
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe
from lerobot_policy_gpl.backbones.token_block import TokenBlock
from lerobot_policy_gpl.backbones.vision import VisionTower

MAX_WAVELENGTH = 10_000  # LeRobot's rotary embedding for SmolVLA uses this, and ignores the VLM's config.
IMAGE_MARKER_COUNT = 3  # with `add_image_special_tokens`: two tokens before each image, and one after it


class SmolVLA(JointAttentionBackbone):
    """The expert's layers alternate: one attends to all earlier tokens, and the next only to the VLM's.

    Only the first kind attends to the plan. The state is the VLM's last token. Nothing before it attends to it, so it
    is omitted from the prefix and run with the expert, and its projection can be trained over a cached prefix.
    """

    default_recipe = get_bundled_recipe("smolvla")
    required_options: ClassVar[Mapping[str, Any]] = {"adapt_to_pi_aloha": False}
    preprocessor_steps = NEWLINE_STEPS
    license_terms = LicenseTerms(
        "other", "The base is built on SmolVLM2 (Apache-2.0). The terms on the base's own page apply."
    )
    prompt_step = NewLineTaskProcessorStep()
    has_causal_actions = True

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        towers = model.vlm_with_expert
        self.smolvlm = towers.get_vlm_model()
        self.vlm = self.smolvlm.text_model
        self.expert = towers.lm_expert
        self.context_width = self.vlm.layers[0].self_attn.v_proj.out_features
        token_side = towers.config.vision_config.patch_size * towers.config.scale_factor  # pixels
        grid_shape = [length // token_side for length in self.config.resize_imgs_with_padding]
        marker_count = IMAGE_MARKER_COUNT if self.config.add_image_special_tokens else 0
        self.patches = prod(grid_shape) + marker_count

    @classmethod
    def check_config_fields(cls, fields: Mapping[str, Any], base_name: str) -> None:
        if fields.get("resize_imgs_with_padding", ()) is None:
            raise CheckpointError(
                f"The base {base_name} takes images of any size. Set resize_imgs_with_padding in its config.json."
            )
        has_cross_attention = "cross" in fields.get("attention_mode", "")
        if has_cross_attention and fields.get("self_attn_every_n_layers", 1) < 1:
            raise CheckpointError(
                f"The expert of the base {base_name} has no self-attention layer (self_attn_every_n_layers is below "
                "1), so it could not read a plan."
            )
        expert_layer_count = fields.get("num_expert_layers", 0)
        if expert_layer_count > 0 and expert_layer_count != fields.get("num_vlm_layers"):
            raise CheckpointError(
                f"The expert of the base {base_name} has fewer layers than its VLM "
                f"(num_expert_layers={expert_layer_count}), which GPL does not support."
            )

    @classmethod
    def build_spec(cls, config: Any, preprocessor: PreprocessorConfig) -> BackboneSpec:
        return preprocessor.build_spec(
            slots=cls.list_camera_slots(config),
            image_size=max(config.resize_imgs_with_padding),
            max_state=config.max_state_dim,
            max_action=config.max_action_dim,
            chunk=config.chunk_size,
            execute=config.n_action_steps,
            denoising_steps=config.num_steps,
        )

    @classmethod
    def build_policy(cls, config: Any) -> Any:
        return SmolVLAPolicy(_disable_vlm_download(config))

    @classmethod
    def build_model(cls, config: Any) -> Any:
        return VLAFlowMatching(_disable_vlm_download(config))

    @classmethod
    def prepare_model(cls, model: Any, config: Any, bf16: bool) -> None:
        super().prepare_model(model, config, bf16)
        if bf16 or config.load_vlm_weights:  # LeRobot loads a VLM's weights in bfloat16.
            model.vlm_with_expert.vlm.bfloat16()

    @cached_property
    def vision_tower(self) -> VisionTower:
        return VisionTower(self.smolvlm.vision_model, pack=not self.runner.is_eager)

    @cached_property
    def vlm_tower(self) -> DecoderTower:
        return self._build_llama_tower(self.vlm)

    @cached_property
    def expert_tower(self) -> DecoderTower:
        if "cross" not in self.config.attention_mode:
            return self._build_llama_tower(self.expert)
        period = self.config.self_attn_every_n_layers
        layer_count = len(self.expert.layers)
        cross_attention_layers = [index for index in range(layer_count) if index % period != 0]
        return self._build_llama_tower(self.expert, cross_attention_layers)

    def _build_llama_tower(self, model: Any, cross_attention_layers: Sequence[int] = ()) -> DecoderTower:
        head_size = model.layers[0].self_attn.head_dim
        exponents = torch.arange(0, head_size, 2, device=self.device) / head_size
        frequencies = MAX_WAVELENGTH**-exponents
        pack = not self.runner.is_eager
        return DecoderTower(model, frequencies, gain_offset=0, pack=pack, cross_attention_layers=cross_attention_layers)

    @cached_property
    def _position_embeddings(self) -> Float[Tensor, "patch width"]:
        """SmolVLM selects these with operations that a CUDA graph cannot record, so they are read from one pass."""
        embeddings = self.smolvlm.vision_model.embeddings
        width, height = self.config.resize_imgs_with_padding
        image = embeddings.patch_embedding.weight.new_zeros(1, 3, height, width)
        patch_size = embeddings.patch_size
        patch_mask = image.new_ones(1, height // patch_size, width // patch_size).bool()
        without_bias = {"patch_embedding.bias": torch.zeros_like(embeddings.patch_embedding.bias)}
        return torch.func.functional_call(embeddings, without_bias, (image, patch_mask))[0]

    @cached_property
    def _image_markers(self) -> list[Float[Tensor, "token width"]]:
        """The embeddings of the special tokens before and after an image."""
        markers = (self.model.global_image_start_token, self.model.image_end_token)
        return [self.vlm.embed_tokens(token_ids.to(self.device)) for token_ids in markers]

    def embed_images(self, pixels: Tensor) -> Float[Tensor, "batch camera patch width"]:
        features = self.vision_tower.compute_features(pixels.flatten(0, 1), self._position_embeddings)
        tokens = self.smolvlm.connector(features)
        tokens = tokens * tokens.new_full((), tokens.shape[-1] ** 0.5)  # LeRobot rounds this factor to their dtype.
        if self.config.add_image_special_tokens:
            start, end = (marker.expand(len(tokens), -1, -1) for marker in self._image_markers)
            tokens = torch.cat([start, tokens, end], 1)
        return tokens.unflatten(0, pixels.shape[:2])

    def prefix_cache(
        self, images: Tensor, token_ids: Int[Tensor, "batch prompt"], mask: Bool[Tensor, "batch token"]
    ) -> Tensor:
        tower = self.vlm_tower
        prompt_tokens = self.vlm.embed_tokens(token_ids) * self.vlm.config.hidden_size**0.5
        tokens = torch.cat([images.flatten(1, 2), prompt_tokens], 1)
        block_inputs = tower.prepare_block(TokenBlock.from_mask(mask, mask.shape[1]))
        key_values = tower.compute_key_values(tokens, tower.compute_plain_norms(), block_inputs)
        return stack_cache(key_values)

    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        width, height = self.config.resize_imgs_with_padding
        return resize_with_pad(images, height, width, pad_value=0)

    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        tower = self.vlm_tower
        past = unstack_cache(prefix.cache)
        mask = pad(prefix.context.mask, (0, 1), value=True)
        padded_state = pad_vector(state.to(self.device), self.spec.max_state)
        state_token = self.model.state_proj(padded_state)[:, None]
        block_inputs = tower.prepare_block(TokenBlock.from_mask(mask, 1), past)
        state_key_values = tower.compute_key_values(state_token, tower.compute_plain_norms(), block_inputs)
        past = extend_past(past, state_key_values)
        context = ExpertContext(self._project_past(past), mask, None, plan, sees_plan)
        return ExpertVelocity(self, context, step_count)

    def _project_past(self, past: Sequence[KeyValues]) -> list[KeyValues]:
        """A cross-attention layer reads the VLM's keys and values through the expert's projections."""
        projected = list(past)
        for index, weights in enumerate(self.expert_tower.layers):
            if weights.is_cross_attention:
                attention = self.expert.layers[index].self_attn
                keys = apply_linear(past[index].keys, get_linear_weights(attention.k_proj))
                values = apply_linear(past[index].values, get_linear_weights(attention.v_proj))
                projected[index] = KeyValues(keys, values)
        return projected

    def get_expert_norms(self, time_embeddings: Tensor) -> list[Norm]:
        return self.expert_tower.compute_plain_norms()


def _disable_vlm_download(config: Any) -> Any:
    """Return a copy of `config` without `load_vlm_weights`, since a checkpoint holds the VLM's weights too."""
    config = copy(config)
    config.load_vlm_weights = False
    return config
