"""The pass runner's buffers, batch padding, cache and fallbacks."""

import pytest
import torch
from torch import nn

from gpl.nn import runner as runner_module
from gpl.nn.compilation import ExecutionPath, get_active_path
from gpl.nn.runner import PassRunner
from support.devices import parametrize_device


def get_paths(runner):
    return [static_pass.path for static_pass in runner.passes.values()]


def get_buffer_shapes(runner):
    return [static_pass.buffers[0].shape for static_pass in runner.passes.values()]


@parametrize_device
def test_batches_of_one_padded_size_share_a_pass_and_keep_their_results(device):
    runner = PassRunner(device, ExecutionPath.CAPTURED)
    batches = [torch.randn(batch_size, 5) for batch_size in (3, 4, 3, 5)]
    results = [runner(torch.mul, batch, 2) for batch in batches]
    for result, batch in zip(results, batches, strict=True):
        assert torch.equal(result.cpu(), 2 * batch)
    assert get_buffer_shapes(runner) == [(4, 5), (8, 5)]

    result_with_other_constant = runner(torch.mul, batches[0], 3)
    assert torch.equal(result_with_other_constant.cpu(), 3 * batches[0])


@parametrize_device
def test_the_least_recently_used_pass_is_evicted(device, monkeypatch):
    monkeypatch.setattr(runner_module, "MAX_CACHED_PASSES", 2)
    runner = PassRunner(device, ExecutionPath.CAPTURED)
    for width in (1, 2, 1, 3, 1):
        assert runner(torch.neg, torch.ones(1, width)).tolist() == [[-1] * width]
    assert runner.build_count == 3
    assert get_buffer_shapes(runner) == [(1, 3), (1, 1)]


@parametrize_device
def test_a_failing_or_inaccurate_path_is_logged_and_the_next_is_used(device, caplog):
    def double_values(values):
        if get_active_path() is ExecutionPath.TRITON:
            raise RuntimeError("out of shared memory")
        if get_active_path() is ExecutionPath.COMPILED:
            return values * 2.2
        return values * 2

    runner = PassRunner(device, ExecutionPath.TRITON)
    assert runner(double_values, torch.ones(1, 2)).tolist() == [[2, 2]]
    assert get_paths(runner) == [ExecutionPath.CAPTURED]
    triton_message, compiled_message = caplog.messages
    assert "falls back to the compiled path: out of shared memory" in triton_message
    assert "falls back to the captured path: output 0 differs from the eager one by 0.1" in compiled_message


@parametrize_device
def test_a_path_that_returns_nan_is_not_used(device):
    def copy_values(values):
        factor = 1 if get_active_path() is ExecutionPath.EAGER else torch.nan
        return values * factor

    runner = PassRunner(device, ExecutionPath.CAPTURED)
    assert runner(copy_values, torch.ones(1, 1)).item() == 1
    assert get_paths(runner) == [ExecutionPath.EAGER]


@parametrize_device
def test_a_nan_input_does_not_cause_a_fallback(device):
    runner = PassRunner(device, ExecutionPath.CAPTURED)
    assert runner(torch.neg, torch.full((1, 1), torch.nan)).isnan().all()
    assert runner(torch.neg, torch.ones(1, 1)).item() == -1
    assert get_paths(runner) == [ExecutionPath.CAPTURED]


@pytest.mark.cuda
def test_a_failed_capture_leaves_the_gpu_usable(caplog):
    def scale_by_sum(values):
        return values * values.sum().item()

    runner = PassRunner(torch.device("cuda:0"), ExecutionPath.CAPTURED)
    runner(torch.neg, torch.ones(1, 2))
    assert runner(scale_by_sum, torch.ones(1, 2)).tolist() == [[2, 2]]
    assert runner(scale_by_sum, torch.full((1, 2), 2.0)).tolist() == [[8, 8]]
    assert "falls back to the eager path" in caplog.text
    assert runner(torch.abs, -torch.ones(1, 2)).tolist() == [[1, 1]]
    assert get_paths(runner) == [ExecutionPath.CAPTURED, ExecutionPath.EAGER, ExecutionPath.CAPTURED]
    assert torch.randn(100, device="cuda").std() > 0.5


@parametrize_device
def test_a_pass_built_under_autocast_reads_the_current_weights(device):
    model = nn.Linear(2, 1, bias=False).to(device)

    @torch.autocast(device.type, torch.bfloat16)
    def predict_outputs(inputs):
        return model(inputs).detach()

    runner = PassRunner(device, ExecutionPath.CAPTURED)
    with torch.autocast(device.type, torch.bfloat16):
        runner(predict_outputs, torch.ones(1, 2))
        nn.init.ones_(model.weight)
        assert runner(predict_outputs, torch.ones(1, 2)).item() == 2
