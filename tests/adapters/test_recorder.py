"""`EpisodeRecorder` and `gpl eval --record`."""

import errno
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.datasets import LeRobotDataset

import lerobot_policy_gpl as gpl
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.dataset import recorder as recorder_module
from lerobot_policy_gpl.dataset.video_encoder import VideoEncoder
from support.constants import CAMERA
from support.processes import build_environment, run_lerobot

FPS = 10


@pytest.fixture(scope="module")
def agent(run):
    return gpl.load(run)


@pytest.fixture
def observation(make_observation):
    return make_observation()


@pytest.fixture
def episode(agent, observation):
    episode = agent.episode(0)
    episode.preview(observation)
    return episode


@pytest.fixture
def record_frames(episode, observation):
    """Return a function that starts a recording and adds frames whose actions equal their number."""

    def add_frames(recorder, frame_count):
        recording = recorder.start_episode(episode)
        for _ in range(frame_count):
            recording.add_frame(observation, np.full(5, frame_count))
        return recording

    return add_frames


def read_episode_values(root, column):
    demos = LeRobotDemos(root)
    return demos.get_column(column)[demos.get_column("frame_index") == 0].tolist()


def read_episode_lengths(root):
    return np.bincount(LeRobotDemos(root).get_column("episode_index")).tolist()


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_batched_evaluation_records_what_the_agent_saw_and_did(run, agent, run_cli, make_env, tmp_path):
    root = tmp_path / "rollouts"
    options = ["--task", "two-cubes", "--shift", "left-unreliable", "--episodes", 6, "--batch-size", 3]
    assert run_cli("eval", run, *options, "--record", root)[0] == 0
    results = gpl.evaluate(agent, "two-cubes", 6, shift="left-unreliable", batch_size=3).episodes
    expected = [(result.steps, result.planned_mode, "success" if result.success else "failure") for result in results]
    assert {outcome for _, _, outcome in expected} == {"success", "failure"}
    recorded = zip(
        read_episode_lengths(root), read_episode_values(root, "mode"), read_episode_values(root, "outcome"), strict=True
    )
    assert sorted(recorded) == sorted(expected)

    demos = LeRobotDemos(root)
    assert demos.get_dimension_names("plan") == list(agent.fitted.planner.space.names)
    first_rows = np.flatnonzero(demos.get_column("frame_index") == 0)
    images = demos.read_images(first_rows, [CAMERA])[CAMERA].mul(255).round().byte().permute(0, 2, 3, 1)
    with make_env() as env:
        expected_images = {env.reset(seed=seed)[0][CAMERA].tobytes() for seed in range(6)}
    assert {image.numpy().tobytes() for image in images} == expected_images


def test_frames_are_copied_and_converted_to_the_demos_format(run, observation, tmp_path):
    agent = gpl.load(run, rename={"top": CAMERA})
    episode = agent.episode(0)
    image = torch.from_numpy(observation[CAMERA].repeat(2, 0).repeat(2, 1)).permute(2, 0, 1) / 255
    state = observation[STATE].copy()
    live_observation = {"top": image, STATE: state}
    action = episode.act(live_observation)
    with gpl.EpisodeRecorder(tmp_path, agent, FPS) as recorder:
        recorder.start_episode(episode).add_frame(live_observation, action)
        image.zero_()
        state[:] = 0

    frame = LeRobotDataset("local/rollouts", tmp_path, video_backend="pyav")[0]
    np.testing.assert_allclose(frame[CAMERA].permute(1, 2, 0) * 255, observation[CAMERA], atol=0.01)
    np.testing.assert_array_equal(frame[STATE], observation[STATE])
    np.testing.assert_array_equal(frame[ACTION], action)
    np.testing.assert_array_equal(frame["plan"], episode.plan)
    assert (frame["task"], frame["mode"], frame["outcome"]) == (episode.task, episode.mode, "unknown")


