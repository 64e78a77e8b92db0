"""A `Backbone` made of a frozen Transformers encoder and an action head that is trained from scratch."""

from collections.abc import Sequence
from functools import lru_cache
from zlib import crc32

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import interpolate

from gpl.backbone import BackboneSpec, CheckpointId, Context, ObservationBatch, Prefix, make_thumbnails
from gpl.config import FitConfig, Scope
from gpl.models.action_head import ActionHead, normalize_tokens
from gpl.nn.compilation import ExecutionPath
from gpl.nn.flow import Velocity
from gpl.nn.rng import make_generator
from gpl.nn.runner import PassRunner
from lerobot_policy_gpl.backbones.encoder_towers import ImageTower, TextTower

MIN_TOKEN_WIDTH = 32
MAX_CACHED_INSTRUCTIONS = 1024
FLOW_TIME_ALPHA = 1.5  # Flow times are distributed as Beta(alpha, 1).


def build_action_head(spec: BackboneSpec, config: FitConfig, context_width: int, patch_count: int) -> ActionHead:
    """Return a freshly initialized head."""
    plan_size = config.executor.plan_tokens * _get_token_width(spec)
    return ActionHead(spec, config.encoder, context_width, patch_count, plan_size)


def _get_token_width(spec: BackboneSpec) -> int:
    """A soft token is primed with one action, so it is at least as wide as that."""
    return max(MIN_TOKEN_WIDTH, spec.max_action)


class EncoderBackbone:
    """A context holds each camera's patch tokens, and then one token for the instruction.

    Args:
        image_tower: The frozen image encoder.
        text_tower: The frozen text encoder. Without one, an instruction's token is seeded by its text, so the head
            distinguishes the demos' instructions and does not generalize to others.
        spec: The robot's cameras and sizes.
        config: The fit's settings.
        identity: The base's source and hash.
        fastest_path: The first execution path that its passes try.
    """

    prompt_lengths: tuple[int, ...] = (1,)

    def __init__(
        self,
        image_tower: ImageTower,
        text_tower: TextTower | None,
        spec: BackboneSpec,
        config: FitConfig,
        identity: CheckpointId,
        fastest_path: ExecutionPath,
    ) -> None:
        self.image_tower = image_tower
        self.text_tower = text_tower
        self.spec = spec
        self.config = config
        self.identity = identity
        self.device = image_tower.device
        self.runner = PassRunner(self.device, fastest_path)
        self.context_width = image_tower.width
        self.patches = image_tower.patch_count
        self.token_width = _get_token_width(spec)
        self.head: ActionHead | None = None
        self._embed_instruction = lru_cache(MAX_CACHED_INSTRUCTIONS)(self._compute_instruction_token)

    @torch.no_grad()
    def encode(self, inputs: ObservationBatch, prompt_length: int | None = None) -> Prefix:
        slots = [slot for slot in self.spec.slots if slot in inputs.images]
        images = [self.resize(inputs.images[slot].to(self.device)) for slot in slots]
        image_tokens, thumbnails = self.runner(self._encode_images, torch.stack(images, dim=1))
        instruction_tokens = torch.stack([self._embed_instruction(task) for task in inputs.tasks])
        tokens = torch.cat([image_tokens, instruction_tokens[:, None]], dim=1)
        mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=self.device)
        return Prefix(tokens[..., :0], Context(tokens, mask, thumbnails))  # The head reads no key-value cache.

    def _encode_images(self, pixels: Float[Tensor, "batch camera 3 size size"]) -> tuple[Tensor, Tensor]:
        tokens = normalize_tokens(self.image_tower.compute_patch_tokens(pixels.flatten(0, 1)))
        return tokens.reshape(len(pixels), -1, self.context_width), make_thumbnails(pixels)

    def _compute_instruction_token(self, task: str) -> Float[Tensor, "width"]:
        if self.text_tower is None:
            generator = make_generator(crc32(task.encode()))
            return torch.randn(self.context_width, generator=generator).to(self.device)
        embedding = self.text_tower.embed_text(task).float()
        resampled_embedding = interpolate(embedding[None, None], self.context_width)[0, 0]
        return normalize_tokens(resampled_embedding)

    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        """Stretch to a square, so that no token covers padding."""
        return interpolate(images, self.spec.image_size, mode="bilinear", antialias=True)

    def get_prompt_lengths(self, inputs: ObservationBatch) -> set[int]:
        return set(self.prompt_lengths)

    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        assert self.head is not None
        return self.head.make_velocity(prefix.context, state.to(self.device), plan, sees_plan)

    def training_times(self, uniform: Tensor) -> Tensor:
        """The density rises with the noise level, as in π0."""
        return uniform ** (1 / FLOW_TIME_ALPHA)

    def trainable(self, scope: Scope, rank: int, targets: Sequence[str]) -> dict[str, nn.Parameter]:
        """Return the weights of a fresh head. It has no LoRA, so the arguments do not apply."""
        self.runner.clear_passes()
        self.head = build_action_head(self.spec, self.config, self.context_width, self.patches).to(self.device)
        return dict(self.head.named_parameters("head"))

    def finish(self) -> None:
        if self.head is not None:
            self.head.requires_grad_(False)
