"""The video decoder and its JPEG store, on a small H.264 video with B-frames and sparse keyframes."""

import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.video_utils import decode_video_frames
from lerobot.policies.common.vla_utils import resize_with_pad_torch

from gpl.errors import DatasetError, StorageError
from lerobot_policy_gpl import videos as videos_module
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.videos import FrameFormat, VideoReader, VideoTrack, downscale_image
from support.datasets import write_video

CAMERA = "observation.images.front"
FPS = 10
EPISODE_COUNT = 3
EPISODE_LENGTH = 20
ROW_COUNT = EPISODE_COUNT * EPISODE_LENGTH
SEGMENT_LENGTH = 8
THREAD_COUNT = 3
STORED_SIZE = 32  # pixels, so that a stored frame is half the size of the video's
TIMEOUT_SECONDS = 30


def get_stored_rows(path):
    with closing(sqlite3.connect(path)) as store:
        return [row for (row,) in store.execute("SELECT row FROM frames ORDER BY row")]


def fill_store(reader, path):
    with reader.cache_frames([CAMERA], STORED_SIZE, path):
        pass


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(videos_module, "MAX_SEGMENT_FRAMES", SEGMENT_LENGTH)
    monkeypatch.setattr(videos_module, "cpu_count", lambda: THREAD_COUNT)
    path = tmp_path / "video.mp4"
    rows = np.arange(ROW_COUNT)
    write_video(path, [(4 * row, 255 - 4 * row, 40) for row in rows], FPS, height=48, width=64)
    track = VideoTrack(dict.fromkeys(range(EPISODE_COUNT), path), rows / FPS, FrameFormat(48, 64))
    return VideoReader({CAMERA: track}, rows // EPISODE_LENGTH, FPS)


@pytest.mark.parametrize("offset_seconds", [0.0, 0.04, -0.04])
def test_decoder_selects_the_same_frames_as_lerobot(reader, tmp_path, offset_seconds):
    reader.tracks[CAMERA].times[:] += offset_seconds
    rows = [59, 1, 24, 25, 26, 20, 20]
    timestamps = [row / FPS + offset_seconds for row in rows]
    expected = decode_video_frames(tmp_path / "video.mp4", timestamps, 0.5 / FPS, "pyav", return_uint8=True)
    assert torch.equal(reader.read_frames(CAMERA, rows), expected)


def test_decoder_matches_lerobot_on_a_real_recording(shared_data):
    demos = LeRobotDemos(shared_data / "so101-handover", [2])
    key = "observation.images.left"
    rows = [0, 1, 200, 300]
    images = np.stack(list(demos.videos.decode_rows(key, rows)))
    dataset = LeRobotDataset("local/demos", shared_data / "so101-handover", [2], video_backend="pyav")
    expected = torch.stack([dataset[row][key] for row in rows])
    assert torch.equal(torch.from_numpy(images).permute(0, 3, 1, 2) / 255, expected)


@pytest.mark.parametrize("shape", [(480, 640), (448, 448), (1280, 720), (225, 301)])
def test_downscale_matches_the_lerobot_resize_up_to_rounding(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    batch = torch.from_numpy(image)[None] / 255
    padded = resize_with_pad_torch(batch, 224, 224)[0].numpy() * 255
    is_content = padded.any(axis=2)
    expected = padded[is_content.any(axis=1)][:, is_content.any(axis=0)]
    np.testing.assert_allclose(downscale_image(image, 224), expected, atol=0.55, rtol=0)


def test_concurrent_readers_get_the_stored_frame_of_each_row(reader, tmp_path):
    times = reader.tracks[CAMERA].times
    times[[3, 12]] = times[[12, 3]]  # Timestamps need not ascend.
    rows = np.random.default_rng(0).permutation(ROW_COUNT).tolist()
    expected = reader.read_frames(CAMERA, rows)[:, :, :24, :32]
    with reader.cache_frames([CAMERA], STORED_SIZE, tmp_path / "frames.db"), ThreadPoolExecutor(4) as pool:
        (tmp_path / "video.mp4").unlink()
        stored_frames = list(pool.map(lambda row: reader.read_frames(CAMERA, [row]), rows))
    frame_errors = (torch.cat(stored_frames).float() - expected).abs().mean(dim=(1, 2, 3))
    assert frame_errors.max() < 1.5  # Consecutive frames differ by 2.7.


@pytest.mark.parametrize("function_name", ["_encode_jpeg", "_decode_jpeg"])
def test_jpeg_coding_runs_in_concurrent_threads(reader, tmp_path, monkeypatch, function_name):
    function = getattr(videos_module, function_name)
    barrier = threading.Barrier(THREAD_COUNT, timeout=TIMEOUT_SECONDS)
    thread_ids = set()

    def call_after_barrier(argument):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return function(argument)

    monkeypatch.setattr(videos_module, function_name, call_after_barrier)
    with reader.cache_frames([CAMERA], STORED_SIZE, tmp_path / "frames.db"), ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(lambda row: reader.read_frames(CAMERA, [row]), range(THREAD_COUNT)))
    assert len(thread_ids) == THREAD_COUNT


def test_keyboard_interrupt_keeps_whole_segments_and_the_next_fill_resumes(reader, tmp_path, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    path = tmp_path / "frames.db"
    cancelled = threading.Event()
    decoded_rows = []
    decode_rows = reader.decode_rows

    def decode_with_interrupt(key, rows):
        for row, image in zip(rows, decode_rows(key, rows), strict=True):
            decoded_rows.append(row)
            if row == SEGMENT_LENGTH + 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                assert cancelled.wait(TIMEOUT_SECONDS)
            yield image

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(videos_module, "cpu_count", lambda: 1)
        patches.setattr(videos_module, "Event", lambda: cancelled)
        patches.setattr(reader, "decode_rows", decode_with_interrupt)
        fill_store(reader, path)
    assert decoded_rows[-1] == SEGMENT_LENGTH + 2
    assert get_stored_rows(path) == list(range(SEGMENT_LENGTH))

    with patch.object(reader, "decode_rows", wraps=decode_rows) as decode_spy:
        fill_store(reader, path)
    resumed_rows = [row for call in decode_spy.call_args_list for row in call.args[1]]
    assert sorted(resumed_rows) == list(range(SEGMENT_LENGTH, ROW_COUNT))
    assert get_stored_rows(path) == list(range(ROW_COUNT))


def test_full_disk_raises_and_the_next_fill_resumes(reader, tmp_path, monkeypatch):
    path = tmp_path / "frames.db"
    connect = sqlite3.connect

    def connect_with_size_limit(*args, **options):
        store = connect(*args, **options)
        store.execute("PRAGMA max_page_count = 8")  # Beyond it, SQLite raises the error of a full disk.
        return store

    with monkeypatch.context() as patches, pytest.raises(StorageError, match=r"frames\.db: .*disk is full"):
        patches.setattr(sqlite3, "connect", connect_with_size_limit)
        fill_store(reader, path)
    stored_count = len(get_stored_rows(path))
    assert 0 < stored_count < ROW_COUNT

    with patch.object(reader, "decode_rows", wraps=reader.decode_rows) as decode_spy:
        fill_store(reader, path)
    assert sum(len(call.args[1]) for call in decode_spy.call_args_list) == ROW_COUNT - stored_count
    assert get_stored_rows(path) == list(range(ROW_COUNT))


def test_truncated_video_raises_at_its_first_episode(reader, tmp_path):
    video_path = tmp_path / "video.mp4"
    video_path.write_bytes(video_path.read_bytes()[:500])
    with pytest.raises(DatasetError, match=r"Cannot decode episode 0 from .*video\.mp4"):
        fill_store(reader, tmp_path / "frames.db")


def test_timestamp_after_the_last_frame_raises(reader, tmp_path):
    reader.tracks[CAMERA].times[-1] += 1 / FPS
    with pytest.raises(DatasetError, match=r"episode 2 .* no frame within 0\.050 s of 6\.000 s"):
        fill_store(reader, tmp_path / "frames.db")
