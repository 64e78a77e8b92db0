"""Camera images, and the assignment of cameras to a base's slots."""

import math
import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from gpl.backbone import BackboneSpec
from gpl.errors import ConfigError, ObservationError

UNUSED_SLOT = ""
CHANNEL_COUNT = 3
SIDE_KEYWORDS = ("left", "right")
WRIST_KEYWORDS = ("wrist", "hand", "gripper", "image2")  # LeRobot's LIBERO datasets call the wrist camera image2.
FIXED_KEYWORDS = ("view", "exterior")


def as_tensor(key: str, value: Any) -> Tensor:
    """Return a tensor without its gradient, or a copy of any other array-like value as a tensor.

    Raises:
        ObservationError: If `value`, which is the observation's `key`, is not a numeric array.
    """
    if isinstance(value, Tensor):
        return value.detach()
    if value is None:
        raise ObservationError(f"{key} is None, so no action was computed. Check that sensor.")
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise ObservationError(f"{key} must be a numeric array, but this {type(value).__name__} is not.") from error


def check_finite(key: str, values: Sequence[float]) -> None:
    """Raise `ObservationError`, naming the observation's `key`, if one of `values` is NaN or infinite."""
    if not all(map(math.isfinite, values)):
        raise ObservationError(f"{key} contains NaN or infinity, so no action was computed. Check that sensor.")


def read_image(key: str, value: Any, device: torch.device | str) -> Shaped[Tensor, "3 height width"]:
    """Validate one image and move it to `device`.

    Args:
        key: The camera's key, for error messages.
        value: An RGB image with its channels first or last, as uint8 or as floats in [0, 1].
        device: The device of the result.

    Returns:
        The image with its channels first: as uint8 if `value` is, and otherwise as float32.

    Raises:
        ObservationError: If the shape or the values are invalid.
    """
    image = as_tensor(key, value)
    if image.ndim > 3:
        raise ObservationError(
            f"{key} has shape {tuple(image.shape)}, but an observation has one image. Remove the batch dimension."
        )
    has_channel_axis = image.ndim == 3 and CHANNEL_COUNT in (image.shape[0], image.shape[2])
    if not has_channel_axis or image.numel() == 0:
        raise ObservationError(
            f"{key} must be one RGB image of shape (height, width, 3) or (3, height, width), not {tuple(image.shape)}."
        )
    if image.dtype == torch.uint8:
        image = image.to(device)
    else:
        image = image.float().to(device)
        _check_pixel_range(key, image)
    if image.shape[0] == CHANNEL_COUNT:
        return image
    return image.permute(2, 0, 1)


def _check_pixel_range(key: str, image: Tensor) -> None:
    extremes = torch.stack(image.aminmax()).tolist()  # NaN propagates to both.
    check_finite(key, extremes)
    minimum, maximum = extremes
    if minimum < 0 or maximum > 1:
        raise ObservationError(
            f"{key} must be uint8 or floats in [0, 1], but its values range from {minimum:g} to {maximum:g}. "
            "Convert values from 0 to 255 to uint8."
        )


def read_float_image(key: str, value: Any, device: torch.device | str = "cpu") -> Float[Tensor, "3 height width"]:
    """Validate one image as `read_image` does, and return it as float32 in [0, 1]."""
    return scale_pixels(read_image(key, value, device))


def scale_pixels(image: Tensor) -> Float[Tensor, "3 height width"]:
    """Return a result of `read_image` as float32 in [0, 1]."""
    return image / 255 if image.dtype == torch.uint8 else image


