"""`Episode`: the public interface to one env's episode."""

from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gpl.errors import RequestError, UsageError, summarize_error
from gpl.inference.engine import InferenceEngine
from gpl.inference.state import EpisodeState, FixedPlan
from gpl.meta.mdp import DecisionHistory
from gpl.outcomes.store import OutcomeStore
from gpl.replanning.options import Decision
from gpl.requests.constraint import PlanConstraint
from gpl.requests.parser import RequestLike, compile_requests, list_requests
from gpl.requests.types import Request
from gpl.task import Observation
from gpl.utils.validation import match_choice


class Episode:
    """One env's plan, action queue and random numbers. `Agent.episode` creates it.

    As a context manager, it stores the executed mode on exit, for an outcome that is reported later from elsewhere.
    If an exception ends the block before a report, the plan is noted as interrupted.

    Args:
        engine: The agent's engine.
        state: The episode's data.
    """

    def __init__(self, engine: InferenceEngine, state: EpisodeState) -> None:
        self._engine = engine
        self.state = state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None = None, *_: object) -> None:
        self.clear_actions()
        record = self.state.record
        if record is None or record.store.is_closed:
            return
        executed_mode = self.executed_mode
        with record.store.transaction():
            record.store.update_plan(record.id, executed=executed_mode)
            if error_type is not None:
                record.store.mark_interrupted(record.id, error_type)

    @property
    def task(self) -> str:
        """The run's task that the latest instruction was matched to. For a stock base, it is that instruction."""
        return self.state.task

    @property
    def states(self) -> list[np.ndarray]:
        """The robot's state at each action so far."""
        return self.state.robot_states

    @property
    def steps(self) -> int:
        """The number of env steps so far."""
        return self.state.step_count

    @property
    def backbone_calls(self) -> int:
        """The number of successful backbone passes so far."""
        return self.state.backbone_calls

    @property
    def horizon(self) -> int:
        """The number of actions to execute from the latest chunk."""
        return self.state.horizon

    @property
    def queued_action_count(self) -> int:
        """The number of actions that remain from the latest chunk."""
        return len(self.state.action_queue)

    @property
    def plan(self) -> Float[np.ndarray, "plan"] | None:
        """The current plan in the dataset's units. It is None before the first pass, and for a stock base."""
        plan = self.state.plan
        return None if plan is None else plan.vector

    @property
    def mode(self) -> str | None:
        """The name of the current plan's mode."""
        plan = self.state.plan
        return None if plan is None else self._engine.mode_names[plan.mode]

    @property
    def plan_id(self) -> str | None:
        """The id of the current plan in the outcome store, or None if it was not recorded."""
        record = self.state.record
        return None if record is None else record.id

    @property
    def request(self) -> PlanConstraint | None:
        """The active request: this episode's, the agent's or the instruction's. Under `set_plan` it is None."""
        return self.state.resolve_request(self._engine.default_request)

    @property
    def meets_request(self) -> bool:
        """Whether the current plan satisfies its request. It can be false only after a pass with `strict=False`."""
        plan = self.state.plan
        return plan is None or plan.meets_request

    @property
    def modes(self) -> list[str]:
        """The names of the task's modes."""
        task_modes = self._engine.fitted.planner.get_task_modes(self.task)
        return [self._engine.mode_names[mode] for mode in task_modes]

    @property
    def allowed_modes(self) -> list[str]:
        """The names of the task's modes that the active request allows."""
        request = self.request
        if request is None:
            return self.modes
        requested_names = {self._engine.mode_names[mode] for mode in request.modes}
        return [name for name in self.modes if name in requested_names]

    @property
    def executed_mode(self) -> str | None:
        """The mode that `states` are classified as, or None if they resemble no mode's demos."""
        if not self.states:
            return None
        classification = self._engine.fitted.planner.classify_trajectory(self)
        if classification is None:
            return None
        mode, _ = classification
        return self._engine.mode_names[mode]

    @property
    def decisions(self) -> list[Decision]:
        """The effect of a meta-policy's option at each pass."""
        return self.state.decisions

    @property
    def alarm_step(self) -> int | None:
        """The number of env steps after which the failure alarm was raised, or None if it has not been."""
        return self.state.alarm.alarm_step

    @property
    def is_alarmed(self) -> bool:
        """Whether the failure alarm has been raised. The episode can still act: stopping is the caller's decision."""
        return self.alarm_step is not None

    @property
    def trail(self) -> DecisionHistory:
        """A meta-policy's signals and option indices at each pass."""
        return self.state.decision_history

    def steer(self, request: RequestLike = None, *more: str | Request) -> None:
        """Override the agent's request for this episode, from its next action. This releases a plan of `set_plan`.

        Args:
            request: A request or a list of requests. None restores the agent's.
            *more: Further requests. A plan must satisfy all of them.

        Raises:
            Refusal: If a request is invalid, or the agent is a stock base.
        """
        requests = [*list_requests(request), *more]
        self.state.set_request(compile_requests(requests, self._engine.request_context))

    def set_plan(self, plan: ArrayLike | None, mode: str | None = None) -> None:
        """Execute a given plan in place of a sampled one, as in an oracle evaluation.

        The next action discards the action queue and uses the plan. No replanning rule, meta-policy, `refresh` or
        request to the agent replaces it: only another `set_plan`, or this episode's `steer`.

        Args:
            plan: One value in the dataset's units for each of `agent.fitted.planner.space.names`. None releases the
                current plan, so that the next action samples one.
            mode: The name of the plan's mode. By default it is the task's only mode, or the mode whose estimate for
                the scene is nearest to `plan`. The next action raises `RequestError` if the task lacks this mode.

        Raises:
            Refusal: If `plan` has the wrong shape or is not finite, `mode` is unknown, or the agent is a stock base.
        """
        space = self._engine.fitted.planner.space
        if plan is None:
            if mode is not None:
                raise RequestError(f"mode={mode!r} needs a plan. To request only a mode, call steer({mode!r}).")
            self.state.set_fixed_plan(None)
            return
        vector = _read_plan_vector(plan, len(space.names))
        mode_index = None
        if mode is not None:
            mode_name = match_choice(str(mode), space.modes, "mode", RequestError)
            mode_index = space.modes.index(mode_name)
        self.state.set_fixed_plan(FixedPlan(vector, mode_index))

    def act(self, observation: Observation) -> Float[np.ndarray, "action"]:
        """Return the next action in the robot's units, after a backbone pass if one is needed.

        Raises:
            Refusal: If `observation` is invalid, no sampled plan satisfies the request, or the outcome has been
                reported. The episode and the outcome store are then unchanged.
        """
        return self._engine.select_actions([observation], [self.state])[0]

    def preview(self, observation: Observation) -> str | None:
        """Select the plan without acting, and return its mode. It raises `Refusal` as `act` does."""
        self._engine.encode_observations([observation], [self.state])
        return self.mode

    def refresh(self) -> None:
        """Resample the plan at the next action, in the same mode. A plan of `set_plan` is kept."""
        self.state.mark_plan_stale()

    def report(self, outcome: float, correct: bool = False) -> None:
        """Record how the episode ended. It cannot act afterwards.

        Args:
            outcome: True, False, or a score where higher is better. False ranks below any negative score.
            correct: Whether to replace a different outcome that is already stored.

        Raises:
            Refusal: If the plan is not in an open outcome store, or `outcome` is invalid.
        """
        store, plan_id = self._get_store_and_plan_id()
        executed_mode = self.executed_mode
        with store.transaction():
            store.report(plan_id, outcome, correct)
            store.update_plan(plan_id, executed=executed_mode)
        self.state.mark_reported()

    def void(self, note: str | None = None) -> None:
        """Exclude this episode from adaptation, and store `note` with its plan. It may continue to act."""
        store, plan_id = self._get_store_and_plan_id()
        abandoned_ids = [record.id for record in self.state.abandoned_records.values() if record.store is store]
        with store.transaction():
            for voided_id in (*abandoned_ids, plan_id):
                store.void(voided_id, note)
        self.state.stop_recording()

    # The remaining public methods are for callers of `Agent.predict_chunks`, such as the servers.

    def check_observation(self, observation: Observation) -> None:
        """Raise the `Refusal` that the next pass would raise for the keys, shapes or units of `observation`."""
        interface = self._engine.interface
        interface.check_observation(observation)
        if self.state.needs_unit_check:
            interface.check_units(observation)

    def advance(self, steps: int) -> None:
        """Count `steps` actions that were executed from a chunk, without the action queue."""
        self.state.advance_steps(steps)

    def has_next_action(self) -> bool:
        """Return whether an action is queued and the plan is up to date, so that no backbone pass is needed."""
        return self._engine.has_next_action(self.state)

    def replace_actions(self, actions: Float[np.ndarray, "step action"]) -> None:
        """Replace the queued actions."""
        self.state.replace_actions(actions)

    def clear_actions(self) -> None:
        """Discard the queued actions, so that the next one needs a backbone pass."""
        self.state.clear_actions()

    def pop_action(self, observation: Observation) -> Float[np.ndarray, "action"]:
        """Return the next queued action, and append the state in `observation` to `states`."""
        return self.state.pop_action(self._engine.read_robot_state(observation))

    def _get_store_and_plan_id(self) -> tuple[OutcomeStore, str]:
        record = self.state.record
        if record is not None and not record.store.is_closed:
            return record.store, record.id
        store = self._engine.outcomes
        if store is None:
            raise UsageError(
                "Cannot record the outcome: no outcome store is open. Call report() inside `with agent.adapting(path)`."
            )
        if self.plan_id is None:
            raise UsageError(
                "Cannot record the outcome: episode.plan_id is None. Call episode.act() while the store is open."
            )
        return store, self.plan_id


def _read_plan_vector(plan: ArrayLike, size: int) -> Float[np.ndarray, "plan"]:
    """Return a float32 copy of `plan`, which must have `size` finite values."""
    try:
        with np.errstate(over="ignore"):  # An overflow is reported below, as an infinite value.
            vector = np.asarray(plan, dtype=np.float32).copy()
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise RequestError(f"plan must be an array of {size} numbers: {summarize_error(error)}") from error
    if vector.shape != (size,):
        raise RequestError(f"plan must have shape ({size},), not {vector.shape}. See agent.fitted.planner.space.names.")
    invalid_indices = np.flatnonzero(~np.isfinite(vector))
    if len(invalid_indices) > 0:
        index = invalid_indices[0]
        raise RequestError(f"plan must be finite, but plan[{index}] is {vector[index]}.")
    return vector
