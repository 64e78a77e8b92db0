"""The small networks that the plan heads and the mode classifier are built from."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gpl.backbone import Context
from gpl.nn.mlp import build_mlp

QUERY_COUNT = 4
TIME_FEATURE_COUNT = 8
OUTPUT_INIT_SCALE = 0.1


class AttentionPooling(nn.Module):
    """Pools a context into a vector that is small enough for a hundred demos to determine.

    Args:
        context_width: The number of features of a token.
        output_size: The number of output features.
    """

    def __init__(self, context_width: int, output_size: int) -> None:
        super().__init__()
        self.attention = nn.Linear(context_width, QUERY_COUNT, bias=False)
        self.out = nn.Linear(QUERY_COUNT * context_width, output_size)
        # Weights that the demos do not determine stay near their initial values: mean pooling, with a small output.
        nn.init.zeros_(self.attention.weight)
        self.out.weight.data *= OUTPUT_INIT_SCALE

    def forward(self, context: Context) -> Float[Tensor, "batch output"]:
        """Return the pooled features of the unmasked tokens."""
        scores = self.attention(context.tokens)
        scores = scores.masked_fill(~context.mask[..., None], -torch.inf)
        pooled_tokens = scores.mT.softmax(dim=-1) @ context.tokens
        return self.out(pooled_tokens.flatten(1))


class NoisyPlanNet(nn.Module):
    """An MLP over a noisy plan, cosine features of its flow time, and a conditioning vector.

    Args:
        plan_size: The number of dimensions of a plan.
        condition_size: The number of dimensions of the conditioning vector.
        width: The number of units in each hidden layer.
        output_size: The number of output features.
    """

    def __init__(self, plan_size: int, condition_size: int, width: int, output_size: int) -> None:
        super().__init__()
        self.net = build_mlp(plan_size + TIME_FEATURE_COUNT + condition_size, width, output_size)

    def forward(
        self,
        plans: Float[Tensor, "batch k plan"],
        time: Float[Tensor, "batch k"],
        condition: Float[Tensor, "batch #k condition"],
    ) -> Float[Tensor, "batch k output"]:
        harmonics = torch.arange(1, TIME_FEATURE_COUNT + 1, device=time.device)
        time_features = (time[..., None] * torch.pi * harmonics).cos()
        conditions = condition.expand(-1, plans.shape[1], -1)
        return self.net(torch.cat([plans, time_features, conditions], dim=-1))
