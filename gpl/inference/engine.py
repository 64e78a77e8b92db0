"""Runs backbone passes for batches of episodes.

A pass is a transaction. Its stages write to one `StateUpdate` for each episode. Only when all of them have succeeded
are the new plans added to the outcome store and the updates committed. After an error the episodes' generators are
restored, so the same pass can be repeated with the same result.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gpl.backbone import Backbone, EncodedObservations, ObservationBatch
from gpl.data.robot import RobotInterface
from gpl.errors import NumericalError, RequestError, UsageError
from gpl.inference.alarm import Alarm
from gpl.inference.decisions import describe_decision, stage_option
from gpl.inference.denoising import ChunkSampler
from gpl.inference.instructions import InstructionEncoder
from gpl.inference.pixel_requests import PixelResolver, has_new_pixel, make_anchor_mask
from gpl.inference.recording import save_plans
from gpl.inference.sampling import PlanSampler
from gpl.inference.selection import PlanSamples
from gpl.inference.state import EpisodeState, StateUpdate
from gpl.inference.store_stack import StoreStack
from gpl.inference.task_matching import TaskMatcher
from gpl.inference.warm_up import build_passes
from gpl.meta.mdp import OptionPolicy
from gpl.models.heads import VelocityTransform
from gpl.outcomes.decisions import has_shared_options
from gpl.outcomes.scorers import SCORERS
from gpl.outcomes.store import OutcomeStore
from gpl.replanning.options import KEEP, REPLAN_OPTIONS, SWITCH, load_meta_policy
from gpl.requests.constraint import PlanConstraint
from gpl.requests.context import PlanClassifier, RequestContext
from gpl.runs.run import Run
from gpl.settings import Settings
from gpl.task import Observation

type Chunks = Float[np.ndarray, "batch chunk action"]


class InferenceEngine:
    """Owns what episodes share. `Agent` documents the arguments, and the methods that it forwards.

    Attributes:
        default_request: The request of episodes that have none.
        classes: The classifiers that requests can name.
        descriptions: The user's words for modes and classes, which free-text requests are matched to.
        stores: The outcome stores that are open.
        alarm: The calibrated failure alarm, if there is one.
        meta_policy: Selects a replanning option at each pass, or is None under a fixed rule.
    """

    def __init__(self, backbone: Backbone, interface: RobotInterface, run: Run | None, settings: Settings) -> None:
        self.backbone = backbone
        self.interface = interface
        self.run = run
        self.default_request: PlanConstraint | None = None
        self.classes: Mapping[str, PlanClassifier] = {}
        self.descriptions: Mapping[str, str] = {}
        self.stores = StoreStack()
        self.alarm: Alarm | None = None
        self._task_matcher = TaskMatcher(() if run is None else run.planner.space.tasks)
        self._pass_lock = RLock()  # Variants share it, as they share the backbone's buffers.
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        """Replace the settings and load their meta-policy. An unknown scorer or an invalid file raises `Refusal`."""
        SCORERS.resolve_name(settings.scorer)
        self.meta_policy: OptionPolicy | None = load_meta_policy(settings, has_run=self.run is not None)
        self.settings = settings

    @property
    def outcomes(self) -> OutcomeStore | None:
        """The calling thread's outcome store, while the agent is adapting."""
        return self.stores.get_current_store()

    @property
    def fitted(self) -> Run:
        """The run. For a stock base, this raises `UsageError`."""
        if self.run is None:
            raise UsageError("This agent is a stock base, which has no plans. Fit a run with `gpl fit`, and load that.")
        return self.run

    @property
    def mode_names(self) -> tuple[str, ...]:
        """The names of the run's modes, by mode index."""
        return () if self.run is None else self.run.planner.space.modes

    @property
    def request_context(self) -> RequestContext:
        """The modes and classes that a request can name."""
        planner = self.fitted.planner
        mapped_cameras = self._make_pixel_resolver().list_mapped_cameras()
        return RequestContext(
            planner.space, planner.classify_trajectory, self.classes, mapped_cameras, self.descriptions
        )

    def _make_pixel_resolver(self) -> PixelResolver:
        return PixelResolver(self.backbone, self.interface, self.fitted.planner)

    def make_plan_sampler(self) -> PlanSampler:
        """Return the plan sampler for the current settings and outcome store."""
        return PlanSampler(self.fitted.planner, self.backbone.runner, self._get_plan_settings(), self.outcomes)

    def _get_plan_settings(self) -> Settings:
        """Return the settings. While adapting over sequences of decisions, `draws` is at least the number of modes."""
        mode_count = len(self.mode_names)
        if self.outcomes is not None and mode_count > self.settings.draws and has_shared_options(self.mode_names):
            return replace(self.settings, draws=mode_count)
        return self.settings

    def make_chunk_sampler(self, is_guided: bool = False) -> ChunkSampler:
        """Return the chunk sampler for the current settings."""
        settings = self.settings
        executor = None
        default_step_count = self.backbone.spec.denoising_steps
        if self.run is not None:
            executor = self.run.executor
            if settings.guidance == 1 and not is_guided:  # The run's default was validated only in this case.
                default_step_count = self.run.manifest.denoising_steps or default_step_count
        step_count = settings.denoising_steps or default_step_count
        return ChunkSampler(self.backbone, executor, settings.guidance, step_count)

    def warm_up(self, batch_size: int, prompt_lengths: Collection[int]) -> None:
        """Build the passes for up to `batch_size` observations and each of `prompt_lengths`."""
        planner = None if self.run is None else self.run.planner
        settings = self._get_plan_settings()
        sampler = self.make_chunk_sampler()
        build_passes(sampler, planner, self.interface, settings, batch_size, prompt_lengths, self._uses_monitor)

    def has_next_action(self, state: EpisodeState) -> bool:
        """Return whether the episode can act without a backbone pass."""
        return bool(state.action_queue) and not self._needs_plan(state)

    def read_robot_state(self, observation: Observation) -> Float[np.ndarray, "state"]:
        """Return a validated copy of the observation's state, in the robot's units."""
        return self.interface.extract_state(observation).numpy().copy()

    def select_actions(
        self, observations: Sequence[Observation], states: Sequence[EpisodeState], strict: bool = True
    ) -> list[np.ndarray]:
        """Return each episode's next action, after one pass for those that need it."""
        # The episodes outside the pass are validated first, so that nothing can fail after the pass has committed.
        _check_states(states)
        robot_states = {}
        pending_rows = []
        for row, (observation, state) in enumerate(zip(observations, states, strict=True)):
            if self.has_next_action(state):
                robot_states[row] = self.read_robot_state(observation)
            else:
                pending_rows.append(row)
        if pending_rows:
            pending_observations = _take_rows(observations, pending_rows)
            chunks = self.predict_chunks(pending_observations, _take_rows(states, pending_rows), strict)
            for row, chunk in zip(pending_rows, chunks, strict=True):
                states[row].replace_actions(chunk[: states[row].horizon])
                robot_states[row] = self.read_robot_state(observations[row])
        return [state.pop_action(robot_states[row]) for row, state in enumerate(states)]

    @torch.inference_mode(False)  # Steering needs gradients, which a caller's inference mode would forbid.
    def predict_chunks(
        self,
        observations: Sequence[Observation],
        states: Sequence[EpisodeState],
        strict: bool = True,
        guide: VelocityTransform | None = None,
    ) -> Chunks:
        """Run a complete pass: the VLM, the planner where needed, any meta-policy, and the action expert."""
        with self._open_transaction(states) as updates:
            encoded = self._stage_observations(observations, states, updates)
            if self._uses_monitor:
                self._stage_monitoring(encoded, updates)
            if strict:
                _check_requests(updates)
            return self._sample_chunks(encoded, updates, guide)

    @torch.inference_mode(False)
    def encode_observations(
        self, observations: Sequence[Observation], states: Sequence[EpisodeState], strict: bool = True
    ) -> EncodedObservations:
        """Run the first part of a pass: the VLM, and the planner for the episodes that need a plan."""
        with self._open_transaction(states) as updates:
            encoded = self._stage_observations(observations, states, updates)
            if strict:
                _check_requests(updates)
            return encoded

    @torch.inference_mode(False)
    def apply_options(
        self, encoded: EncodedObservations, states: Sequence[EpisodeState], option_indices: Sequence[int]
    ) -> Chunks:
        """Finish a pass that `encode_observations` began, under one of `REPLAN_OPTIONS` for each episode."""
        with self._open_transaction(states) as updates:
            self._stage_options(encoded, updates, option_indices)
            return self._sample_chunks(encoded, updates)

    @torch.inference_mode(False)
    def sample_plans(self, observation: Observation, state: EpisodeState, sample_count: int) -> PlanSamples:
        """Return steered samples without selecting one. Of `state`, only the plan generator changes."""
        settings = replace(self.settings, draws=sample_count)
        sampler = replace(self.make_plan_sampler(), settings=settings)
        update = state.begin_update(self.default_request)
        with self._pass_lock:
            inputs = self.interface.read_observations([observation], self.backbone.device)
            context = self._encode_inputs(inputs, [state], [update]).prefix.context
            if has_new_pixel(update):
                self._make_pixel_resolver().stage_object_plans(observation, context, inputs.state, update)
            constraint = sampler.resolve_constraint(update)
            return sampler.sample_plans(context, inputs.state, [update], [constraint])[0]

    def compute_signals(
        self, encoded: EncodedObservations, episodes: Sequence[EpisodeState | StateUpdate]
    ) -> Float[np.ndarray, "batch signal"]:
        """Return the monitor's `SIGNALS` for each episode's current plan."""
        tasks = [episode.task for episode in episodes]
        plans, modes = self.stack_plans(episodes)
        is_anchored = make_anchor_mask([episode.required_plan for episode in episodes])
        signals = self.fitted.planner.compute_signals(encoded, tasks, plans, modes, self.backbone.runner, is_anchored)
        return signals.cpu().numpy()

    def stack_plans(
        self, episodes: Sequence[EpisodeState | StateUpdate]
    ) -> tuple[Float[Tensor, "batch plan"], list[int]]:
        """Return the normalized plans and the modes of episodes that all have a plan."""
        plans = [episode.required_plan for episode in episodes]
        vectors = torch.from_numpy(np.stack([plan.vector for plan in plans]))
        modes = [plan.mode for plan in plans]
        return self.fitted.planner.space.normalize_plans(vectors), modes

    @contextmanager
    def _open_transaction(self, states: Sequence[EpisodeState]) -> Iterator[list[StateUpdate]]:
        """Yield an update for each of `states`. Commit all of them on success, and roll all back on any exception."""
        _check_states(states)
        store = self.outcomes
        updates = [state.begin_update(self.default_request) for state in states]
        try:
            with self._pass_lock:
                yield updates
            save_plans(store, updates, self.mode_names)
        except BaseException:
            for state, update in zip(states, updates, strict=True):
                state.roll_back_update(update)
            raise
        for state, update in zip(states, updates, strict=True):
            state.commit_update(update)

    @property
    def _uses_monitor(self) -> bool:
        return self.meta_policy is not None or self.alarm is not None

    def _needs_plan(self, state: EpisodeState) -> bool:
        if self.run is None:
            return False
        return state.needs_plan(self.default_request, self.settings.replan_interval)

    def _encode_inputs(
        self, inputs: ObservationBatch, states: Sequence[EpisodeState], updates: Sequence[StateUpdate]
    ) -> EncodedObservations:
        encoder = InstructionEncoder(self.backbone, self.run, self._task_matcher, lambda: self.request_context)
        return encoder.encode_inputs(inputs, states, updates)

    def _stage_observations(
        self, observations: Sequence[Observation], states: Sequence[EpisodeState], updates: Sequence[StateUpdate]
    ) -> EncodedObservations:
        """Run the VLM, and stage a plan for each episode that needs one."""
        backbone = self.backbone
        inputs = self.interface.read_observations(observations, backbone.device)
        horizon = self.settings.resolve_action_horizon(backbone.spec.execute, backbone.spec.chunk)
        for observation, state, update in zip(observations, states, updates, strict=True):
            if state.needs_unit_check:
                self.interface.check_units(observation)
            update.horizon = horizon
            update.backbone_calls += 1
        has_new_episode = any(state.step_count == 0 for state in states)
        if has_new_episode and not backbone.runner.is_eager:
            self.warm_up(len(states), backbone.get_prompt_lengths(inputs))

        encoded = self._encode_inputs(inputs, states, updates)
        sampled_rows = []
        for row, (state, update) in enumerate(zip(states, updates, strict=True)):
            has_new_request = update.request != state.resolve_request(self.default_request)
            if not (has_new_request or self._needs_plan(state)):
                continue
            if has_new_pixel(update):
                scene = (encoded.prefix.context[[row]], encoded.state[[row]])
                self._make_pixel_resolver().stage_object_plans(observations[row], *scene, update)
            if update.fixed_plan is None:
                sampled_rows.append(row)
            else:
                self.make_plan_sampler().stage_fixed_plan(encoded.prefix.context[[row]], encoded.state[[row]], update)
        self._stage_sampled_plans(encoded, updates, sampled_rows, switch_flags=[False] * len(sampled_rows))
        return encoded

    def _stage_sampled_plans(
        self, encoded: EncodedObservations, updates: Sequence[StateUpdate], rows: list[int], switch_flags: list[bool]
    ) -> None:
        if not rows:
            return
        # Indexing `encoded` itself would also copy the KV cache.
        context = encoded.prefix.context[rows]
        sampler = self.make_plan_sampler()
        sampler.stage_sampled_plans(context, encoded.state[rows], _take_rows(updates, rows), switch_flags)

    def _stage_monitoring(self, encoded: EncodedObservations, updates: Sequence[StateUpdate]) -> None:
        """Update each episode's alarm, and apply the meta-policy's option. An agent may have either or both."""
        batch_signals = self.compute_signals(encoded, updates)
        if self.alarm is not None:
            for update, signals in zip(updates, batch_signals, strict=True):
                update.alarm = self.alarm.update_state(update.alarm, update.step_count, signals)
        if self.meta_policy is None:
            return
        option_indices = []
        for update, signals in zip(updates, batch_signals, strict=True):
            option_indices.append(stage_option(self.meta_policy, update, signals))
        previous_modes = [update.required_plan.mode for update in updates]
        self._stage_options(encoded, updates, option_indices)
        for update, previous_mode in zip(updates, previous_modes, strict=True):
            if update.required_plan.mode != previous_mode:
                update.abandon_mode(previous_mode)
            update.decision = describe_decision(update, previous_mode, self.mode_names)

    def _stage_options(
        self, encoded: EncodedObservations, updates: Sequence[StateUpdate], option_indices: Sequence[int]
    ) -> None:
        """Apply each episode's option. A fixed plan, or one that was selected at this env step, is not resampled."""
        rows = []
        switch_flags = []
        for row, (update, option_index) in enumerate(zip(updates, option_indices, strict=True)):
            option = REPLAN_OPTIONS[option_index]
            update.horizon = option.get_action_count(self.backbone.spec.chunk)
            if option.kind != KEEP and update.plan_age > 0 and update.fixed_plan is None:
                rows.append(row)
                switch_flags.append(option.kind == SWITCH)
        self._stage_sampled_plans(encoded, updates, rows, switch_flags)

    @torch.no_grad()
    def _sample_chunks(
        self, encoded: EncodedObservations, updates: Sequence[StateUpdate], guide: VelocityTransform | None = None
    ) -> Chunks:
        """Return a chunk for each episode, in the robot's units."""
        plans = None
        modes = None
        if self.run is not None:
            plans, mode_indices = self.stack_plans(updates)
            modes = torch.tensor(mode_indices)
        spec = self.backbone.spec
        noise_shape = (1, spec.chunk, spec.max_action)
        noise = torch.stack([torch.randn(noise_shape, generator=update.rngs.action) for update in updates])
        sampler = self.make_chunk_sampler(is_guided=guide is not None)
        is_anchored = make_anchor_mask([update.plan for update in updates])
        padded_chunks = sampler.sample_chunks(encoded.prefix, encoded.state, noise, plans, modes, guide, is_anchored)

        interface = self.interface
        normalized_chunks = padded_chunks.cpu()[:, 0, :, : len(interface.action)]
        chunks = interface.decode_actions(normalized_chunks, interface.state.unnormalize(encoded.state))
        if not chunks.isfinite().all():
            raise NumericalError(
                "The policy computed a NaN or infinite action, and withheld it. Check the base's weights."
            )
        for update in updates:
            update.has_actions = True
        return chunks.numpy()


def _take_rows[T](items: Sequence[T], rows: Sequence[int]) -> list[T]:
    return [items[row] for row in rows]


def _check_states(states: Sequence[EpisodeState]) -> None:
    if len(set(states)) < len(states):
        raise UsageError("An episode occurs twice in `episodes`. Call agent.episode() for each env.")
    for state in states:
        state.check_not_reported()


def _check_requests(updates: Sequence[StateUpdate]) -> None:
    """Raise, so that the robot does not execute a plan that violates its request."""
    for update in updates:
        if update.plan is not None and not update.plan.meets_request:
            assert update.request is not None
            raise RequestError(update.request.describe_failure())
