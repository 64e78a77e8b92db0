"""Finds a policy's cameras, state and task text in an observation that has another tool's keys.

Each input has a list of rules, from the exact key to the weakest guess. The first rule that matches decides, and it
must match one key only. A guess is logged once, and keys that no rule matches are ignored.
"""

import logging
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from gpl.data.cameras import CHANNEL_COUNT, SIDE_KEYWORDS, as_tensor, is_wrist_camera
from gpl.errors import ObservationError
from gpl.task import IMAGE, STATE, TASK, Observation

logger = logging.getLogger(__name__)

MAX_NESTING_DEPTH = 3
MAX_QUOTED_LENGTH = 200  # characters of an observation's keys in a message

# Leading components that only group keys: `observation/front` and `images.front` both have the name `front`.
GROUP_COMPONENTS = ("observation", "observations", "obs", "images", "pixels")
# A key with one of these words is not a current RGB image or state, so it is never guessed.
EXCLUDED_WORDS = {"goal", "target", "previous", "prev", "last", "next", "initial", "history", "action", "depth", "mask"}

STATE_NAMES = ("state", "states", "agent_pos")
DROID_STATE_NAMES = ("joint_position", "gripper_position")  # concatenated in this order
TASK_NAMES = (TASK, "prompt", "task_description")

# The names that openpi's clients and vla-eval use for any robot's main fixed camera, and for its wrist camera.
FIXED_CAMERA_NAMES = ("image", "agentview", "primary", "primary_image", "cam_high", "exterior_image_1_left")
WRIST_CAMERA_NAMES = ("wrist_image", "wrist", "wrist_image_left")
# Their names for the cameras of published datasets.
CAMERA_ALIASES = {
    "image": ("agentview",),
    "image2": WRIST_CAMERA_NAMES,
    "image_0": ("image", "primary", "primary_image"),
    "robot0_agentview_left": ("image",),
    "robot0_agentview_right": ("right_image",),
    "robot0_eye_in_hand": WRIST_CAMERA_NAMES,
    "exterior_1_left": ("exterior_image_1_left",),
    "left_wrist": ("cam_left_wrist",),
    "right_wrist": ("cam_right_wrist",),
}

type Fields = dict[str, Any]
type MatchRule = Callable[[str, str], bool]
"""Whether a key of the observation, the first argument, stands for a key of the policy."""


def flatten_observation(observation: Observation, max_depth: int = MAX_NESTING_DEPTH) -> Fields:
    """Return the values of nested mappings under keys that are joined by dots. A top-level key takes precedence."""
    fields = {}
    nested_fields = {}
    for key, value in observation.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, Mapping) and max_depth > 1:
            for nested_key, nested_value in flatten_observation(value, max_depth - 1).items():
                nested_fields[f"{key}.{nested_key}"] = nested_value
        else:
            fields[key] = value
    return nested_fields | fields


def find_task_text(fields: Fields) -> str:
    """Return the instruction without surrounding whitespace, or the empty string if there is none.

    Raises:
        ObservationError: If it is not a string, or its key is ambiguous.
    """
    for name in TASK_NAMES:
        key = _find_key(fields, name)
        if key is None or fields[key] is None:
            continue
        if not isinstance(fields[key], str):
            raise ObservationError(f"{key} must be the instruction as a string, not {type(fields[key]).__name__}.")
        return fields[key].strip()
    return ""


def find_state(fields: Fields, state_keys: Sequence[str] = ()) -> Any:
    """Return the state: the value of one key, or the concatenation of several.

    Args:
        fields: The result of `flatten_observation`.
        state_keys: The keys that the user renamed to the state, in order.

    Raises:
        ObservationError: If the state or a part of it is missing, or its key is ambiguous.
    """
    keys = _find_state_keys(fields, state_keys)
    if len(keys) == 1:
        return fields[keys[0]]
    parts = []
    for key in keys:
        part = as_tensor(key, fields[key]).cpu().float()
        if part.ndim > 1:
            raise ObservationError(f"{key} must be a number or a vector, not an array of shape {tuple(part.shape)}.")
        parts.append(part.reshape(-1))
    return torch.cat(parts).numpy()


