"""`--policy.type=gpl` in LeRobot's commands. LeRobot finds the policy and its processors by this file's name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig

from gpl.settings import Settings
from gpl.task import ACTION, STATE

if TYPE_CHECKING:
    from gpl.backbone import BackboneSpec
    from gpl.runs.manifest import Manifest

MAX_GRADIENT_NORM = 1.0
WARMUP_STEPS = 50


@PreTrainedConfig.register_subclass("gpl")
@dataclass
class GPLConfig(PreTrainedConfig):
    """The `--policy.*` options. docs/lerobot.md describes each."""

    # As in `gpl fit`.
    base: str | None = None  # With a saved run, the new location of its base.
    recipe_file: str | None = None
    plan: str | None = None
    labels: str | None = None

    # As in `gpl eval`.
    steer: str | None = None
    replan: str = Settings.replan
    draws: int = Settings.draws
    steering: float = Settings.steering
    guidance: float = Settings.guidance
    max_offset: float = Settings.max_offset
    n_action_steps: int | None = None
    denoising_steps: int | None = None
    compile_model: bool = False  # Compile on a CPU too. `lerobot-rollout` overwrites this, so False means the default.
    eager: bool = False  # Do not compile or capture, even on a GPU.
    seed: int | None = None  # of the first episode
    rtc_config = None  # LeRobot sets this for real-time chunking. It is not a field: its type is slow to import.

    # Derived from the base and its recipe.
    chunk_size: int = 50
    optimizer_lr: float | None = None
    action_feature_names: list[str] | None = None  # LeRobot orders a robot's joints by these names.

    push_to_hub: bool = False
    normalization_mapping: dict[str, str] = field(default_factory=dict)  # The agent does the normalization.

    @classmethod
    def from_manifest(cls, manifest: "Manifest", spec: "BackboneSpec", features: Mapping[str, Any]) -> Self:
        """Return the config to save with a run. It names no device. See `set_features` for the arguments."""
        config = cls(device="cpu")
        config.set_features(manifest, spec, features)
        config.device = None
        return config

    def set_features(self, manifest: "Manifest", spec: "BackboneSpec", features: Mapping[str, Any]) -> None:
        """Set the fields that a run determines. Its inputs are its cameras and the state, and no other observation.

        Args:
            manifest: The run's manifest.
            spec: The spec of its base.
            features: The `features` of its LeRobot dataset.
        """
        interface = manifest.interface
        action_size = len(interface.action)
        input_features = {key: _make_image_feature(features[key]["shape"]) for key in interface.used_cameras}
        input_features[STATE] = PolicyFeature(FeatureType.STATE, (len(interface.state),))
        self.input_features = input_features
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (action_size,))}

        action_names = features[ACTION].get("names")
        has_action_names = isinstance(action_names, list) and len(action_names) == action_size
        self.action_feature_names = list(action_names) if has_action_names else None
        self.chunk_size = spec.chunk
        self.n_action_steps = self.n_action_steps or spec.execute
        self.optimizer_lr = self.optimizer_lr or manifest.config.executor.learning_rate

    @property
    def compile(self) -> bool | None:
        """The `compile` argument of `load` and `fit`."""
        if self.eager:
            return False
        return True if self.compile_model else None

    @property
    def settings(self) -> Settings:
        """The agent's settings. A saved config always has `n_action_steps`, so a meta-policy overrides it."""
        has_meta_policy = Settings(replan=self.replan).meta_file is not None
        return Settings(
            replan=self.replan,
            execute=None if has_meta_policy else self.n_action_steps,
            draws=self.draws,
            steering=self.steering,
            guidance=self.guidance,
            max_offset=self.max_offset,
            denoising_steps=self.denoising_steps,
        )

    def validate_features(self) -> None:
        """Do nothing, since the agent validates every observation."""

    def get_optimizer_preset(self) -> Any:
        from lerobot.optim import AdamWConfig

        # `GPLPolicy.get_optim_params` sets the learning rate.
        return AdamWConfig(weight_decay=0.0, grad_clip_norm=MAX_GRADIENT_NORM)

    def get_scheduler_preset(self) -> Any:
        from lerobot.optim.schedulers import CosineAnnealingWithWarmupSchedulerConfig

        return CosineAnnealingWithWarmupSchedulerConfig(num_warmup_steps=WARMUP_STEPS)

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        """None: a batch needs only its frame indices, since the chunks come from the same table as the plans."""
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None


def _make_image_feature(shape: Sequence[int]) -> PolicyFeature:
    """Return a channels-first feature, for a `shape` with its three channels first or last."""
    if shape[0] == 3:
        return PolicyFeature(FeatureType.VISUAL, tuple(shape))
    height, width, channel_count = shape
    return PolicyFeature(FeatureType.VISUAL, (channel_count, height, width))
