"""The arms in a state vector: each arm's pose dimensions and gripper events, and the geometry of its path."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from gpl.config import GripperConfig
from gpl.data.table import FrameTable
from gpl.plans.dimension_names import ANGLE_PATTERN, POSITION_PATTERN, VELOCITY_PATTERN, is_gripper_name, tokenize_name
from gpl.plans.gripper_detection import find_grippers
from gpl.plans.grippers import Gripper, GripperEvent
from gpl.plans.hand_detection import group_named_fingers
from gpl.plans.orientations import unwrap_orientations, unwrap_states
from gpl.plans.signals import compute_correlation, compute_step_sizes, find_moving_dimensions
from gpl.task import STATE

MIN_FINGER_CORRELATION = 0.98  # with a gripper's state dimension
MIN_SCALE = 1e-9
MIN_ANGLE_SCALE_RADIANS = 0.3
MAX_ANGLE_RADIANS = 7  # A larger value implies degrees.
MAX_JOINT_SCALE_FACTOR = 5
STEP_SIZE_QUANTILE = 0.9
MIN_SCALE_STEPS = 2


@dataclass(frozen=True)
class Arm:
    """One arm's motion in the demos.

    Attributes:
        names: The name of each pose dimension.
        position: The number of leading pose dimensions that are a position: 2 or 3, or 0 in joint space.
        pose: The end effector's position followed by its orientation or, in joint space, the joints.
        scale: The typical range of motion of each pose dimension, based on its standard deviation.
        gripper: The arm's gripper, if one was detected.
        events: The grasps and releases of each episode, in order.
    """

    names: list[str]
    position: int
    pose: Float[np.ndarray, "frame pose"]
    scale: Float[np.ndarray, "pose"]
    gripper: Gripper | None
    events: list[list[GripperEvent]]

    @property
    def scaled_pose(self) -> Float[np.ndarray, "frame pose"]:
        """`pose`, centered and divided by `scale`."""
        return (self.pose - self.pose.mean(0)) / self.scale


def find_arms(table: FrameTable, gripper_configs: Sequence[GripperConfig] | None = None) -> list[Arm]:
    """Partition the moving state dimensions into arms.

    Args:
        table: The demos.
        gripper_configs: The grippers, or None to detect them.

    Returns:
        One arm for each gripper, whose `names` is empty if it never moves. Without a gripper, at most one arm.
    """
    grippers = find_grippers(table, gripper_configs)
    names = table.get_dimension_names(STATE, table.state.shape[1])
    states = unwrap_states(table)
    finger_dimensions = _find_finger_dimensions(table, names, grippers)
    pose_dimensions = [
        index
        for index in find_moving_dimensions(table, states)
        if index not in finger_dimensions and not VELOCITY_PATTERN.search(names[index])
    ]
    if not grippers:
        return [_build_arm(table, states, names, pose_dimensions, None)] if pose_dimensions else []

    arms = []
    for gripper in grippers:
        dimensions = [index for index in pose_dimensions if _match_gripper(index, names, grippers) is gripper]
        arms.append(_build_arm(table, states, names, dimensions, gripper))
    return arms


def _find_finger_dimensions(table: FrameTable, names: Sequence[str], grippers: Sequence[Gripper]) -> set[int]:
    """Return the state dimensions that are named as fingers, or that correlate with a gripper's fingers."""
    dimensions = {index for group in group_named_fingers(names) for index in group}
    dimensions.update(index for gripper in grippers for index in gripper.state_dimensions)
    for index, name in enumerate(names):
        correlations = [
            compute_correlation(table.state[:, index], table.state[:, gripper.state]) for gripper in grippers
        ]
        if is_gripper_name(name) or np.abs(correlations).max(initial=0) > MIN_FINGER_CORRELATION:
            dimensions.add(index)
    return dimensions


def _match_gripper(dimension: int, names: Sequence[str], grippers: Sequence[Gripper]) -> Gripper:
    """Return the gripper whose name shares the most tokens with the dimension's. Ties go to the next in the state."""
    tokens = tokenize_name(names[dimension])

    def get_sort_key(gripper: Gripper) -> tuple[int, int]:
        shared_tokens = tokens & tokenize_name(names[gripper.state])
        offset = (gripper.state - dimension) % len(names)
        return -len(shared_tokens), offset

    return min(grippers, key=get_sort_key)


