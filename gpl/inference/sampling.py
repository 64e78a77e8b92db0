"""Runs the planner for a batch of episodes, and stages each one's new plan in its `StateUpdate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.backbone import Context
from gpl.errors import RequestError
from gpl.inference.offsets import PlanOffsetter
from gpl.inference.scene_features import compute_scene_features
from gpl.inference.selection import PlanSamples, resolve_constraint, select_plan
from gpl.inference.state import CurrentPlan, StateUpdate
from gpl.models.planner import Planner
from gpl.nn.runner import PassRunner
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.scorers import SCORERS
from gpl.outcomes.store import OutcomeStore
from gpl.requests.constraint import PlanConstraint
from gpl.settings import Settings


@dataclass(frozen=True)
class PlanSampler:
    """Samples and selects plans. It writes neither to an `EpisodeState` nor to the outcome store.

    Attributes:
        planner: The run's planner.
        runner: The backbone's runner.
        settings: The agent's settings.
        outcomes: The outcome store that weights the modes, or None if the agent is not adapting.
    """

    planner: Planner
    runner: PassRunner
    settings: Settings
    outcomes: OutcomeStore | None

    def resolve_constraint(self, update: StateUpdate, should_switch: bool = False) -> PlanConstraint:
        """Return the constraint to sample an episode's next plan under."""
        return resolve_constraint(
            update.request,
            update.plan,
            update.task,
            self.planner.get_task_modes(update.task),
            self.planner.space.modes,
            should_switch,
        )

    def sample_plans(
        self,
        context: Context,
        robot_state: Float[Tensor, "batch state"],
        updates: Sequence[StateUpdate],
        constraints: Sequence[PlanConstraint],
    ) -> list[PlanSamples]:
        """Return `settings.draws` samples for each episode, steered toward its constraint.

        Args:
            context: The VLM's features.
            robot_state: The normalized state.
            updates: The episodes, whose tasks are read and whose plan generators advance.
            constraints: A result of `resolve_constraint` for each episode.
        """
        settings = self.settings
        is_uniform = self.outcomes is not None and SCORERS.get(settings.scorer).samples_modes_uniformly
        tasks = [update.task for update in updates]
        generators = [update.rngs.plan for update in updates]
        batch_plans, batch_modes = self.planner.sample_plans(
            context,
            robot_state,
            tasks,
            constraints,
            settings.draws,
            settings.steering,
            generators,
            is_uniform,
            self.runner,
        )
        samples = []
        for normalized_plans, modes in zip(batch_plans.cpu(), batch_modes.cpu(), strict=True):
            plans = self.planner.space.unnormalize_plans(normalized_plans)
            samples.append(PlanSamples(normalized_plans, plans, modes))
        return samples

    def stage_sampled_plans(
        self,
        context: Context,
        robot_state: Float[Tensor, "batch state"],
        updates: Sequence[StateUpdate],
        switch_flags: Sequence[bool],
    ) -> None:
        """Sample and select a plan for each of `updates`.

        Args:
            context: The VLM's features.
            robot_state: The normalized state.
            updates: The episodes.
            switch_flags: For each episode, whether to leave its current mode.

        Raises:
            RequestError: If a request allows no mode of its episode's task.
        """
        constraints = list(map(self.resolve_constraint, updates, switch_flags))
        samples = self.sample_plans(context, robot_state, updates, constraints)
        scenes = self._compute_scene_features(context)
        for row, update in enumerate(updates):
            self._stage_selection(update, constraints[row], samples[row], scenes[row])

    def stage_fixed_plan(self, context: Context, robot_state: Float[Tensor, "1 state"], update: StateUpdate) -> None:
        """Stage one episode's `fixed_plan`. It draws no random numbers.

        Raises:
            RequestError: If the plan's mode is not a mode of the episode's task.
        """
        fixed_plan = update.fixed_plan
        assert fixed_plan is not None
        task_modes = self.planner.get_task_modes(update.task)
        mode = fixed_plan.mode
        if mode is None:
            mode = self._find_nearest_mode(context, robot_state, update.task, fixed_plan.vector)
        elif mode not in task_modes:
            mode_names = self.planner.space.modes
            choices = ", ".join(mode_names[task_mode] for task_mode in task_modes)
            raise RequestError(
                f"set_plan's mode {mode_names[mode]!r} is not a mode of the task {update.task!r}. "
                f"Choose from: {choices}."
            )
        (scene,) = self._compute_scene_features(context)
        self._stage_plan(update, CurrentPlan(fixed_plan.vector, mode, source=fixed_plan), scene)

    @torch.no_grad()
    def _find_nearest_mode(
        self, context: Context, robot_state: Float[Tensor, "1 state"], task: str, plan: Float[np.ndarray, "plan"]
    ) -> int:
        """Return the mode of `task` whose estimate for the scene is nearest to `plan`, in normalized units."""
        planner = self.planner
        task_modes = planner.get_task_modes(task)
        if len(task_modes) == 1:
            return task_modes[0]
        features = planner.summary(planner.summary.standardize_context(context))
        task_indices = planner.get_task_indices([task]).to(features.device)
        (estimates,) = planner.estimate_plans(context, features, robot_state, task_indices).cpu()
        normalized_plan = planner.space.normalize_plans(torch.from_numpy(plan))
        distances = (estimates[task_modes] - normalized_plan).norm(dim=1)
        return task_modes[int(distances.argmin())]

    def _compute_scene_features(self, context: Context) -> Float[np.ndarray, "batch scene"]:
        """Only the scorers and the outcome store read these, so without a store they are empty."""
        if self.outcomes is None:
            return np.empty((len(context.tokens), 0))
        return compute_scene_features(self.outcomes, self.planner.summary, context)

    def _stage_selection(
        self, update: StateUpdate, constraint: PlanConstraint, samples: PlanSamples, scene: np.ndarray
    ) -> None:
        compute_log_weights = None
        if self.outcomes is not None:
            compute_log_weights = partial(self._compute_log_weights, update, samples, scene)
        sample_uniform = partial(_sample_uniform, update.rngs.plan)
        selection = select_plan(samples, constraint, update.request, update.plan, compute_log_weights, sample_uniform)
        if selection.index is None:
            kept_plan = replace(
                update.required_plan, request=update.request, meets_request=selection.meets_request, source=None
            )
            update.replace_plan(kept_plan)
            return
        plan = CurrentPlan(
            vector=samples.plans[selection.index].numpy(),
            mode=int(samples.modes[selection.index]),
            request=update.request,
            meets_request=selection.meets_request,
            draws=(samples.normalized_plans, samples.modes),
        )
        self._stage_plan(update, self._offset_plan(update, plan, scene), scene)

    def _offset_plan(self, update: StateUpdate, plan: CurrentPlan, scene: np.ndarray) -> CurrentPlan:
        """Return a sampled plan with its offset. An episode keeps its offset for as long as it keeps its mode."""
        offsetter = PlanOffsetter(self.planner, self.settings.max_offset)
        previous_plan = update.plan
        if previous_plan is not None and previous_plan.mode == plan.mode and previous_plan.offset is not None:
            return offsetter.retain_offset(plan, update.task, previous_plan.offset)
        if _is_continuation(update, plan):  # Its row has no offset.
            return plan
        if self.outcomes is None or not SCORERS.get(self.settings.scorer).adapts_offsets:
            return plan
        return offsetter.add_offset(plan, update, self.outcomes, scene)

    def _stage_plan(self, update: StateUpdate, plan: CurrentPlan, scene: np.ndarray) -> None:
        """Replace the episode's plan. It must be stored, unless it continues an executed plan of the same mode."""
        if self.outcomes is not None and update.is_recorded and not _is_continuation(update, plan):
            update.unsaved_scene = scene
        update.replace_plan(plan)

    def _compute_log_weights(
        self, update: StateUpdate, samples: PlanSamples, scene: np.ndarray, sample_indices: list[int]
    ) -> Float[np.ndarray, "mode"]:
        assert self.outcomes is not None
        modes = samples.modes[sample_indices].tolist()
        mode_names = np.array(self.planner.space.modes)[modes]
        candidates = CandidatePlans(mode_names, samples.plans[sample_indices].numpy(), scene)
        scorer = SCORERS.get(self.settings.scorer)()
        return scorer.compute_log_weights(
            self.outcomes, update.task, candidates, self.settings.beta, update.rngs.scorer
        )


def _is_continuation(update: StateUpdate, plan: CurrentPlan) -> bool:
    """Return whether `plan` replaces a stored and executed plan of the same mode."""
    is_same_mode = update.plan is not None and update.plan.mode == plan.mode
    return is_same_mode and update.record is not None and update.record.is_executed


def _sample_uniform(generator: torch.Generator) -> float:
    return float(torch.rand(1, generator=generator))
