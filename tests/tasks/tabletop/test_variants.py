"""Scene variants, and the SCARA task."""

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.task import STATE
from gpl_tasks import TABLETOP_STEP_LIMITS
from gpl_tasks.appearance import DISTRACTOR_COUNT
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA
from support.experts import collect_expert_rollouts

SCARA_TASK = "gpl_tasks:gpl-variant/scara"


def run_first_steps(task):
    """Return the initial image of a fixed scene, and the states after the expert's first three steps."""
    with make_env_factory(task)() as env:
        initial_observation, _ = env.reset(seed=3)
        mode = env.unwrapped.modes[0]
        states = []
        for _ in range(3):
            observation, *_ = env.step(env.unwrapped.expert(mode))
            states.append(observation[STATE])
    return initial_observation[CAMERA], states


@pytest.mark.parametrize("task", TABLETOP_STEP_LIMITS)
def test_variant_changes_the_image_and_not_the_physics(task):
    default_image, default_states = run_first_steps(task)
    image, states = run_first_steps(f"{task}@variant1")
    same_variant_image, _ = run_first_steps(f"{task} @Variant-1")
    other_variant_image, _ = run_first_steps(f"{task}@variant2")
    np.testing.assert_allclose(states, default_states, atol=1e-6)
    np.testing.assert_array_equal(image, same_variant_image)
    assert (image != default_image).mean() > 0.9
    assert (image != other_variant_image).mean() > 0.9


def test_distractors_move_between_episodes_and_keep_their_colors():
    positions = []
    colors = []
    with make_env_factory("two-cubes@variant0@96px")() as env:
        for seed in (0, 1):
            observation, _ = env.reset(seed=seed)
            assert observation[CAMERA].shape == (96, 96, 3)
            positions.append(env.unwrapped.data.geom_xpos[-DISTRACTOR_COUNT:, :2].copy())
            colors.append(env.unwrapped.model.geom_rgba[-DISTRACTOR_COUNT:].copy())
    displacements = np.linalg.norm(positions[0] - positions[1], axis=1)
    assert (displacements > 0.005).all()
    np.testing.assert_array_equal(colors[0], colors[1])


@pytest.mark.parametrize("mode", ["left", "right"])
def test_scara_expert_lifts_the_requested_disc(mode):
    rollouts = collect_expert_rollouts(f"{SCARA_TASK}@variant1", mode, episode_count=5)
    assert [rollout.success for rollout in rollouts] == [True] * 5
    assert {rollout.info["executed_mode"] for rollout in rollouts} == {mode}


@pytest.mark.long
def test_scara_modes_are_clustered_across_an_oblique_density_gap(tmp_path):
    dataset = gpl.record(SCARA_TASK, 50, tmp_path / "demos", seed=1477000)
    episodes_by_mode = gpl.inspect(dataset, config={"modes": "cluster"}).tasks[0].modes
    even_episodes = list(range(0, 50, 2))
    odd_episodes = list(range(1, 50, 2))
    assert sorted(map(list, episodes_by_mode.values())) == [even_episodes, odd_episodes]
