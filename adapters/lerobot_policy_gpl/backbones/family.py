"""The class-level half of `LeRobotBackbone`: what GPL must know of a policy type before any weights load."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from lerobot.policies.factory import get_policy_class

from gpl.backbone import BackboneSpec
from gpl.errors import ObservationError
from lerobot_policy_gpl.backbones.lora import WeightGroups
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig
from lerobot_policy_gpl.backbones.protocol import LicenseTerms


class BackboneFamily(ABC):
    """How the checkpoints of one LeRobot policy type are checked, built and fitted.

    Subclass `LeRobotBackbone`, not this class. Only `default_recipe`, `weight_groups` and `build_spec` have no default.

    Attributes:
        default_recipe: A YAML file of fit settings, which the user's config overrides. It may be anywhere. It must set
            `executor.lora_targets`, unless the action expert's layers have the same names as π0's.
        weight_groups: Which weights are the frozen VLM's.
        new_robot_recipe: A YAML file that overrides `default_recipe` if the base was not tuned on the demos' robot.
        required_options: The only supported value of some config fields. A checkpoint with another value is refused.
            An observation is a single frame, so an override keeps `n_obs_steps` unless the policy ignores it.
        preprocessor_steps: The registry names of the preprocessor steps that the class implements, besides those in
            `COMMON_STEPS`. A checkpoint with any other step is refused.
        supports_image_normalization: Whether `normalize_pixels` applies the checkpoint's image statistics.
        requires_all_cameras: Whether every slot of the spec needs an image.
        has_few_step_study: Whether a run may default to few denoising steps. See docs/denoising.md.
        license_terms: What the model card of a pushed run says about the base.
    """

    default_recipe: ClassVar[Path]
    weight_groups: ClassVar[WeightGroups]
    new_robot_recipe: ClassVar[Path | None] = None
    required_options: ClassVar[Mapping[str, Any]] = {"n_obs_steps": 1}
    preprocessor_steps: ClassVar[tuple[str, ...]] = ()
    supports_image_normalization: ClassVar[bool] = True
    requires_all_cameras: ClassVar[bool] = True
    has_few_step_study: ClassVar[bool] = False
    license_terms: ClassVar[LicenseTerms] = LicenseTerms("other", "The terms on the base's own page apply.")

    @classmethod
    @abstractmethod
    def build_spec(cls, config: Any, preprocessor: PreprocessorConfig) -> BackboneSpec:
        """Return `preprocessor.build_spec(...)` with the cameras and sizes in `config`, LeRobot's policy config."""

    @classmethod
    def build_policy(cls, config: Any) -> Any:
        """Return LeRobot's stock policy with random weights. By default, LeRobot finds its class by `config.type`."""
        return get_policy_class(config.type)(config)

    @classmethod
    def build_model(cls, config: Any) -> Any:
        """Return the module that becomes `self.model`, with random weights. By default it is the stock policy.

        It must have `config` as an attribute. It is built on the meta device, so it should download no weights.
        """
        return cls.build_policy(config)

    @classmethod
    def check_config_fields(cls, fields: Mapping[str, Any], base_name: str) -> None:
        """Raise `CheckpointError` if the unparsed `fields` of config.json are unsupported."""
        return None

    @classmethod
    def prepare_model(cls, model: Any, config: Any, bf16: bool) -> None:
        """Remove unused modules and set dtypes, before the weights load. With `bf16`, `config.dtype` is bfloat16."""
        return None

    @classmethod
    def prepare_for_cuda(cls, model: Any) -> None:
        """Change the result of `prepare_model` further, if its weights will be loaded to a CUDA GPU."""
        return None

    @classmethod
    def map_weight_names(cls, stored_names: Collection[str]) -> dict[str, str]:
        """Return {name in the model: name in the file}. The tensors that it omits are not loaded."""
        return {name: name for name in stored_names}

    @classmethod
    def get_max_frame_size(cls, spec: BackboneSpec) -> int:
        """Return the length that a video frame's longer side may be reduced to before `resize`. By default, none is."""
        return sys.maxsize

    @classmethod
    def check_cameras(cls, spec: BackboneSpec, slots: Collection[str]) -> None:
        """Raise `ObservationError` if the model cannot run with images for `slots` alone."""
        missing_slots = [slot for slot in spec.slots if slot not in slots]
        if cls.requires_all_cameras and missing_slots:
            raise ObservationError(
                f"This base reads all of its cameras, and no image is mapped to {', '.join(missing_slots)}. "
                "Map a camera to each with --rename, or use a base with fewer cameras."
            )
