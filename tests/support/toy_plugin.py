"""A LeRobot policy type that GPL does not bundle, with a backbone that defines only the required members."""

from dataclasses import dataclass
from pathlib import Path

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.act.configuration_act import ACTConfig
from torch import nn
from torch.nn.functional import interpolate

from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.lora import WeightGroups

WIDTH = 16
IMAGE_SIZE = 32
PATCH_SIZE = 8
ROBOT_SIZE = 5  # of the state and of the action


@PreTrainedConfig.register_subclass("toy")
@dataclass
class ToyConfig(ACTConfig):
    """It inherits from a concrete config only to implement LeRobot's abstract methods."""


class ToyModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.vlm_patches = nn.Conv2d(3, WIDTH, PATCH_SIZE, stride=PATCH_SIZE)
        self.vlm_tokens = nn.Embedding(400, WIDTH)
        self.state_projection = nn.Linear(ROBOT_SIZE, WIDTH)
        self.action_projection = nn.Linear(ROBOT_SIZE, WIDTH)
        self.expert = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, ROBOT_SIZE))


class ToyBackbone(LeRobotBackbone):
    default_recipe = Path(__file__).with_name("toy_recipe.yaml")
    weight_groups = WeightGroups(vlm=("vlm_",))
    patches = (IMAGE_SIZE // PATCH_SIZE) ** 2
    context_width = WIDTH
    token_width = WIDTH

    @classmethod
    def build_model(cls, config):
        """A policy that LeRobot can find by its type needs no such method."""
        return ToyModel(config)

    @classmethod
    def build_spec(cls, config, preprocessor):
        return preprocessor.build_spec(
            slots=list(config.image_features),
            image_size=IMAGE_SIZE,
            max_state=ROBOT_SIZE,
            max_action=ROBOT_SIZE,
            chunk=config.chunk_size,
            execute=config.n_action_steps,
            denoising_steps=2,
        )

    def resize(self, images):
        return interpolate(images, IMAGE_SIZE, mode="bilinear")

    def prefix_cache(self, images, token_ids, mask):
        patch_tokens = [self.model.vlm_patches(pixels).flatten(2).mT for pixels in images.unbind(1)]
        return torch.cat([*patch_tokens, self.model.vlm_tokens(token_ids)], dim=1)

    def denoiser(self, prefix, state, plan=None, sees_plan=None, step_count=None):
        mask = prefix.context.mask[:, :, None]
        mean_token = (prefix.cache * mask).sum(dim=1) / mask.sum(dim=1)
        condition = (mean_token + self.model.state_projection(state.to(self.device)))[:, None]
        if plan is not None:
            plan_weight = 1 if sees_plan is None else sees_plan[:, :, None]
            condition = condition + plan_weight * plan.mean(dim=1, keepdim=True)

        def compute_velocity(actions, time):
            hidden = self.model.action_projection(actions) + condition[:, :, None] + time[:, :, None, None]
            return self.model.expert(hidden)

        return compute_velocity
