"""Datasets whose metadata, rows and videos disagree."""

import av
import pytest

from gpl.config import merge_configs
from gpl.errors import DatasetError
from gpl.task import STATE
from lerobot_policy_gpl.dataset import LeRobotDemos, load_table
from support.datasets import DatasetBuilder, write_video
from support.files import edit_json

CAMERA = DatasetBuilder.camera


@pytest.fixture
def builder(tmp_path):
    return DatasetBuilder(tmp_path)


def load_and_check_table(builder, expected_episode_ids):
    table = load_table(builder.write_files(), merge_configs())
    assert table.state.tolist() == [[episode, frame] for episode in expected_episode_ids for frame in range(6)]
    return table


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"total_frames": 0}, "has no frames"),
        ({"total_episodes": 6}, "`total_episodes` 6, but the episode metadata lists 4"),
        ({"total_episodes": 3}, "`total_episodes` 3, but the episode metadata lists 4"),
        ({"fps": 0}, "Invalid `fps`"),
        ({"codebase_version": "v1.6"}, "v1.6 dataset"),
        ({"codebase_version": "v2.0"}, r"v2\.0 needs meta/episodes\.jsonl"),
    ],
)
def test_invalid_info_raises(builder, fields, expected_message):
    root = builder.write_files()
    edit_json(root / "meta/info.json", lambda info: info.update(fields))
    with pytest.raises(DatasetError, match=expected_message):
        LeRobotDemos(root)


@pytest.mark.parametrize(
    "relative_path",
    ["data/chunk-000/file-009.parquet", "meta/tasks.parquet", "meta/episodes/chunk-000/file-000.parquet"],
)
def test_parquet_file_without_footer_is_named(builder, relative_path):
    root = builder.write_files()
    (root / relative_path).write_bytes(b"PAR1" + bytes(100))
    with pytest.raises(DatasetError, match=f"Cannot read .*{relative_path}"):
        LeRobotDemos(root)


def test_missing_data_file_raises_only_if_its_episode_is_selected(builder):
    del builder.frames["data/chunk-000/file-002.parquet"]
    root = builder.write_files()
    with pytest.raises(DatasetError, match=r"episode 2 are missing, .*file-002\.parquet"):
        LeRobotDemos(root)
    assert len(LeRobotDemos(root, [0, 3]).get_column(STATE)) == 12


@pytest.mark.parametrize(
    ("column", "value", "expected_message"),
    [
        ("task_index", 5, "`task_index` is 5 in episode 2, frame 3"),
        ("frame_index", None, r"`frame_index` .* row 3 of .*file-002\.parquet"),
        (STATE, [1.0], "same size .* episode 2, frame 3"),
        (STATE, None, "same size .* episode 2, frame 3"),
        (STATE, [1.0, None], "NaN .* episode 2, frame 3"),
    ],
)
def test_invalid_value_error_names_its_row(builder, column, value, expected_message):
    builder.get_episode_frames(2)[3][column] = value
    with pytest.raises(DatasetError, match=expected_message):
        load_table(builder.write_files(), merge_configs())


@pytest.mark.parametrize("record", [None, {"bytes": b"truncated", "path": None}])
def test_invalid_image_error_names_its_row(builder, record):
    builder.get_episode_frames(2)[3][CAMERA] = record
    demos = LeRobotDemos(builder.write_files())
    with pytest.raises(DatasetError, match=f"{CAMERA} in episode 2, frame 3"):
        demos.read_images([15], [CAMERA])


@pytest.mark.parametrize(
    ("edit_rows", "expected_fault"),
    [
        (lambda rows: rows.pop(3), "has no row for frame 3"),
        (lambda rows: rows.pop(), "has 5 rows, but its `length` is 6"),
        (lambda rows: rows.clear(), "has no rows in data/chunk-000/file-002.parquet"),
        (lambda rows: rows.append(rows[1] | {STATE: [9.0, 9.0]}), "has different rows for frame 1"),
    ],
)
def test_episode_with_invalid_rows_is_excluded_and_reported(builder, edit_rows, expected_fault):
    edit_rows(builder.get_episode_frames(2))
    table = load_and_check_table(builder, [0, 1, 3])
    assert table.exclusions == [f"Episode 2 is left out: it {expected_fault}."]
    assert table.excluded_episode_ids == {2}


