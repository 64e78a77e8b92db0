"""The contact sketch: six slots of nine dimensions for each arm.

    slot = pose (7), gripper (1 grasp, -1 release, 0 neither), coming (1, or 0 once the event is past)

The slots hold an episode's grasps and releases in order, then its last pose. If the arm grasps nothing, they hold the
corners of its path instead. A slot keeps its event after it occurs, so a held plan has the same meaning throughout the
episode. Events shift between slots only in an episode that has more events than slots.

A path sketch has the same layout, with poses that are evenly spaced along the path in place of the events.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.plans.arms import Arm, compute_arc_lengths, find_corner_frames
from gpl.plans.formats import Format, register_plan_format
from gpl.plans.grippers import GripperEvent

SKETCH_FORMAT = "sketch"
PATH_FORMAT = "path"
PATH_DESCRIPTION = "sketch of evenly spaced poses along the path"
SLOT_COUNT = 6
POSE_SIZE = 7
SLOT_SIZE = POSE_SIZE + 2
CORNER_COUNT = 3
APPROACH_SECONDS = 0.3
MIN_APPROACH_DISTANCE = 1e-9
GRIPPER_VALUES = {"grasp": 1, "release": -1}

type Keyframes = tuple[Int[np.ndarray, "keyframe"], Float[np.ndarray, "keyframe"]]
"""The rows of an episode's keyframes, and the gripper value of each."""

type KeyframeFinder = Callable[[Float[np.ndarray, "frame pose"], slice, Sequence[GripperEvent]], Keyframes]


class ContactSketch(Format):
    """The concatenated slots of each arm.

    Args:
        table: The demos.
        arms: The arms that move in them.
        is_path: Whether the slots hold evenly spaced poses of the path, whatever its events.
    """

    def __init__(self, table: FrameTable, arms: Sequence[Arm], is_path: bool = False) -> None:
        self._find_keyframes = _find_path_keyframes if is_path else _find_contact_keyframes
        self.table = table
        self.arms = arms
        self.names = _list_dimension_names(arms)
        self.about = _describe_sketch(arms, len(self.names), is_path)

    @cached_property
    def plans(self) -> Float[np.ndarray, "frame plan"]:  # type: ignore[override]  # A cached property is writable.
        arm_plans = [_encode_arm(self.table, arm, self._find_keyframes) for arm in self.arms]
        return np.concatenate(arm_plans, 1)

    def waypoints(self, row: int) -> list[Float[np.ndarray, "point pose"]]:
        arm_slots = self.plans[row].reshape(len(self.arms), SLOT_COUNT, SLOT_SIZE)
        waypoints = []
        for arm, slots in zip(self.arms, arm_slots, strict=True):
            is_upcoming = slots[:, -1] > 0
            pose_size = min(POSE_SIZE, len(arm.names))
            waypoints.append(slots[is_upcoming, :pose_size])
        return waypoints


@register_plan_format(SKETCH_FORMAT)
def build_sketch_format(table: FrameTable, arms: Sequence[Arm], config: FitConfig) -> ContactSketch:
    """Return the contact sketch of `arms`. No key of `config` affects it."""
    return ContactSketch(table, arms)


@register_plan_format(PATH_FORMAT)
def build_path_format(table: FrameTable, arms: Sequence[Arm], config: FitConfig) -> ContactSketch:
    """Return the path sketch of `arms`. No key of `config` affects it."""
    return ContactSketch(table, arms, is_path=True)


def _describe_sketch(arms: Sequence[Arm], plan_size: int, is_path: bool) -> str:
    has_positions = all(arm.position for arm in arms)
    has_events = any(any(arm.events) for arm in arms)
    space = "end-effector" if has_positions else "joint"
    if is_path:
        return f"a {plan_size}-D {PATH_DESCRIPTION}, in {space} space"
    content = "grasps and releases" if has_events else "the path's corners (no grasp was detected)"
    return f"a {plan_size}-D contact sketch of {content}, in {space} space"


