"""Matching an observation's keys to a policy's cameras, state and task text."""

import logging

import numpy as np
import pytest

from gpl.errors import ObservationError
from gpl.task import STATE, TASK
from support.openpi_requests import make_interface

FRONT = "observation.images.front"
WRIST = "observation.images.wrist"
IMAGE = np.full((4, 4, 3), 1, np.uint8)
OTHER_IMAGE = np.full((4, 4, 3), 2, np.uint8)
STATE_VALUE = np.array([1.0, 2.0])


def adapt_observation(cameras, fields, rename=None):
    interface = make_interface(cameras).rename_cameras(rename or {})
    return interface.adapt_observation({"state": STATE_VALUE} | fields)


@pytest.mark.parametrize("key", [FRONT, "observation/images/front", "observation/front", "front"])
@pytest.mark.parametrize("other_key", ["goal.images.front", "backup/front", "observation/image"])
def test_camera_key_takes_precedence_over_a_similar_key_in_either_order(key, other_key):
    for fields in ({key: IMAGE, other_key: OTHER_IMAGE}, {other_key: OTHER_IMAGE, key: IMAGE}):
        assert adapt_observation([FRONT], fields)[FRONT] is IMAGE


@pytest.mark.parametrize("key", [STATE, "observation/state"])
def test_state_key_takes_precedence_over_a_similar_key(key):
    fields = {FRONT: IMAGE, key: STATE_VALUE, "previous/state": np.zeros(2), "state": np.zeros(2)}
    assert adapt_observation([FRONT], fields)[STATE] is STATE_VALUE


@pytest.mark.parametrize("prefix", ["observation.images.", "observation/", ""])
def test_cameras_with_the_same_last_component_are_distinguished(prefix):
    cameras = ["observation.images.left.wrist", "observation.images.right.wrist"]
    observation = adapt_observation(cameras, {f"{prefix}left.wrist": IMAGE, f"{prefix}right.wrist": OTHER_IMAGE})
    assert observation[cameras[0]] is IMAGE
    assert observation[cameras[1]] is OTHER_IMAGE


@pytest.mark.parametrize(
    ("cameras", "keys"),
    [
        ([WRIST], ["left.wrist", "right.wrist"]),
        ([FRONT], ["observation/front", "images/front"]),
        ([FRONT], ["image", "agentview"]),
        ([FRONT, "observation.front"], ["front"]),
    ],
)
def test_ambiguous_camera_key_raises(cameras, keys):
    with pytest.raises(ObservationError, match=r"all match|more than one"):
        adapt_observation(cameras, dict.fromkeys(keys, IMAGE))


@pytest.mark.parametrize("key", ["observation/wrist_image", "wrist/image", "hand", WRIST, "goal.images.front"])
def test_wrist_or_goal_image_is_neither_used_nor_suggested_for_a_front_camera(key):
    with pytest.raises(ObservationError, match=f"--rename YOURS={FRONT}"):
        adapt_observation([FRONT], {key: IMAGE})


def test_excluded_camera_is_not_used_for_another():
    with pytest.raises(ObservationError, match="none matches"):
        adapt_observation([FRONT], {"observation/image": IMAGE}, rename={"image": ""})


def test_previous_state_is_not_used_as_the_state():
    with pytest.raises(ObservationError, match=f"--rename YOURS={STATE}"):
        make_interface([FRONT]).adapt_observation({FRONT: IMAGE, "previous/state": STATE_VALUE})


def test_guess_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("gpl"), "propagate", True)
    with caplog.at_level(logging.INFO, "gpl"):
        for _ in range(2):
            assert adapt_observation([FRONT], {"usb_camera_7": IMAGE})[FRONT] is IMAGE
    assert len({id(record) for record in caplog.records if "usb_camera_7" in record.message}) == 1


def test_extra_keys_are_ignored_and_a_camera_key_may_have_any_name():
    extra_fields = {"observation.images.depth": np.zeros((4, 4, 1)), WRIST: None, 7: "text", "info": {"step": 1}}
    batch = make_interface(["rgb_top"]).read_observations([{"rgb_top": IMAGE, STATE: STATE_VALUE, **extra_fields}])
    assert batch.images["rgb_top"].shape == (1, 3, 4, 4)
    assert batch.tasks == [""]


def test_renamed_state_keys_are_concatenated_in_order():
    rename = {"arm/gripper": STATE, "arm/joints": STATE}
    fields = {FRONT: IMAGE, "arm": {"joints": [1, 2], "gripper": 3.0}}
    assert adapt_observation([FRONT], fields, rename)[STATE].tolist() == [3, 1, 2]
    with pytest.raises(ObservationError, match="lacks arm/gripper"):
        adapt_observation([FRONT], {FRONT: IMAGE, "arm/joints": [1, 2]}, rename)


def test_exact_task_key_takes_precedence():
    assert adapt_observation([FRONT], {FRONT: IMAGE, "prompt": "other", TASK: " lift "})[TASK] == "lift"
