"""`gpl inspect`, and what its verdict predicts about a run."""

import json

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.evaluation.experiments import sample_scenes
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import QUICK_FIT_CONFIG
from support.datasets import copy_without_labels
from support.files import copy_directory, edit_json

ONE_SIDE_TASK = "gpl_tasks:gpl-variant/one-side"
ONE_CUBE_TASK = "gpl_tasks:gpl-variant/one-cube"


@pytest.fixture(scope="module")
def one_side_dataset(tmp_path_factory):
    """Demos in which only one cube is present, so the scene determines the mode."""
    return gpl.record(ONE_SIDE_TASK, 60, tmp_path_factory.mktemp("one-side") / "demos")


def test_command_reports_modes_events_and_low_redundancy(unlabelled_dataset, tmp_path, run_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("episode,mode\n1,<b>right</b>\n")
    options = ["--labels", "labels.csv", "--name", "mode-1=left", "--json"]
    _, stdout, _ = run_cli("inspect", unlabelled_dataset, *options)
    result = json.loads(stdout)

    episodes_by_mode = {mode["name"]: mode["episodes"] for mode in result["modes"]}
    assert episodes_by_mode == {
        "left": list(range(0, 50, 2)),
        "<b>right</b>": list(range(1, 50, 2)),
    }
    events = [(event["episode"], event["gripper"], event["kind"]) for event in result["events"]]
    assert events == [(episode, 4, "grasp") for episode in range(50)]
    assert result["redundancy"] < 0.1
    assert "will help" in result["tasks"][0]["verdict"]

    html = (tmp_path / f"outputs/inspect-{unlabelled_dataset.name}.html").read_text()
    assert "&lt;b&gt;right" in html
    assert "<b>" not in html
    assert html.count("data:image/webp") == 12
    assert "left, camera front: episode 0, frame 0" in html


def test_unnamed_dimensions_give_the_same_events_and_modes(unlabelled_dataset, tmp_path):
    def remove_names(info):
        for column in ("observation.state", "action"):
            info["features"][column]["names"] = None

    copy_directory(unlabelled_dataset, tmp_path / "unnamed")
    edit_json(tmp_path / "unnamed/meta/info.json", remove_names)
    inspection = gpl.inspect(tmp_path / "unnamed")
    assert sorted(inspection.tasks[0].modes.values()) == [list(range(0, 50, 2)), list(range(1, 50, 2))]
    assert inspection.events == gpl.inspect(unlabelled_dataset).events


@pytest.mark.parametrize("base", [None, "pi0-nano"])
def test_redundancy_is_high_only_if_the_scene_determines_the_mode(base, unlabelled_dataset, one_side_dataset):
    assert gpl.inspect(unlabelled_dataset, base=base).redundancy < 0.1
    inspection = gpl.inspect(one_side_dataset, base=base)
    assert inspection.redundancy > 0.9
    assert "will not help" in inspection.tasks[0].verdict


def test_verdict_accounts_for_unequal_mode_frequencies(dataset):
    left_episodes = list(range(0, 50, 2))
    right_episodes = [1, 3, 5]
    inspection = gpl.inspect(dataset, config={"episodes": left_episodes + right_episodes})
    assert inspection.redundancy > 0.4
    assert "will help" in inspection.tasks[0].verdict


def test_unsteered_draws_have_the_mode_that_the_scene_determines(one_side_dataset, tmp_path):
    config = QUICK_FIT_CONFIG | {"head": {"steps": 20, "frames": 300, "estimator": "ridge"}}
    agent = gpl.fit("pi0-nano", one_side_dataset, tmp_path, config=config)
    make_env = make_env_factory(ONE_SIDE_TASK)
    seeds = range(30)
    scenes = sample_scenes(agent, make_env, seeds)

    is_expected_mode = []
    with make_env() as env:
        for seed, scene in zip(seeds, scenes, strict=True):
            env.reset(seed=seed)
            is_expected_mode += [mode == env.unwrapped.present for mode in scene.draws.modes]
    assert np.mean(is_expected_mode) >= 0.95


def test_one_randomly_placed_cube_gives_one_mode(tmp_path, run_cli):
    labeled_dataset = gpl.record(ONE_CUBE_TASK, 40, tmp_path / "labeled")
    unlabeled_dataset = copy_without_labels(labeled_dataset, tmp_path / "unlabeled")
    _, stdout, _ = run_cli("inspect", unlabeled_dataset, "--report", tmp_path / "report.html")
    assert "mode-1 (40 episodes)" in stdout
    assert "one strategy" in stdout
