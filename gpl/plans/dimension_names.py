"""The role of a state or action dimension, as far as its name determines it."""

import re

VELOCITY_PATTERN = re.compile(r"vel|speed|effort|torque|current|force", re.IGNORECASE)
ANGLE_PATTERN = re.compile(r"roll|pitch|yaw|angle|quat|rot|orient|euler|(?<![a-z])[qrw][wxyz](?![a-z])", re.IGNORECASE)
POSITION_PATTERN = re.compile(r"(?<![a-z])[xyz](?![a-z])", re.IGNORECASE)
GRIPPER_PATTERN = re.compile(r"grip|finger|jaw|claw", re.IGNORECASE)
BODY_JOINT_PATTERN = re.compile(r"shoulder|elbow|wrist|forearm|waist|torso|neck|head|knee|ankle", re.IGNORECASE)
TOKEN_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

DIGIT_TOKENS = frozenset({"thumb", "index", "middle", "ring", "pinky", "little"})
HAND_TOKENS = frozenset({"hand", "finger", "thumb", "pinky"})  # Unlike `index` or `middle`, these imply a hand.
SIDE_BY_TOKEN = {"left": "left", "l": "left", "right": "right", "r": "right"}


def tokenize_name(name: str) -> set[str]:
    """Return the lowercase words of a name in snake case, camel case or dotted form."""
    return {token.casefold() for token in TOKEN_PATTERN.findall(name)}


def get_side(name: str) -> str | None:
    """Return `left` or `right`, or None if `name` has neither."""
    sides = {SIDE_BY_TOKEN[token] for token in tokenize_name(name) if token in SIDE_BY_TOKEN}
    return sides.pop() if len(sides) == 1 else None


def is_pose_name(name: str) -> bool:
    """Return whether `name` is that of a position, an orientation or a joint that is not a finger's."""
    if POSITION_PATTERN.search(name) or BODY_JOINT_PATTERN.search(name):
        return True
    tokens = tokenize_name(name)
    if tokens & (DIGIT_TOKENS | {"finger"}):
        return False
    # `gripper_angle` is an opening, whereas `gripper_yaw` is an orientation.
    return bool(ANGLE_PATTERN.search(name)) and "angle" not in tokens


def is_gripper_name(name: str) -> bool:
    """Return whether `name` is that of a gripper's opening or of a finger joint, or of its command."""
    has_gripper_word = GRIPPER_PATTERN.search(name) or tokenize_name(name) & HAND_TOKENS
    return bool(has_gripper_word) and not is_pose_name(name)


def is_hand_joint_name(name: str) -> bool:
    """Return whether `name` may be that of one joint of a multi-fingered hand."""
    tokens = tokenize_name(name)
    if "gripper" in tokens or is_pose_name(name) or VELOCITY_PATTERN.search(name):
        return False
    return bool(tokens & (DIGIT_TOKENS | HAND_TOKENS))


def is_height_name(name: str) -> bool:
    """Return whether `name` is that of a z coordinate."""
    return "z" in tokenize_name(name)