def _build_arm(
    table: FrameTable,
    states: Float[np.ndarray, "frame state"],
    names: Sequence[str],
    dimensions: list[int],
    gripper: Gripper | None,
) -> Arm:
    angle_dimensions = [index for index in dimensions if ANGLE_PATTERN.search(names[index])]
    position_dimensions = [
        index for index in dimensions if POSITION_PATTERN.search(names[index]) and index not in angle_dimensions
    ]
    position_size = len(position_dimensions)
    if position_size in (2, 3):
        dimensions = position_dimensions + angle_dimensions
        angles = states[:, angle_dimensions]
        pose = np.column_stack([states[:, position_dimensions], unwrap_orientations(angles)])
        is_in_degrees = np.abs(angles).max(initial=0) > MAX_ANGLE_RADIANS
        scale = _compute_end_effector_scale(pose, position_size, is_in_degrees)
    else:
        position_size = 0
        pose = states[:, dimensions]
        scale = _compute_joint_scale(table, pose)

    events: list[list[GripperEvent]] = [[] for _ in table.starts]
    if gripper is not None:
        for event in gripper.find_events(table):
            events[table.episode[event.row]].append(event)

    return Arm(
        names=[names[index] for index in dimensions],
        position=position_size,
        pose=pose,
        scale=scale.clip(MIN_SCALE),
        gripper=gripper,
        events=events,
    )


def _compute_end_effector_scale(
    pose: Float[np.ndarray, "frame pose"], position_size: int, is_in_degrees: bool
) -> Float[np.ndarray, "pose"]:
    """Return standard deviations, with one value for all position axes and a lower bound for the angles."""
    min_angle_scale = np.degrees(MIN_ANGLE_SCALE_RADIANS) if is_in_degrees else MIN_ANGLE_SCALE_RADIANS
    scale = pose.std(0)
    scale[:position_size] = scale[:position_size].max()
    scale[position_size:] = scale[position_size:].clip(min_angle_scale)
    return scale


def _compute_joint_scale(table: FrameTable, pose: Float[np.ndarray, "frame pose"]) -> Float[np.ndarray, "pose"]:
    """Return standard deviations, raised so that a dimension's jitter has less weight.

    A small one is raised toward half of their median, by at most `MAX_JOINT_SCALE_FACTOR` since the other dimensions
    may be in other units. In any units, a dimension that crosses its range within a few frames is mostly jitter.
    """
    std = pose.std(0)
    if len(std) == 0:
        return std
    scale = std.clip(np.median(std) / 2, MAX_JOINT_SCALE_FACTOR * std)
    step_sizes = np.quantile(compute_step_sizes(table, pose), STEP_SIZE_QUANTILE, axis=0)
    return np.maximum(scale, MIN_SCALE_STEPS * step_sizes)


def compute_arc_lengths(path: Float[np.ndarray, "frame pose"]) -> Float[np.ndarray, "frame"]:
    """Return the distance along `path` from its first frame to each frame."""
    steps = np.diff(path, axis=0, prepend=path[:1])
    return np.linalg.norm(steps, axis=1).cumsum()


def resample_path(path: Float[np.ndarray, "frame pose"], fractions: np.ndarray) -> Float[np.ndarray, "*fraction pose"]:
    """Return the poses at `fractions` of the path's arc length, which do not depend on pauses or speed."""
    arc_lengths = compute_arc_lengths(path)
    return _interpolate_poses(fractions * arc_lengths[-1], arc_lengths, path)


def find_corner_frames(path: Float[np.ndarray, "frame pose"], corner_count: int) -> Int[np.ndarray, "corner"]:
    """Return the frames of the path's sharpest corners, in order.

    Each corner is the frame farthest from the polyline through the endpoints and the corners selected before it.
    """
    arc_lengths = compute_arc_lengths(path)
    vertices = [0, len(path) - 1]
    for _ in range(corner_count):
        polyline = _interpolate_poses(arc_lengths, arc_lengths[vertices], path[vertices])
        distances = np.linalg.norm(path - polyline, axis=1)
        vertices = sorted([*vertices, int(distances.argmax())])
    return np.array(vertices[1:-1])


def _interpolate_poses(query_lengths: np.ndarray, arc_lengths: np.ndarray, poses: np.ndarray) -> np.ndarray:
    columns = [np.interp(query_lengths, arc_lengths, column) for column in poses.T]
    return np.stack(columns, -1)
