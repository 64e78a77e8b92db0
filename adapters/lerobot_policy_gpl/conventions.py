"""The conventions of published checkpoints in each simulator, and the metadata that identifies them.

No convention depends on a checkpoint's name. Each is identified by its state statistics and feature shapes, so it also
applies to a local copy, to a fine-tune and to a run, if their training data had the same layout.
"""

from pydantic import BaseModel

from gpl.nn.normalization import Normalizer

PAD = "pad"  # the name of a state dimension that is always 0
MAX_CONSTANT_SPREAD = 1e-3
PLACEHOLDER_SPREAD = 1  # A `Normalizer` has this spread in a constant dimension.

type ImageShape = tuple[int, int]  # (height, width)


class Signature(BaseModel, frozen=True):
    """The metadata that identifies a convention, among the policies that are evaluated in its simulator.

    Attributes:
        description: The conditions, as text for the log.
        state_size: The number of state dimensions.
        action_size: The number of action dimensions.
        constant_indices: The state dimensions that are constant in the training data.
        center_bounds: By state index, the open interval that contains the center of the training data.
        requires_square_images: Whether the checkpoint's config must declare square images.
    """

    description: str
    state_size: int
    action_size: int
    constant_indices: tuple[int, ...] = ()
    center_bounds: dict[int, tuple[float, float]] = {}
    requires_square_images: bool = False

    def matches_statistics(self, statistics: Normalizer | None) -> bool:
        """Return whether a state's `statistics` meet the conditions on the state."""
        if statistics is None or len(statistics) != self.state_size:
            return False
        spreads = [statistics.spread[index] for index in self.constant_indices]
        has_constants = all(spread < MAX_CONSTANT_SPREAD or spread == PLACEHOLDER_SPREAD for spread in spreads)
        has_centers = all(low < statistics.center[index] < high for index, (low, high) in self.center_bounds.items())
        return has_constants and has_centers


class Convention(BaseModel, frozen=True):
    """How a policy's inputs and outputs differ from those of a simulator's tasks. Each default means no difference.

    Attributes:
        name: The value of `--convention` that selects it.
        simulator: The simulator in whose tasks it applies.
        signature: What identifies it.
        state_names: The task's state dimensions in the policy's order, with `PAD` for each inserted zero.
        action_names: The task's action dimensions in the policy's order.
        camera_renames: From a task's camera key to the policy's key, for a policy that has only the latter.
        blank_cameras: The policy's camera keys that get a black image, because the task has no such camera.
        image_shape: The shape that images are resized to, without padding.
        execute: The maximum default number of actions between backbone passes.
    """

    name: str
    simulator: str
    signature: Signature
    state_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    camera_renames: dict[str, str] = {}
    blank_cameras: tuple[str, ...] = ()
    image_shape: ImageShape | None = None
    execute: int | None = None

    def list_effects(self) -> list[str]:
        """Return a phrase for each difference from the task."""
        effects = []
        if self.state_names:
            effects.append(f"state order: {' '.join(self.state_names)}")
        if self.action_names:
            effects.append(f"action order: {' '.join(self.action_names)}")
        effects += [f"camera: {task_key} -> {policy_key}" for task_key, policy_key in self.camera_renames.items()]
        effects += [f"camera: a black image -> {key}" for key in self.blank_cameras]
        if self.image_shape is not None:
            height, width = self.image_shape
            effects.append(f"images: resized to {width} × {height} without padding")
        if self.execute is not None:
            effects.append(f"actions per pass: {self.execute}")
        return effects


_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_BRIDGE_IMAGE_SHAPE = (256, 256)
# BridgeData has four camera keys. In an episode with one camera, the others are black.
_BRIDGE_OPTIONAL_CAMERAS = tuple(f"observation.images.image_{index}" for index in (1, 2, 3))
_ROBOCASA_CAMERA_RENAMES = {  # those of lerobot/smolvla_robocasa
    "observation.images.robot0_agentview_left": "observation.images.camera1",
    "observation.images.robot0_agentview_right": "observation.images.camera2",
    "observation.images.robot0_eye_in_hand": "observation.images.camera3",
}

CONVENTIONS = (
    # lerobot/pi05_libero_finetuned and others store n_action_steps=50, which LeRobot's evaluation overrides.
    Convention(
        name="libero",
        simulator="libero",
        signature=Signature(
            description="state[6] and state[7] of 8 are a Panda's opposed finger positions",
            state_size=8,
            action_size=7,
            center_bounds={6: (0, 0.05), 7: (-0.05, 0)},
        ),
        camera_renames={"observation.images.image2": "observation.images.wrist_image"},
        execute=10,
    ),
    # LeRobot's conversion of BridgeData, whose 640 × 480 frames were resized to squares.
    Convention(
        name="bridge",
        simulator="simpler",
        signature=Signature(
            description="state[6] of 8 is constant, and state[7] is an openness from 0 to 1",
            state_size=8,
            action_size=7,
            constant_indices=(6,),
            center_bounds={7: (0.05, 1)},
        ),
        state_names=("x", "y", "z", "roll", "pitch", "yaw", PAD, "gripper"),
        blank_cameras=_BRIDGE_OPTIONAL_CAMERAS,
        image_shape=_BRIDGE_IMAGE_SHAPE,
    ),
    Convention(
        name="bridge-unpadded",
        simulator="simpler",
        signature=Signature(
            description="state[6] of 7 is an openness from 0 to 1, and config.json declares square images",
            state_size=7,
            action_size=7,
            center_bounds={6: (0.05, 1)},
            requires_square_images=True,
        ),
        blank_cameras=_BRIDGE_OPTIONAL_CAMERAS,
        image_shape=_BRIDGE_IMAGE_SHAPE,
    ),
    # lerobot/pi05_robocasa, in the order of RoboCasa's `convert_action`. The base only rotates about z.
    Convention(
        name="robocasa-arm-first",
        simulator="robocasa",
        signature=Signature(
            description="state[10] and state[11] of 16 are constant, as the base's qx and qy are",
            state_size=16,
            action_size=12,
            constant_indices=(10, 11),
        ),
        state_names=(*_POSE, *(f"base.{name}" for name in _POSE), "gripper.left", "gripper.right"),
        action_names=(
            *("dx", "dy", "dz", "drx", "dry", "drz", "gripper"),
            *("base.x", "base.y", "base.yaw", "torso", "mode"),
        ),
        camera_renames=_ROBOCASA_CAMERA_RENAMES,
    ),
    # The order of LeRobot's env, and of the tasks here.
    Convention(
        name="robocasa-base-first",
        simulator="robocasa",
        signature=Signature(
            description="state[3] and state[4] of 16 are constant, as the base's qx and qy are",
            state_size=16,
            action_size=12,
            constant_indices=(3, 4),
        ),
        camera_renames=_ROBOCASA_CAMERA_RENAMES,
    ),
)
