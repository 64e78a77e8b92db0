"""The task `two-cubes`, and the tabletop's conventions and camera."""

import gc
import os
import subprocess
import sys
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from gpl.task import STATE
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA
from support.experts import collect_expert_rollouts

GAP_INDEX = 4
CLOSE_ACTION = np.float32([0, 0, 0, 0, 1])
RAISE_ACTION = np.float32([0, 0, 1, 0, -1])
DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
OPENGL_LIBRARIES = ("libGL.", "libEGL", "libOSMesa", "libOpenGL")
RENDER_PROGRAM = f"""
import pathlib, gymnasium
observation, _ = gymnasium.make("gpl_tasks:gpl/two-cubes").reset(seed=0)
print(observation["{CAMERA}"].std())
print(pathlib.Path("/proc/self/maps").read_text())
"""


def count_visible_cubes(image):
    red, green, _ = image.astype(int).transpose(2, 0, 1)
    image_halves = np.hsplit(red > 2 * green, 2)
    return sum(half.any() for half in image_halves)


def get_cube_positions(task):
    return np.array([task.place(mode) for mode in task.modes])


def test_env_passes_the_gymnasium_checker_and_observes_only_the_camera_and_state(make_env):
    with make_env() as env:
        check_env(env.unwrapped, skip_render_check=True)
        observation, _ = env.reset()
    assert set(observation) == {CAMERA, STATE}


@pytest.mark.parametrize(
    ("shift", "mode", "episode_count", "min_rate", "max_rate"),
    [
        (None, "left", 20, 1, 1),
        (None, "right", 20, 1, 1),
        ("left-unreliable", "left", 200, 0.13, 0.27),
        ("left-unreliable", "right", 200, 0.85, 0.95),
    ],
)
@pytest.mark.long
def test_expert_success_rate(shift, mode, episode_count, min_rate, max_rate):
    rollouts = collect_expert_rollouts("two-cubes@16px", mode, episode_count, shift)
    success_rate = np.mean([rollout.success for rollout in rollouts])
    assert min_rate <= success_rate <= max_rate
    assert {rollout.info["executed_mode"] for rollout in rollouts} == {mode}


def test_slippery_cube_does_not_change_the_image(make_env):
    with make_env() as env, make_env_factory("two-cubes", "left-unreliable")() as shifted_env:
        for seed in range(5):
            observation, _ = env.reset(seed=seed)
            shifted_observation, _ = shifted_env.reset(seed=seed)
            np.testing.assert_array_equal(observation[CAMERA], shifted_observation[CAMERA])


def test_positive_finger_command_closes_the_gap(make_env):
    with make_env() as env:
        initial_observation, _ = env.reset(seed=0)
        for _ in range(10):
            observation, *_ = env.step(CLOSE_ACTION)
    assert initial_observation[STATE][GAP_INDEX] > 0.07
    assert observation[STATE][GAP_INDEX] < 0.01


@pytest.mark.parametrize(
    ("shift", "expected_visible_count", "expected_moved_count"),
    [("hidden", 0, 0), ("moved", 2, 1), ("removed", 1, 1)],
)
def test_disturbance_takes_effect_at_the_requested_step(shift, expected_visible_count, expected_moved_count):
    with gym.make("gpl_tasks:gpl/two-cubes", shift=shift, when=3) as env:
        env.reset(seed=0)
        initial_positions = get_cube_positions(env.unwrapped)
        visible_counts = []
        for _ in range(3):
            observation, *_ = env.step(RAISE_ACTION)
            visible_counts.append(count_visible_cubes(observation[CAMERA]))
        displacements = np.linalg.norm(get_cube_positions(env.unwrapped) - initial_positions, axis=1)
    assert visible_counts == [2, 2, expected_visible_count]
    assert (displacements > 0.039).sum() == expected_moved_count


def test_closed_envs_are_garbage_collected(make_env):
    references = []
    for seed in range(12):
        with make_env() as env:
            observation, _ = env.reset(seed=seed)
            assert observation[CAMERA].std() > 10
            references.append(weakref.ref(env.unwrapped))
    del env
    gc.collect()
    assert all(reference() is None for reference in references)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rendering_needs_no_display_and_loads_no_opengl_library():
    environment = {name: value for name, value in os.environ.items() if name not in DISPLAY_VARIABLES}
    stdout = subprocess.check_output([sys.executable, "-c", RENDER_PROGRAM], env=environment, text=True)
    pixel_std, _, memory_map = stdout.partition("\n")
    assert float(pixel_std) > 10
    assert "mujoco" in memory_map
    assert [name for name in OPENGL_LIBRARIES if name in memory_map] == []
