"""The sets of plan dimensions that may depend on the position of one object."""

import re
from collections.abc import Sequence
from itertools import pairwise

from gpl.plans.dimension_names import ANGLE_PATTERN, POSITION_PATTERN
from gpl.plans.formats import Format
from gpl.plans.sketch import POSE_SIZE, SLOT_COUNT, SLOT_SIZE, ContactSketch
from gpl.plans.space import PlanSpace

FIRST_POSE_PATTERN = re.compile(r"(arm\d+\.)?event1\.(?!gripper$|coming$|approach_)")
MAX_PAIRED_SIZE = 12  # In a longer plan of unknown layout, only the first dimensions are paired.


def find_contacts(plan_format: Format, varying: Sequence[int]) -> list[list[int]]:
    """Return sets of dimensions, as indices into `varying`, with the earliest contacts first.

    A sketch has one set for each slot of each arm: its position, or its joints. The layout of any other plan is
    unknown, so its sets are each pair of adjacent dimensions and the whole plan.

    Args:
        plan_format: The plans' format.
        varying: The plan dimensions that are not constant, as in `PlanSpace.varying`.
    """
    if isinstance(plan_format, ContactSketch):
        return _find_sketch_contacts(plan_format, varying)

    indices = list(range(len(varying)))
    if len(indices) <= 2:
        return [indices]
    pairs = [list(pair) for pair in pairwise(indices[:MAX_PAIRED_SIZE])]
    return [*pairs, indices]


def _find_sketch_contacts(sketch: ContactSketch, varying: Sequence[int]) -> list[list[int]]:
    contacts = []
    for slot_index in range(SLOT_COUNT):
        for arm_index, arm in enumerate(sketch.arms):
            start = (arm_index * SLOT_COUNT + slot_index) * SLOT_SIZE
            size = arm.position or min(POSE_SIZE, len(arm.names))
            contact = [index for index, dimension in enumerate(varying) if start <= dimension < start + size]
            if contact:
                contacts.append(contact)
    return contacts


def find_first_contact(space: PlanSpace) -> list[int]:
    """Return the dimensions of an unnormalized plan over which its error is measured as one distance.

    These are each arm's first pose in a sketch, and the whole of any other plan. Among them, positions take precedence.
    """
    first_pose_dimensions = [index for index in space.varying if FIRST_POSE_PATTERN.match(space.names[index])]
    dimensions = first_pose_dimensions or list(space.varying)
    position_dimensions = [index for index in dimensions if _is_position(space.names[index])]
    return position_dimensions or dimensions


def _is_position(name: str) -> bool:
    return bool(POSITION_PATTERN.search(name)) and not ANGLE_PATTERN.search(name)
