"""The compiled form of every request: allowed modes, limits that a plan must satisfy, and costs to minimize."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.errors import RequestError

MIN_RELATIVE_SATISFACTION_RATE = 0.75  # of the best mode's rate
MIN_RELATIVE_STD = 1e-6  # of a term's largest magnitude

type PlanCostFn = Callable[[Float[Tensor, "k plan"]], Float[Tensor, "k"]]
"""A differentiable function of plans in the dataset's units."""


@dataclass(frozen=True, eq=False)  # A second request for the same pixel is new, since the scene may have changed.
class PixelTarget:
    """The pixel of a request: the key of a camera, and the column and row in the user's image."""

    camera: str
    x: float
    y: float


@dataclass(frozen=True)
class ObjectPlan:
    """One mode's estimated plan for the object at a requested pixel.

    Attributes:
        estimate: The normalized plan.
        is_contact: The dimensions that the plan-to-pixel map reads, which say where the robot meets the object.
    """

    estimate: Float[Tensor, "plan"]
    is_contact: Bool[Tensor, "plan"]

    def recenter_samples(self, plans: Float[Tensor, "k plan"]) -> Float[Tensor, "k plan"]:
        """Translate normalized samples of the mode so that their mean is `estimate`, and give each its contact."""
        translated_plans = plans - plans.mean(dim=0) + self.estimate
        return torch.where(self.is_contact, self.estimate, translated_plans)


@dataclass(frozen=True)
class PlanConstraint:
    """A condition on plans and their modes. `first & second` requires both.

    Attributes:
        text: The request's canonical text.
        modes: The indices of the allowed modes.
        limits: Functions that must be at most 0.
        costs: Functions to minimize.
        pixel: The pixel whose object a plan must act on.
        object_plans: By mode index, the plans for that object. They are set only during the pass that resolves
            `pixel`, and without them no sample satisfies a constraint that has a pixel.
    """

    text: str
    modes: frozenset[int]
    limits: tuple[PlanCostFn, ...] = ()
    costs: tuple[PlanCostFn, ...] = ()
    pixel: PixelTarget | None = None
    object_plans: Mapping[int, ObjectPlan] = field(default_factory=dict, compare=False)

    def __and__(self, other: "PlanConstraint") -> "PlanConstraint":
        if self.pixel is not None and other.pixel is not None:
            raise RequestError(f"A request has at most one pixel, not both {self.text!r} and {other.text!r}.")
        return PlanConstraint(
            text=f"{self.text} and {other.text}",
            modes=self.modes & other.modes,
            limits=self.limits + other.limits,
            costs=self.costs + other.costs,
            pixel=self.pixel or other.pixel,
        )

    def __str__(self) -> str:
        return self.text

    @property
    def has_penalties(self) -> bool:
        """Whether it depends on the plans' values, and not only on their modes."""
        return bool(self.limits or self.costs)

    def describe_failure(self) -> str:
        """Return the error message for a scene in which no sample satisfies this constraint."""
        if self.pixel is not None and not self.object_plans:
            return (
                f"No plan is near the request '{self}' in this scene. "
                "Select the center of a visible object that the demos act on, in the region where they do."
            )
        return f"No draw met the request '{self}' in this scene. Relax it, or raise `draws` or `steering`."

    def compute_penalties(self, plans: Float[Tensor, "k plan"]) -> Float[Tensor, "term k"]:
        """Return the violation of each limit, followed by each cost."""
        violations = [limit(plans).relu() for limit in self.limits]
        costs = [cost(plans) for cost in self.costs]
        return torch.stack(violations + costs)

    def is_satisfied(self, plans: Float[Tensor, "k plan"], modes: Int[Tensor, "k"]) -> Bool[Tensor, "k"]:
        """Return whether each plan has an allowed mode and satisfies every limit."""
        allowed_modes = self.modes if self.pixel is None else self.modes.intersection(self.object_plans)
        is_allowed_mode = torch.tensor([mode in allowed_modes for mode in modes.tolist()])
        limit_masks = [limit(plans) <= 0 for limit in self.limits]
        return torch.stack([is_allowed_mode, *limit_masks]).all(0)

    def select_candidates(self, plans: Float[Tensor, "k plan"], modes: Int[Tensor, "k"]) -> Bool[Tensor, "k"]:
        """Select the sampled plans that may be executed.

        An outlier can satisfy a limit that the robot would violate in that mode, so a mode is excluded unless its
        plans satisfy the limits nearly as often as the best mode's.

        Args:
            plans: The sampled plans, in the dataset's units.
            modes: The mode index of each plan.

        Returns:
            The mask of the plans that satisfy the constraint. With costs, only the lower-cost half of those in the
            mode with the lowest median cost.
        """
        candidate_mask = self.is_satisfied(plans, modes)
        if not self.has_penalties:
            return candidate_mask

        mode_rates = modes.bincount(candidate_mask.double()) / modes.bincount()
        satisfaction_rates = mode_rates[modes]
        candidate_mask &= satisfaction_rates >= MIN_RELATIVE_SATISFACTION_RATE * satisfaction_rates.max()
        if not self.costs or not candidate_mask.any():
            return candidate_mask
        return self._select_low_cost_candidates(plans, modes, candidate_mask)

    def _select_low_cost_candidates(
        self, plans: Float[Tensor, "k plan"], modes: Int[Tensor, "k"], candidate_mask: Bool[Tensor, "k"]
    ) -> Bool[Tensor, "k"]:
        """Compare modes by their median cost, since the plan with the minimum cost is often an outlier."""
        costs = torch.stack([cost(plans) for cost in self.costs])
        weights = compute_inverse_std(costs[:, candidate_mask])
        total_costs = (costs * weights).sum(0)

        median_costs = {}
        for mode in dict.fromkeys(modes[candidate_mask].tolist()):
            mode_costs = total_costs[candidate_mask & (modes == mode)]
            median_costs[mode] = mode_costs.quantile(0.5)
        best_mode = min(median_costs, key=lambda mode: float(median_costs[mode]))
        return candidate_mask & (modes == best_mode) & (total_costs <= median_costs[best_mode])


def compute_inverse_std(values: Float[Tensor, "term k"]) -> Float[Tensor, "term 1"]:
    """Return the reciprocal of each row's standard deviation, or 0 for a row that is constant up to rounding."""
    std = values.std(1, correction=0, keepdim=True)
    magnitude = values.abs().amax(1, keepdim=True)
    return torch.where(std > MIN_RELATIVE_STD * magnitude, 1 / std, 0)