def test_mostly_invalid_dataset_raises(builder):
    for episode in builder.episodes[1:]:
        episode["length"] += 1
    with pytest.raises(DatasetError, match=r"3 of 4 episodes .*: episodes 1 to 3\. Episode 1 has 6 rows"):
        LeRobotDemos(builder.write_files())


def test_repeated_and_unordered_rows_are_used_once_in_order(builder):
    frames = builder.get_episode_frames(1)
    frames.extend(frames[2:4])
    frames.reverse()
    (exclusion,) = load_and_check_table(builder, range(4)).exclusions
    assert exclusion.startswith("Repeated rows of episode 1 ")


def test_stale_rows_are_excluded_and_reported(builder):
    stale_frames = [frame | {STATE: [9.0, 9.0]} for frame in builder.get_episode_frames(1)]
    builder.frames["data/chunk-000/file-009.parquet"] = stale_frames
    builder.get_episode_frames(3).append(stale_frames[0] | {"episode_index": 8})
    (exclusion,) = load_and_check_table(builder, range(4)).exclusions
    assert exclusion.startswith("Stale rows of episodes 1, 8 ")


def test_episode_ids_with_a_gap_are_kept(builder):
    del builder.episodes[1]
    del builder.frames["data/chunk-000/file-001.parquet"]
    builder.info["total_episodes"] = 3
    assert load_and_check_table(builder, [0, 2, 3]).episode_ids.tolist() == [0, 2, 3]


def test_episode_is_found_if_its_metadata_names_the_wrong_file(builder):
    builder.episodes[2]["data/file_index"] = 0
    assert LeRobotDemos(builder.write_files(), [2]).get_column(STATE).tolist() == [[2, frame] for frame in range(6)]


def test_missing_video_is_named(tmp_path):
    builder = DatasetBuilder(tmp_path, "v2.1", "video")
    (builder.write_files() / builder.get_path("video_path", 3)).unlink()
    with pytest.raises(DatasetError, match=r"missing 1 of its 4 video files.*episode_000003\.mp4"):
        LeRobotDemos(tmp_path)


@pytest.mark.parametrize(
    ("version", "frame_count", "expected_message"),
    [
        ("v2.1", 5, r"Episode 3 has 6 rows .*episode_000003\.mp4 lasts 0\.500 s"),
        ("v3.0", 23, r"file-000\.mp4 ends at 2\.300 s, but episode 3 ends at 2\.400 s"),
    ],
)
def test_video_that_lacks_its_last_frame_raises(tmp_path, version, frame_count, expected_message):
    builder = DatasetBuilder(tmp_path, version, "video")
    path = builder.write_files() / builder.get_path("video_path", 3)
    write_video(path, [(0, 0, 0)] * frame_count, builder.fps, height=16, width=32)
    with pytest.raises(DatasetError, match=expected_message):
        LeRobotDemos(tmp_path)


def test_truncated_video_with_a_complete_header_raises(tmp_path):
    builder = DatasetBuilder(tmp_path, camera_dtype="video")
    path = builder.write_files() / builder.get_path("video_path", 0)
    write_video(path, [(row, 0, 0) for row in range(100)], builder.fps, height=16, width=32)
    content = path.read_bytes()
    with av.open(path) as container:
        packet_positions = [packet.pos for packet in container.demux()]
    path.write_bytes(content[: packet_positions[15]])
    with pytest.raises(DatasetError, match=r"file-000\.mp4 ends at 1\.\d+ s, but episode"):
        LeRobotDemos(tmp_path)


def test_row_is_never_paired_with_a_frame_of_the_next_episode(tmp_path):
    builder = DatasetBuilder(tmp_path, camera_dtype="video")
    builder.episodes[1][f"videos/{CAMERA}/to_timestamp"] -= 0.1
    with pytest.raises(DatasetError, match=r"Episode 1 has 6 rows .* lasts 0\.500 s"):
        LeRobotDemos(builder.write_files())
