"""The rolling buffer of encoded frames."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from gpl.config import ExecutorConfig
from gpl.fitting import frame_buffer
from gpl.fitting.executor_trainer import ExecutorTrainer
from gpl.fitting.frame_buffer import MIN_WINDOW_GROUPS, choose_window
from gpl.fitting.prefix_cache import RECORDED_VIEW
from gpl.nn.rng import make_generator
from support.training_data import load_nano_training_data

STEP_COUNT = 60
BATCH_SIZE = 4
CPU = torch.device("cpu")
GPU = torch.device("cuda")


def make_trainer(dataset, **executor_config):
    executor_config |= {"steps": STEP_COUNT, "batch": BATCH_SIZE, "priming_steps": 0}
    config = {"cache_gb": 0, "held_out": 0, "views": 1, "executor": executor_config}
    return ExecutorTrainer(load_nano_training_data(dataset, config), plan_error=torch.zeros(1))


def sample_batch(buffer, step):
    return buffer.sample_batch(step, make_generator(0, step))


@pytest.mark.parametrize(("reuse", "window_size"), [(1, 1), (3, 5)])
def test_each_group_is_encoded_once_and_only_one_window_is_stored(reuse, window_size, tiny_dataset):
    trainer = make_trainer(tiny_dataset, reuse=reuse, buffer_frames=5 * BATCH_SIZE)
    cache = trainer.training_data.cache
    with (
        closing(trainer.create_buffer()) as buffer,
        patch.object(cache, "encode_views", wraps=cache.encode_views) as encode_views,
    ):
        for step in range(STEP_COUNT):
            sample_batch(buffer, step)
            assert len(buffer.groups) == window_size

    groups = map(trainer.sampler.sample_group, range(STEP_COUNT // reuse))
    expected_views = [sorted(set(views)) for views in groups]
    assert [call.args[0] for call in encode_views.call_args_list] == expected_views


def test_batch_has_the_prefixes_of_its_rows_and_is_the_same_after_a_restart(tiny_dataset):
    trainer = make_trainer(tiny_dataset, reuse=3, buffer_frames=5 * BATCH_SIZE)
    last_step = 39
    with closing(trainer.create_buffer()) as buffer:
        batches = [sample_batch(buffer, step) for step in range(last_step + 1)]
    with closing(trainer.create_buffer()) as restarted_buffer:
        restarted_rows, _ = sample_batch(restarted_buffer, last_step)

    distinct_batches = {tuple(rows) for rows, _ in batches}
    assert len(distinct_batches) > 30
    last_rows, last_prefix = batches[-1]
    assert restarted_rows.tolist() == last_rows.tolist()
    views = [(row, RECORDED_VIEW) for row in last_rows.tolist()]
    expected_prefix = trainer.training_data.cache[views]
    torch.testing.assert_close(last_prefix.cache, expected_prefix.cache)


def test_resumed_fit_keeps_its_window_size_when_the_free_memory_changes(tiny_dataset, tmp_path, monkeypatch):
    trainer = make_trainer(tiny_dataset, reuse=2)
    checkpoint = tmp_path / "first"
    assert trainer.create_buffer(checkpoint).window_size == STEP_COUNT // 2
    monkeypatch.setattr(frame_buffer, "_get_free_bytes", lambda device: 0)
    assert trainer.create_buffer(checkpoint).window_size == STEP_COUNT // 2
    assert trainer.create_buffer(tmp_path / "second").window_size == MIN_WINDOW_GROUPS


@pytest.mark.parametrize(
    ("free_gigabytes", "expected_size", "expected_device"),
    [(70, 128, GPU), (12, 81, GPU), (3, MIN_WINDOW_GROUPS, CPU)],
    ids=str,
)
def test_window_is_sized_to_the_free_memory(free_gigabytes, expected_size, expected_device, monkeypatch):
    monkeypatch.setattr(frame_buffer, "_get_free_bytes", lambda device: free_gigabytes * 1e9)
    config = ExecutorConfig(reuse=8, noise_samples=1)
    window = choose_window(config, frame_bytes=10_600_000, trained_weight_count=7_000_000, device=GPU)
    assert window == (expected_size, expected_device)
