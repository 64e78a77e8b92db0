"""The selection of plans and modes for a fit."""

import numpy as np
import pandas as pd
import pytest

import lerobot_policy_gpl as gpl
from gpl.config import FitConfig
from gpl.fitting.labelling import Labelling
from gpl.plans import autoencoder
from lerobot_policy_gpl.dataset import LeRobotDemos
from support.constants import QUICK_FIT_CONFIG
from support.datasets import edit_frames
from support.files import copy_directory
from support.pick_and_place import make_table
from support.plan_functions import get_final_state

TWO_ANGLES = [{"yaw": 0}, {"yaw": 1.57}]
TWO_OBJECTS = [{"object_offset": -0.25}, {"object_offset": 0.25}]
TWO_ROUTES = [{"detour": -0.15}, {"detour": 0.15}]


def make_labelling(strategies, episode_count=60, tasks=None, plan="sketch", **config):
    table = make_table(strategies, episode_count, tasks=tasks)
    return Labelling(table, FitConfig(plan=plan, **config))


def get_episode_modes(labelling):
    return [labelling.modes.names[mode] for mode in labelling.mode[labelling.table.starts]]


def test_episodes_are_clustered_within_each_task():
    labelling = make_labelling(TWO_OBJECTS, tasks=["left one", "right one"] * 30)
    assert labelling.modes.names == ["mode-1"]
    assert "single strategy" in labelling.format_summary()[-1]


def test_labels_and_names_rename_clusters():
    labelling = make_labelling(TWO_ANGLES, labels={4: "along"}, names={"Mode-2": "across"})
    assert get_episode_modes(labelling) == ["along", "across"] * 30


def test_modes_with_the_same_name_are_merged():
    labelling = make_labelling(TWO_ANGLES, names={"mode-1": "pick", "mode-2": "pick"})
    assert set(get_episode_modes(labelling)) == {"pick"}


def test_only_discovered_modes_have_a_confidence():
    tasks = ["first"] * 40 + ["second"] * 40
    labelling = make_labelling(TWO_ANGLES, 80, tasks, labels={0: "along"}, names={"mode-2": "across"})
    assert labelling.modes.confidences == {(0, "across"): 1, (1, "mode-1"): 1, (1, "across"): 1}


def test_labels_split_a_cluster_by_nearest_centroid():
    labels = {0: "along", 1: "across", 2: "along", 3: "across"}
    labelling = make_labelling(TWO_ANGLES, episode_count=6, labels=labels)
    assert get_episode_modes(labelling) == ["along", "across"] * 3


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"labels": {60: "along"}}, "episode 60"),
        ({"names": {"mode-3": "across"}}, "mode-1, mode-2"),
    ],
)
def test_unknown_episode_or_mode_raises(config, expected_message):
    with pytest.raises(gpl.Refusal, match=expected_message):
        make_labelling(TWO_ANGLES, **config)


@pytest.mark.parametrize(("strategies", "expected_format"), [(TWO_ANGLES, "sketch"), (TWO_ROUTES, "2-D learned")])
def test_auto_selects_the_sketch_only_if_it_separates_the_modes(strategies, expected_format, monkeypatch):
    monkeypatch.setattr(autoencoder, "STEP_COUNT", 2)
    assert expected_format in make_labelling(strategies, plan="auto").format.about


@pytest.mark.long
@pytest.mark.parametrize("plan", [None, "learned"])
def test_fit_without_labels_steers_to_each_cube(unlabelled_dataset, tmp_path, plan):
    config = {"head": {"steps": 500}}
    agent = gpl.fit("pi0-nano", unlabelled_dataset, tmp_path, plan=plan, config=config, steps=300)
    assert agent.modes == ("mode-1", "mode-2")
    for mode, cube in zip(agent.modes, ("left", "right"), strict=True):
        result = gpl.evaluate(tmp_path, "two-cubes", 20, steer=mode)
        assert result.followed_and_succeeded is None
        success_count = sum(episode.success and episode.executed_mode == cube for episode in result.episodes)
        assert success_count >= 16


@pytest.mark.long
def test_tasks_that_share_a_mode_get_plans_for_their_own_objects(dataset, tmp_path, make_env, make_observation):
    task_texts = {"left": "pick up the left cube", "right": "pick up the right cube"}
    task_indices = (LeRobotDemos(dataset).get_column("mode") == "right").astype(int)
    two_task_dataset = copy_directory(dataset, tmp_path / "demos")
    edit_frames(two_task_dataset, "task_index", lambda _: task_indices)
    task_table = pd.DataFrame({"task_index": [0, 1]}, pd.Index(list(task_texts.values()), name="task"))
    task_table.to_parquet(two_task_dataset / "meta/tasks.parquet")

    config = QUICK_FIT_CONFIG | {"modes": "cluster", "head": {"steps": 300, "frames": 600, "estimator": "ridge"}}
    gpl.fit("pi0-nano", two_task_dataset, tmp_path / "run", config=config)
    agent = gpl.load(tmp_path / "run")
    assert agent.modes == ("mode-1",)

    plan_errors = []
    with make_env() as env:
        for seed in range(10):
            env.reset(seed=seed)
            observation = make_observation(seed)
            for cube, task_text in task_texts.items():
                plans = agent.draw(observation | {"task": task_text}).plans
                plan_errors.append(plans - env.unwrapped.plan(cube))
    distances = np.linalg.norm(plan_errors, axis=-1)
    assert (distances < 0.02).mean() > 0.95

    unknown_task_plans = agent.draw(make_observation()).plans
    assert np.isfinite(unknown_task_plans).all()


@pytest.mark.parametrize("plan", [get_final_state, "support.plan_functions:get_final_state", "observation.state"])
def test_fit_accepts_a_plan_function_or_column(tiny_dataset, tmp_path, make_observation, plan):
    config = QUICK_FIT_CONFIG | {"head": {"steps": 5, "estimator": "ridge"}}
    gpl.fit("pi0-nano", tiny_dataset, tmp_path, plan=plan, config=config)
    draws = gpl.load(tmp_path).draw(make_observation(), k=3)
    assert draws.plans.shape == (3, 5)


@pytest.mark.parametrize(
    ("plan", "expected_message"),
    [
        ("goal", "no column 'goal'"),
        ("missing_module:plan", "Cannot import"),
        (lambda _: [np.nan], "episode 0, frame 0"),
        (lambda _: np.ones((2, 2)), "shape"),
    ],
)
def test_invalid_plan_source_raises(tiny_dataset, tmp_path, plan, expected_message):
    with pytest.raises(gpl.Refusal, match=expected_message):
        gpl.fit("pi0-nano", tiny_dataset, tmp_path, plan=plan)
