"""Converts the messages of other tools' clients to observations with the agent's keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpl.data.robot import RobotInterface
from gpl.errors import ObservationError
from gpl.task import STATE, TASK, Observation

MAX_PROMPT_LENGTH = 1000  # characters
MAX_IMAGE_SIDE = 4096  # pixels
MAX_QUOTED_LENGTH = 200  # characters of a client's keys in an error message

STATE_NAMES = ("state", "states")
PROMPT_NAMES = ("prompt", "task", "task_description")
WRIST_CAMERA_NAMES = ("wrist_image", "wrist")
# The names of the simulators' cameras in openpi's scripts and in vla-eval.
CAMERA_ALIASES = {
    "image": ("agentview",),
    "image2": WRIST_CAMERA_NAMES,
    "image_0": ("image", "primary", "primary_image"),
    "robot0_agentview_left": ("image",),
    "robot0_eye_in_hand": WRIST_CAMERA_NAMES,
    "robot0_agentview_right": ("right_image",),
}


def extract_observation(message: Mapping[Any, Any], interface: RobotInterface) -> Observation:
    """Return the observation in a client's message. Cameras that the policy does not use are ignored.

    Args:
        message: The decoded message. Its keys are matched by their last component.
        interface: The policy's cameras.

    Raises:
        ObservationError: If the prompt, the state or a camera is missing or invalid.
    """
    fields = _index_fields(message)
    prompt = _extract_prompt(fields)
    state = _extract_state(fields)
    images = _extract_images(fields)
    observation: dict[str, Any] = {STATE: state, TASK: prompt}
    camera_keys = interface.used_cameras
    for camera_key in camera_keys:
        observation[camera_key] = _find_image(images, camera_key, len(camera_keys))
    return observation


def _get_last_component(key: str) -> str:
    """Return `wrist_image` for both `observation/wrist_image` and `observation.images.wrist_image`."""
    return re.split(r"[/.]", key)[-1]


def _index_fields(message: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the values of `message`, and of a map under its key `images`, by the last components of their keys."""
    fields = dict(message)
    nested_images = message.get("images")
    if isinstance(nested_images, dict):
        fields.update(nested_images)
    return {_get_last_component(key): value for key, value in fields.items() if isinstance(key, str)}


def _get_first_value(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Return the value of the first of `names` that is in `fields`, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def _extract_prompt(fields: Mapping[str, Any]) -> str:
    prompt = _get_first_value(fields, PROMPT_NAMES)
    if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT_LENGTH:
        raise ObservationError(
            f"A request needs its instruction under `prompt`, as a string of at most {MAX_PROMPT_LENGTH} characters."
        )
    return prompt


def _extract_state(fields: Mapping[str, Any]) -> np.ndarray:
    state = _get_first_value(fields, STATE_NAMES)
    if isinstance(state, list):
        state = np.asarray(state)
    if not isinstance(state, np.ndarray) or state.dtype.kind not in "iuf":
        raise ObservationError("A request needs the robot's state under `observation/state`, as a numeric array.")
    return state


def _extract_images(fields: Mapping[str, Any]) -> dict[str, np.ndarray]:
    images = {}
    for name, value in fields.items():
        if not isinstance(value, np.ndarray) or value.ndim != 3:
            continue
        if not all(0 < side <= MAX_IMAGE_SIDE for side in value.shape):
            raise ObservationError(
                f"The image {name[:MAX_QUOTED_LENGTH]!r} has shape {value.shape}. "
                f"Each side must be from 1 to {MAX_IMAGE_SIDE} pixels."
            )
        images[name] = value
    return images


def _find_image(images: Mapping[str, np.ndarray], camera_key: str, camera_count: int) -> np.ndarray:
    """Return the image of `camera_key`. A policy with one camera accepts a single image under any name."""
    camera_name = _get_last_component(camera_key)
    accepted_names = [camera_name, *CAMERA_ALIASES.get(camera_name, ())]
    if camera_count == 1 and len(images) == 1:
        accepted_names.extend(images)
    image = _get_first_value(images, accepted_names)
    if image is None:
        image_names = ", ".join(images)[:MAX_QUOTED_LENGTH]
        raise ObservationError(
            f"The request has the images [{image_names}], and none matches the policy's camera {camera_key}.\n"
            f"Start the server with --rename YOURS={camera_key}."
        )
    return image