def _list_dimension_names(arms: Sequence[Arm]) -> list[str]:
    names = []
    for arm_number, arm in enumerate(arms, 1):
        prefix = f"arm{arm_number}." if len(arms) > 1 else ""
        fields = _list_slot_fields(arm)
        for slot_number in range(1, SLOT_COUNT + 1):
            names += [f"{prefix}event{slot_number}.{field}" for field in fields]
    return names


def _list_slot_fields(arm: Arm) -> list[str]:
    pose_fields = list(arm.names)
    if _is_position_only(arm):
        pose_fields += [f"approach_{name}" for name in arm.names]
    pose_fields += ["unused"] * POSE_SIZE
    return [*pose_fields[:POSE_SIZE], "gripper", "coming"]


def _is_position_only(arm: Arm) -> bool:
    return arm.position == len(arm.names)


def _compute_slot_poses(table: FrameTable, arm: Arm) -> Float[np.ndarray, "frame 7"]:
    """Pad or truncate the poses to `POSE_SIZE`. A position without an orientation gets its approach direction."""
    poses = arm.pose
    if _is_position_only(arm):
        lag = max(1, round(APPROACH_SECONDS * table.fps))
        earlier_rows = np.maximum(np.arange(len(table)) - lag, table.starts[table.episode])
        displacements = poses - poses[earlier_rows]
        distances = np.linalg.norm(displacements, axis=1, keepdims=True)
        directions = displacements / distances.clip(MIN_APPROACH_DISTANCE)
        poses = np.column_stack([poses, directions])
    padded_poses = np.pad(poses, ((0, 0), (0, POSE_SIZE)))
    return padded_poses[:, :POSE_SIZE]


def _find_contact_keyframes(
    scaled_poses: Float[np.ndarray, "frame pose"], span: slice, events: Sequence[GripperEvent]
) -> Keyframes:
    """Return the rows and the gripper values of an episode's events, or else its corners, and of its last frame."""
    if events:
        rows = [event.row for event in events]
        gripper_values = [GRIPPER_VALUES[event.kind] for event in events]
    else:
        corner_frames = find_corner_frames(scaled_poses[span], CORNER_COUNT)
        rows = (span.start + corner_frames).tolist()
        gripper_values = [0] * len(rows)
    last_row = span.stop - 1
    return np.array([*rows, last_row]), np.array([*gripper_values, 0], float)


def _find_path_keyframes(
    scaled_poses: Float[np.ndarray, "frame pose"], span: slice, _events: Sequence[GripperEvent]
) -> Keyframes:
    """Return the rows that divide an episode's path into `SLOT_COUNT` parts of equal length, with its last row."""
    arc_lengths = compute_arc_lengths(scaled_poses[span])
    point_lengths = arc_lengths[-1] * np.arange(1, SLOT_COUNT) / SLOT_COUNT
    frames = np.abs(arc_lengths - point_lengths[:, None]).argmin(1)
    return np.array([*(span.start + frames), span.stop - 1]), np.zeros(SLOT_COUNT)


def _encode_arm(table: FrameTable, arm: Arm, find_keyframes: KeyframeFinder) -> Float[np.ndarray, "frame 54"]:
    poses = _compute_slot_poses(table, arm)
    scaled_poses = arm.scaled_pose
    slots = np.zeros((len(table), SLOT_COUNT, SLOT_SIZE), np.float32)
    slots[..., :POSE_SIZE] = poses.mean(0)  # The value of the slots that an episode does not use.

    for span, events in zip(table.spans, arm.events, strict=True):
        keyframe_rows, gripper_values = find_keyframes(scaled_poses, span, events)
        used_slot_count = min(SLOT_COUNT, len(keyframe_rows))
        rows = np.arange(span.start, span.stop)

        # Each frame's window of keyframes starts at the next keyframe, but never extends past the last.
        next_keyframes = np.searchsorted(keyframe_rows, rows)
        window_starts = np.minimum(next_keyframes, len(keyframe_rows) - used_slot_count)
        windows = window_starts[:, None] + np.arange(used_slot_count)

        slot_rows = keyframe_rows[windows]
        is_upcoming = slot_rows >= rows[:, None]
        slots[span, :used_slot_count] = np.dstack([poses[slot_rows], gripper_values[windows], is_upcoming])
    return slots.reshape(len(table), -1)
