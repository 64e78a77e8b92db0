"""The episode loop, built on LeRobot's control tick and inference engines."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count, islice
from typing import Any

from lerobot.robots import episode_ended, start_episode
from lerobot.robots.sim_robot import SimRobot
from lerobot.rollout.context import RolloutContext
from lerobot.rollout.strategies.core import RolloutStrategy, send_next_action
from lerobot.utils.cycle_timer import CycleTimer
from lerobot.utils.feature_utils import build_dataset_frame

from gpl.errors import ConfigError, Refusal
from gpl.inference.episode import Episode
from gpl.outcomes.store import OutcomeStore, convert_outcome
from gpl.task import ACTION, STATE, TASK, Observation, get_camera_keys
from gpl.utils.registry import import_function
from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder, EpisodeRecording
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.episode_log import VOID, Outcome, log_episode, report_outcome
from lerobot_policy_gpl.modeling_gpl import GPLPolicy
from lerobot_policy_gpl.rollout.action_limits import ActionLimiter
from lerobot_policy_gpl.rollout.config import GPLStrategyConfig
from lerobot_policy_gpl.rollout.keyboard import OUTCOME_KEYS_HELP, KeyboardOperator
from lerobot_policy_gpl.rollout.outcome_sources import make_outcome_source
from lerobot_policy_gpl.rollout.safety import ConsecutiveFailureGuard, FrozenCameraDetector
from lerobot_policy_gpl.web.commands import Command, OutcomeCommand, StartCommand, SteerCommand, StopCommand
from lerobot_policy_gpl.web.console import Console
from lerobot_policy_gpl.web.panel import Phase, RobotPanel

logger = logging.getLogger(__name__)

REFUSAL_EXIT_CODE = 2
POLL_INTERVAL_SECONDS = 0.05


class GPLStrategy(RolloutStrategy):
    """Runs episodes of a GPL policy, and records each one's outcome."""

    config: GPLStrategyConfig
    _recorder: DeploymentRecorder | None = None
    _recording: EpisodeRecording | None = None
    _reset_hook: Callable[[Any], object] | None = None

    def setup(self, ctx: RolloutContext) -> None:
        """Do nothing. `run` does the setup, since it can report a `Refusal` without a traceback."""

    def run(self, ctx: RolloutContext) -> None:
        try:
            self._prepare_run(ctx)
            with self._policy.agent.adapting(self.config.outcomes) as store, ExitStack() as resources:
                self._open_recorder(resources)
                self._open_operator_inputs(resources)
                self._init_engine(ctx)
                self._run_episodes(store)
        except Refusal as error:
            logger.error(f"gpl: {error}")
            raise SystemExit(REFUSAL_EXIT_CODE) from None

    def teardown(self, ctx: RolloutContext) -> None:
        self._teardown_hardware(ctx.hardware, ctx.runtime.cfg.return_to_initial_position)

    @property
    def _is_stopping(self) -> bool:
        return self._context.runtime.shutdown_event.is_set() or self._require_engine().failed

    @property
    def _state_half_ranges(self) -> Sequence[float]:
        return self._policy.agent.interface.state_range.spread

    def _prepare_run(self, context: RolloutContext) -> None:
        policy = context.policy.policy
        if not isinstance(policy, GPLPolicy):
            raise ConfigError("--strategy.type=gpl needs a GPL run in this process. Pass one with --policy.path.")
        if not context.runtime.cfg.task.strip():
            raise ConfigError("--task is empty. Pass the instruction of the demos.")
        self._context = context
        self._policy = policy
        self._robot = context.hardware.robot_wrapper

        config = self.config
        camera_keys = get_camera_keys(context.data.dataset_features)
        self._outcome_source = make_outcome_source(config.mark, self._robot.inner, camera_keys)
        if self._outcome_source is None and not config.attended:
            raise ConfigError(
                "--strategy.attended=false needs automatic outcomes. Set --strategy.mark to a reward model."
            )
        if config.reset_hook:
            self._reset_hook = import_function(config.reset_hook, "reset hook")
        self._panel = RobotPanel(self._robot.inner.name, {"start", "stop", "steer", "outcome"})
        self._keyboard = KeyboardOperator(self._panel, context.runtime.shutdown_event)
        self._install_action_limits()

    def _open_recorder(self, resources: ExitStack) -> None:
        if not self.config.record:
            return
        data = self._context.data
        feature_names = {STATE: data.dataset_features[STATE]["names"], ACTION: data.ordered_action_keys}
        recorder = EpisodeRecorder(self.config.record, self._policy.agent, self._context.runtime.cfg.fps, feature_names)
        self._recorder = DeploymentRecorder(resources.enter_context(recorder))

    def _open_operator_inputs(self, resources: ExitStack) -> None:
        """With a console, an attended run needs no terminal."""
        config = self.config
        if config.console:
            console = Console(config.console_host, config.console_port)
            resources.enter_context(console.attach_panel(self._panel))
            resources.enter_context(console.open_listener(self._policy.agent, self._recorder))
        if config.attended and (sys.stdin.isatty() or not config.console):
            resources.enter_context(self._keyboard.open_listener())

    def _install_action_limits(self) -> None:
        """Wrap LeRobot's action processor, through which every action passes on its way to the robot."""
        data = self._context.data
        state_names = data.dataset_features[STATE]["names"]
        limiter = ActionLimiter(
            self._policy.agent.interface, state_names, data.ordered_action_keys, self.config.max_step
        )
        processors: Any = self._context.processors
        original_processor = processors.robot_action_processor

        def process_action(action_and_observation: tuple[dict[str, float], dict[str, Any]]) -> Any:
            action, observation = action_and_observation
            clipped_action = limiter.clip_action(action, observation)
            self._sent_action = [clipped_action[key] for key in data.ordered_action_keys]
            return original_processor((clipped_action, observation))

        processors.robot_action_processor = process_action

    def _run_episodes(self, store: OutcomeStore) -> None:
        failure_guard = ConsecutiveFailureGuard(self.config.failures, self.config.outcomes)
        max_duration = self._context.runtime.cfg.duration  # 0 is no limit.
        start_time = time.monotonic()
        for episode_number in islice(count(1), self.config.episodes or None):
            elapsed_seconds = time.monotonic() - start_time
            if self._is_stopping or 0 < max_duration <= elapsed_seconds:
                return
            if episode_number > 1:
                self._reset_scene()
            episode = self._policy.start_episode()
            self._panel.start_episode(episode)
            if self._recorder is not None:
                self._recording = self._recorder.start_recording(episode)
            outcome: Outcome = VOID
            try:
                outcome = self._run_episode(episode)
            finally:  # An episode that any exception interrupts is voided.
                self._end_episode(episode, outcome)
            if not isinstance(outcome, str) and episode.plan_id is not None and not self.config.attended:
                drawn_at = store.get_plan(episode.plan_id)["drawn_at"]
                failure_guard.check_outcome(outcome, episode.mode or "", drawn_at, episode.allowed_modes)

    def _end_episode(self, episode: Episode, outcome: Outcome) -> None:
        report_outcome(episode, outcome)
        if self._recorder is not None and self._recording is not None:
            self._recorder.finish_recording(self._recording, episode.plan_id, outcome)
        self._panel.publish_state(Phase.ENDED)
        log_episode(self._panel.name, self._panel.episode_number, episode, outcome)

    def _reset_scene(self) -> None:
        hardware = self._context.hardware
        robot = self._robot.inner
        should_return = self._context.runtime.cfg.return_to_initial_position and not isinstance(robot, SimRobot)
        if should_return and hardware.initial_position:
            self.return_to_initial_position(hardware)
        start_episode(robot)
        if self._reset_hook is not None:
            self._reset_hook(robot)

    def _build_frame(self, processed_observation: dict[str, Any]) -> dict[str, Any]:
        return build_dataset_frame(self._context.data.dataset_features, processed_observation, prefix="observation")

    def _read_observation(self) -> Observation:
        """Return the current observation, with the robot's camera keys."""
        raw_observation = self._robot.get_observation()
        processed_observation = self._context.processors.robot_observation_processor(raw_observation)
        return self._build_frame(processed_observation)

    def _adapt_observation(self, frame: Observation) -> Observation:
        """Return an observation with the policy's keys, from one with the robot's."""
        rollout_config = self._context.runtime.cfg
        observation = {rollout_config.rename_map.get(key, key): value for key, value in frame.items()}
        observation[TASK] = rollout_config.task
        return self._policy.agent.interface.adapt_observation(observation)

    def _read_policy_observation(self) -> Observation:
        return self._adapt_observation(self._read_observation())

    def _run_episode(self, episode: Episode) -> Outcome:
        if self.config.attended:
            observation = self._read_policy_observation()
            episode.preview(observation)
            self._panel.publish_state(Phase.READY, observation)
            if self._wait_for_operator(episode) is None:
                return VOID
            episode.refresh()  # The operator may have rearranged the scene since the preview.
            logger.info(f"Running. {OUTCOME_KEYS_HELP}")
        command = self._execute_episode(episode)
        if command is None and not self._is_stopping:
            if self._outcome_source is not None:
                return convert_outcome(self._outcome_source(self._read_observation()))
            self._panel.publish_state(Phase.SCORING)
            command = self._wait_for_operator(episode)
        return command.outcome if isinstance(command, OutcomeCommand) else VOID

    def _execute_episode(self, episode: Episode) -> Command | None:
        """Act until the episode ends, and return the `OutcomeCommand` that ended it, if any.

        The arm holds while the operator steers or has stopped it, and that time does not count toward the timeout.
        """
        self._policy.pin_episode(episode)
        remaining_seconds = self.config.episode_s
        while True:
            self.reset_control_state()
            self._require_engine().resume()
            deadline = time.monotonic() + remaining_seconds
            try:
                command = self._run_control_loop(episode, deadline)
            finally:
                self._require_engine().pause()
                self.hold_control_state(self._context.hardware)
            remaining_seconds = deadline - time.monotonic()
            if isinstance(command, SteerCommand):
                self._panel.apply_request(command)
                continue
            if isinstance(command, StopCommand):
                self._panel.publish_state(Phase.STOPPED)
                command = self._wait_for_operator(episode)
            if not isinstance(command, StartCommand):
                return command

    def _wait_for_operator(self, episode: Episode) -> Command | None:
        """Prompt and apply requests, until the operator gives another command. Return that, or None at shutdown."""
        self._log_prompt(episode)
        while not self._context.runtime.shutdown_event.is_set():
            command = self._panel.poll_command(POLL_INTERVAL_SECONDS)
            if isinstance(command, SteerCommand):
                self._panel.publish_state(observation=self._read_policy_observation())
                self._panel.apply_request(command)
                self._log_prompt(episode)
            elif command is not None:
                return command
            elif self.config.console:
                self._panel.publish_state(observation=self._read_policy_observation())
        return None

    def _log_prompt(self, episode: Episode) -> None:
        if self._panel.phase is Phase.SCORING:
            logger.info(f"Enter the outcome. {OUTCOME_KEYS_HELP}")
        elif self.config.attended:
            logger.info(f"Plan: {episode.mode}. {self._keyboard.bind_modes(episode.modes)}")

    def _run_control_loop(self, episode: Episode, deadline: float) -> Command | None:
        """Act until `deadline`, the simulator's termination or shutdown, or return the command that interrupts it."""
        context = self._context
        rollout_config = context.runtime.cfg
        interpolator = self._require_interpolator()
        timer = CycleTimer(rollout_config.fps, interpolator.multiplier, records_data=False)
        tick_rate = rollout_config.fps * interpolator.multiplier
        max_repeat_count = round(self.config.frozen_s * tick_rate)
        camera_detector = FrozenCameraDetector(max_repeat_count, self._state_half_ranges)
        is_alarm_logged = False
        while not self._is_stopping and not episode_ended(self._robot.inner) and time.monotonic() < deadline:
            self._tick(timer, new_cycle=interpolator.needs_new_action())
            if episode.is_alarmed and not is_alarm_logged:
                is_alarm_logged = True
                logger.warning(f"Failure alarm at step {episode.alarm_step}.")
                if not self.config.attended:
                    return OutcomeCommand(outcome=False)
            raw_observation = self._robot.get_observation()
            observation = self._process_observation_and_notify(context.processors, raw_observation)
            policy_observation = self._adapt_observation(self._build_frame(observation))
            self._panel.publish_state(Phase.RUNNING, policy_observation)
            command = self._panel.poll_command()
            if command is not None:
                return command
            camera_detector.check_observation(policy_observation)
            if self._handle_warmup(rollout_config.use_torch_compile, timer):
                continue
            transition = send_next_action(observation, raw_observation, context, interpolator, timer)
            if self._recording is not None and transition is not None and interpolator.emitted_policy_action:
                self._recording.add_frame(policy_observation, self._sent_action)
            self._log_telemetry(observation, transition, context.runtime)
            timer.wait()
        return None