def _find_state_keys(fields: Fields, state_keys: Sequence[str]) -> list[str]:
    renamed_keys = [_find_key(fields, key) for key in state_keys]
    if any(renamed_keys):
        if None in renamed_keys:
            missing_key = state_keys[renamed_keys.index(None)]
            raise ObservationError(f"The observation lacks {missing_key}, which was renamed to a part of {STATE}.")
        return [key for key in renamed_keys if key]

    for name in (STATE, *STATE_NAMES):
        key = _find_key(fields, name)
        if key is not None:
            return [key]

    droid_keys = [_find_key(fields, name) for name in DROID_STATE_NAMES]
    if all(droid_keys):
        guessed_keys = [key for key in droid_keys if key]
    else:
        guessed_key = _select_key(STATE, [key for key in fields if _has_suffix(key, STATE) and _can_guess(key)])
        if guessed_key is None:
            raise ObservationError(
                f"The observation has the keys [{_format_keys(fields)}], and none matches {STATE}.\n"
                f"Map each part of the state, in order, with --rename YOURS={STATE} (rename= in Python)."
            )
        guessed_keys = [guessed_key]
    _log_guess(_format_keys(guessed_keys), STATE)
    return guessed_keys


def find_images(fields: Fields, cameras: Sequence[str], unused_cameras: Collection[str] = ()) -> dict[str, Any]:
    """Return the value of each of `cameras`, without validating it.

    Args:
        fields: The result of `flatten_observation`.
        cameras: The keys of the cameras that the policy reads.
        unused_cameras: The keys of the cameras that it excludes, which never stand for another camera.

    Raises:
        ObservationError: If a camera is missing, or its key is ambiguous.
    """
    keys_by_camera: dict[str, str] = {}
    for rule in IDENTITY_RULES:
        keys_by_camera |= _match_cameras(rule, fields, cameras, keys_by_camera)
    if len(keys_by_camera) < len(cameras):
        known_names = {_get_name(camera) for camera in (*cameras, *unused_cameras)}
        candidates = [key for key in fields if _get_name(key) not in known_names and _can_guess(key)]
        for rule in _make_guess_rules(fields, cameras):
            guesses = _match_cameras(rule, candidates, cameras, keys_by_camera)
            keys_by_camera |= guesses
            for camera, key in guesses.items():
                _log_guess(_format_keys([key]), camera)
        for camera in cameras:
            if camera not in keys_by_camera:
                free_keys = [key for key in candidates if key not in keys_by_camera.values()]
                raise _make_missing_camera_error(camera, fields, free_keys)
    return {camera: fields[keys_by_camera[camera]] for camera in cameras}


def _make_guess_rules(fields: Fields, cameras: Sequence[str]) -> list[MatchRule]:
    """Return the rules for the cameras whose names the observation lacks, the most reliable first."""
    image_keys = [key for key, value in fields.items() if _is_rgb_image(value)]

    def is_alias(key: str, camera: str) -> bool:
        return _get_name(key) in CAMERA_ALIASES.get(_get_name(camera), ())

    def is_compatible(key: str, camera: str) -> bool:
        names_other_camera = key.startswith(IMAGE)  # A LeRobot key identifies one specific camera.
        return not names_other_camera and is_wrist_camera(key) == is_wrist_camera(camera)

    def has_generic_name(key: str, camera: str) -> bool:
        is_wrist = is_wrist_camera(camera)
        is_only_of_type = [is_wrist_camera(other) for other in cameras].count(is_wrist) == 1
        generic_names = WRIST_CAMERA_NAMES if is_wrist else FIXED_CAMERA_NAMES
        return is_only_of_type and _get_name(key) in generic_names and is_compatible(key, camera)

    def has_extra_prefix(key: str, camera: str) -> bool:
        return _has_suffix(key, camera) and is_compatible(key, camera)

    def is_only_image(key: str, camera: str) -> bool:
        return len(cameras) == 1 and image_keys == [key] and is_compatible(key, camera) and _has_same_sides(key, camera)

    return [is_alias, has_extra_prefix, has_generic_name, is_only_image]


