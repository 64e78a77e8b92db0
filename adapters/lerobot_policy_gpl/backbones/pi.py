"""The π0 and π0.5 backbones, on the weights of LeRobot's own modules."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from lerobot.policies.common.vla_utils import pad_vector, resize_with_pad_torch
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.processor_pi0 import Pi0NewLineProcessor
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from torch import Tensor, nn
from torch.nn.functional import silu

from gpl.backbone import BackboneSpec, Prefix
from gpl.errors import CheckpointError
from gpl.nn.flow import Velocity
from lerobot_policy_gpl.backbones.decoder import DecoderTower, stack_cache, unstack_cache
from lerobot_policy_gpl.backbones.decoder_layer import Norm, Tokens
from lerobot_policy_gpl.backbones.expert import ExpertContext, ExpertVelocity
from lerobot_policy_gpl.backbones.joint_attention import NEWLINE_STEPS, JointAttentionBackbone
from lerobot_policy_gpl.backbones.linear import LinearGroup, apply_linear_group, build_linear_group
from lerobot_policy_gpl.backbones.nano import patch_model_sizes
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig
from lerobot_policy_gpl.backbones.protocol import LicenseTerms
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe
from lerobot_policy_gpl.backbones.token_block import TokenBlock
from lerobot_policy_gpl.backbones.vision import VisionTower

VLM_HEAD_WEIGHT = "paligemma_with_expert.paligemma.lm_head.weight"
EMBEDDING_WEIGHT = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


class PiBackbone(JointAttentionBackbone):
    """What π0 and π0.5 share. They differ in where the state and the flow time enter.

    Attributes:
        modeling_module: LeRobot's module that defines `model_class` and `policy_class`.
        model_class: LeRobot's model.
        policy_class: LeRobot's policy, which wraps the model.
    """

    modeling_module: ClassVar[ModuleType]
    model_class: ClassVar[Any]
    policy_class: ClassVar[Any]
    license_terms = LicenseTerms(
        "gemma",
        "The base is built on PaliGemma, so the [Gemma Terms of Use](https://ai.google.dev/gemma/terms) apply to it "
        "and to this run, as well as any terms on the base's own page.",
    )
    has_causal_actions = False

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self.paligemma = model.paligemma_with_expert.paligemma.model
        self.vlm = self.paligemma.language_model
        self.expert = model.paligemma_with_expert.gemma_expert.model
        self.context_width = self.vlm.config.head_dim
        patch_size = self.paligemma.config.vision_config.patch_size
        self.patches = (self.spec.image_size // patch_size) ** 2

    @classmethod
    def check_config_fields(cls, fields: Mapping[str, Any], base_name: str) -> None:
        if "proj_width" in fields:
            raise CheckpointError(
                f"The base {base_name} is in LeRobot's 2025 π0 format, whose model LeRobot has since replaced and "
                "cannot read. Convert it by exporting the openpi original again, or start from lerobot/pi0_base."
            )

    @classmethod
    def build_spec(cls, config: Any, preprocessor: PreprocessorConfig) -> BackboneSpec:
        return preprocessor.build_spec(
            slots=cls.list_camera_slots(config),
            image_size=config.image_resolution[0],
            max_state=config.max_state_dim,
            max_action=config.max_action_dim,
            chunk=config.chunk_size,
            execute=config.n_action_steps,
            denoising_steps=config.num_inference_steps,
        )

    @classmethod
    def build_policy(cls, config: Any) -> Any:
        return cls.policy_class(config)

    @classmethod
    def build_model(cls, config: Any) -> Any:
        return cls.model_class(config)

    @classmethod
    def prepare_for_cuda(cls, model: Any) -> None:
        """On a GPU, the stock vision tower in bf16 casts its float32 matrices at every pass. This casts them once."""
        towers = model.paligemma_with_expert
        if towers.precision != torch.bfloat16:
            return
        paligemma = towers.paligemma.model
        for layer in (*paligemma.vision_tower.modules(), *paligemma.multi_modal_projector.modules()):
            if isinstance(layer, nn.Linear):
                layer.bfloat16()

    @classmethod
    def map_weight_names(cls, stored_names: Collection[str]) -> dict[str, str]:
        weight_names = {}
        for name, stored_name in super().map_weight_names(stored_names).items():
            weight_names[name.replace("vision_tower.vision_model.", "vision_tower.")] = stored_name
        for stored_name in stored_names:
            if stored_name.removeprefix("model.") == VLM_HEAD_WEIGHT:
                # The two weights are tied, and some files hold only the head.
                weight_names.setdefault(EMBEDDING_WEIGHT, stored_name)
        return weight_names

    @cached_property
    def vision_tower(self) -> VisionTower:
        return VisionTower(self.paligemma.vision_tower, pack=not self.runner.is_eager)

    @cached_property
    def vlm_tower(self) -> DecoderTower:
        return self._build_gemma_tower(self.vlm)

    @cached_property
    def expert_tower(self) -> DecoderTower:
        return self._build_gemma_tower(self.expert)

    def _build_gemma_tower(self, model: Any) -> DecoderTower:
        # In a bfloat16 model LeRobot rounds the frequencies too, so they are read and not recomputed.
        return DecoderTower(model, model.rotary_emb.inv_freq, gain_offset=1, pack=not self.runner.is_eager)

    def embed_images(self, pixels: Tensor) -> Float[Tensor, "batch camera patch width"]:
        position_embeddings = self.paligemma.vision_tower.embeddings.position_embedding.weight
        features = self.vision_tower.compute_features(pixels.flatten(0, 1), position_embeddings)
        tokens = self.paligemma.multi_modal_projector(features)
        return tokens.to(self.vlm_tower.dtype).unflatten(0, pixels.shape[:2])

    def prefix_cache(
        self, images: Tensor, token_ids: Int[Tensor, "batch prompt"], mask: Bool[Tensor, "batch token"]
    ) -> Tensor:
        tower = self.vlm_tower
        tokens = torch.cat([images.flatten(1, 2), self.vlm.embed_tokens(token_ids)], 1)
        block_inputs = tower.prepare_block(TokenBlock.from_mask(mask, mask.shape[1]))
        key_values = tower.compute_key_values(tokens, tower.compute_plain_norms(), block_inputs)
        return stack_cache(key_values)

    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        size = self.spec.image_size
        if images.shape[2:] == (size, size):
            return images
        return resize_with_pad_torch(images, size, size)

    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        state_tokens = self.embed_state(state.to(self.device))
        context = ExpertContext(unstack_cache(prefix.cache), prefix.context.mask, state_tokens, plan, sees_plan)
        return ExpertVelocity(self, context, step_count)

    @abstractmethod
    def embed_state(self, state: Tensor) -> Tokens | None:
        """Return the expert's tokens for the state, if it has any."""

    @abstractmethod
    def get_expert_norms(self, time_embeddings: Tensor) -> list[Norm]:
        """Return the expert's norms in order, for the result of `embed_times`."""


