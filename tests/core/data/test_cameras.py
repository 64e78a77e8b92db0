"""Image validation, and the assignment of cameras to slots."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpl.data.cameras import UNUSED_SLOT, map_cameras, read_float_image
from gpl.errors import ConfigError, ObservationError
from gpl.nn.normalization import Normalizer
from support.generic_spec import GENERIC_SLOTS, GENERIC_SPEC

BASE_SLOT, LEFT_SLOT, RIGHT_SLOT = GENERIC_SLOTS


@pytest.mark.parametrize(
    "expected_slots",
    [
        {"right": RIGHT_SLOT, "top": BASE_SLOT, "left": LEFT_SLOT},
        {"wrist": LEFT_SLOT, "front": BASE_SLOT},
        {"hand": LEFT_SLOT, "left_view": BASE_SLOT},
        {"exterior_image_1_left": BASE_SLOT, "wrist_image_left": LEFT_SLOT},
        {"cam_1": BASE_SLOT, "cam_2": LEFT_SLOT},
        {RIGHT_SLOT: RIGHT_SLOT},
    ],
)
def test_generic_base_assigns_slots_by_camera_name(expected_slots):
    camera_slots = map_cameras(GENERIC_SPEC, list(expected_slots), {})
    assert list(camera_slots.items()) == list(expected_slots.items())


def test_more_cameras_than_slots_requires_excluding_one():
    cameras = ["a", "b", "c", "d"]
    with pytest.raises(ObservationError, match="--rename"):
        map_cameras(GENERIC_SPEC, cameras, {})
    camera_slots = map_cameras(GENERIC_SPEC, cameras, {"b": UNUSED_SLOT})
    assert camera_slots["b"] == UNUSED_SLOT


@pytest.mark.parametrize("state_scale", [None, Normalizer(center=(0,), spread=(1,))])
@pytest.mark.parametrize(
    ("rename", "expected_camera"), [({}, "top view"), ({"left": UNUSED_SLOT}, "top view"), ({"left": "front"}, "left")]
)
def test_suggested_options_map_three_cameras_to_one_slot(state_scale, rename, expected_camera):
    spec = replace(GENERIC_SPEC, slots=("front",), state_scale=state_scale)
    cameras = ["left", "top view", "right"]
    with pytest.raises(ObservationError) as error:
        map_cameras(spec, cameras, rename)
    _, _, options = str(error.value).rpartition("with: ")
    suggested_rename = dict(assignment.split("=") for assignment in shlex.split(options)[1::2])
    expected_slots = dict.fromkeys(cameras, UNUSED_SLOT) | {expected_camera: "front"}
    assert map_cameras(spec, cameras, suggested_rename) == expected_slots


def test_tuned_base_accepts_only_its_camera_keys():
    state_normalizer = Normalizer(center=(0,), spread=(1,))
    spec = replace(GENERIC_SPEC, state_scale=state_normalizer, renames={"front": BASE_SLOT})
    with pytest.raises(ObservationError, match="--rename top=front"):
        map_cameras(spec, ["top"], {})
    assert map_cameras(spec, ["top"], {"top": "front"}) == {"top": BASE_SLOT}


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"c": BASE_SLOT}, "Cannot rename c"),
        ({"a": BASE_SLOT, "b": BASE_SLOT}, "share a slot"),
        ({"a": UNUSED_SLOT, "b": UNUSED_SLOT}, "At least one camera"),
    ],
)
def test_invalid_rename_raises(rename, message):
    with pytest.raises(ConfigError, match=message):
        map_cameras(GENERIC_SPEC, ["a", "b"], rename)


def test_uint8_channels_last_image_is_converted_to_float_channels_first():
    pixels = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    expected_image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
    assert torch.equal(read_float_image("front", pixels), expected_image)
    assert torch.equal(read_float_image("front", expected_image), expected_image)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((4, 5)), r"not \(4, 5\)"),
        (np.zeros((0, 5, 3)), r"not \(0, 5, 3\)"),
        (np.full((4, 5, 3), 255.0), "from 255 to 255"),
        (np.full((4, 5, 3), np.nan), "NaN"),
        (None, "is None"),
        ("frame.png", "numeric array"),
        (np.zeros((1, 4, 5, 3), np.uint8), "batch dimension"),
    ],
)
def test_invalid_image_error_names_the_key_and_the_cause(image, message):
    with pytest.raises(ObservationError, match=f"front .*{message}"):
        read_float_image("front", image)
