"""Extraction of observations from clients' messages."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpl.errors import ObservationError
from lerobot_policy_gpl.serving.observations import MAX_IMAGE_SIDE, MAX_PROMPT_LENGTH, extract_observation

FRONT_KEY = "observation.images.image"
WRIST_KEY = "observation.images.image2"
INTERFACE = SimpleNamespace(used_cameras={FRONT_KEY: "front", WRIST_KEY: "wrist"})
FRONT_IMAGE = np.zeros((4, 4, 3))
WRIST_IMAGE = np.ones((4, 4, 3))
OPENPI_MESSAGE = {
    "observation/wrist_image": WRIST_IMAGE,
    "observation/image": FRONT_IMAGE,
    "observation/state": [0],
    "prompt": "",
}
VLA_EVAL_MESSAGE = {
    "images": {"wrist": WRIST_IMAGE, "agentview": FRONT_IMAGE},
    "states": np.zeros(1),
    "task_description": "",
}


@pytest.mark.parametrize("message", [OPENPI_MESSAGE, VLA_EVAL_MESSAGE])
def test_simulator_cameras_are_matched_by_their_client_names(message):
    observation = extract_observation(message, INTERFACE)
    assert observation[FRONT_KEY] is FRONT_IMAGE
    assert observation[WRIST_KEY] is WRIST_IMAGE


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"prompt": None}, "under `prompt`"),
        ({"prompt": "a" * (MAX_PROMPT_LENGTH + 1)}, "under `prompt`"),
        ({"observation/state": ["a"]}, "numeric array"),
        ({"observation/image": np.zeros((MAX_IMAGE_SIDE + 1, 1, 3))}, "Each side"),
        ({"observation/wrist_image": None}, f"--rename YOURS={WRIST_KEY}"),
    ],
)
def test_invalid_field_raises(overrides, expected_message):
    with pytest.raises(ObservationError, match=expected_message):
        extract_observation(OPENPI_MESSAGE | overrides, INTERFACE)
