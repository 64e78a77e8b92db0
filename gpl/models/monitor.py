"""Three signals about the plan that is being executed, computed from the images and the state.

    disagreement   log Σ Var_i aᵢ, over an ensemble of four small networks that predict the next action, given the plan
    fit            log p(plan | scene) / p(plan): whether the plan belongs to this scene or to another in its mode
    progress       the completed fraction of the episode, as the ensemble predicts it

An occluded target is no evidence against the plan, so the fit stays near 0. A moved target makes it strongly negative.
The disagreement is standardized over a run's demos and the other two have natural units, so all three are
comparable across runs.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import softplus

from gpl.nn.mlp import build_mlp

MEMBER_COUNT = 4
HIDDEN_WIDTH = 64
GROUP_EMBEDDING_SIZE = 16
FIT_SCALE = 4.0  # nats
MAX_FIT_SIGNAL = 2  # in magnitude
VARIANCE_EPSILON = 1e-8


@dataclass(frozen=True)
class MonitorInputs:
    """The monitor's inputs for a batch of frames.

    Attributes:
        state: The normalized state.
        plan: The normalized plan that is being executed.
        estimate: The normalized estimate of that mode's plan in the current scene.
        prompt_features: The mean of the prompt's standardized tokens, which attend to the images.
        group: The estimate's index in `PlanSpace.groups`.
    """

    state: Float[Tensor, "batch state"]
    plan: Float[Tensor, "batch plan"]
    estimate: Float[Tensor, "batch plan"]
    prompt_features: Float[Tensor, "batch width"]
    group: Int[Tensor, "batch"]


class Monitor(nn.Module):
    """Computes the signals that a meta-policy reads.

    Args:
        state_size: The number of dimensions of the state.
        action_size: The number of dimensions of an action.
        plan_size: The number of dimensions of a plan.
        context_width: The number of features of a token.
        group_count: The length of `PlanSpace.groups`.

    Attributes:
        groups: An embedding of each group.
        members: The ensemble. Each member outputs an action, and then the logit of the progress.
        judge: The discriminator whose logit is the fit.
        usual: The mean and the standard deviation of the disagreement over the demos.
    """

    def __init__(self, state_size: int, action_size: int, plan_size: int, context_width: int, group_count: int) -> None:
        super().__init__()
        self.groups = nn.Embedding(group_count, GROUP_EMBEDDING_SIZE)
        member_input_size = state_size + 2 * plan_size + context_width + GROUP_EMBEDDING_SIZE
        self.members = nn.ModuleList(
            build_mlp(member_input_size, HIDDEN_WIDTH, action_size + 1) for _ in range(MEMBER_COUNT)
        )
        self.judge = build_mlp(plan_size + context_width + GROUP_EMBEDDING_SIZE, HIDDEN_WIDTH, 1)
        self.usual = nn.Buffer(torch.tensor([0.0, 1.0]))

    def forward(self, inputs: MonitorInputs) -> Float[Tensor, "batch 3"]:
        """Return the disagreement, the fit and the progress."""
        actions, progress_logits = self._run_ensemble(inputs)
        total_variance = actions.var(dim=0).sum(dim=1)
        log_variance = (total_variance + VARIANCE_EPSILON).log()
        disagreement = (log_variance - self.usual[0]) / self.usual[1]
        fit_logits = self._compute_fit_logits(inputs, inputs.plan)
        fit = (fit_logits / FIT_SCALE).tanh() * MAX_FIT_SIGNAL
        progress = progress_logits.mean(dim=0).sigmoid()
        return torch.stack([disagreement, fit, progress], dim=1)

    def compute_losses(
        self,
        inputs: MonitorInputs,
        actions: Float[Tensor, "batch action"],
        progress: Float[Tensor, "batch"],
        negative_plans: Float[Tensor, "batch plan"],
        weights: Float[Tensor, "member batch"],
    ) -> dict[str, Tensor]:
        """Return the ensemble's loss and the discriminator's loss.

        Args:
            inputs: The training frames.
            actions: Each frame's normalized action.
            progress: The completed fraction of each frame's episode.
            negative_plans: For each frame, the plan of another scene in the same mode.
            weights: Each member's bootstrap weight for each frame.
        """
        predicted_actions, progress_logits = self._run_ensemble(inputs)
        action_errors = (predicted_actions - actions).square().mean(dim=-1)
        progress_errors = (progress_logits.sigmoid() - progress).abs()
        ensemble_losses = (action_errors + progress_errors) * weights
        positive_losses = softplus(-self._compute_fit_logits(inputs, inputs.plan))
        negative_losses = softplus(self._compute_fit_logits(inputs, negative_plans))
        return {"ensemble": ensemble_losses.mean(), "fit": (positive_losses + negative_losses).mean()}

    def _run_ensemble(
        self, inputs: MonitorInputs
    ) -> tuple[Float[Tensor, "member batch action"], Float[Tensor, "member batch"]]:
        """Return each member's actions and progress logits."""
        group_embeddings = self.groups(inputs.group)
        parts = [inputs.state, inputs.plan, inputs.estimate, inputs.prompt_features, group_embeddings]
        features = torch.cat(parts, dim=1)
        outputs = torch.stack([member(features) for member in self.members])
        return outputs[..., :-1], outputs[..., -1]

    def _compute_fit_logits(self, inputs: MonitorInputs, plans: Tensor) -> Float[Tensor, "batch"]:
        """The state is not an input, since an arm that follows a stale plan would appear to confirm that plan."""
        plan_errors = (plans - inputs.estimate).abs()
        group_embeddings = self.groups(inputs.group)
        features = torch.cat([plan_errors, inputs.prompt_features, group_embeddings], dim=1)
        return self.judge(features)[:, 0]
