"""Reading a LeRobot dataset: its formats, columns, cameras and sources."""

import shutil

import numpy as np
import pytest
import torch
from lerobot.datasets import LeRobotDataset
from PIL import Image

import lerobot_policy_gpl as gpl
from gpl.config import merge_configs
from gpl.errors import ConfigError, DatasetError
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import LeRobotDemos, load_table
from support.datasets import DatasetBuilder, encode_image, get_frame_color, write_video
from support.files import copy_directory, edit_json
from support.mock_hub import serve_mock_hub

CAMERA = DatasetBuilder.camera


@pytest.fixture
def builder(tmp_path):
    return DatasetBuilder(tmp_path / "demos")


def assert_images_match_states(demos, camera=CAMERA):
    states = demos.get_column(STATE).astype(int)
    images = demos.read_images(range(len(states)), [camera])[camera]
    expected_colors = [get_frame_color(*state) for state in states]
    np.testing.assert_allclose(images.mean(dim=(2, 3)) * 255, expected_colors, atol=4)


def test_values_equal_those_of_lerobot(tiny_dataset):
    demos = LeRobotDemos(tiny_dataset)
    expected = LeRobotDataset("local/demos", tiny_dataset)[17]
    assert torch.equal(demos.read_images([17], [CAMERA])[CAMERA][0], expected[CAMERA])
    for column in demos.columns:
        np.testing.assert_array_equal(demos.get_column(column)[17], expected[column])


@pytest.mark.parametrize("camera_dtype", ["image", "video"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_format_is_read_in_place(tmp_path, version, camera_dtype):
    root = DatasetBuilder(tmp_path / "demos [1]", version, camera_dtype).write_files()
    original_paths = set(root.rglob("*"))
    demos = LeRobotDemos(root, episodes=[3, 1, 3])
    assert demos.get_column(STATE).tolist() == [[episode, frame] for episode in (1, 3) for frame in range(6)]
    assert (demos.tasks, demos.exclusions) == (["push"], [])
    assert_images_match_states(demos)
    assert set(root.rglob("*")) == original_paths


def test_real_v21_recording_equals_its_v3_conversion(shared_data, tmp_path):
    root = copy_directory(shared_data / "so101-handover-v2.1", tmp_path / "demos")

    def remove_cameras(info):
        info["features"] = {key: feature for key, feature in info["features"].items() if feature["dtype"] != "video"}

    edit_json(root / "meta/info.json", remove_cameras)
    expected = load_table(shared_data / "so101-handover", merge_configs())
    assert load_table(root, merge_configs()).compute_sha256() == expected.compute_sha256()


def test_reordered_metadata_and_drifting_timestamps_select_the_frame_of_each_row(tmp_path):
    builder = DatasetBuilder(tmp_path, camera_dtype="video")
    builder.episodes.reverse()
    for frame in builder.get_all_frames():
        frame["timestamp"] *= 1.3
    assert_images_match_states(LeRobotDemos(builder.write_files()))


def test_timestamps_select_the_frames_of_a_longer_video_interval(tmp_path):
    builder = DatasetBuilder(tmp_path, camera_dtype="video")
    frames = builder.get_episode_frames(1)
    del frames[:2]
    builder.episodes[1]["length"] -= 2
    for frame in frames:
        frame["frame_index"] -= 2
    assert_images_match_states(LeRobotDemos(builder.write_files()))


@pytest.mark.parametrize(("episodes", "cause"), [([], "is empty"), ([0, 4], "includes 4"), ([-1, 2], "includes -1")])
def test_invalid_episode_list_raises(builder, episodes, cause):
    with pytest.raises(ConfigError, match=f"episodes 0 to 3, but it {cause}"):
        LeRobotDemos(builder.write_files(), episodes)


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        (["x", "y"], ["x", "y"]),
        ([["x", "y"]], ["x", "y"]),
        ({"left": ["x"], "right": [["y"]]}, ["x", "y"]),
        ({"y": 1, "x": 0}, ["x", "y"]),
        (None, []),
    ],
)
def test_dimension_names_are_flattened(builder, names, expected_names):
    builder.info["features"][STATE]["names"] = names
    assert LeRobotDemos(builder.write_files()).get_dimension_names(STATE) == expected_names


@pytest.mark.parametrize("text_column", ["task", "__index_level_0__"])
def test_task_text_is_found_by_its_index(builder, text_column):
    builder.tasks = [{"task_index": 7, text_column: "pull"}, {"task_index": 0, text_column: "push"}]
    for frame in builder.get_episode_frames(2):
        frame["task_index"] = 7
    table = load_table(builder.write_files(), merge_configs())
    assert [table.tasks[task] for task in table.task[table.starts]] == ["push", "push", "pull", "push"]


