"""The data of one episode, and the staged changes of one backbone pass."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.errors import UsageError
from gpl.inference.alarm import AlarmState
from gpl.meta.mdp import DecisionHistory
from gpl.nn.rng import make_generator
from gpl.outcomes.history import NamedOffset
from gpl.outcomes.store import OutcomeStore
from gpl.replanning.options import Decision
from gpl.requests.constraint import PlanConstraint

type RngStates = tuple[Tensor, Tensor, Any, Any]


@dataclass(frozen=True)
class EpisodeRngs:
    """An episode's random number generators, which make its actions independent of the rest of its batch."""

    plan: torch.Generator
    action: torch.Generator
    scorer: np.random.Generator
    meta_policy: np.random.Generator

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """Return four independent streams."""
        return cls(
            plan=make_generator(seed, 1),
            action=make_generator(seed, 2),
            scorer=np.random.default_rng([seed, 3]),
            meta_policy=np.random.default_rng([seed, 4]),
        )

    def get_states(self) -> RngStates:
        """Return a snapshot for `set_states`."""
        return (
            self.plan.get_state(),
            self.action.get_state(),
            self.scorer.bit_generator.state,
            self.meta_policy.bit_generator.state,
        )

    def set_states(self, states: RngStates) -> None:
        """Restore a snapshot of `get_states`."""
        plan_state, action_state, scorer_state, meta_policy_state = states
        self.plan.set_state(plan_state)
        self.action.set_state(action_state)
        self.scorer.bit_generator.state = scorer_state
        self.meta_policy.bit_generator.state = meta_policy_state


@dataclass(frozen=True, eq=False)
class FixedPlan:
    """The arguments of one call of `Episode.set_plan`. The next pass makes a `CurrentPlan` of them."""

    vector: Float[np.ndarray, "plan"]  # in the dataset's units
    mode: int | None  # None selects the mode whose estimate for the scene is nearest.


@dataclass(frozen=True, eq=False)
class PlanOffset:
    """What adaptation added to a sampled plan. It may be zero."""

    vector: Float[np.ndarray, "plan"]  # in the dataset's units
    names: tuple[str, ...]  # of the plan's dimensions

    def to_dict(self) -> NamedOffset:
        """Return the nonzero dimensions by name."""
        return {name: value for name, value in zip(self.names, self.vector.tolist(), strict=True) if value != 0}


@dataclass(frozen=True, eq=False)
class CurrentPlan:
    """The plan that an episode is executing.

    Attributes:
        vector: The plan with its offset, in the dataset's units.
        mode: Its index in the run's modes.
        request: The request that was active when it was selected.
        meets_request: Whether it satisfies that request.
        source: The fixed plan that it was made from, or None if it was sampled.
        offset: None if no offset was selected, not even zero, as for a fixed plan.
        draws: The normalized plans that it was selected from, and their modes. A fixed plan has none.
    """

    vector: Float[np.ndarray, "plan"]
    mode: int
    request: PlanConstraint | None = None
    meets_request: bool = True
    source: FixedPlan | None = None
    offset: PlanOffset | None = None
    draws: tuple[Tensor, Tensor] | None = None

    @property
    def vector_without_offset(self) -> Float[np.ndarray, "plan"]:
        """The plan as it was sampled or given."""
        return self.vector if self.offset is None else self.vector - self.offset.vector


@dataclass(frozen=True)
class PlanRecord:
    """The row of an episode's plan in an outcome store. A plan that is resampled in the same mode keeps the row.

    Attributes:
        store: The store that wrote the row. It may have been closed since.
        id: The row's id.
        is_executed: Whether actions were computed for the plan. Until then, a new plan overwrites the row.
    """

    store: OutcomeStore
    id: str
    is_executed: bool = False


