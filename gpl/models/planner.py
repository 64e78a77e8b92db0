"""The planner: samples plans and their modes for a context."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gpl.backbone import Backbone, Context, EncodedObservations
from gpl.config import HeadConfig
from gpl.data.robot import RobotInterface
from gpl.data.trajectory import Trajectory
from gpl.errors import RequestError
from gpl.models.anchoring import resolve_anchor_mask
from gpl.models.estimator import PlanEstimator
from gpl.models.features import FeatureExtractor
from gpl.models.guidance import ModeClassifier, ModeMask, make_cost_guidance
from gpl.models.heads import HEADS, HeadInputs, Modes, Plans, VelocityTransform
from gpl.models.keypoint_signals import compute_keypoint_signals
from gpl.models.mode_prior import ModePrior, sample_quantiles, select_modes
from gpl.models.monitor import Monitor, MonitorInputs
from gpl.models.trajectory_classifier import TrajectoryClassifier
from gpl.nn.compilation import compile_layer
from gpl.nn.flow import Velocity
from gpl.nn.runner import PassRunner
from gpl.plans.space import PlanSpace
from gpl.requests.constraint import PlanConstraint

UNKNOWN_TASK_INDEX = -1  # A table that is indexed by task has an extra last row for this.
MIN_MODE_PROBABILITY = 1e-9  # so that a requested mode can be sampled even where the prior underflows


class Planner(nn.Module):
    """Every model of a run but the executor. The attribute names are the tensor names in a run's weights file.

    Args:
        config: The plan head's kind and sizes.
        space: The run's plans, modes and tasks.
        backbone: The base, for the sizes of its tokens.
        interface: The robot, for the number of cameras and the sizes of its state and actions.

    Attributes:
        summary: Standardizes a context and summarizes it as one vector.
        head: The distribution over plans.
        classifier: Predicts the mode of a noisy plan, for steering.
        prior: The probability of each mode in a scene.
        slopes: The weights of each group's ridge estimate of the plan. A compact group uses those of its mode.
        offsets: The biases of those estimates.
        held_out_error: The standard deviation of the estimate's error on new episodes, in normalized units.
        estimate_of: The index in `PlanSpace.groups` of the estimate to use for each task and mode.
        estimator: Combines the ridge estimate with keypoints and the state. A fit or a loaded run sets it, except for a
            run of format 2 or 3.
        recogniser: Infers the mode and the plan that an episode executed.
        monitor: Computes the signals for a meta-policy.
    """

    def __init__(self, config: HeadConfig, space: PlanSpace, backbone: Backbone, interface: RobotInterface) -> None:
        super().__init__()
        context_width = backbone.context_width
        image_token_count = backbone.patches * len(interface.used_cameras)
        state_size = len(interface.state)
        action_size = len(interface.action)
        task_count = len(space.tasks)
        mode_count = len(space.modes)
        group_count = len(space.groups)
        head_class = HEADS.get(config.kind)

        self.space = space
        self.summary = FeatureExtractor(context_width, image_token_count)
        self.head = head_class(config, context_width, space.size, mode_count)
        self.classifier = ModeClassifier(config, context_width, space.size, mode_count)
        self.prior = ModePrior(self.summary.feature_count, task_count, mode_count)
        self.slopes = nn.Buffer(torch.zeros(space.full_group_count, self.summary.feature_count, space.size))
        self.offsets = nn.Buffer(torch.zeros(group_count, space.size))
        self.held_out_error = nn.Buffer(torch.zeros(space.size))
        self.estimate_of = nn.Buffer(torch.arange(mode_count).repeat(task_count + 1, 1))
        self.estimator: PlanEstimator | None = None
        self.recogniser = TrajectoryClassifier(group_count, state_size, space.size)
        self.monitor = Monitor(state_size, action_size, space.size, context_width, group_count)

    def get_task_indices(self, tasks: Sequence[str]) -> Int[Tensor, "batch"]:
        """Return each task's index in `space.tasks` or `UNKNOWN_TASK_INDEX`, on the CPU."""
        return torch.tensor([self._get_task_index(task) for task in tasks])

    def get_task_modes(self, task: str) -> list[int]:
        """Return the indices of the modes in a task's demos. An unknown task has the modes of all tasks."""
        return list(self._task_modes[self._get_task_index(task)])

    def _get_task_index(self, task: str) -> int:
        known_tasks = self.space.tasks
        return known_tasks.index(task) if task in known_tasks else UNKNOWN_TASK_INDEX

    @cached_property
    def _task_modes(self) -> list[list[int]]:
        """The modes of each row of the fitted prior. It is cached because a read from a GPU would wait for the VLM."""
        return [frequencies.nonzero()[:, 0].tolist() for frequencies in self.prior.shares.cpu()]

    def estimate_plans(
        self,
        context: Context,
        summary: Float[Tensor, "batch feature"],
        state: Float[Tensor, "batch state"],
        task_indices: Int[Tensor, "batch"],
        modes: Int[Tensor, "batch mode"] | None = None,
    ) -> Float[Tensor, "batch mode plan"]:
        """Return a point estimate of the normalized plan for each of `modes`.

        Args:
            context: The base's features, not standardized.
            summary: The summary of that context.
            state: The normalized state.
            task_indices: Each row's task.
            modes: The modes to estimate for each row. The default is every mode.
        """
        if modes is None:
            all_modes = torch.arange(len(self.space.modes), device=summary.device)
            modes = all_modes.expand(len(summary), -1)
        groups = self.estimate_of[task_indices].take_along_dim(modes, dim=1)
        slope_groups = torch.where(groups < len(self.slopes), groups, modes)
        linear_terms = (summary @ self.slopes).transpose(0, 1).take_along_dim(slope_groups[..., None], dim=1)
        ridge_estimates = linear_terms + self.offsets[groups]
        if self.estimator is None:
            return ridge_estimates
        return self.estimator(context, state.to(summary), modes, groups, ridge_estimates)

    @torch.no_grad()
    def sample_plans(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        tasks: Sequence[str],
        constraints: Sequence[PlanConstraint],
        draw_count: int,
        steering: float,
        generators: Sequence[torch.Generator],
        samples_modes_uniformly: bool = False,
        runner: PassRunner | None = None,
    ) -> tuple[Plans, Modes]:
        """Sample plans for each row, steered toward its constraint. A plan is not guaranteed to satisfy it.

        Args:
            context: The base's features, not standardized.
            state: The normalized state.
            tasks: Each row's instruction.
            constraints: Each row's request.
            draw_count: The number of plans for each row, k.
            steering: The guidance weight. At 0, a request restricts only the modes that the head receives. A
                head that is conditioned on the mode is guided only by limits and costs.
            generators: Each row's source of random numbers.
            samples_modes_uniformly: Whether all supported modes get equally many plans. A row with limits or costs
                always does.
            runner: Runs the pass. The default runs it eagerly.

        Returns:
            The normalized plans and their modes, on the planner's device.
        """
        runner = runner or PassRunner(self.slopes.device)
        # An unrestricted row's gradient is zero, so one graph serves both cases and a new request compiles nothing.
        needs_classifier = self._has_mode_restriction(tasks, constraints) or not runner.is_eager
        steering_weights = None
        if steering > 0 and needs_classifier and self._uses_mode_guidance:
            steering_weights = torch.full((len(constraints),), float(steering))
        has_penalties = [constraint.has_penalties for constraint in constraints]
        is_uniform = torch.tensor([samples_modes_uniformly or value for value in has_penalties])
        noise = [torch.randn(draw_count, self.space.size, generator=generator) for generator in generators]
        quantiles = [sample_quantiles(draw_count, generator) for generator in generators]
        arguments = (
            context.tokens,
            context.mask,
            context.pixels,
            state,
            self.get_task_indices(tasks),
            self._make_allowed_mask(constraints),
            is_uniform,
            torch.stack(noise),
            torch.stack(quantiles),
            steering_weights,
        )
        plans, modes = runner(self._sample_plans, *arguments)
        if steering and any(has_penalties):
            # Limits and costs are arbitrary Python functions, so they cannot be captured.
            cost_guide = make_cost_guidance(constraints, self.space, plans, steering)
            plans, modes = runner.run_eager(self._sample_plans, *arguments, cost_guide)
        return _apply_object_plans(plans, modes, constraints), modes

    @property
    def _uses_mode_guidance(self) -> bool:
        if not self.head.is_mode_conditioned or self.estimator is None:
            return True
        return self.estimator.layout.guides_given_modes

    def _has_mode_restriction(self, tasks: Sequence[str], constraints: Sequence[PlanConstraint]) -> bool:
        """Return whether any row's constraint excludes a mode of its task."""
        rows = zip(tasks, constraints, strict=True)
        return any(not constraint.modes.issuperset(self.get_task_modes(task)) for task, constraint in rows)

    def _make_allowed_mask(self, constraints: Sequence[PlanConstraint]) -> ModeMask:
        modes = range(len(self.space.modes))
        return torch.tensor([[mode in constraint.modes for mode in modes] for constraint in constraints])

    def _sample_plans(
        self,
        context_tokens: Tensor,
        context_mask: Tensor,
        pixels: Tensor | None,
        state: Float[Tensor, "batch state"],
        task_indices: Int[Tensor, "batch"],
        allowed_mask: ModeMask,
        is_uniform: Bool[Tensor, "batch"],
        noise: Plans,
        quantiles: Float[Tensor, "batch k"],
        steering_weights: Float[Tensor, "batch"] | None,
        cost_guide: VelocityTransform | None = None,
    ) -> tuple[Plans, Modes]:
        """The device's part of `sample_plans`. Without `cost_guide` it never accesses the host, so it is one graph."""
        raw_context = Context(context_tokens, context_mask, pixels)
        context = self.summary.standardize_context(raw_context)
        summary = self.summary(context)
        task_mask = self.prior.shares[task_indices] > 0
        probabilities = self.prior(summary, task_indices).clamp(min=MIN_MODE_PROBABILITY)
        modes = select_modes(probabilities * (allowed_mask & task_mask), is_uniform, quantiles)

        def apply_guidance(velocity: Velocity) -> Velocity:
            if cost_guide is not None:
                velocity = cost_guide(velocity)
            if steering_weights is not None:
                weights = steering_weights[:, None, None]
                mode_guide = self.classifier.make_guidance(context, task_mask, allowed_mask, weights)
                velocity = mode_guide(velocity)
            return partial(_evaluate_velocity, velocity)

        estimates = self.estimate_plans(raw_context, summary, state, task_indices)
        plans = self.head.sample_plans(HeadInputs(context, estimates), modes, noise, apply_guidance)
        if not self.head.is_mode_conditioned:
            modes = self.classifier.predict_modes(context, plans, task_mask)
        return plans, modes

    @torch.no_grad()
    def compute_signals(
        self,
        observations: EncodedObservations,
        tasks: Sequence[str],
        plans: Float[Tensor, "batch plan"],
        modes: list[int],
        runner: PassRunner,
        is_anchored: Bool[Tensor, "batch"] | None = None,
    ) -> Float[Tensor, "batch signal"]:
        """Return the monitor's disagreement, fit and progress, and the keypoints' confidence and drift.

        Args:
            observations: The current observations.
            tasks: Each row's instruction.
            plans: The normalized plans that are being executed.
            modes: Their modes.
            runner: Runs the pass.
            is_anchored: The rows whose plan is for a requested pixel, or None if there are none.
        """
        context = observations.prefix.context
        return runner(
            self._compute_signals,
            context.tokens,
            context.mask,
            context.pixels,
            observations.state,
            plans,
            self.get_task_indices(tasks),
            torch.tensor(modes),
            resolve_anchor_mask(is_anchored, len(modes), runner),
        )

    def _compute_signals(
        self,
        context_tokens: Tensor,
        context_mask: Tensor,
        pixels: Tensor,
        state: Tensor,
        plans: Tensor,
        task_indices: Tensor,
        modes: Tensor,
        is_anchored: Tensor | None,
    ) -> Float[Tensor, "batch signal"]:
        context = Context(context_tokens, context_mask, pixels)
        summary = self.summary(self.summary.standardize_context(context))
        estimates = self.estimate_plans(context, summary, state, task_indices, modes[:, None])
        inputs = MonitorInputs(
            state=state.to(summary),
            plan=plans.to(summary),
            estimate=estimates[:, 0],
            prompt_features=self.summary.get_prompt_features(summary),
            group=self.estimate_of[task_indices, modes],
        )
        keypoint_signals = compute_keypoint_signals(self.estimator, context, inputs.plan, modes, is_anchored)
        return torch.cat([self.monitor(inputs), keypoint_signals], dim=1)

    def classify_trajectory(self, trajectory: Trajectory) -> tuple[int, Float[Tensor, "plan"]] | None:
        """Infer what an episode executed.

        Args:
            trajectory: Its task, and its states in the dataset's units.

        Returns:
            The mode's index and the normalized plan, or None if the states match no mode of the task.

        Raises:
            RequestError: If the states have the wrong shape or are not finite.
        """
        states = np.asarray(trajectory.states, np.float32)
        state_size = len(self.recogniser.spread)
        if states.shape[1:] != (state_size,) or not np.isfinite(states).all():
            raise RequestError(
                f"An example needs states of {state_size} finite numbers each, and has the shape {states.shape}."
            )
        task_index = self._get_task_index(trajectory.task)
        modes = self.get_task_modes(trajectory.task)
        groups = torch.tensor([self._find_group(task_index, mode) for mode in modes])
        match = self.recogniser(self.recogniser.compute_trace(states), groups)
        if match is None:
            return None
        candidate_index, plan = match
        return modes[candidate_index], plan.cpu()

    def _find_group(self, task_index: int, mode: int) -> int:
        """Return the index of the group for this task and mode, or else of the mode's group for all tasks."""
        groups = self.space.groups
        key = (task_index, mode)
        return groups.index(key) if key in groups else mode


def _apply_object_plans(plans: Plans, modes: Modes, constraints: Sequence[PlanConstraint]) -> Plans:
    """Return `plans`, with the samples of each row that has a request by pixel moved to its object."""
    if not any(constraint.object_plans for constraint in constraints):
        return plans
    plans = plans.clone()
    for row, constraint in enumerate(constraints):
        for mode, object_plan in constraint.object_plans.items():
            is_in_mode = modes[row] == mode
            plans[row, is_in_mode] = object_plan.recenter_samples(plans[row, is_in_mode])
    return plans


@compile_layer
def _evaluate_velocity(velocity: Velocity, plans: Plans, time: Tensor) -> Plans:
    """The unit of compilation is one step of the plan flow, with its guidance gradient."""
    return velocity(plans, time)