def test_suggested_config_maps_and_concatenates_the_columns(builder, tmp_path):
    features = builder.info["features"]
    features["actions"] = features.pop(ACTION)
    features[f"{STATE}.pose"] = features.pop(STATE)
    features[f"{STATE}.gripper"] = {"dtype": "float32", "shape": [1], "names": None}
    for frame in builder.get_all_frames():
        frame |= {"actions": frame.pop(ACTION), f"{STATE}.pose": frame.pop(STATE), f"{STATE}.gripper": 0.5}
    root = builder.write_files()
    with pytest.raises(DatasetError) as refusal:
        LeRobotDemos(root)

    config_path = tmp_path / "config.yaml"
    config_path.write_text("\n".join(str(refusal.value).split("`")[1::2]))
    table = load_table(root, merge_configs(config_path))
    assert table.state[8].tolist() == [1, 2, 0.5]
    assert table.action[8].tolist() == [1, 2]
    assert table.get_dimension_names(STATE, 3) == ["x", "y", f"{STATE}.gripper"]
    assert gpl.examples(root, config=config_path)[1].states[2].tolist() == [1, 2, 0.5]


def test_unknown_configured_column_raises(builder):
    with pytest.raises(ConfigError, match=r"`state_columns` has 'qpos', but the columns are observation\.state"):
        load_table(builder.write_files(), merge_configs({"state_columns": "qpos"}))


@pytest.mark.parametrize(
    ("mode", "color", "expected_color"),
    [("L", 51, [0.2, 0.2, 0.2]), ("LA", (51, 9), [0.2, 0.2, 0.2]), ("RGBA", (51, 0, 255, 9), [0.2, 0, 1])],
)
def test_grayscale_and_rgba_images_are_read_as_rgb(builder, mode, color, expected_color):
    for frame in builder.get_all_frames():
        frame[CAMERA] = encode_image(Image.new(mode, (32, 16), color))
    images = LeRobotDemos(builder.write_files()).read_images([0], [CAMERA])[CAMERA]
    np.testing.assert_allclose(images[0, :, 3, 3], expected_color, atol=1e-6)


@pytest.mark.parametrize(
    ("key", "mode", "info"),
    [("range", "I;16", {}), ("observation.images.depth", "L", {}), ("range", "RGB", {"is_depth_map": True})],
)
def test_depth_camera_is_excluded_and_reported(builder, key, mode, info):
    builder.info["features"][key] = {"dtype": "image", "shape": [16, 32, 1], "info": info}
    for frame in builder.get_all_frames():
        frame[key] = encode_image(Image.new(mode, (32, 16)))
    table = load_table(builder.write_files(), merge_configs())
    assert table.demos.cameras == [CAMERA]
    assert table.exclusions == [f"The camera {key} is left out: it holds depth maps."]


def test_images_are_resized_to_the_first_without_distortion(builder):
    builder.get_episode_frames(1)[0][CAMERA] = encode_image(Image.new("RGB", (64, 32), "white"))
    builder.get_episode_frames(2)[0][CAMERA] = encode_image(Image.new("RGB", (64, 64), "white"))
    images = LeRobotDemos(builder.write_files()).read_images([0, 6, 12], [CAMERA])[CAMERA]
    assert images.shape == (3, 3, 16, 32)
    assert images[1:].mean(dim=(1, 2, 3)).tolist() == [1, 0.5]


def test_video_of_another_resolution_is_resized(tmp_path):
    builder = DatasetBuilder(tmp_path, "v2.1", "video")
    root = builder.write_files()
    colors = [get_frame_color(2, frame_index) for frame_index in range(6)]
    write_video(root / builder.get_path("video_path", 2), colors, builder.fps, height=32, width=64)
    assert_images_match_states(LeRobotDemos(root))


def test_local_recording_takes_precedence_over_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot.utils.constants.HF_LEROBOT_HOME", tmp_path / "home")
    recording = DatasetBuilder(tmp_path / "home/me/demos")
    recording.tasks[0]["task"] = "local"
    root = recording.write_files()
    with serve_mock_hub({"me/demos": DatasetBuilder(tmp_path / "remote").write_files()}, tmp_path) as hub:
        assert LeRobotDemos("me/demos").tasks == ["local"]
        shutil.rmtree(root / "data")
        with pytest.raises(DatasetError, match="data files of episodes 0 to 3 are missing"):
            LeRobotDemos("me/demos")
    assert not hub.requests


def test_only_the_selected_episodes_are_downloaded(tmp_path):
    root = DatasetBuilder(tmp_path / "remote", "v2.1", "video").write_files()
    with serve_mock_hub({"lab/demos": root}, tmp_path):
        assert_images_match_states(LeRobotDemos("lab/demos", [3]))
        downloaded_names = sorted(path.name for path in (tmp_path / "hub").rglob("episode_*"))
        assert downloaded_names == ["episode_000003.mp4", "episode_000003.parquet"]
        assert len(LeRobotDemos("lab/demos").get_column(STATE)) == 24