def test_outcome_may_arrive_early_late_or_never(agent, record_frames, tmp_path):
    with gpl.EpisodeRecorder(tmp_path, agent, FPS) as recorder:
        early, late, corrected, voided, scored, _ = [record_frames(recorder, count) for count in range(1, 7)]
        early.report(False)
        corrected.report(True)
        for recording in (early, late, corrected, voided, scored):
            recording.finish()
        recorder.flush()
        assert read_episode_values(tmp_path, "outcome") == ["failure", "unknown", "success", "unknown", "unknown"]
        late.report(np.True_)
        corrected.report(0.5)
        voided.void()
        scored.report(-3.0, is_success=True)
        with pytest.raises(gpl.StorageError, match="finite"):
            late.report(np.nan)
    assert read_episode_values(tmp_path, "outcome") == ["failure", "success", "failure", "void", "success", "unknown"]
    np.testing.assert_array_equal(read_episode_values(tmp_path, "score"), [0, 1, 0.5, np.nan, -3, np.nan])
    with pytest.raises(gpl.UsageError, match="closed"):
        late.report(True)


def test_threads_record_concurrent_episodes_through_a_full_queue(agent, record_frames, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_QUEUED_BYTES", 1)
    with gpl.EpisodeRecorder(tmp_path, agent, FPS, is_real_time=False) as recorder, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: record_frames(recorder, count).finish(), range(8)))
    lengths = read_episode_lengths(tmp_path)
    assert sorted(lengths) == list(range(1, 8))
    np.testing.assert_array_equal(LeRobotDemos(tmp_path).get_column(ACTION)[:, 0], np.repeat(lengths, lengths))


def test_real_time_recorder_drops_an_episode_when_its_queue_is_full(
    agent, record_frames, observation, tmp_path, monkeypatch, caplog
):
    can_encode = threading.Event()
    encode_frame = VideoEncoder.encode_frame
    monkeypatch.setattr(VideoEncoder, "encode_frame", lambda *values: can_encode.wait() and encode_frame(*values))
    monkeypatch.setattr(recorder_module, "MAX_QUEUED_BYTES", 3 * observation[CAMERA].nbytes)
    with gpl.EpisodeRecorder(tmp_path, agent, FPS) as recorder:
        is_open = record_frames(recorder, 10).is_open
        can_encode.set()
        recorder.flush()
        record_frames(recorder, 2)
    assert not is_open and "not recorded" in caplog.text
    assert read_episode_lengths(tmp_path) == [2]


def test_invalid_frame_costs_only_its_episode(agent, record_frames, observation, tmp_path):
    with gpl.EpisodeRecorder(tmp_path, agent, FPS) as recorder:
        recording = record_frames(recorder, 2)
        with pytest.raises(gpl.ObservationError, match="5 finite values"):
            recording.add_frame(observation, [0, 0])
        recording.add_frame(observation | {CAMERA: np.zeros(3)}, np.zeros(5))
        record_frames(recorder, 1).discard()
        record_frames(recorder, 3)
    assert read_episode_lengths(tmp_path) == [3]


def test_dataset_opens_and_takes_more_episodes_after_every_step_of_a_commit(
    agent, record_frames, tmp_path, monkeypatch
):
    root = tmp_path / "rollouts"
    snapshots = []
    replace_path = Path.replace

    def replace_after_snapshot(path, target):
        snapshots.append(shutil.copytree(root, tmp_path / str(len(snapshots))))
        return replace_path(path, target)

    with monkeypatch.context() as patch, gpl.EpisodeRecorder(root, agent, FPS) as recorder:
        patch.setattr(Path, "replace", replace_after_snapshot)
        record_frames(recorder, 2).finish()
        record_frames(recorder, 3).finish()

    assert len(snapshots) == 12
    for index, snapshot in enumerate(snapshots):
        committed_lengths = [] if index < 6 else [2]
        if committed_lengths:
            assert read_episode_lengths(snapshot) == committed_lengths
            dataset = LeRobotDataset("local/rollouts", snapshot, video_backend="pyav")
            assert len(dataset) == 2 and dataset[1][CAMERA].any()
        with gpl.EpisodeRecorder(snapshot, agent, FPS) as recorder:
            record_frames(recorder, 4)
        assert read_episode_lengths(snapshot) == [*committed_lengths, 4]