def map_cameras(spec: BackboneSpec, cameras: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Assign each camera to one of a base's slots.

    A base that was tuned to a robot accepts only its known camera keys. Under a generic base, the other cameras
    fill the free slots by the similarity of their names, so that a wrist camera gets a wrist slot.

    Args:
        spec: The base's specification.
        cameras: The dataset's camera keys.
        rename: From a camera key to a key or slot that the base knows, or to `UNUSED_SLOT`.

    Returns:
        The slot of each camera, in the order of `cameras`.

    Raises:
        ConfigError: If a key of `rename` is not in `cameras`, no camera is used, or two cameras share a slot.
        ObservationError: If a camera cannot be assigned to a slot.
    """
    unknown_keys = [key for key in rename if key not in cameras]
    if unknown_keys:
        camera_list = ", ".join(cameras)
        raise ConfigError(f"Cannot rename {unknown_keys[0]}: the dataset's cameras are {camera_list}.")

    known_slots = {slot: slot for slot in (*spec.slots, UNUSED_SLOT)}
    known_slots.update(spec.renames)
    camera_slots = {}
    unassigned_keys = []
    for key in cameras:
        renamed_key = rename.get(key, key)
        if renamed_key in known_slots:
            camera_slots[key] = known_slots[renamed_key]
        else:
            unassigned_keys.append(key)

    if unassigned_keys:
        free_slots = [slot for slot in spec.slots if slot not in camera_slots.values()]
        is_tuned_base = spec.state_scale is not None
        has_unknown_rename_target = any(key in rename for key in unassigned_keys)
        if is_tuned_base or has_unknown_rename_target or len(unassigned_keys) > len(free_slots):
            used_keys = [key for key, slot in spec.renames.items() if slot != UNUSED_SLOT]
            raise make_camera_mismatch_error(cameras, used_keys or list(spec.slots), rename)
        camera_slots |= _assign_by_similarity(unassigned_keys, free_slots)

    check_slots(camera_slots)
    return {key: camera_slots[key] for key in cameras}


def _assign_by_similarity(keys: Sequence[str], slots: Sequence[str]) -> dict[str, str]:
    """Assign greedily, the most similar pair first. Ties go to the earliest key and slot."""
    remaining_keys = list(keys)
    free_slots = list(slots)
    camera_slots = {}
    while remaining_keys and free_slots:
        pairs = product(remaining_keys, free_slots)
        key, slot = max(pairs, key=lambda pair: _compute_similarity(*pair))
        camera_slots[key] = slot
        remaining_keys.remove(key)
        free_slots.remove(slot)
    return camera_slots


def _compute_similarity(key: str, slot: str) -> tuple[bool, bool]:
    """Return a sort key: whether the names agree on being a wrist camera, and whether they name the same side."""
    has_same_side = any(side in key.casefold() and side in slot.casefold() for side in SIDE_KEYWORDS)
    return is_wrist_camera(key) == is_wrist_camera(slot), has_same_side


def is_wrist_camera(key: str) -> bool:
    """Return whether a camera's key or slot indicates that it is mounted on an arm."""
    key = key.casefold()
    has_side = any(side in key for side in SIDE_KEYWORDS)
    is_fixed = any(keyword in key for keyword in FIXED_KEYWORDS)
    names_arm = has_side and not is_fixed  # "left" is an arm's camera, and "left_view" a fixed one.
    return names_arm or any(keyword in key for keyword in WRIST_KEYWORDS)


def check_slots(camera_slots: Mapping[str, str]) -> None:
    """Raise `ConfigError` unless `camera_slots` uses at least one slot, and none twice."""
    used_slots = [slot for slot in camera_slots.values() if slot != UNUSED_SLOT]
    if not used_slots or len(set(used_slots)) < len(used_slots):
        raise ConfigError(
            f"At least one camera must be used, and no two may share a slot. The camera map is {camera_slots}."
        )


def make_camera_mismatch_error(
    actual_keys: Sequence[str], expected_keys: Sequence[str], rename: Mapping[str, str] | None = None
) -> ObservationError:
    """Return an error that lists both sets of cameras, and the `--rename` options that map or exclude every camera.

    Args:
        actual_keys: The cameras of the dataset.
        expected_keys: The cameras that the policy reads.
        rename: The user's options. The suggestion keeps the valid ones.
    """
    rename = rename or {}
    valid_targets = (*expected_keys, UNUSED_SLOT)
    targets = {key: key for key in actual_keys if key in expected_keys and key not in rename.values()}
    targets |= {key: target for key, target in rename.items() if target in valid_targets}
    unmapped_keys = [key for key in actual_keys if key not in targets]
    missing_keys = [key for key in expected_keys if key not in targets.values()]
    targets |= dict.fromkeys(unmapped_keys, UNUSED_SLOT) | _assign_by_similarity(unmapped_keys, missing_keys)

    assignments = [f"{key}={target}" for key, target in targets.items() if key != target or key in rename]
    options = " ".join(f"--rename {shlex.quote(assignment)}" for assignment in assignments)
    advice = f"Map them (rename= in Python; an empty right side excludes a camera) with: {options}"
    if not assignments:
        advice = f"Use a dataset that has {', '.join(missing_keys)}."
    return ObservationError(
        f"The input has the cameras [{', '.join(actual_keys)}], but the policy expects [{', '.join(expected_keys)}].\n"
        f"{advice}"
    )