def _match_cameras(
    rule: MatchRule, keys: Collection[str], cameras: Sequence[str], previous_matches: Mapping[str, str]
) -> dict[str, str]:
    """Return the key that `rule` selects for each camera, among the keys and cameras that are not matched yet."""
    free_keys = [key for key in keys if key not in previous_matches.values()]
    matches: dict[str, str] = {}
    for camera in cameras:
        if camera in previous_matches:
            continue
        selected_key = _select_key(camera, [key for key in free_keys if rule(key, camera)])
        if selected_key is None:
            continue
        if selected_key in matches.values():
            raise ObservationError(
                f"The key {_format_keys([selected_key])} matches more than one of the cameras "
                f"[{_format_keys(cameras)}]. Use those keys, or map yours with --rename (rename= in Python)."
            )
        matches[camera] = selected_key
    return matches


def _find_key(fields: Fields, target: str) -> str | None:
    """Return the key that equals `target` under the first of `IDENTITY_RULES` that matches, or None."""
    for rule in IDENTITY_RULES:
        matching_keys = [key for key in fields if rule(key, target)]
        if matching_keys:
            return _select_key(target, matching_keys)
    return None


def _select_key(target: str, matching_keys: Sequence[str]) -> str | None:
    if len(matching_keys) > 1:
        raise ObservationError(
            f"The keys [{_format_keys(matching_keys)}] all match {target}. "
            f"Send one of them, or select it with --rename YOURS={target} (rename= in Python)."
        )
    return matching_keys[0] if matching_keys else None


def _split_key(key: str) -> list[str]:
    return re.split(r"[/.]", key)


def _get_name(key: str) -> str:
    """Return `left.wrist` for both `observation/left/wrist` and `observation.images.left.wrist`."""
    components = _split_key(key)
    while len(components) > 1 and components[0] in GROUP_COMPONENTS:
        del components[0]
    return ".".join(components)


def _get_words(key: str) -> set[str]:
    return set(re.findall(r"[a-z]+", key.casefold()))


def _has_same_components(key: str, target: str) -> bool:
    return _split_key(key) == _split_key(target)


def _has_same_name(key: str, target: str) -> bool:
    return _get_name(key) == _get_name(target)


def _has_suffix(key: str, target: str) -> bool:
    return _get_name(key).endswith(f".{_get_name(target)}")


def _has_same_sides(key: str, target: str) -> bool:
    return all((side in key) == (side in target) for side in SIDE_KEYWORDS)


def _can_guess(key: str) -> bool:
    return EXCLUDED_WORDS.isdisjoint(_get_words(key))


def _is_rgb_image(value: Any) -> bool:
    shape: Sequence[int] = getattr(value, "shape", ())
    return len(shape) == 3 and CHANNEL_COUNT in (shape[0], shape[2])


def _format_keys(keys: Collection[str]) -> str:
    return ", ".join(keys)[:MAX_QUOTED_LENGTH]


@lru_cache(maxsize=256)  # A repeated call logs nothing.
def _log_guess(source: str, target: str) -> None:
    logger.info(f"Reading {target} from the observation's {source}. To use another key, set --rename YOURS={target}.")


def _make_missing_camera_error(camera: str, fields: Fields, free_keys: Sequence[str]) -> ObservationError:
    """Return an error that suggests one of `free_keys` only if it is the single image of the camera's type."""
    image_keys = [key for key, value in fields.items() if _is_rgb_image(value)]
    similar_keys = [key for key in image_keys if key in free_keys and is_wrist_camera(key) == is_wrist_camera(camera)]
    source_key = _format_keys(similar_keys) if len(similar_keys) == 1 else "YOURS"
    option = shlex.quote(f"{source_key}={camera}")
    return ObservationError(
        f"The observation has the RGB images [{_format_keys(image_keys)}], and none matches the camera {camera}.\n"
        f"Send that camera, or map its key with --rename {option} (rename= in Python)."
    )


IDENTITY_RULES: tuple[MatchRule, ...] = (str.__eq__, _has_same_components, _has_same_name)
