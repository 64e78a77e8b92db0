"""The offline check of the plan head: sample plans for each demo's first frame, and measure their error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.evaluation.offline_result import DimensionError, PlanError
from gpl.evaluation.references import Reference
from gpl.fitting.prefix_cache import PrefixCache
from gpl.inference.agent import Agent
from gpl.inference.selection import find_medoid
from gpl.nn.rng import make_generator
from gpl.plans.contacts import FIRST_POSE_PATTERN, find_first_contact
from gpl.requests.constraint import PlanConstraint
from gpl.task import STATE


@dataclass(frozen=True)
class FirstFramePlans:
    """The plan head's outputs for an episode's first frame. All plans are normalized.

    Attributes:
        reference: The episode's labels.
        samples: The plans that were sampled with no request.
        sample_modes: Their modes.
        requested_plans: The selected plan by requested mode: the demonstrated mode and, if the task has several, the
            most different one.
        blind_estimate: The plan that is estimated without the images.
    """

    reference: Reference
    samples: Float[Tensor, "k plan"]
    sample_modes: Int[Tensor, "k"]
    requested_plans: dict[int, Tensor]
    blind_estimate: Float[Tensor, "plan"]

    @property
    def selected_plan(self) -> Float[Tensor, "plan"]:
        """The plan that would be executed under a request for the demonstrated mode."""
        return self.requested_plans[self.reference.mode]


class PlanChecker:
    """Samples plans on a dataset's frames, and compares them with the demonstrated plans.

    Args:
        agent: An agent with a run. Its settings apply, and its request does not.
        cache: The encoder of the dataset's frames.
    """

    def __init__(self, agent: Agent, cache: PrefixCache) -> None:
        self.agent = agent
        self.cache = cache
        self.table = cache.table
        self.planner = agent.fitted.planner

    def sample_first_frames(self, references: Sequence[Reference]) -> list[FirstFramePlans]:
        """Sample plans for the first frame of each episode in `references`, as one batch."""
        episodes = [reference.episode for reference in references]
        rows = self.table.starts[episodes]
        context = self.cache[[(row, 0) for row in rows.tolist()]].context
        states = self.agent.interface.state.normalize(torch.from_numpy(self.table.state[rows]))
        tasks = [self.table.tasks[task_index] for task_index in self.table.task[rows]]

        def sample_in_modes(allowed_modes: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
            settings = self.agent.settings
            constraints = [PlanConstraint("", frozenset(modes)) for modes in allowed_modes]
            generators = [make_generator(episode) for episode in episodes]
            plans, modes = self.planner.sample_plans(
                context, states, tasks, constraints, settings.draws, settings.steering, generators
            )
            return plans.cpu().contiguous(), modes.cpu()  # A baseline head repeats one plan as a view.

        task_modes = [self.planner.get_task_modes(task) for task in tasks]
        demo_modes = [reference.mode for reference in references]
        other_modes = list(map(self._find_farthest_mode, demo_modes, task_modes))
        samples, sample_modes = sample_in_modes(task_modes)
        demo_samples, demo_sample_modes = sample_in_modes([[mode] for mode in demo_modes])
        other_samples, other_sample_modes = sample_in_modes([[mode] for mode in other_modes])
        demo_plans = _select_plans(demo_samples, demo_sample_modes, demo_modes)
        other_plans = _select_plans(other_samples, other_sample_modes, other_modes)
        blind_estimates = self._estimate_without_images(states, tasks, demo_modes)

        frames = []
        for index, reference in enumerate(references):
            # If the task has one mode, the second entry replaces the first.
            requested_plans = {
                other_modes[index]: other_plans[index],
                reference.mode: demo_plans[index],
            }
            frame = FirstFramePlans(
                reference=reference,
                samples=samples[index],
                sample_modes=sample_modes[index],
                requested_plans=requested_plans,
                blind_estimate=blind_estimates[index],
            )
            frames.append(self._apply_held_out_estimates(frame, demo_samples[index]))
        return frames

    def _find_farthest_mode(self, mode: int, task_modes: Sequence[int]) -> int:
        """Return the mode whose mean trajectory is farthest from that of `mode`. Closer modes may start identically."""
        mean_trajectories = self.planner.recogniser.traces

        def compute_distance(other_mode: int) -> float:
            difference = mean_trajectories[other_mode] - mean_trajectories[mode]
            return float(difference.norm())

        return max(task_modes, key=compute_distance)

    def _estimate_without_images(
        self, states: Float[Tensor, "batch state"], tasks: list[str], modes: list[int]
    ) -> Float[Tensor, "batch plan"]:
        """Estimate plans from the state alone or, if the run has no estimator, as each group's mean plan."""
        planner = self.planner
        device = self.agent.backbone.device
        task_indices = planner.get_task_indices(tasks).to(device)
        mode_indices = torch.tensor(modes, device=device)
        groups = planner.estimate_of[task_indices, mode_indices]
        if planner.estimator is None:
            return planner.recogniser.plans[groups].cpu()
        return planner.estimator.estimate_from_state(states.to(device), groups).cpu()

    def _apply_held_out_estimates(
        self, frame: FirstFramePlans, demo_mode_samples: Float[Tensor, "k plan"]
    ) -> FirstFramePlans:
        """Center a training episode's plans on its cross-validated estimate. Other episodes are unchanged.

        The flow can memorize a demo's plan, so only the samples' deviations from their mean are retained.
        """
        reference = frame.reference
        if self.planner.estimator is None or reference.record_row is None:
            return frame
        record = self.planner.estimator.record
        held_out_estimate = record.estimates[reference.record_row].cpu()
        offset = held_out_estimate - demo_mode_samples.mean(dim=0)
        samples = frame.samples.clone()
        samples[frame.sample_modes == reference.mode] += offset
        return replace(
            frame,
            samples=samples,
            requested_plans=frame.requested_plans | {reference.mode: frame.selected_plan + offset},
            blind_estimate=record.blind_estimates[reference.record_row].cpu(),
        )

    def compute_plan_error(self, frames: Sequence[FirstFramePlans]) -> PlanError | None:
        """Return the error of the selected plans in the dataset's units, or None if `frames` is empty."""
        if not frames:
            return None
        space = self.planner.space
        expected_plans = self._unnormalize_plans([frame.reference.plan for frame in frames])
        selected_plans = self._unnormalize_plans([frame.selected_plan for frame in frames])
        blind_plans = self._unnormalize_plans([frame.blind_estimate for frame in frames])
        residuals = selected_plans - expected_plans
        blind_residuals = blind_plans - expected_plans

        contact_dimensions = find_first_contact(space)
        distances = residuals[:, contact_dimensions].norm(dim=1)
        blind_distances = blind_residuals[:, contact_dimensions].norm(dim=1)
        errors = residuals.abs().mean(dim=0).tolist()
        blind_errors = blind_residuals.abs().mean(dim=0).tolist()
        dimension_errors = list(map(DimensionError, space.names, errors, blind_errors))
        return PlanError(
            episode_count=len(frames),
            contact=[space.names[index] for index in contact_dimensions],
            spread=self._compute_contact_spread(contact_dimensions),
            median=float(distances.median()),
            mean=float(distances.mean()),
            blind_median=float(blind_distances.median()),
            blind_mean=float(blind_distances.mean()),
            dimensions=[dimension_errors[index] for index in space.varying],
        )

    def _unnormalize_plans(self, plans: list[Tensor]) -> Float[Tensor, "batch plan"]:
        return self.planner.space.unnormalize_plans(torch.stack(plans))

    def _compute_contact_spread(self, contact_dimensions: Sequence[int]) -> float:
        """Return the norm of the standard deviations of these plan dimensions or, if larger, of the state's."""
        space = self.planner.space
        states = self.table.state
        state_names = self.table.get_dimension_names(STATE, states.shape[1])
        std_by_state_name = dict(zip(state_names, states.std(axis=0), strict=True))
        pose_names = [FIRST_POSE_PATTERN.sub("", space.names[index]) for index in contact_dimensions]
        pose_stds = [std_by_state_name.get(name, 0) for name in pose_names]
        plan_stds = [space.scale.spread[index] for index in contact_dimensions]
        return float(max(np.linalg.norm(plan_stds), np.linalg.norm(pose_stds)))


def compute_mode_coverage(frames: Sequence[FirstFramePlans]) -> float | None:
    """Return the fraction of `frames` whose samples include the demonstrated mode, or None if there are no frames."""
    if not frames:
        return None
    is_covered = [frame.reference.mode in frame.sample_modes for frame in frames]
    return float(np.mean(is_covered))


def _select_plans(
    samples: Float[Tensor, "batch k plan"], sample_modes: Int[Tensor, "batch k"], requested_modes: Sequence[int]
) -> list[Float[Tensor, "plan"]]:
    """Return the sample that an agent would execute for each request."""
    selected_plans = []
    for plans, modes, requested_mode in zip(samples, sample_modes, requested_modes, strict=True):
        candidate_mask = (modes == requested_mode).numpy()
        if not candidate_mask.any():
            candidate_mask = np.ones_like(candidate_mask)
        selected_plans.append(plans[find_medoid(plans.numpy(), candidate_mask)])
    return selected_plans
