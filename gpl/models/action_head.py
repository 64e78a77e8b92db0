"""A flow action head that is trained from scratch, for a base that has no action expert.

It reads the plan's soft tokens, the state and a pooled context, and predicts the clean chunk â. The velocity is then
v = (a_t - â) / t. It is a residual MLP over the whole chunk, since that trains in minutes on a CPU.
"""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from gpl.backbone import BackboneSpec, Context
from gpl.config import EncoderConfig
from gpl.models.keypoints import make_grid
from gpl.nn.flow import Velocity

QUERY_COUNT = 8  # attention maps for each camera
VALUE_WIDTH = 8  # channels that each map pools
PROMPT_WIDTH = 16
TIME_FEATURE_COUNT = 16
POSITION_SIZE = 2
MIN_TIME = 0.1  # The velocity's divisor is clamped to this, which bounds the loss weight of the lowest noise levels.


class ContextPooling(nn.Module):
    """Summarizes each camera by attention maps: each map's mean position and pooled features.

    Args:
        context_width: The width of a token.
        patch_count: The number of tokens of one camera, on a square grid.
        camera_count: The number of cameras.
    """

    def __init__(self, context_width: int, patch_count: int, camera_count: int) -> None:
        super().__init__()
        self.patch_count = patch_count
        self.cameras = nn.ModuleList(nn.Linear(context_width, QUERY_COUNT + VALUE_WIDTH) for _ in range(camera_count))
        self.prompt = nn.Linear(context_width, PROMPT_WIDTH)
        camera_output_size = QUERY_COUNT * (POSITION_SIZE + VALUE_WIDTH)
        self.output_size = camera_count * camera_output_size + PROMPT_WIDTH

    def forward(self, context: Context) -> Float[Tensor, "batch feature"]:
        """Return the prompt's features and then each camera's, or zeros for a row whose image tokens are masked."""
        tokens = context.tokens.float()
        image_token_count = self.patch_count * len(self.cameras)
        if tokens.shape[1] < image_token_count:
            return tokens.new_zeros(len(tokens), self.output_size)
        grid_size = math.isqrt(self.patch_count)
        positions = make_grid(grid_size, tokens.device).flatten(0, 1)
        mean_prompt_token = tokens[:, image_token_count:].mean(dim=1)
        features = [self.prompt(mean_prompt_token)]
        token_groups = tokens.split(self.patch_count, dim=1)  # The prompt's tokens come last, and are not used here.
        for projection, image_tokens in zip(self.cameras, token_groups, strict=False):
            scores, values = projection(image_tokens).split([QUERY_COUNT, VALUE_WIDTH], dim=-1)
            attention = scores.mT.softmax(dim=-1)
            features.append((attention @ positions).flatten(1))
            features.append((attention @ values).flatten(1))
        has_images = context.mask[:, image_token_count - 1, None]
        return torch.cat(features, dim=1) * has_images


class ActionHead(nn.Module):
    """The trainable part of an encoder base.

    Args:
        spec: The sizes of the state and of a chunk, and the cameras.
        config: The head's width and depth.
        context_width: The width of the encoder's tokens.
        patch_count: The number of tokens of one camera.
        plan_size: The number of values in all of the plan's soft tokens.
    """

    def __init__(
        self,
        spec: BackboneSpec,
        config: EncoderConfig,
        context_width: int,
        patch_count: int,
        plan_size: int,
    ) -> None:
        super().__init__()
        width = config.width
        chunk_size = spec.chunk * spec.max_action
        self.pooling = ContextPooling(context_width, patch_count, len(spec.slots))
        self.observation_in = nn.Linear(spec.max_state + self.pooling.output_size, width)
        self.plan_in = nn.Linear(plan_size, width, bias=False)
        self.actions_in = nn.Linear(chunk_size + TIME_FEATURE_COUNT, width)
        self.blocks = nn.ModuleList(_build_block(width) for _ in range(config.depth))
        self.actions_out = nn.Linear(width, chunk_size)

    def make_velocity(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None,
        sees_plan: Bool[Tensor, "batch #sample"] | None,
    ) -> Velocity:
        """Return the velocity for chunks [batch, sample, chunk, action], for arguments as in `Backbone.denoiser`."""
        observation_features = torch.cat([state, self.pooling(context)], dim=1)
        condition = self.observation_in(observation_features)[:, None]
        if plan is not None:
            plan_condition = self.plan_in(plan.flatten(1))[:, None]
            if sees_plan is not None:
                plan_condition = plan_condition * sees_plan[..., None]
            condition = condition + plan_condition

        def compute_velocity(actions: Tensor, time: Float[Tensor, "batch #sample"]) -> Tensor:
            action_features = torch.cat([actions.flatten(2), _embed_time(time)], dim=-1)
            hidden = condition + self.actions_in(action_features)
            for block in self.blocks:
                hidden = hidden + block(hidden)
            clean_actions = self.actions_out(hidden).unflatten(-1, actions.shape[2:])
            return (actions - clean_actions) / time.clamp(min=MIN_TIME)[..., None, None]

        return compute_velocity


def normalize_tokens(tokens: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
    """Give each token zero mean and unit variance, so that one learning rate suits every encoder."""
    return layer_norm(tokens.float(), tokens.shape[-1:])


def _build_block(width: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))


def _embed_time(time: Float[Tensor, "batch sample"]) -> Float[Tensor, "batch sample feature"]:
    harmonics = torch.arange(1, TIME_FEATURE_COUNT + 1, device=time.device)
    frequencies = torch.pi / 2 * harmonics
    return (time[..., None] * frequencies).cos()