@dataclass(eq=False)
class StateUpdate:
    """One pass's working copy of part of an `EpisodeState`. It has no effect until `EpisodeState.commit_update`.

    The generators are shared with the state, so `rng_states` has their states at the start of the pass.
    """

    rngs: EpisodeRngs
    rng_states: RngStates
    explicit_request: PlanConstraint | None  # the episode's or else the agent's
    named_request: PlanConstraint | None
    request: PlanConstraint | None  # the active one of those two
    fixed_plan: FixedPlan | None
    is_recorded: bool
    step_count: int
    instruction: str
    task: str
    plan: CurrentPlan | None
    record: PlanRecord | None
    plan_age: int
    horizon: int
    backbone_calls: int
    decision_history: DecisionHistory
    alarm: AlarmState
    abandoned_records: dict[int, PlanRecord]
    decision: Decision | None = None
    is_plan_replaced: bool = False
    has_actions: bool = False
    unsaved_failure: PlanRecord | None = None  # the row of a mode that this pass abandoned
    unsaved_scene: Float[np.ndarray, "scene"] | None = None  # set if `plan` must be written to the outcome store

    @property
    def required_plan(self) -> CurrentPlan:
        """`plan`, at a stage of the pass where it cannot be None."""
        assert self.plan is not None
        return self.plan

    def apply_named_request(self) -> None:
        """Make `named_request` the active request, unless there is an explicit one or a fixed plan."""
        if self.fixed_plan is None:
            self.request = self.explicit_request or self.named_request

    def abandon_mode(self, mode: int) -> None:
        """Stage a failure for the executed row of `mode`, which a switch has left. A mode fails once in an episode."""
        record = self.record
        if record is not None and record.is_executed and self.is_recorded and mode not in self.abandoned_records:
            self.abandoned_records[mode] = record
            self.unsaved_failure = record

    def replace_plan(self, plan: CurrentPlan) -> None:
        """Stage `plan`, with an age of 0."""
        self.plan = plan
        self.plan_age = 0
        self.is_plan_replaced = True


