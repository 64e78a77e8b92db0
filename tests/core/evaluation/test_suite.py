"""A suite's directory, with a stub agent and env."""

import pytest

from gpl.errors import StorageError
from gpl.evaluation.suite import POOLED_TASK, STOCK_ARM, VIDEO_COUNT, SuiteDirectory
from support.evaluation_stubs import StubAgent, StubEnv


def open_directory(path, episode_count=3, **config):
    directory = SuiteDirectory(path, range(episode_count), encode_video=lambda frames: b"video")
    directory.write_config(config)
    return directory


def run_episodes(directory, task, arm):
    """Return the seeds of the episodes that were run."""
    agent = StubAgent()
    directory.run_missing_episodes(task, arm, agent, StubEnv, batch_size=None)
    return agent.started_seeds


def test_only_missing_episodes_are_run(tmp_path):
    assert run_episodes(open_directory(tmp_path, 2), "task", "left") == [0, 1]
    directory = open_directory(tmp_path, 3)
    assert run_episodes(directory, "task", "left") == [2]
    assert run_episodes(directory, "task", "left") == []


def test_file_path_is_that_of_the_stored_format(tmp_path):
    run_episodes(open_directory(tmp_path, 1), "two-cubes", STOCK_ARM)
    assert (tmp_path / "episodes/4314ac7802bff25e/0.json").exists()


def test_rows_are_paired_with_the_stock_base_and_pooled(tmp_path):
    directory = open_directory(tmp_path)
    tasks = ["first", "second"]
    arms = [STOCK_ARM, "left"]
    for task in tasks:
        for arm in arms:
            run_episodes(directory, task, arm)
    rows = {(row.task, row.arm): row for row in directory.build_rows(tasks, arms)}

    assert rows["first", STOCK_ARM].gain_over_stock is None
    assert rows["first", "left"].gain_over_stock.value == 0
    video_paths = rows["first", "left"].video_paths.values()
    assert [path.read_bytes() for path in video_paths] == [b"video"] * VIDEO_COUNT
    pooled_row = rows[POOLED_TASK, "left"]
    assert len({episode.scene for episode in pooled_row.evaluation.episodes}) == 6
    assert not pooled_row.video_paths


def test_changed_config_raises(tmp_path):
    open_directory(tmp_path, run="id", shift=None)
    with pytest.raises(StorageError, match="differs in its shift"):
        open_directory(tmp_path, run="id", shift="hidden")


def test_directory_with_unrelated_files_raises(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(StorageError, match="is not empty"):
        open_directory(tmp_path)
