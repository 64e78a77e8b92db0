"""The selection of a policy's convention for a task, from the policy's metadata."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym

from gpl.backbone import BackboneSpec
from gpl.data.robot import RobotInterface
from gpl.errors import ConfigError
from gpl.inference.agent import Agent
from gpl.nn.normalization import Normalizer
from gpl.settings import Settings
from gpl.task import EnvFactory, get_camera_keys
from gpl.utils.validation import match_choice
from lerobot_policy_gpl.conventions import CONVENTIONS, Convention, ImageShape

logger = logging.getLogger(__name__)

AUTO = "auto"
NO_CONVENTION = "none"


@dataclass(frozen=True)
class PolicyMetadata:
    """What a stock checkpoint or a run records about its training data. It needs no weights.

    Attributes:
        state_statistics: The statistics of the states. Those of a run are its demos', whatever its base's are.
        base_state_statistics: The statistics of the base's states, or None if it is tuned to no robot.
        action_size: The number of action dimensions.
        camera_keys: The camera keys that the policy accepts.
        image_shape: The shape of the first camera in a stock checkpoint's config. It is None for a run.
        default_execute: The number of actions between backbone passes, or None if the caller has set that.
        camera_renames: The checkpoint's own rename map, if its loader ignores it. It replaces the convention's.
    """

    state_statistics: Normalizer
    base_state_statistics: Normalizer | None
    action_size: int
    camera_keys: Collection[str]
    image_shape: ImageShape | None
    default_execute: int | None
    camera_renames: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_run(cls, interface: RobotInterface, spec: BackboneSpec, default_execute: int | None) -> Self:
        """Return the metadata of a run with this `interface`, on a base with this `spec`."""
        action_size = len(interface.action)
        return cls(interface.state_range, spec.state_scale, action_size, interface.cameras, None, default_execute)

    @classmethod
    def from_stock(cls, interface: RobotInterface, config: Any, default_execute: int | None) -> Self:
        """Return the metadata of a stock checkpoint. `config` is LeRobot's policy config, or None if it has none."""
        image_features = getattr(config, "image_features", {})
        image_shapes = (feature.shape[-2:] for feature in image_features.values())
        image_shape = next(image_shapes, None)
        action_size = len(interface.action)
        return cls(interface.state, interface.state, action_size, interface.cameras, image_shape, default_execute)

    @classmethod
    def from_agent(cls, agent: Agent) -> Self:
        """Return the metadata of a loaded run or stock checkpoint, under its current settings."""
        spec = agent.backbone.spec
        default_execute = get_default_execute(agent.settings, spec)
        if agent.run is not None:
            return cls.from_run(agent.interface, spec, default_execute)
        return cls.from_stock(agent.interface, getattr(agent.backbone, "config", None), default_execute)

    def has_sizes_of(self, convention: Convention) -> bool:
        """Return whether the state and the action have the sizes of `convention`."""
        signature = convention.signature
        return len(self.state_statistics) == signature.state_size and self.action_size == signature.action_size

    def has_signature_of(self, convention: Convention) -> bool:
        """Return whether every condition of `convention.signature` holds."""
        signature = convention.signature
        has_square_images = self.image_shape is not None and self.image_shape[0] == self.image_shape[1]
        if signature.requires_square_images and not has_square_images:
            return False
        return self.has_sizes_of(convention) and signature.matches_statistics(self.state_statistics)


def get_default_execute(settings: Settings, spec: BackboneSpec) -> int | None:
    """Return the base's number of actions between passes, or None if `execute` or a meta-policy overrides it."""
    is_overridden = settings.execute is not None or settings.meta_file is not None
    return None if is_overridden else spec.execute


def apply_convention_settings(agent: Agent, convention: Convention | None) -> Agent:
    """Return a variant of `agent` with `convention.execute` and the same request, or `agent` if that is not set."""
    if convention is None or convention.execute is None:
        return agent
    variant = agent.variant(execute=convention.execute)
    variant.engine.default_request = agent.request
    return variant


def match_convention_name(name: str) -> str:
    """Return the canonical spelling of a value of `--convention`, or raise `ConfigError` if it is unknown."""
    choices = [AUTO, NO_CONVENTION, *(convention.name for convention in CONVENTIONS)]
    return match_choice(name, choices, "convention")


