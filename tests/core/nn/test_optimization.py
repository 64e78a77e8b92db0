"""The gradient pass of a training step."""

import torch
from torch import nn

from gpl.nn.compilation import ExecutionPath
from gpl.nn.optimization import GradientPass
from gpl.nn.runner import PassRunner
from support.devices import parametrize_device


@parametrize_device
def test_backward_of_the_differentiable_loss_accumulates_the_scaled_gradients(device):
    model = nn.Linear(3, 2).to(device)
    weights = list(model.parameters())

    def compute_losses(inputs):
        return {"norm": model(inputs).square().sum()}

    runner = PassRunner(device, ExecutionPath.CAPTURED, pads_batch=False)
    gradient_pass = GradientPass(compute_losses, weights, runner)
    batches = torch.randn(2, 4, 3, device=device)
    for inputs in batches:
        loss = gradient_pass.compute_differentiable_loss(inputs)
        (loss / 2).backward()
    expected = torch.autograd.grad(compute_losses(batches)["norm"] / 2, weights)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


def test_an_unused_weight_has_no_gradient_at_first_and_a_zero_gradient_after_use():
    weights = [nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(1.0))]
    gradient_pass = GradientPass(lambda index: {"loss": 3 * weights[index]}, weights)
    gradient_pass.compute_gradients(0)
    assert gradient_pass.gradients == [3, None]
    gradient_pass.compute_gradients(1)
    assert gradient_pass.gradients == [0, 3]
