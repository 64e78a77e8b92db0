"""What π0, π0.5 and SmolVLA share: an action expert that attends to the VLM's keys and values in every layer."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from lerobot.policies.common.vla_utils import create_sinusoidal_pos_embedding
from torch import Tensor
from torch.nn.functional import silu

from gpl.backbone import BackboneSpec
from lerobot_policy_gpl.backbones.base import LeRobotBackbone, Pixels, compute_beta_quantiles
from lerobot_policy_gpl.backbones.lora import JOINT_ATTENTION_WEIGHTS
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe

NEWLINE_STEPS = ("pi0_new_line_processor", "smolvla_new_line_processor")  # Each appends a newline to the task.


class JointAttentionBackbone(LeRobotBackbone):
    """Its `prefix_cache` returns the VLM's keys and values, of shape [batch, token, layer, 2, width].

    The plan is a block of soft tokens that the action tokens attend to. A subclass adds the other members of
    `ActionExpert`, so that its `denoiser` can return an `ExpertVelocity`.
    """

    weight_groups = JOINT_ATTENTION_WEIGHTS
    new_robot_recipe = get_bundled_recipe("new-robot")
    required_options: ClassVar[Mapping[str, Any]] = {}
    supports_image_normalization = False
    requires_all_cameras = False

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self.token_width = model.action_in_proj.out_features

    @classmethod
    def list_camera_slots(cls, config: Any) -> list[str]:
        """Return the config's camera keys, without the placeholders that LeRobot adds for `empty_cameras`."""
        return [key for key in config.image_features if ".empty_camera" not in key]

    @classmethod
    def prepare_model(cls, model: Any, config: Any, bf16: bool) -> None:
        """Remove the language heads, which nothing reads."""
        for module in list(model.modules()):
            if hasattr(module, "lm_head"):
                module.lm_head = None

    @classmethod
    def map_weight_names(cls, stored_names: Collection[str]) -> dict[str, str]:
        used_names = [name for name in stored_names if not name.endswith("lm_head.weight")]
        return {name.removeprefix("model."): name for name in used_names}

    @classmethod
    def get_max_frame_size(cls, spec: BackboneSpec) -> int:
        return spec.image_size

    def normalize_pixels(self, pixels: Pixels, slots: tuple[str, ...]) -> Pixels:
        """Map [0, 1] to [-1, 1], as SigLIP requires."""
        return pixels * 2 - 1

    def get_context_tokens(self, cache: Float[Tensor, "batch token layer 2 width"]) -> Tensor:
        """Return the last layer's values."""
        return cache[:, :, -1, 1]

    def training_times(self, uniform: Tensor) -> Tensor:
        # SmolVLA has π0's default values in its code, and no fields for them in its config.
        alpha = getattr(self.config, "time_sampling_beta_alpha", 1.5)
        beta = getattr(self.config, "time_sampling_beta_beta", 1.0)
        scale = getattr(self.config, "time_sampling_scale", 0.999)
        offset = getattr(self.config, "time_sampling_offset", 0.001)
        return compute_beta_quantiles(uniform, alpha, beta) * scale + offset

    def embed_times(self, times: Float[Tensor, "batch group"], step_count: int | None) -> Tensor:
        """Return `compute_time_embeddings(times)`. With `step_count`, each time is a multiple of 1 / step_count."""
        if step_count is None or not self._is_time_embedding_frozen:
            return self.compute_time_embeddings(times)
        if step_count not in self._time_tables:
            schedule = torch.arange(step_count + 1, device=self.device) / step_count
            self._time_tables[step_count] = self.compute_time_embeddings(schedule[None])[0]
        step_indices = (times * step_count).round().long()
        return self._time_tables[step_count][step_indices]

    @cached_property
    def _time_tables(self) -> dict[int, Tensor]:
        return {}

    @cached_property
    def _is_time_embedding_frozen(self) -> bool:
        with torch.enable_grad():
            embeddings = self.compute_time_embeddings(torch.zeros(1, 1, device=self.device))
        return not embeddings.requires_grad

    def compute_time_embeddings(self, times: Float[Tensor, "batch group"]) -> Float[Tensor, "batch group ..."]:
        """Return every tensor of the expert that depends only on the flow time."""
        embeddings = create_sinusoidal_pos_embedding(
            times, self.token_width, self.config.min_period, self.config.max_period, device=times.device
        )
        return embeddings.float()

    def embed_actions(self, actions: Tensor, time_embeddings: Tensor) -> Float[Tensor, "batch sample chunk width"]:
        """Return a token for each action, from an MLP of the action and its sample's time embedding."""
        action_tokens = self.model.action_in_proj(actions)
        time_tokens = time_embeddings[:, :, None].expand_as(action_tokens)
        hidden = self.model.action_time_mlp_in(torch.cat([action_tokens, time_tokens], -1))
        return self.model.action_time_mlp_out(silu(hidden))

    def project_actions(self, features: Tensor) -> Tensor:
        """Return the velocity of each action, from the expert's last features."""
        return self.model.action_out_proj(features.float())
