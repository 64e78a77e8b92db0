"""The requests of openpi's example clients, and robot interfaces that need no checkpoint."""

import numpy as np
from PIL import Image

from gpl.data.image_format import ImageFormat
from gpl.data.robot import RobotInterface
from gpl.nn.normalization import Normalizer

CLIENT_IMAGE_SIDE = 224
ALOHA_CAMERAS = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")


def pad_to_square(image, side=CLIENT_IMAGE_SIDE):
    """Resize a channels-last image to fit a square, and center it on zeros, as openpi's clients do."""
    height, width, _ = image.shape
    resized_height = height * side // max(height, width)
    resized_width = width * side // max(height, width)
    resized_image = Image.fromarray(image).resize((resized_width, resized_height), Image.Resampling.BILINEAR)
    top = (side - resized_height) // 2
    left = (side - resized_width) // 2
    padded_image = np.zeros((side, side, 3), np.uint8)
    padded_image[top : top + resized_height, left : left + resized_width] = resized_image
    return padded_image


def build_libero_request(image, wrist_image, state, prompt):
    return {
        "observation/image": pad_to_square(image),
        "observation/wrist_image": pad_to_square(wrist_image),
        "observation/state": state.astype(np.float64),
        "prompt": prompt,
    }


def build_aloha_request(image, wrist_image, state, prompt):
    """Its images are channels-first, and it has no prompt."""
    images = dict.fromkeys(ALOHA_CAMERAS, wrist_image) | {"cam_high": image}
    return {
        "state": state.astype(np.float64),
        "images": {name: pad_to_square(pixels).transpose(2, 0, 1) for name, pixels in images.items()},
    }


def build_droid_request(image, wrist_image, state, prompt):
    return {
        "observation/exterior_image_1_left": pad_to_square(image),
        "observation/wrist_image_left": pad_to_square(wrist_image),
        "observation/joint_position": state[:-1].astype(np.float64),
        "observation/gripper_position": state[-1:].astype(np.float64),
        "prompt": prompt,
    }


REQUEST_BUILDERS = (build_libero_request, build_aloha_request, build_droid_request)


def make_interface(camera_keys, state_size=2, image_size=None):
    """Return an interface whose slots are `camera_keys`, and whose demos have images of `image_size`, if given."""
    normalizer = Normalizer(center=(0,) * state_size, spread=(1,) * state_size)
    image_formats = {}
    if image_size is not None:
        height, width = image_size
        image_formats = dict.fromkeys(camera_keys, ImageFormat(height=height, width=width, has_black_edge=False))
    return RobotInterface(
        cameras={key: key for key in camera_keys},
        state=normalizer,
        action=normalizer,
        state_range=normalizer,
        least_state_norm=0,
        image_formats=image_formats,
    )
