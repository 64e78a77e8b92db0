"""A plan head as another package would write it. It is not registered here."""

import torch
from torch import nn

from gpl.models.heads import PlanHead


class GaussianHead(PlanHead):
    """A diagonal Gaussian around each mode's estimate."""

    is_mode_conditioned = True

    def __init__(self, config, context_width, plan_size, mode_count):
        super().__init__(config, context_width, plan_size, mode_count)
        self.log_std = nn.Parameter(torch.zeros(mode_count, plan_size))

    def compute_loss(self, inputs, plans, modes, noise):
        errors = plans - inputs.estimates.take_along_dim(modes[..., None], dim=1)
        log_std = self.log_std[modes]
        return (log_std + (errors / log_std.exp()).square() / 2).mean()

    def sample_plans(self, inputs, modes, noise, guide):
        means = inputs.estimates.take_along_dim(modes[..., None], dim=1)
        return means + self.log_std[modes].exp() * noise
