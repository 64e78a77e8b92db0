"""A live image's aspect ratio, against that of the demos."""

import numpy as np
import pytest
import torch

from gpl.data.image_format import ImageFormat
from gpl.errors import ObservationError
from gpl.runs.manifest import Manifest
from gpl.task import STATE
from support.constants import CAMERA, STORED_DIRECTORY
from support.openpi_requests import make_interface, pad_to_square


def make_image(height, width):
    return np.full((height, width, 3), 255, np.uint8)


def read_image(interface, image):
    observation = {CAMERA: image, STATE: np.zeros(len(interface.state))}
    (images,) = interface.read_observations([observation]).images.values()
    return images[0]


@pytest.mark.parametrize("size", [(480, 640), (240, 320), (96, 127)])
def test_any_resolution_with_the_demo_aspect_ratio_is_accepted(size):
    interface = make_interface([CAMERA], image_size=(480, 640))
    assert read_image(interface, make_image(*size)).shape == (3, *size)


@pytest.mark.parametrize("size", [(224, 224), (360, 640), (640, 480)])
def test_other_aspect_ratio_raises_with_both_shapes(size):
    interface = make_interface([CAMERA], image_size=(480, 640))
    with pytest.raises(ObservationError, match=f"{size[0]} × {size[1]} .* 480 × 640"):
        read_image(interface, make_image(*size))


@pytest.mark.parametrize(("size", "expected_size"), [((480, 640), (168, 224)), ((333, 200), (224, 134))])
def test_openpi_padding_is_removed(size, expected_size):
    image = read_image(make_interface([CAMERA], image_size=size), pad_to_square(make_image(*size)))
    assert torch.equal(image, torch.ones(3, *expected_size))


@pytest.mark.parametrize("demo_size", [(480, 640), (256, 256)])
def test_padded_image_of_another_aspect_ratio_raises(demo_size):
    with pytest.raises(ObservationError, match="126 × 224 without its padding"):
        read_image(make_interface([CAMERA], image_size=demo_size), pad_to_square(make_image(360, 640)))


def test_padding_is_kept_if_the_demos_have_it():
    image = torch.from_numpy(pad_to_square(make_image(360, 640))).permute(2, 0, 1) / 255
    assert ImageFormat.from_image(image).remove_padding(CAMERA, image) is image


def test_black_or_partly_black_image_is_not_treated_as_padded():
    interface = make_interface([CAMERA], image_size=(64, 64))
    image = make_image(64, 64)
    for black_row_count in (32, 64):
        image[:black_row_count] = 0
        assert read_image(interface, image).shape == (3, 64, 64)


@pytest.mark.parametrize("run_format", [2, 3, 4])
def test_stored_run_takes_its_image_size_from_the_policy_config(run_format):
    interface = Manifest.from_directory(STORED_DIRECTORY / f"run-{run_format}").interface
    with pytest.raises(ObservationError, match=r"48 × 64 .* 64 × 64"):
        read_image(interface, make_image(48, 64))
