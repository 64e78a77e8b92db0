"""Recording the tabletop tasks, and reading valid and damaged recordings."""

import numpy as np
import pytest
from huggingface_hub import HfApi
from lerobot.datasets import LeRobotDataset

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.api.record import FIRST_DEMO_SEED
from lerobot_policy_gpl.dataset import LeRobotDemos
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.datasets import edit_frames
from support.files import copy_directory


@pytest.fixture
def dataset_copy(tiny_dataset, tmp_path):
    return copy_directory(tiny_dataset, tmp_path / "demos")


def test_recorded_image_equals_the_live_image(tiny_dataset, make_observation):
    recorded_images = LeRobotDemos(tiny_dataset).read_images([0], [CAMERA])
    live_batch = gpl.load("pi0-nano").interface.read_observations([make_observation(FIRST_DEMO_SEED)])
    difference = recorded_images[CAMERA][0] - live_batch.images[CAMERA][0]
    assert difference.abs().max() < 1e-6


def test_left_plan_projects_onto_a_red_pixel_in_the_left_half(tiny_dataset, make_env):
    demos = LeRobotDemos(tiny_dataset)
    image = demos.read_images([0], [CAMERA])[CAMERA][0]
    with make_env() as env:
        (pixel,) = env.unwrapped.project_plans(demos.get_column("plan")[:1])
    column, row = pixel.round().astype(int)
    red, green, _ = image[:, row, column]
    assert demos.get_column("mode")[0] == "left"
    assert column < 32
    assert red > 2 * green


def test_stock_lerobot_reads_a_recording(tiny_dataset):
    dataset = LeRobotDataset("local/demos", tiny_dataset)
    last_frame = dataset[len(dataset) - 1]
    assert dataset.num_episodes == 4
    assert last_frame["mode"] == "right"
    assert last_frame["task"] == "pick up a cube"
    assert last_frame[CAMERA].shape == (3, 64, 64)
    assert last_frame["plan"].shape == (2,)


def test_record_replaces_only_a_recording_and_only_with_overwrite(dataset_copy, run_cli, run_cli_expecting_error):
    args = ["record", "Two-Cubes", "--episodes", 2, "--out", dataset_copy]
    assert "--overwrite" in run_cli_expecting_error(*args)

    exit_code, _, _ = run_cli(*args, "--overwrite")
    assert exit_code == 0
    assert LeRobotDataset("local/demos", dataset_copy).num_episodes == 2

    (dataset_copy / "notes.txt").touch()
    assert "did not write" in run_cli_expecting_error(*args, "--overwrite")


def test_recording_of_several_tasks_has_no_plan_column(tmp_path, run_cli):
    exit_code, _, _ = run_cli("record", "two-cubes", "Maze", "--episodes", 2, "--out", tmp_path / "demos")
    assert exit_code == 0
    demos = LeRobotDemos(tmp_path / "demos")
    assert sorted(demos.tasks) == ["go to the goal", "pick up a cube"]
    assert "plan" not in demos.columns


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (("two-cubes", "gpl_tasks:gpl-variant/other-robot"), "same cameras"),
        (("two-cubes", "maze", "--shift", "hidden"), "left-forbidden"),
        (("maze", "--false-starts", 25), "from 0 to 1"),
    ],
)
def test_record_rejects_invalid_arguments(tmp_path, run_cli_expecting_error, args, expected_message):
    assert expected_message in run_cli_expecting_error("record", *args, "--out", tmp_path / "demos")


@pytest.mark.parametrize("column", ["observation.state", "action", "plan"])
def test_nan_error_names_the_column_episode_and_frame(tiny_dataset, dataset_copy, tmp_path, column):
    episode_indices = LeRobotDemos(tiny_dataset).get_column("episode_index")
    row = np.flatnonzero(episode_indices == 2)[3]

    def insert_nan(values):
        values[row, 1] = np.nan
        return values

    edit_frames(dataset_copy, column, insert_nan)
    with pytest.raises(gpl.Refusal, match=f"'{column}'.*episode 2, frame 3"):
        gpl.fit("pi0-nano", dataset_copy, tmp_path / "run", config=QUICK_FIT_CONFIG)


@pytest.mark.parametrize(
    ("missing_file", "expected_message"),
    [
        pytest.param(
            "data/*/*.parquet",
            "data or video files are missing",
            marks=pytest.mark.xfail(strict=True, reason="LeRobot resolves a Hub revision before it calls `_download`"),
        ),
        ("meta/tasks.parquet", "lacks some of its meta/ files"),
        ("meta/info.json", "no readable meta/info.json"),
    ],
)
def test_incomplete_dataset_error_names_the_missing_files_with_no_hub_request(
    dataset_copy, tmp_path, run_cli_expecting_error, monkeypatch, missing_file, expected_message
):
    def fail_on_hub_request(*args, **options):
        pytest.fail("Reading a local dataset queried the Hub.")

    monkeypatch.setattr(HfApi, "list_repo_refs", fail_on_hub_request)
    next(dataset_copy.glob(missing_file)).unlink()
    message = run_cli_expecting_error("fit", "--base", "pi0-nano", "--dataset", dataset_copy, "--out", tmp_path / "run")
    assert str(dataset_copy) in message
    assert expected_message in message


def test_v21_dataset_error_has_the_conversion_command(shared_data, tmp_path, run_cli_expecting_error):
    dataset = shared_data / "so101-handover-v2.1"
    message = run_cli_expecting_error("fit", "--base", "pi0-nano", "--dataset", dataset, "--out", tmp_path)
    assert "convert_dataset_v21_to_v30" in message
