"""The space of a run's plans."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from pydantic import BaseModel
from torch import Tensor

from gpl.nn.normalization import Normalizer
from gpl.plans.formats import Format

MIN_SEGMENTS_PER_TASK_ESTIMATE = 10


class PlanSpace(BaseModel, frozen=True):
    """The description of a run's plans. The networks receive only the varying dimensions, normalized.

    Attributes:
        about: The format's description.
        names: The name of each dimension of an unnormalized plan.
        scale: The statistics of each of those dimensions.
        varying: The dimensions that are not constant in the demos, or dimension 0 if all are.
        modes: The name of each mode.
        tasks: The text of each task.
        own_estimates: The (task, mode) pairs with enough episodes for a task-specific estimate. A mode's shared
            estimate serves all tasks, so it cannot follow an instruction to another object.
        compact_estimates: Further such pairs, beyond the memory budget. They reuse their mode's weights for the base's
            features and omit the image crops, but have their own offset and weights for the state and the keypoints.
    """

    about: str
    names: tuple[str, ...]
    scale: Normalizer
    varying: tuple[int, ...]
    modes: tuple[str, ...]
    tasks: tuple[str, ...]
    own_estimates: tuple[tuple[int, int], ...] = ()
    compact_estimates: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_format(
        cls,
        plan_format: Format,
        modes: Sequence[str],
        tasks: Sequence[str],
        segments: Int[np.ndarray, "segment 2"],
    ) -> Self:
        """Compute the space of a dataset's plans.

        Args:
            plan_format: The plan of each frame.
            modes: The name of each mode.
            tasks: The text of each task.
            segments: The task index and the mode index of each episode, or of each part of one in which they change.
        """
        varying_dimensions = np.flatnonzero(np.ptp(plan_format.plans, 0)).tolist()
        return cls(
            about=plan_format.about,
            names=tuple(plan_format.names),
            scale=Normalizer.from_values(plan_format.plans),
            varying=tuple(varying_dimensions or [0]),
            modes=tuple(modes),
            tasks=tuple(tasks),
            own_estimates=_select_task_estimates(segments),
        )

    def limit_full_groups(self, max_count: int) -> Self:
        """Return a copy in which the task-specific estimates after the first `max_count` groups are compact."""
        estimates = self.own_estimates + self.compact_estimates
        own_count = max(0, max_count - len(self.modes))
        return self.model_copy(
            update={"own_estimates": estimates[:own_count], "compact_estimates": estimates[own_count:]}
        )

    @property
    def size(self) -> int:
        """The number of dimensions of a normalized plan."""
        return len(self.varying)

    @property
    def groups(self) -> list[tuple[int | None, int]]:
        """The (task, mode) of each estimate. Each mode's shared estimate comes first, with the task None."""
        shared_estimates = [(None, mode) for mode in range(len(self.modes))]
        return [*shared_estimates, *self.own_estimates, *self.compact_estimates]

    @property
    def full_group_count(self) -> int:
        """The number of leading `groups` that are not compact."""
        return len(self.modes) + len(self.own_estimates)

    def normalize_plans(self, plans: Float[Tensor, "*batch dimension"]) -> Float[Tensor, "*batch plan"]:
        """Normalize plans that are in the dataset's units, and drop their constant dimensions."""
        return self.scale.normalize(plans)[..., list(self.varying)]

    def unnormalize_plans(self, plans: Float[Tensor, "*batch plan"]) -> Float[Tensor, "*batch dimension"]:
        """Restore the constant dimensions and the dataset's units."""
        full_plans = plans.new_zeros(*plans.shape[:-1], len(self.scale))
        full_plans[..., list(self.varying)] = plans
        return self.scale.unnormalize(full_plans)


def _select_task_estimates(segments: Int[np.ndarray, "segment 2"]) -> tuple[tuple[int, int], ...]:
    """Return the frequent (task, mode) pairs whose mode occurs in several tasks, the most frequent first."""
    pairs, segment_counts = np.unique(segments, axis=0, return_counts=True)
    pair_modes = pairs[:, 1]
    is_shared_mode = np.bincount(pair_modes)[pair_modes] > 1
    is_eligible = is_shared_mode & (segment_counts >= MIN_SEGMENTS_PER_TASK_ESTIMATE)
    order = np.argsort(-segment_counts, kind="stable")
    selected_indices = order[is_eligible[order]]
    return tuple((task, mode) for task, mode in pairs[selected_indices].tolist())
