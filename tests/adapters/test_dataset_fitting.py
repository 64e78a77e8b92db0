"""Fits on datasets with excluded frames."""

import logging
from types import SimpleNamespace

import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.config import ALL_FRAMES_OVERRIDES, merge_configs
from lerobot_policy_gpl.dataset import LeRobotDemos, load_table
from lerobot_policy_gpl.fit_job import load_training_data
from lerobot_policy_gpl.modeling_gpl import GPLPolicy
from support.constants import QUICK_FIT_CONFIG
from support.datasets import copy_with_idle_frames
from support.files import edit_json

IDLE_FRAME_COUNT = 15


@pytest.fixture(scope="module")
def idle_dataset(tiny_dataset, tmp_path_factory):
    return copy_with_idle_frames(tiny_dataset, tmp_path_factory.mktemp("idle") / "demos", IDLE_FRAME_COUNT)


def test_idle_frames_do_not_change_the_table(tiny_dataset, idle_dataset):
    table = load_table(idle_dataset, merge_configs())
    expected = load_table(tiny_dataset, merge_configs())
    assert table.compute_sha256() == expected.compute_sha256()
    assert expected.exclusions == []
    images = table.demos.read_images([20], table.demos.cameras)
    torch.testing.assert_close(images, expected.demos.read_images([20], table.demos.cameras), rtol=0, atol=0)


def test_inspected_events_have_the_frame_indices_of_the_dataset(tiny_dataset, idle_dataset):
    frame_indices = [event["frame"] for event in gpl.inspect(idle_dataset).to_json()["events"]]
    expected = [event["frame"] + IDLE_FRAME_COUNT for event in gpl.inspect(tiny_dataset).to_json()["events"]]
    assert frame_indices == expected != []


def test_label_of_an_excluded_episode_is_ignored(tiny_dataset):
    table = load_table(tiny_dataset, merge_configs())
    min_length = int((table.ends - table.starts).min())
    labels = {0: "left", 1: "right", 2: "left", 3: "right"}
    inspection = gpl.inspect(tiny_dataset, config={"min_episode_frames": min_length + 1}, labels=labels)
    assert inspection.labelling.table.excluded_episode_ids == {2}


def test_fit_reports_idle_frames_and_lerobot_gives_them_no_loss(idle_dataset, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        agent = gpl.fit("pi0-nano", idle_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    assert "60 idle frames are left out at the start of episodes 0 to 3" in caplog.text
    untrimmed_table = load_table(idle_dataset, merge_configs(ALL_FRAMES_OVERRIDES))
    assert agent.fitted.planner.estimator.record.find_episodes(untrimmed_table).tolist() == [0, 1, 2, 3]

    demos = LeRobotDemos(idle_dataset)
    dataset_meta = SimpleNamespace(root=idle_dataset, features=demos.features)
    policy = GPLPolicy.from_pretrained(tmp_path / "run", dataset_meta=dataset_meta)
    rows = [0, IDLE_FRAME_COUNT]
    batch = demos.read_images(rows, demos.cameras) | {"index": torch.tensor(rows)}
    losses, _ = policy.forward(batch, reduction="none")
    assert (losses > 0).tolist() == [False, True]


def test_run_stored_without_the_exclusion_keys_matches_all_frames(idle_dataset, tmp_path):
    def remove_exclusion_keys(manifest):
        for key in ALL_FRAMES_OVERRIDES:
            del manifest["config"][key]

    gpl.fit("pi0-nano", idle_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG | ALL_FRAMES_OVERRIDES)
    edit_json(tmp_path / "run/run.json", remove_exclusion_keys)
    training_data = load_training_data(gpl.load(tmp_path / "run"), idle_dataset, trusted=False)
    assert len(training_data.table) == len(LeRobotDemos(idle_dataset).get_column("index"))
