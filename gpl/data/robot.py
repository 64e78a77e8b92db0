"""The conversion between one robot and a base: from cameras to slots, and from the robot's units to the model's."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from pydantic import BaseModel, Field
from torch import Tensor

from gpl.backbone import BackboneSpec, ObservationBatch
from gpl.data.cameras import UNUSED_SLOT, as_tensor, check_finite, check_slots, map_cameras, read_image, scale_pixels
from gpl.data.image_format import ImageFormat
from gpl.data.observations import find_images, find_state, find_task_text, flatten_observation
from gpl.data.statistics import ActionExtremes, check_state_units, choose_normalizer, compute_range, describe_mismatch
from gpl.data.table import FrameTable
from gpl.errors import CheckpointError, ConfigError, ObservationError
from gpl.nn.normalization import Normalizer
from gpl.task import ACTION, STATE, TASK, Observation

ACTION_RANGE_SCALE = 2  # An action may exceed the demos' range by half of its width.
BASE_STATE_RANGE_SCALE = 3  # Without demos, the expected states are within this many spreads of the base's center.

type ActionChunks = Float[Tensor, "batch step action"]
type States = Float[Tensor, "batch state"]


class RobotInterface(BaseModel, frozen=True):
    """Validates a robot's observations, and converts its observations and actions to and from a base's.

    Attributes:
        cameras: From each camera key to its slot, or to `UNUSED_SLOT`.
        state: The normalizer of the state.
        action: The normalizer of the action, after `relative` is applied.
        state_range: The midpoint and half width of the expected states.
        least_state_norm: The smallest norm of a state in the demos.
        relative: The action dimensions that are offsets from the state dimension of the same index.
        action_range: For a robot that is new to the base, the midpoint and half width of the allowed actions.
        image_formats: The demos' image size, by slot. The aspect ratio of a slot that has none is not checked.
        action_extremes: The extremes of the demos' actions, or None for a stock base or a run that did not store them.
        state_keys: The keys of a live observation that are concatenated as its state. They are not saved.
        constant_actions: The value of each action dimension that was constant in training, by index.
    """

    cameras: dict[str, str]
    state: Normalizer
    action: Normalizer
    state_range: Normalizer
    least_state_norm: float
    relative: tuple[int, ...] = ()
    action_range: Normalizer | None = None
    image_formats: dict[str, ImageFormat] = {}
    action_extremes: ActionExtremes | None = None
    state_keys: tuple[str, ...] = Field(default=(), exclude=True)
    constant_actions: dict[int, float] = {}

    @classmethod
    def from_demos(
        cls,
        spec: BackboneSpec,
        cameras: Sequence[str],
        rename: Mapping[str, str],
        states: np.ndarray,
        actions: np.ndarray,
        relative: tuple[int, ...] = (),
    ) -> Self:
        """Create the interface of the robot that recorded some demos.

        A tuned base keeps its statistics, since its weights depend on them. A generic base takes those of the demos.

        Args:
            spec: The base's specification.
            cameras: The dataset's camera keys.
            rename: From a camera key to a key or slot that the base knows, or to `UNUSED_SLOT`.
            states: Each frame's state.
            actions: The actions, already converted to offsets in the dimensions of `relative`.
            relative: The action dimensions that are offsets from the state.

        Raises:
            Refusal: If the cameras, the state size or the action size do not match the base.
        """
        camera_slots = map_cameras(spec, cameras, rename)
        state_normalizer = choose_normalizer(STATE, states, spec.state_scale, spec.state_method, spec.max_state)
        action_normalizer = choose_normalizer(ACTION, actions, spec.action_scale, spec.action_method, spec.max_action)
        action_range = None
        if spec.action_scale is None:
            action_range = compute_range(actions, ACTION_RANGE_SCALE)
        return cls(
            cameras=camera_slots,
            state=state_normalizer,
            action=action_normalizer,
            state_range=compute_range(states),
            least_state_norm=np.linalg.norm(states, axis=1).min(),
            relative=relative,
            action_range=action_range,
            constant_actions={index: column[0] for index, column in enumerate(actions.T) if np.ptp(column) == 0},
        )

    @classmethod
    def from_base(cls, spec: BackboneSpec) -> Self:
        """Create the interface of the robot that a base was tuned to, or raise `CheckpointError` if there is none."""
        if spec.state_scale is None or spec.action_scale is None:
            raise CheckpointError(
                "This base has no statistics, so it is not tuned to any robot. Run `gpl fit` on your demos first."
            )
        camera_slots = spec.renames or {slot: slot for slot in spec.slots}
        half_widths = tuple(BASE_STATE_RANGE_SCALE * spread for spread in spec.state_scale.spread)
        relative: tuple[int, ...] = ()
        if spec.relative:
            relative = spec.relative.get_relative_dimensions(len(spec.action_scale))
        return cls(
            cameras=camera_slots,
            state=spec.state_scale,
            action=spec.action_scale,
            state_range=Normalizer(center=spec.state_scale.center, spread=half_widths),
            least_state_norm=0,
            constant_actions=spec.constant_actions,
            relative=relative,
        )

    @property
    def used_cameras(self) -> dict[str, str]:
        """The entries of `cameras` that have a slot."""
        return {key: slot for key, slot in self.cameras.items() if slot != UNUSED_SLOT}

    def order_cameras(self, slots: Sequence[str]) -> list[str]:
        """Return the keys of `used_cameras` in the order of a base's `slots`, which is that of their tokens."""
        keys_by_slot = {slot: key for key, slot in self.used_cameras.items()}
        return [keys_by_slot[slot] for slot in slots if slot in keys_by_slot]

    def with_demo_limits(self, table: FrameTable) -> Self:
        """Return a copy with the `image_formats` and `action_extremes` of the demos in `table`."""
        first_images = table.demos.read_images([0], list(self.used_cameras))
        formats = {slot: ImageFormat.from_image(first_images[key][0]) for key, slot in self.used_cameras.items()}
        return self.model_copy(update={"image_formats": formats, "action_extremes": ActionExtremes.from_table(table)})

    def rename_cameras(self, rename: Mapping[str, str]) -> Self:
        """Return a copy that reads its cameras, or its state, from other keys.

        Args:
            rename: From each new key to a key of `cameras`, to `UNUSED_SLOT`, or to `STATE`. The keys that are renamed
                to `STATE` are concatenated in their order.

        Raises:
            ConfigError: If a value of `rename` is unknown, no camera is used, or two cameras share a slot.
        """
        state_keys = tuple(key for key, target in rename.items() if target == STATE)
        rename = {key: target for key, target in rename.items() if target != STATE}
        replaced_keys = rename.values()
        unknown_keys = set(replaced_keys) - {*self.cameras, UNUSED_SLOT}
        if unknown_keys:
            camera_list = ", ".join(self.cameras)
            raise ConfigError(f"Cannot rename a camera to {min(unknown_keys)}. The known cameras are {camera_list}.")
        camera_slots = {key: slot for key, slot in self.cameras.items() if key not in replaced_keys}
        for new_key, old_key in rename.items():
            camera_slots[new_key] = self.cameras.get(old_key, UNUSED_SLOT)
        check_slots(camera_slots)
        return self.model_copy(update={"cameras": camera_slots, "state_keys": state_keys or self.state_keys})

    def adapt_observation(self, observation: Observation) -> dict[str, Any]:
        """Return an observation with only this policy's keys: its used cameras, `STATE` and `TASK`.

        Args:
            observation: A flat or nested mapping. `gpl.data.observations` has the rules that match its keys.

        Returns:
            The images and the state, which are not validated yet, and the task text, which is empty if there is none.

        Raises:
            ObservationError: If a camera or the state is missing, or a key is ambiguous.
        """
        fields = flatten_observation(observation)
        used_cameras = self.used_cameras
        images = find_images(fields, list(used_cameras), self.cameras.keys() - used_cameras.keys())
        return {**images, STATE: find_state(fields, self.state_keys), TASK: find_task_text(fields)}

    def read_observations(
        self, observations: Sequence[Observation], device: torch.device | str = "cpu"
    ) -> ObservationBatch:
        """Validate live observations and batch them.

        Args:
            observations: Each has keys that `adapt_observation` accepts.
            device: The device on which the images are validated and converted.

        Raises:
            ObservationError: If an observation has the wrong keys, shapes or values.
        """
        observations = [self.adapt_observation(observation) for observation in observations]
        images = {}
        for key in self.used_cameras:
            camera_images = [self.read_camera(key, observation[key], device) for observation in observations]
            shapes = sorted({tuple(image.shape[1:]) for image in camera_images})
            if len(shapes) > 1:
                raise ObservationError(f"{key} must have one size in a batch, but it has {shapes[0]} and {shapes[1]}.")
            images[key] = torch.stack([scale_pixels(image) for image in camera_images])
        states = [self.read_state(observation[STATE]) for observation in observations]
        tasks = [observation[TASK] for observation in observations]
        return self.make_batch(images, torch.stack(states), tasks)

    def check_observation(self, observation: Observation) -> None:
        """Raise the `ObservationError` that `read_observations` would raise, without converting the images."""
        observation = self.adapt_observation(observation)
        for key in self.used_cameras:
            self.read_camera(key, observation[key], "cpu")
        self.read_state(observation[STATE])

    def read_camera(self, key: str, value: Any, device: torch.device | str) -> Tensor:
        """Return the result of `read_image`, with its aspect ratio checked and any client's padding removed."""
        image = read_image(key, value, device)
        image_format = self.image_formats.get(self.cameras[key])
        return image if image_format is None else image_format.remove_padding(key, image)

    def extract_state(self, observation: Observation) -> Float[Tensor, "state"]:
        """Find an observation's state as `adapt_observation` does, and validate it as `read_state` does."""
        return self.read_state(find_state(flatten_observation(observation), self.state_keys))

    def read_state(self, value: Any) -> Float[Tensor, "state"]:
        """Return a live state as float32 on the CPU, or raise `ObservationError` if its size or a value is invalid."""
        state = as_tensor(STATE, value).cpu().float()
        if state.ndim == 1:
            check_finite(STATE, state.tolist())
        state_size = len(self.state)
        if state.shape != (state_size,):
            raise ObservationError(
                f"{STATE} has shape {tuple(state.shape)}, but this policy reads {state_size} dimensions."
            )
        return state

    def check_units(self, observation: Observation) -> None:
        """Raise `ObservationError` if the observation's state seems to be in other units than the demos'."""
        state = self.extract_state(observation).numpy()
        check_state_units(state, self.state_range, self.least_state_norm)

    def make_batch(self, images: Mapping[str, Tensor], states: States, tasks: Sequence[str]) -> ObservationBatch:
        """Return a backbone's input, without validation.

        Args:
            images: By camera key, a batch of images in [0, 1]. Other keys are ignored.
            states: The states, in the robot's units.
            tasks: Each row's task text.
        """
        slot_images = {slot: images[key] for key, slot in self.used_cameras.items()}
        return ObservationBatch(slot_images, self.state.normalize(states), tasks)

    def encode_actions(self, chunks: ActionChunks, states: States) -> ActionChunks:
        """Convert action chunks from the robot's units to the model's.

        Args:
            chunks: The chunks, in the robot's units.
            states: The state at the start of each chunk, in the robot's units.
        """
        origins = get_action_origins(chunks, states, self.relative)
        return self.action.normalize(chunks - origins)

    def decode_actions(self, chunks: ActionChunks, states: States) -> ActionChunks:
        """Convert action chunks from the model's units to the robot's, and clamp them to any `action_range`.

        Each dimension in `constant_actions` gets its constant, unless the model's value is not finite.

        Args:
            chunks: The normalized chunks.
            states: The state at the start of each chunk, in the robot's units.
        """
        actions = self.action.unnormalize(chunks)
        if self.action_range is not None:
            normalized_bounds = actions.new_tensor([[-1], [1]])
            lower_bounds, upper_bounds = self.action_range.unnormalize(normalized_bounds)
            clamped_actions = actions.clamp(lower_bounds, upper_bounds)
            # Clamping would hide an infinite action, which the agent must detect and reject.
            actions = torch.where(actions.isfinite(), clamped_actions, actions)
        for index, value in self.constant_actions.items():
            actions[..., index] = actions[..., index].masked_fill(actions[..., index].isfinite(), value)
        return actions + get_action_origins(chunks, states, self.relative)


def get_action_origins(
    chunks: ActionChunks, states: States, relative: Sequence[int]
) -> Float[Tensor, "batch 1 action"]:
    """Return the values that each chunk's actions are offsets from.

    Args:
        chunks: The chunks, for their shape, dtype and device.
        states: The state at the start of each chunk.
        relative: The dimensions whose origin is the state. That of the others is zero.
    """
    dimensions = list(relative)
    origins = torch.zeros_like(chunks[:, :1])
    origins[:, 0, dimensions] = states[:, dimensions].to(origins)
    return origins


def find_robot_mismatch(spec: BackboneSpec, states: np.ndarray, actions: np.ndarray) -> str | None:
    """Compare the statistics of some demos with those of a base.

    Args:
        spec: The base's specification.
        states: Each frame's state.
        actions: The actions, as the model represents them.

    Returns:
        A clause that says why the base cannot have been tuned to the demos' robot, or None if it may have been.
    """
    if spec.state_scale is None and spec.action_scale is None:
        return "the base has no statistics of any robot"
    state_mismatch = describe_mismatch(STATE, states, spec.state_scale, spec.state_method)
    return state_mismatch or describe_mismatch(ACTION, actions, spec.action_scale, spec.action_method)
