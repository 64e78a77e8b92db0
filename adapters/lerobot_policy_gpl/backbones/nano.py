"""The configs of the nano bases: LeRobot's π0 and π0.5 classes at about a million parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from lerobot.configs import PreTrainedConfig
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi05.configuration_pi05 import PI05Config

from gpl.utils.sources import BUNDLED_BASES

BUNDLED_BASE_PATHS = {name: Path(__file__).with_name("checkpoints") / name for name in BUNDLED_BASES}
QUERY_HEAD_COUNT = 8  # LeRobot's joint attention requires this number.
KEY_HEAD_COUNT = 1
VISION_HEAD_COUNT = 4


@dataclass
class NanoModelConfig:
    """The sizes that LeRobot's configs do not record. Its joint attention requires one depth for both towers.

    Attributes:
        width: The hidden size of the VLM, its vision encoder and the action expert.
        depth: The number of layers of the VLM and of the action expert.
        mlp: The hidden size of each MLP.
        head: The size of an attention head.
        vision_depth: The number of layers of the vision encoder.
        patch: The side of an image patch, in pixels.
        vocabulary: The number of token embeddings.
    """

    width: int = 96
    depth: int = 3
    mlp: int = 256
    head: int = 24
    vision_depth: int = 2
    patch: int = 16
    vocabulary: int = 352


@PreTrainedConfig.register_subclass("pi0_nano")
@dataclass
class PI0NanoConfig(PI0Config):
    """The config of a π0 with reduced sizes."""

    sizes: NanoModelConfig = field(default_factory=NanoModelConfig)


@PreTrainedConfig.register_subclass("pi05_nano")
@dataclass
class PI05NanoConfig(PI05Config):
    """The config of a π0.5 with reduced sizes."""

    sizes: NanoModelConfig = field(default_factory=NanoModelConfig)


@contextmanager
def patch_model_sizes(modeling: ModuleType, sizes: NanoModelConfig) -> Iterator[None]:
    """Make a LeRobot modeling module build its models at reduced sizes, until the context exits.

    Args:
        modeling: `modeling_pi0` or `modeling_pi05`.
        sizes: The sizes.
    """
    vlm_class = modeling.PaliGemmaForConditionalGenerationWithPiGemma
    expert_class = modeling.PiGemmaForCausalLM

    def get_gemma_config(_variant: str) -> Any:
        return modeling.GemmaConfig(sizes.width, sizes.depth, sizes.mlp, QUERY_HEAD_COUNT, KEY_HEAD_COUNT, sizes.head)

    def build_vlm(config: Any) -> Any:
        config.text_config.vocab_size = sizes.vocabulary
        vision_config = config.vision_config
        vision_config.hidden_size = sizes.width
        vision_config.projection_dim = sizes.width
        vision_config.intermediate_size = sizes.mlp
        vision_config.num_attention_heads = VISION_HEAD_COUNT
        vision_config.num_hidden_layers = sizes.vision_depth
        vision_config.patch_size = sizes.patch
        return vlm_class(config=config)

    def build_expert(config: Any) -> Any:
        config.vocab_size = sizes.vocabulary
        return expert_class(config=config)

    with patch.multiple(
        modeling,
        get_gemma_config=get_gemma_config,
        PaliGemmaForConditionalGenerationWithPiGemma=build_vlm,
        PiGemmaForCausalLM=build_expert,
    ):
        yield