def select_convention(policy: PolicyMetadata, make_env: EnvFactory, name: str = AUTO) -> Convention | None:
    """Return the convention of a policy in a task, reduced to the differences between the two.

    Args:
        policy: The policy's metadata.
        make_env: Returns a new env of the task.
        name: A convention's name, `NO_CONVENTION`, or `AUTO` to identify it from `policy`.

    Returns:
        The convention, or None if none is selected or identified.

    Raises:
        ConfigError: If `name` does not fit the policy and the task, or the order of the dimensions is ambiguous.
    """
    name = match_convention_name(name)
    candidates = [convention for convention in CONVENTIONS if policy.has_sizes_of(convention)]
    if name == NO_CONVENTION or (name == AUTO and not candidates):
        return None
    with make_env() as env:
        simulator = getattr(env.unwrapped, "simulator", None)
        observation_space = env.observation_space
    candidates = [convention for convention in candidates if convention.simulator == simulator]
    if name == AUTO:
        convention = _identify_convention(policy, candidates)
    else:
        convention = _get_named_convention(name, policy, candidates)
    if convention is None:
        return None
    is_base_convention = name != AUTO or convention.signature.matches_statistics(policy.base_state_statistics)
    return _reduce_convention(convention, policy, observation_space, is_base_convention)


def log_convention(convention: Convention | None, name: str, policy_label: str) -> None:
    """Log the effects of a result of `select_convention`, if it has any, and the reason for its selection.

    Args:
        convention: The result.
        name: The `name` that it was selected with.
        policy_label: A noun phrase for the policy.
    """
    if convention is None or not convention.list_effects():
        return
    is_identified = match_convention_name(name) == AUTO
    reason = f"because {convention.signature.description}" if is_identified else "as requested"
    heading = f"Convention of {policy_label}: {convention.name}, {reason}"
    logger.info("\n  ".join([heading, *convention.list_effects()]))


def _get_named_convention(name: str, policy: PolicyMetadata, candidates: list[Convention]) -> Convention:
    (convention,) = (convention for convention in CONVENTIONS if convention.name == name)
    if convention not in candidates:
        signature = convention.signature
        raise ConfigError(
            f"The convention {name} needs a {convention.simulator} task, and a policy with {signature.state_size} "
            f"state and {signature.action_size} action dimensions. This one has {len(policy.state_statistics)} and "
            f"{policy.action_size}."
        )
    return convention


def _identify_convention(policy: PolicyMetadata, candidates: list[Convention]) -> Convention | None:
    """`candidates` are the conventions of the task's simulator that have the policy's sizes."""
    matches = [convention for convention in candidates if policy.has_signature_of(convention)]
    if len(matches) == 1:
        return matches[0]
    if any(convention.state_names or convention.action_names for convention in candidates):
        names = " or ".join(convention.name for convention in candidates)
        raise ConfigError(
            "The policy's state statistics do not identify the order of its state and action dimensions.\n"
            f"Set --convention (--env.convention in lerobot-eval) to {names}."
        )
    return None


def _reduce_convention(
    convention: Convention, policy: PolicyMetadata, observation_space: gym.Space, is_base_convention: bool
) -> Convention:
    """Remove the parts of `convention` that the policy does not need in the task, or that the caller has set."""
    spaces = dict(observation_space)  # type: ignore[call-overload]
    task_keys = get_camera_keys(spaces)
    unread_keys = set(task_keys).difference(policy.camera_keys)
    missing_keys = set(policy.camera_keys).difference(task_keys)
    camera_renames = {
        task_key: policy_key
        for task_key, policy_key in (policy.camera_renames or convention.camera_renames).items()
        if task_key in unread_keys and policy_key in missing_keys
    }

    image_shape = None
    if convention.image_shape is not None:
        height, width = policy.image_shape or convention.image_shape
        task_height, task_width, _ = spaces[task_keys[0]].shape
        if height * task_width != width * task_height:  # The backbone's own resize preserves the aspect ratio.
            image_shape = (height, width)

    # The horizon belongs to the base, so a run inherits it only from a base that has this convention.
    execute = None
    if is_base_convention and convention.execute and policy.default_execute:
        execute = convention.execute if convention.execute < policy.default_execute else None

    reduced_fields = {
        "camera_renames": camera_renames,
        "blank_cameras": tuple(key for key in convention.blank_cameras if key in missing_keys),
        "image_shape": image_shape,
        "execute": execute,
    }
    return convention.model_copy(update=reduced_fields)
