"""Helpers for the tests of the simulators."""

import numpy as np

from gpl.task import STATE, get_camera_keys

SIMULATOR_TASKS = {
    "libero": "libero/two-bowls@small",
    "simpler": "simpler/two-cubes@small",
    "robocasa": "robocasa/two-drawers@small",
}
OPEN_COMMANDS = {"libero": -1, "simpler": 1, "robocasa": 0.4}
CLOSE_COMMANDS = {"libero": 1, "simpler": 0, "robocasa": 0.5}


def repeat_action(env, values_by_index, step_count=6):
    """Reset `env`, repeat one action, and return the initial and the final state.

    The action is zero with the gripper open, except for `values_by_index`.
    """
    action = np.zeros(env.action_space.shape, np.float32)
    action[-1] = OPEN_COMMANDS[env.unwrapped.simulator]
    for index, value in values_by_index.items():
        action[index] = value
    initial_observation, _ = env.reset(seed=0)
    for _ in range(step_count):
        observation, *_ = env.step(action)
    return initial_observation[STATE], observation[STATE]


def get_image(observation):
    """Return the first camera's image, as floats from 0 to 255."""
    first_camera = get_camera_keys(observation)[0]
    return observation[first_camera].astype(float)
