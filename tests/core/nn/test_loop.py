"""The training loop, on a linear regression whose weights are all 1."""

import logging

import pytest
import torch
from torch import nn

from gpl.errors import NumericalError
from gpl.nn import loop
from gpl.nn.compilation import ExecutionPath
from gpl.nn.loop import compute_warm_up_cosine_scale, run_training
from gpl.nn.rng import seed_initialization
from gpl.nn.runner import PassRunner
from support.devices import parametrize_device

STEP_COUNT = 120


def fit_regression(device, path, checkpoint=None, nan_step=None):
    """Return the fitted weights, and the logged losses by the number of completed steps."""
    with seed_initialization(0):
        model = nn.Linear(3, 1).to(device)
    losses_by_step = {}

    def sample_batch(step, generator):
        inputs = torch.randn(8, 3, generator=generator)
        targets = inputs.sum(dim=1, keepdim=True)
        if step == nan_step:
            targets.fill_(torch.nan)
        return inputs, targets

    def compute_losses(inputs, targets):
        return {"error": (model(inputs) - targets).square().mean()}

    def record_losses(losses, completed_steps):
        losses_by_step[completed_steps] = losses

    weights = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), lr=0.1, weight_decay=0, fused=True)
    run_training(
        compute_losses,
        weights,
        [optimizer],
        STEP_COUNT,
        "Fit",
        checkpoint=checkpoint,
        log=record_losses,
        sample_batch=sample_batch,
        runner=PassRunner(device, path, pads_batch=False),
    )
    return model.weight.detach().cpu(), losses_by_step


@parametrize_device
def test_captured_training_matches_eager_training(device, caplog):
    eager_weight, eager_losses = fit_regression(device, ExecutionPath.EAGER)
    captured_weight, captured_losses = fit_regression(device, ExecutionPath.CAPTURED)
    torch.testing.assert_close(eager_weight, torch.ones(1, 3), atol=0.02, rtol=0)
    torch.testing.assert_close(captured_weight, eager_weight, atol=1e-4, rtol=0)
    assert list(captured_losses) == list(range(1, STEP_COUNT + 1))
    for step, expected_losses in eager_losses.items():
        assert captured_losses[step] == pytest.approx(expected_losses, abs=1e-4)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@parametrize_device
def test_divergence_names_its_step_and_writes_no_checkpoint(device, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    with pytest.raises(NumericalError, match="diverged at step 110"):
        fit_regression(device, ExecutionPath.CAPTURED, checkpoint, nan_step=110)
    assert not checkpoint.exists()


def test_resumed_training_is_bit_identical_to_uninterrupted_training(tmp_path, monkeypatch):
    device = torch.device("cpu")
    checkpoint = tmp_path / "checkpoint"
    with monkeypatch.context() as patch, pytest.raises(NumericalError):
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        fit_regression(device, ExecutionPath.EAGER, checkpoint, nan_step=10)
    resumed_weight, resumed_losses = fit_regression(device, ExecutionPath.EAGER, checkpoint)
    expected_weight, _ = fit_regression(device, ExecutionPath.EAGER)
    assert min(resumed_losses) == 11
    assert torch.equal(resumed_weight, expected_weight)


@pytest.mark.parametrize(("step", "expected"), [(0, 1 / 30), (14, 0.5), (29, 1), (500, 0.5), (999, 0)])
def test_learning_rate_warms_up_linearly_and_decays_along_a_cosine(step, expected):
    assert compute_warm_up_cosine_scale(step, step_count=1000) == pytest.approx(expected, abs=3e-3)
