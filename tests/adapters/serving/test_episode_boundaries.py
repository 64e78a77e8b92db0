"""Episode detection for clients that send no episode ids, on synthetic states and times."""

import numpy as np

from lerobot_policy_gpl.serving.episode_boundaries import EpisodeBoundaryDetector


def find_start_indices(positions, prompts=None, times=None):
    """Return the indices of the requests that start an episode. The second state dimension is constant in the demos."""
    detector = EpisodeBoundaryDetector(half_ranges=[1, 0])
    prompts = prompts or ["lift"] * len(positions)
    times = times or range(len(positions))
    start_indices = []
    for index, (position, prompt, time) in enumerate(zip(positions, prompts, times, strict=True)):
        state = np.array([position, 0.01 * index])
        if detector.starts_episode(state, prompt, time):
            start_indices.append(index)
        detector.record_request(state, prompt, time, time)
    return start_indices


def test_jump_back_to_the_initial_state_starts_an_episode():
    assert find_start_indices([0, 0.5, 1, 2, 0.3, 1, 1.8, -0.2, 1]) == [0, 4, 7]


def test_rest_or_partial_retreat_does_not_start_an_episode():
    assert find_start_indices([0, 0, 0.2, 0, 1, 2, 2, 1.5, 1, 2]) == [0]


def test_gradual_return_starts_one_episode():
    assert find_start_indices([0, 1, 2, 1.5, 1, 0.7, 0.4, 0.1, 0, 0, 1]) == [0, 7]


def test_new_prompt_starts_an_episode():
    assert find_start_indices([0, 1, 2], prompts=["lift", "lift", "push"]) == [0, 2]


def test_idle_interval_is_relative_to_the_usual_interval():
    assert find_start_indices([0, 1, 2, 3, 4], times=[0, 0.1, 0.2, 2, 8]) == [0, 4]
    assert find_start_indices([0, 1, 2, 3, 4], times=[0, 6, 12, 20, 60]) == [0, 4]


def test_reset_is_detected_after_a_pause_in_mid_episode():
    assert find_start_indices([0, 1, 2, 3, 0], times=[0, 1, 20, 21, 22]) == [0, 2, 4]
