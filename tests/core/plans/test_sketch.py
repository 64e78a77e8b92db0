"""The layout of the contact sketch."""

import numpy as np

from gpl.plans.arms import find_arms
from gpl.plans.contacts import find_contacts, find_first_contact
from gpl.plans.sketch import SLOT_COUNT, SLOT_SIZE, ContactSketch
from gpl.plans.space import PlanSpace
from support.pick_and_place import GOAL_POSE, make_table

GRIPPER_FIELD = 7
COMING_FIELD = 8


def make_sketch(**strategy):
    table = make_table([strategy], episode_count=3)
    return ContactSketch(table, find_arms(table))


def get_slots(sketch, row):
    return sketch.plans[row].reshape(SLOT_COUNT, SLOT_SIZE)


def test_slots_keep_their_events_throughout_an_episode():
    sketch = make_sketch(yaw=1.0)
    assert len(sketch.names) == 54
    assert sketch.names[:4] == ["event1.x", "event1.y", "event1.z", "event1.yaw"]

    first_slots = get_slots(sketch, 0)
    grasp = sketch.arms[0].events[0][0]
    grasp_pose = sketch.table.state[grasp.row, :4]
    np.testing.assert_allclose(first_slots[:2, :4], [grasp_pose, GOAL_POSE], atol=0.02)
    assert first_slots[:, GRIPPER_FIELD].tolist() == [1, -1, 0, 0, 0, 0]
    assert first_slots[:, COMING_FIELD].tolist() == [1, 1, 1, 0, 0, 0]

    last_slots = get_slots(sketch, sketch.table.ends[0] - 1)
    np.testing.assert_array_equal(first_slots[:, :COMING_FIELD], last_slots[:, :COMING_FIELD])
    assert last_slots[:, COMING_FIELD].tolist() == [0, 0, 1, 0, 0, 0]


def test_events_shift_between_slots_if_there_are_more_events_than_slots():
    sketch = make_sketch(transport_count=5)
    events = sketch.arms[0].events[0]
    assert len(events) > SLOT_COUNT
    for event in events:
        slots = get_slots(sketch, event.row)
        upcoming_slots = slots[slots[:, COMING_FIELD] == 1]
        np.testing.assert_array_equal(upcoming_slots[0, :4], sketch.table.state[event.row, :4])


def test_slots_hold_the_path_corners_if_nothing_is_grasped():
    sketch = make_sketch(is_grasped=False)
    assert "corners" in sketch.about
    (waypoints,) = sketch.waypoints(0)
    goal_distances = np.linalg.norm(waypoints[:, :3] - GOAL_POSE[:3], axis=1)
    assert goal_distances.min() < 0.02


def test_first_contact_is_the_position_of_the_first_slot():
    sketch = make_sketch(yaw=1.0)
    space = PlanSpace.from_format(sketch, ["mode"], ["task"], np.zeros((3, 2), int))
    assert find_first_contact(space) == [0, 1, 2]
    assert find_contacts(sketch, space.varying)[0] == [0, 1, 2]
