"""The monitor's signals, on a problem where the estimate is the correct plan and the state is the progress."""

from dataclasses import replace

import torch

from gpl.models.monitor import MEMBER_COUNT, Monitor, MonitorInputs

BATCH_SIZE = 64


def sample_inputs():
    plans = torch.randn(BATCH_SIZE, 2)
    return MonitorInputs(
        state=torch.rand(BATCH_SIZE, 1),
        plan=plans,
        estimate=plans,
        prompt_features=torch.zeros(BATCH_SIZE, 1),
        group=torch.zeros(BATCH_SIZE, dtype=torch.long),
    )


def test_trained_signals_track_progress_and_detect_a_mismatched_plan():
    monitor = Monitor(state_size=1, action_size=2, plan_size=2, context_width=1, group_count=1)
    optimizer = torch.optim.AdamW(monitor.parameters(), lr=1e-2, fused=True)
    frame_weights = torch.ones(MEMBER_COUNT, BATCH_SIZE)
    for _ in range(100):
        inputs = sample_inputs()
        negative_plans = torch.randn(BATCH_SIZE, 2)
        losses = monitor.compute_losses(inputs, inputs.plan, inputs.state[:, 0], negative_plans, frame_weights)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()

    inputs = sample_inputs()
    _, fit, progress = monitor(inputs).T
    _, mismatched_fit, _ = monitor(replace(inputs, estimate=inputs.estimate + 2)).T
    assert (progress - inputs.state[:, 0]).abs().mean() < 0.1
    assert mismatched_fit.max() < 0 < fit.min()
