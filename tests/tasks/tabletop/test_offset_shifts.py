"""The shifts that no choice of mode avoids."""

import numpy as np
import pytest

from gpl_tasks.bar import Bar
from gpl_tasks.grasp_angle import GraspAngle
from gpl_tasks.tabletop import BUMP_ANGLE, CAMERA
from support.experts import collect_expert_rollouts


@pytest.mark.parametrize("shift", [None, "heavy-end"])
def test_expert_lifts_the_bar_at_its_center_of_mass(shift):
    rollouts = collect_expert_rollouts("bar@16px", "lift", 4, shift)
    assert all(rollout.success and rollout.info["executed_mode"] == "lift" for rollout in rollouts)


@pytest.mark.parametrize("distance", [0, -0.035])
def test_heavy_bar_cannot_be_lifted_at_its_middle_or_its_other_end(monkeypatch, distance):
    grasp_offset = np.array([0, distance])
    monkeypatch.setattr(Bar, "place", lambda task, name: task.data.body(name).xpos[:2] + grasp_offset)
    assert all(rollout.success for rollout in collect_expert_rollouts("bar@16px", "lift", 3))
    assert not any(rollout.success for rollout in collect_expert_rollouts("bar@16px", "lift", 3, "heavy-end"))


def test_weight_is_invisible():
    light_observation, _ = Bar(variant=0).reset(seed=0)
    heavy_observation, _ = Bar("heavy-end", variant=0).reset(seed=0)
    np.testing.assert_array_equal(heavy_observation[CAMERA], light_observation[CAMERA])


@pytest.mark.parametrize(("direction", "expected_motion"), [(0, [-1, 0]), (np.pi / 2, [0, 1])])
def test_bump_moves_the_image_away_from_its_direction_and_not_the_scene(direction, expected_motion):
    task = GraspAngle()
    bumped_task = GraspAngle("camera-bumped", shift_direction=direction)
    observation, _ = task.reset(seed=0)
    bumped_observation, _ = bumped_task.reset(seed=0)
    np.testing.assert_array_equal(bumped_task.data.qpos, task.data.qpos)
    assert (bumped_observation[CAMERA] != observation[CAMERA]).any()

    origin = np.zeros((1, 3))
    (motion,) = bumped_task.camera.project_points(origin) - task.camera.project_points(origin)
    pixels_per_radian = task.camera.size / np.radians(task.model.camera("front").fovy[0])
    np.testing.assert_allclose(motion / pixels_per_radian / BUMP_ANGLE, expected_motion, atol=0.05)