class Pi0(PiBackbone):
    """π0, in which the state is a token of the expert."""

    modeling_module = modeling_pi0
    model_class = modeling_pi0.PI0Pytorch
    policy_class = modeling_pi0.PI0Policy
    default_recipe = get_bundled_recipe("pi0")
    preprocessor_steps = NEWLINE_STEPS
    prompt_step = Pi0NewLineProcessor()

    def embed_state(self, state: Tensor) -> Tokens:
        padded_state = pad_vector(state, self.spec.max_state)
        return self.model.state_proj(padded_state)[:, None]

    def get_expert_norms(self, time_embeddings: Tensor) -> list[Norm]:
        return self.expert_tower.compute_plain_norms()


class Pi05(PiBackbone):
    """π0.5, in which the state is written into the prompt, and the flow time sets the expert's adaptive norms."""

    modeling_module = modeling_pi05
    model_class = modeling_pi05.PI05Pytorch
    policy_class = modeling_pi05.PI05Policy
    default_recipe = get_bundled_recipe("pi05")
    required_options: ClassVar[Mapping[str, Any]] = {"use_visual_memory": False, "use_proprioceptive_memory": False}
    preprocessor_steps = ("pi05_prepare_state_tokenizer_processor_step",)
    prompt_step = Pi05PrepareStateTokenizerProcessorStep()

    def embed_state(self, state: Tensor) -> None:
        return None

    def embed_actions(self, actions: Tensor, time_embeddings: Tensor) -> Tensor:
        return self.model.action_in_proj(actions)

    @cached_property
    def _modulation_layers(self) -> LinearGroup:
        layers = [norm.dense for norm in self.expert_tower.norm_modules]
        return build_linear_group(layers, pack=not self.runner.is_eager)

    def compute_time_embeddings(self, times: Tensor) -> Float[Tensor, "batch group norm 3 width"]:
        """Return the gain, shift and gate of each adaptive norm."""
        sinusoids = super().compute_time_embeddings(times)
        hidden = silu(self.model.time_mlp_in(sinusoids))
        condition = silu(self.model.time_mlp_out(hidden))
        modulations = torch.stack(list(apply_linear_group(condition, self._modulation_layers)), 2)
        scale, shift, gate = modulations.float().chunk(3, -1)
        return torch.stack([1 + scale, shift, gate], 3)

    def get_expert_norms(self, time_embeddings: Tensor) -> list[Norm]:
        return [Norm(*norm.unbind(2)) for norm in time_embeddings.unbind(2)]


class NanoBackbone(PiBackbone):
    """A mixin that builds π0 or π0.5 at the sizes in `config.sizes`."""

    default_recipe = get_bundled_recipe("nano")
    new_robot_recipe = get_bundled_recipe("nano-new-robot")
    license_terms = LicenseTerms("apache-2.0", "The base ships with GPL, under Apache-2.0.")

    @classmethod
    def build_policy(cls, config: Any) -> Any:
        with patch_model_sizes(cls.modeling_module, config.sizes):
            return super().build_policy(config)

    @classmethod
    def build_model(cls, config: Any) -> Any:
        with patch_model_sizes(cls.modeling_module, config.sizes):
            return super().build_model(config)


class Pi0Nano(NanoBackbone, Pi0):
    """The family of `pi0-nano`."""

    has_few_step_study = True


class Pi05Nano(NanoBackbone, Pi05):
    """The family of `pi05-nano`."""
