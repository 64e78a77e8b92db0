"""The settings that a fit derives from its base and its demos."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpl.config import merge_configs
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.fit_choices import choose_training_steps, find_new_robot_reason
from support.small_models import save_encoder

RECIPE = {"executor": {"steps": 100, "reuse": 4}, "new_scene": {"steps": 50}}


class SingleTaskTable:
    def __init__(self, frame_count):
        self.task = np.zeros(frame_count, dtype=int)

    def __len__(self):
        return len(self.task)


@pytest.fixture(scope="module")
def policy_base():
    return open_base("pi0-nano")


def resolve_schedule(base, overrides, mode_count, frame_count=12):
    """Return the resulting `executor.steps`, `executor.reuse` and `new_scene.steps`."""
    labelling = SimpleNamespace(table=SingleTaskTable(frame_count), mode=np.arange(frame_count) % mode_count)
    step_overrides = choose_training_steps(base, labelling, merge_configs(RECIPE, overrides), merge_configs(overrides))
    config = merge_configs(RECIPE, overrides, step_overrides)
    return config.executor.steps, config.executor.reuse, config.new_scene.steps


@pytest.mark.parametrize(
    ("overrides", "mode_count", "expected"),
    [
        ({}, 2, (100, 4, 50)),
        ({}, 4, (133, 4, 67)),
        ({}, 12, (200, 4, 100)),
        ({"executor": {"steps": 7}}, 12, (7, 4, 7)),
        ({"new_scene": {"steps": 9}}, 12, (200, 4, 9)),
    ],
)
def test_policy_steps_grow_with_the_modes_unless_requested(overrides, mode_count, expected, policy_base):
    assert resolve_schedule(policy_base, overrides, mode_count) == expected


def test_only_an_encoder_scales_steps_and_reuse_with_the_frames(policy_base, tmp_path):
    encoder_base = open_base(save_encoder("dinov2", tmp_path))
    assert resolve_schedule(policy_base, {}, 2, frame_count=3600) == (100, 4, 50)
    assert resolve_schedule(encoder_base, {}, 2, frame_count=3600) == (300, 12, 150)
    assert resolve_schedule(encoder_base, {"executor": {"reuse": 5}}, 2, frame_count=3600) == (300, 5, 150)


def test_robot_setting_overrides_the_comparison_with_the_demos(policy_base):
    def find_reason(**overrides):
        values = np.random.default_rng(0).normal(size=(10, 3))  # The base was tuned on 5 dimensions.
        return find_new_robot_reason(merge_configs(overrides), policy_base.spec, values, values)

    assert find_reason() is not None
    assert find_reason(robot="known") is None
    assert "robot: new" in find_reason(robot="new")
    assert "relative actions" in find_reason(relative_actions=True)