def test_full_disk_is_raised_by_close_and_keeps_the_earlier_episodes(agent, record_frames, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = gpl.EpisodeRecorder(tmp_path, agent, FPS)
    record_frames(recorder, 2).finish()
    recorder.flush()
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    for _ in range(2):
        record_frames(recorder, 3).finish()
    with pytest.raises(gpl.StorageError, match="No space left"):
        recorder.close()
    assert read_episode_lengths(tmp_path) == [2]
    assert not LeRobotDemos(tmp_path).exclusions


def test_other_directories_are_refused_and_unchanged(
    run, agent, tiny_dataset, record_frames, tmp_path, run_cli_expecting_error
):
    shutil.copytree(tiny_dataset, tmp_path / "demos")
    with gpl.EpisodeRecorder(tmp_path / "rollouts", agent, FPS) as recorder:
        record_frames(recorder, 2)
        with pytest.raises(gpl.StorageError, match="Another recorder"):
            gpl.EpisodeRecorder(tmp_path / "rollouts", agent, FPS)
    original_files = read_files(tmp_path)

    for path in (tmp_path, tmp_path / "demos"):
        assert "did not write" in run_cli_expecting_error("eval", run, "--task", "two-cubes", "--record", path)
    with pytest.raises(gpl.DatasetError, match="10 frames per second, and this recording has 30"):
        gpl.EpisodeRecorder(tmp_path / "rollouts", agent, 30)
    with pytest.raises(gpl.DatasetError, match="mode, plan"):
        gpl.evaluate("pi0-nano", "two-cubes", 1, record=tmp_path / "rollouts")
    with pytest.raises(gpl.ConfigError, match="fps"):
        gpl.EpisodeRecorder(tmp_path / "rollouts", agent, 0)
    assert read_files(tmp_path) == original_files


def test_stock_base_is_recorded_without_plans(tmp_path):
    evaluation = gpl.evaluate("pi0-nano", "two-cubes", 1, record=tmp_path)
    assert read_episode_lengths(tmp_path) == [evaluation.episodes[0].steps]
    assert "plan" not in LeRobotDemos(tmp_path).columns


@pytest.mark.long
def test_sigkill_loses_only_the_running_episode(run, agent, tmp_path):
    root = tmp_path / "rollouts"
    outcomes = tmp_path / "outcomes.db"
    options = ["--task", "two-cubes", "--episodes", "1000", "--outcomes", outcomes, "--record", root]
    with subprocess.Popen([sys.executable, "-m", "gpl_cli", "eval", run, *options], env=build_environment()) as process:
        while process.poll() is None and len(list(root.glob("data/*/*.parquet"))) < 4:
            time.sleep(0.01)
        process.kill()

    with agent.adapting(outcomes) as store:
        started_count = len(store.query_plans())
    episode_count = LeRobotDataset("local/rollouts", root, video_backend="pyav").num_episodes
    assert 3 <= episode_count <= started_count <= episode_count + 1
    gpl.evaluate(agent, "two-cubes", 2, record=root)
    assert len(read_episode_lengths(root)) == episode_count + 2


@pytest.mark.long
def test_lerobot_train_reads_a_recording(agent, tmp_path):
    gpl.evaluate(agent, "two-cubes", 3, record=tmp_path / "rollouts")
    run_lerobot(
        "train",
        "--policy.type=act",
        "--policy.pretrained_backbone_weights=null",
        "--policy.dim_model=32",
        "--policy.dim_feedforward=32",
        "--policy.chunk_size=4",
        "--policy.n_action_steps=4",
        "--policy.push_to_hub=false",
        "--dataset.repo_id=local/rollouts",
        f"--dataset.root={tmp_path / 'rollouts'}",
        f"--output_dir={tmp_path / 'output'}",
        "--steps=2",
        "--batch_size=4",
        "--num_workers=0",
        "--trackio.enable=false",
    )
    assert (tmp_path / "output/checkpoints/last/pretrained_model/model.safetensors").exists()
