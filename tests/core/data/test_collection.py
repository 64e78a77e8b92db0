"""Collecting demos, from a scripted task with no simulator."""

import gymnasium as gym
import numpy as np
import pytest

from gpl.data.collection import MAX_CONSECUTIVE_FAILURES, MAX_FALSE_START_STEPS, collect_demos
from gpl.errors import SimulatorError
from gpl.task import ACTION, MODE, STATE

EPISODE_LENGTH = MAX_FALSE_START_STEPS + 2
MODE_ACTIONS = {"left": -1.0, "right": 1.0}


class LineEnv(gym.Env):
    """Its state is the last executed action. An episode fails if its seed is in `failing_seeds`."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    task_description = "move"
    modes = tuple(MODE_ACTIONS)
    jostle = np.zeros(1)

    def __init__(self, failing_seeds=()):
        self.failing_seeds = failing_seeds

    def reset(self, *, seed=None, options=None):
        self.scene_seed = seed
        self.step_count = 0
        return {STATE: np.zeros(1)}, {}

    def step(self, action):
        self.step_count += 1
        is_finished = self.step_count == EPISODE_LENGTH
        info = {"is_success": self.scene_seed not in self.failing_seeds}
        return {STATE: action}, 0, is_finished, False, info

    def expert(self, mode):
        return np.array([MODE_ACTIONS[mode]])

    def plan(self, mode):
        return self.expert(mode)

    def habit(self):
        return "right"


def list_scene_modes(scenes):
    scene_modes = {}
    for scene in scenes:
        scene_modes[scene.scene_seed] = [demo[0][MODE] for demo in scene.demos]
    return scene_modes


@pytest.mark.parametrize(
    ("mode_schedule", "expected_modes"),
    [
        ("turns", {10: ["left"], 12: ["right"], 13: ["left"]}),
        ("pairs", {10: ["left", "right"], 12: ["left"]}),
        ("habit", {10: ["right"], 12: ["right"], 13: ["right"]}),
    ],
)
def test_modes_follow_the_schedule_and_failed_scenes_are_skipped(mode_schedule, expected_modes):
    scenes = collect_demos(lambda: LineEnv(failing_seeds=[11]), 3, first_seed=10, mode_schedule=mode_schedule)
    assert list_scene_modes(scenes) == expected_modes


def test_resumed_collection_continues_the_schedule():
    scenes = collect_demos(LineEnv, 3, first_seed=1, collected_count=1)
    assert list_scene_modes(scenes) == {1: ["right"], 2: ["left"]}


def test_false_start_executes_another_mode_and_records_the_scheduled_one():
    (scene,) = collect_demos(LineEnv, 1, first_seed=0, false_start_fraction=1)
    (demo,) = scene.demos
    assert {frame[ACTION].item() for frame in demo} == {MODE_ACTIONS["left"]}
    assert demo[1][STATE].item() == MODE_ACTIONS["right"]
    assert demo[-1][STATE].item() == MODE_ACTIONS["left"]


def test_consecutive_failures_raise():
    failing_seeds = range(MAX_CONSECUTIVE_FAILURES)
    with pytest.raises(SimulatorError, match=f"{MAX_CONSECUTIVE_FAILURES} consecutive times at mode 'left'"):
        list(collect_demos(lambda: LineEnv(failing_seeds), 1, first_seed=0))
