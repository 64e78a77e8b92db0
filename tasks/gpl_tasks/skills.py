"""The skills that the tabletop experts are built from. Each is stateless, and returns the next action from any state.

Lengths are in meters and angles in radians.
"""

import numpy as np
from jaxtyping import Float

from gpl_tasks.tabletop import MAX_GAP, MAX_STEP, MIN_HEIGHT, Tabletop

type Action = Float[np.ndarray, "5"]

LIFT_ACTION = (0, 0, 1, 0, 1)
GRASP_DEPTH = 0.016  # below an object's top
HOVER_HEIGHT = 0.05  # above the grasp point
MAX_GRASP_WIDTH = 0.055  # A grasp of a wider object is attempted as if it had this width.
YAW_TOLERANCE = 0.1
YAW_ERROR_WEIGHT = 0.02  # meters of alignment error for each radian beyond `YAW_TOLERANCE`
MISSED_GRASP_MARGIN = 0.007  # A gap this far below the object's width means that the fingers hold nothing.
CLOSING_GAP = MAX_GAP - 0.01  # Below it, the fingers have started to close.
MIN_DESCENT_GAP = MAX_GAP - 0.02
START_CLOSING_TOLERANCE = 0.01
KEEP_CLOSING_TOLERANCE = 0.02
# The hover height ramps up from 0 where the alignment error is this fraction of the fingers' clearance.
HOVER_RAMP_START = 0.5
HOVER_RAMP_SLOPE = 1.2

FINGER_HALF_WIDTH = 0.012
PUSH_STANDOFF = 0.018  # behind an object, where the fingers descend
PUSH_STEP = 0.011  # in each step
MAX_PUSH_YAW = 1.3
PASS_CLEARANCE = 0.025  # above an object's top, where the fingers pass over it
DESCENT_HYSTERESIS = 0.03  # Below the pass height by this much, the fingers count as lowered.
MAX_PASS_HEIGHT_ERROR = 0.02
# The ranges of the distance behind the object over which the target height falls to `MIN_HEIGHT`.
RAISED_DESCENT_RANGE = (-0.014, -0.002)
LOWERED_DESCENT_RANGE = (-0.03, -0.018)
MIN_DISTANCE_BEHIND = -0.018  # Below it, the fingers are beside or past the object.
# The push weakens from full to none over these ranges.
PUSH_HEIGHT_RANGE = (0.025, 0.04)
PUSH_LATERAL_ERROR_RANGE = (0.014, 0.026)
RETREAT_STEP = 0.02


def move_toward(task: Tabletop, point: np.ndarray | list, yaw: float = 0, close: bool = True) -> Action:
    """Return the action that moves the gripper toward a pose, along a straight line in the table's plane.

    Args:
        task: The env.
        point: The target (x, y, z).
        yaw: The target rotation about z.
        close: Whether to close the fingers.
    """
    motion = np.append(point - task.gripper, yaw - task.yaw) / MAX_STEP
    motion[:2] /= max(1, np.abs(motion[:2]).max())
    finger_command = 1 if close else -1
    return np.array([*motion.clip(-1, 1), finger_command], np.float32)


def top(task: Tabletop, name: str) -> float:
    """Return the height of the top of the bounding box of the object `name`."""
    body = task.data.body(name)
    half_sizes = task.model.geom_aabb[task.model.geom(name).id, 3:]
    vertical_components = body.xmat[6:]  # of the body's three axes
    half_height = np.abs(vertical_components) @ half_sizes
    return float(body.xpos[2] + half_height)


def pick(task: Tabletop, name: str, yaw: float = 0) -> Action:
    """Return the next action to grasp an object from above and lift it.

    Args:
        task: The env.
        name: The object's name.
        yaw: The gripper's rotation about z at the grasp.
    """
    if task.is_grasped(name):
        return np.array(LIFT_ACTION, np.float32)

    target = np.array([*task.place(name), top(task, name) - GRASP_DEPTH])
    offset = target - task.gripper
    width = min(2 * task.model.geom(name).size[0], MAX_GRASP_WIDTH)
    yaw_error = max(0, abs(yaw - task.yaw) - YAW_TOLERANCE)
    alignment_error = np.linalg.norm(offset[:2]) + YAW_ERROR_WEIGHT * yaw_error
    has_missed = task.gap < width - MISSED_GRASP_MARGIN
    tolerance = KEEP_CLOSING_TOLERANCE if task.gap < CLOSING_GAP else START_CLOSING_TOLERANCE
    if not has_missed and max(alignment_error, abs(offset[2])) < tolerance:
        return move_toward(task, target, yaw, close=True)

    # The fingers stay above the object until they are open and aligned with it.
    if task.gap < MIN_DESCENT_GAP:
        hover_fraction = 1.0
    else:
        finger_clearance = (MAX_GAP - width) / 2
        relative_error = alignment_error / finger_clearance
        hover_fraction = np.clip(HOVER_RAMP_SLOPE * (relative_error - HOVER_RAMP_START), 0, 1)
    target[2] += HOVER_HEIGHT * hover_fraction
    return move_toward(task, target, yaw, close=False)


def push(task: Tabletop, name: str, goal: np.ndarray) -> Action:
    """Return the next action to descend behind an object with closed fingers, and slide it to a goal.

    Args:
        task: The env.
        name: The object's name.
        goal: The (x, y) to slide it to.
    """
    position = task.place(name)
    radius = task.model.geom(name).size[0]
    direction = (goal - position) / np.linalg.norm(goal - position)
    lateral_direction = np.array([direction[1], -direction[0]])
    offset = position - task.gripper[:2]
    distance_behind = offset @ direction - radius - FINGER_HALF_WIDTH
    lateral_error = abs(offset @ lateral_direction)

    height = task.gripper[2]
    pass_height = top(task, name) + PASS_CLEARANCE
    is_raised = height > pass_height - DESCENT_HYSTERESIS
    descent_range = RAISED_DESCENT_RANGE if is_raised else LOWERED_DESCENT_RANGE
    target_height = np.interp(distance_behind, descent_range, [pass_height, MIN_HEIGHT])

    if distance_behind < MIN_DISTANCE_BEHIND and height < pass_height - MAX_PASS_HEIGHT_ERROR:
        # The fingers are too low to pass over the object. They retreat as they rise, unless it is in their path.
        retreat_distance = RETREAT_STEP if lateral_error > radius else 0
        target = task.gripper[:2] - direction * retreat_distance
    else:
        push_fraction = _compute_push_fraction(distance_behind, lateral_error, height)
        standoff_distance = radius + FINGER_HALF_WIDTH + PUSH_STANDOFF
        advance = push_fraction * (PUSH_STANDOFF + PUSH_STEP)
        target = position - direction * (standoff_distance - advance)

    yaw = np.clip(np.arctan2(-direction[0], direction[1]), -MAX_PUSH_YAW, MAX_PUSH_YAW)
    return move_toward(task, [*target, target_height], yaw)


def _compute_push_fraction(distance_behind: float, lateral_error: float, height: float) -> float:
    """Return 1 if the fingers are lowered and in line behind the object, falling to 0 as they leave that pose."""
    if distance_behind <= MIN_DISTANCE_BEHIND:
        return 0
    height_factor = np.interp(height, PUSH_HEIGHT_RANGE, [1, 0])
    alignment_factor = np.interp(lateral_error, PUSH_LATERAL_ERROR_RANGE, [1, 0])
    return float(height_factor * alignment_factor)