class EpisodeState:
    """All data of one episode. Only its methods assign its attributes.

    Args:
        rngs: The episode's random number generators.
        is_recorded: Whether its plans are added to an open outcome store.
        checks_units: Whether its first robot state is compared with the range of the demos.

    Attributes:
        request: Its request, which overrides the agent's.
        named_request: The modes that its instruction names, which any request overrides.
        fixed_plan: A plan that overrides all requests and replanning rules.
        instruction: The text of the latest pass.
        task: The run's task that `instruction` was matched to. For a stock base, it is `instruction`.
        plan: None before the first pass, and for a stock base.
        record: The plan's row in an outcome store, if it has one.
        is_reported: Whether its outcome has been reported, after which it cannot act.
        plan_age: The number of env steps since the plan was selected.
        is_plan_stale: Whether the next pass must resample the plan, at any age.
        step_count: The number of env steps so far.
        backbone_calls: The number of committed backbone passes.
        horizon: The number of actions to execute from the latest chunk.
        action_queue: The remaining actions of that chunk.
        robot_states: The robot's state at each action that was taken from the queue.
        decision_history: A meta-policy's inputs and options at each pass.
        decisions: The effect of each of those options.
        alarm: The failure alarm's score.
        abandoned_records: By mode, the first row that a meta-policy's switch closed with a failure.
    """

    def __init__(self, rngs: EpisodeRngs, is_recorded: bool = True, checks_units: bool = True) -> None:
        self.rngs = rngs
        self.is_recorded = is_recorded
        self.checks_units = checks_units
        self.request: PlanConstraint | None = None
        self.named_request: PlanConstraint | None = None
        self.fixed_plan: FixedPlan | None = None
        self.instruction = ""
        self.task = ""
        self.plan: CurrentPlan | None = None
        self.record: PlanRecord | None = None
        self.is_reported = False
        self.plan_age = 0
        self.is_plan_stale = False
        self.step_count = 0
        self.backbone_calls = 0
        self.horizon = 0
        self.action_queue: deque[np.ndarray] = deque()
        self.robot_states: list[np.ndarray] = []
        self.decision_history = DecisionHistory()
        self.decisions: list[Decision] = []
        self.alarm = AlarmState()
        self.abandoned_records: dict[int, PlanRecord] = {}

    @property
    def required_plan(self) -> CurrentPlan:
        """`plan`, for an episode of a run that has had a pass."""
        assert self.plan is not None
        return self.plan

    @property
    def needs_unit_check(self) -> bool:
        """Whether the next observation is the one to compare with the range of the demos."""
        return self.checks_units and self.backbone_calls == 0

    @property
    def is_warm_up(self) -> bool:
        """Whether its observations are synthetic."""
        return not self.checks_units

    def check_not_reported(self) -> None:
        """Raise `UsageError` if the episode has ended, since its further actions could get no outcome."""
        if self.is_reported:
            raise UsageError("This episode ended when its outcome was reported. Call agent.episode() for each scene.")

    def mark_reported(self) -> None:
        """End the episode."""
        self.is_reported = True

    def stop_recording(self) -> None:
        """Write none of the episode's later plans to the outcome store."""
        self.is_recorded = False

    def resolve_request(self, default_request: PlanConstraint | None) -> PlanConstraint | None:
        """Return the active request: the episode's, `default_request` or the named one. A fixed plan has none."""
        if self.fixed_plan is not None:
            return None
        return self.request or default_request or self.named_request

    def needs_plan(self, default_request: PlanConstraint | None, max_age: int | None) -> bool:
        """Return whether the next pass must replace the plan.

        Args:
            default_request: The agent's request.
            max_age: The number of env steps after which a sampled plan expires, or None if it does not.
        """
        if self.plan is None or self.plan.source is not self.fixed_plan:
            return True
        if self.fixed_plan is not None:
            return False
        if self.is_plan_stale or self.plan.request != self.resolve_request(default_request):
            return True
        return max_age is not None and self.plan_age >= max_age

    def set_request(self, request: PlanConstraint | None) -> None:
        """Override the agent's request, or with None stop overriding it. Either releases a fixed plan."""
        self.request = request
        self.fixed_plan = None

    def set_fixed_plan(self, fixed_plan: FixedPlan | None) -> None:
        """Execute `fixed_plan` from the next action, or with None resume sampling."""
        self.fixed_plan = fixed_plan

    def mark_plan_stale(self) -> None:
        """Make the next action resample the plan."""
        self.is_plan_stale = True

    def replace_actions(self, actions: Float[np.ndarray, "step action"]) -> None:
        """Replace the contents of the action queue."""
        self.action_queue = deque(actions)

    def clear_actions(self) -> None:
        """Empty the action queue."""
        self.action_queue.clear()

    def pop_action(self, robot_state: Float[np.ndarray, "state"]) -> Float[np.ndarray, "action"]:
        """Return the next queued action, and count one env step from `robot_state`."""
        self.check_not_reported()
        action = self.action_queue.popleft()
        self.robot_states.append(robot_state)
        self.advance_steps(1)
        return action

    def advance_steps(self, step_count: int) -> None:
        """Count `step_count` env steps."""
        self.step_count += step_count
        self.plan_age += step_count

    def begin_update(self, default_request: PlanConstraint | None) -> StateUpdate:
        """Return a working copy, to pass to either `commit_update` or `roll_back_update`."""
        self.check_not_reported()
        return StateUpdate(
            rngs=self.rngs,
            rng_states=self.rngs.get_states(),
            explicit_request=self.request or default_request,
            named_request=self.named_request,
            request=self.resolve_request(default_request),
            fixed_plan=self.fixed_plan,
            is_recorded=self.is_recorded,
            step_count=self.step_count,
            instruction=self.instruction,
            task=self.task,
            plan=self.plan,
            record=self.record,
            plan_age=self.plan_age,
            horizon=self.horizon,
            backbone_calls=self.backbone_calls,
            decision_history=self.decision_history,
            alarm=self.alarm,
            abandoned_records=dict(self.abandoned_records),
        )

    def commit_update(self, update: StateUpdate) -> None:
        """Apply the changes of a pass that succeeded."""
        self.instruction = update.instruction
        self.task = update.task
        self.named_request = update.named_request
        self.alarm = update.alarm
        self.abandoned_records = update.abandoned_records
        self.plan = update.plan
        self.record = update.record
        if update.record is not None and update.has_actions:
            self.record = replace(update.record, is_executed=True)
        self.horizon = update.horizon
        self.backbone_calls = update.backbone_calls
        self.decision_history = update.decision_history
        if update.decision is not None:
            self.decisions.append(update.decision)
        if update.is_plan_replaced:
            self.plan_age = 0
            self.is_plan_stale = False

    def roll_back_update(self, update: StateUpdate) -> None:
        """Discard a pass that failed. It has changed only the generators."""
        self.rngs.set_states(update.rng_states)
