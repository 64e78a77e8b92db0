"""The control loops of `gpl console`: a simulator in closed loop, and a dataset's recordings in open loop."""

import math
import time
from abc import ABC, abstractmethod
from itertools import count
from threading import Event

import gymnasium as gym

from gpl.data.table import FrameTable
from gpl.errors import RequestError
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.rollout import Rollout
from gpl.task import STATE, TASK, Observation
from lerobot_policy_gpl.episode_log import VOID, Outcome, log_episode, report_outcome
from lerobot_policy_gpl.web.commands import (
    Command,
    OutcomeCommand,
    RepeatCommand,
    SeekCommand,
    StartCommand,
    SteerCommand,
    StopCommand,
)
from lerobot_policy_gpl.web.panel import DatasetPosition, Phase, RobotPanel

MAX_POLL_SECONDS = 0.1  # between two checks of the stop event
LAST_FRAME_SECONDS = 0.6  # for which an episode's last frame stays visible


class Player(ABC):
    """Takes steps in real time, and handles a panel's commands between them.

    Args:
        agent: The agent.
        panel: The link to the operators.
        fps: The number of steps in a second.
    """

    def __init__(self, agent: Agent, panel: RobotPanel, fps: float) -> None:
        self.agent = agent
        self.panel = panel
        self._step_seconds = 1 / fps
        self._next_step_time = 0.0

    @abstractmethod
    def start_episode(self) -> None:
        """Publish a new episode with its plan. It raises `Refusal` if the observations do not match the run."""

    def run_until(self, stop_event: Event) -> None:
        """Handle commands and take steps, after a first `start_episode`, until `stop_event` is set."""
        while not stop_event.is_set():
            is_active = self.panel.phase in (Phase.RUNNING, Phase.ENDED)
            seconds_until_step = self._next_step_time - time.monotonic() if is_active else math.inf
            command = self.panel.poll_command(min(max(seconds_until_step, 0), MAX_POLL_SECONDS))
            if command is not None:
                self._handle_command(command)
            elif seconds_until_step <= 0:
                self._next_step_time = time.monotonic() + self._step_seconds
                try:
                    self._take_step()
                except RequestError as error:
                    self.panel.publish_state(Phase.STOPPED)
                    self.panel.publish_refusal(error)

    @abstractmethod
    def _take_step(self) -> None:
        """Advance by one frame, and publish it."""

    def _handle_command(self, command: Command) -> None:
        match command:
            case StartCommand():
                self.panel.publish_state(Phase.RUNNING)
            case StopCommand():
                self.panel.publish_state(Phase.STOPPED)
            case SteerCommand():
                self.panel.apply_request(command)

    def _preview_episode(self, episode: Episode, observation: Observation) -> None:
        """Publish a new episode. If no plan satisfies its request, the operator can give another."""
        self.panel.start_episode(episode)
        try:
            episode.preview(observation)
        except RequestError as error:
            self.panel.publish_refusal(error)
        self.panel.publish_state(Phase.READY, observation)


class SimulatorPlayer(Player):
    """Runs one episode for each seed from `seed`. The env reports each outcome, unless the operator does first."""

    def __init__(self, agent: Agent, name: str, env: gym.Env, fps: float, seed: int) -> None:
        super().__init__(agent, RobotPanel(name, {"start", "repeat", "stop", "steer", "outcome"}), fps)
        self._env = env
        self._seeds = count(seed)
        self._is_repeating = False

    def start_episode(self) -> None:
        self._rollout = Rollout.from_env(self._env, next(self._seeds), self.agent.start_env_episode)
        self._preview_episode(self._rollout.state, self._get_observation())

    def run_until(self, stop_event: Event) -> None:
        try:
            super().run_until(stop_event)
        finally:
            if self.panel.phase is not Phase.ENDED:
                self._end_episode(VOID)

    def _get_observation(self) -> Observation:
        return self.agent.interface.adapt_observation(self._rollout.observation)

    def _take_step(self) -> None:
        if self.panel.phase is Phase.ENDED:
            self.start_episode()
            if self._is_repeating:
                self.panel.publish_state(Phase.RUNNING)
            return
        rollout = self._rollout
        action = rollout.state.act(rollout.observation)
        has_ended = rollout.take_step(self._env, action)
        self.panel.publish_state(observation=self._get_observation())
        if has_ended:
            self._end_episode(rollout.success)

    def _handle_command(self, command: Command) -> None:
        match command:
            case StartCommand() | RepeatCommand():
                self._is_repeating = isinstance(command, RepeatCommand)
                self.panel.publish_state(Phase.RUNNING)
            case StopCommand():
                self._is_repeating = False
                if self.panel.phase is Phase.RUNNING:
                    self.panel.publish_state(Phase.STOPPED)
            case OutcomeCommand():
                self._end_episode(command.outcome)
            case _:
                super()._handle_command(command)

    def _end_episode(self, outcome: Outcome) -> None:
        episode = self._rollout.state
        report_outcome(episode, outcome)
        log_episode(self.panel.name, self.panel.episode_number, episode, outcome)
        self.panel.publish_state(Phase.ENDED)
        self._next_step_time = time.monotonic() + LAST_FRAME_SECONDS


class DatasetPlayer(Player):
    """Passes recorded frames to the agent, and discards its actions. Each seek starts a new episode at that frame."""

    def __init__(self, agent: Agent, name: str, table: FrameTable, seed: int) -> None:
        super().__init__(agent, RobotPanel(name, {"start", "stop", "steer", "seek"}), table.fps)
        self._table = table
        self._episode_ids = table.episode_ids.tolist()
        self._seed = seed
        self._move_to_frame(recording=0, frame=0)

    def start_episode(self) -> None:
        self._episode = self.agent.episode(self._seed + self._position.recording, is_recorded=False)
        self._preview_episode(self._episode, self._observation)

    def _move_to_frame(self, recording: int, frame: int) -> None:
        """Read a frame. An index beyond the end selects the last."""
        table = self._table
        recording = min(recording, len(self._episode_ids) - 1)
        frame_count = int(table.ends[recording] - table.starts[recording])
        frame = min(frame, frame_count - 1)
        row = int(table.starts[recording]) + frame
        image_batches = table.demos.read_images([row], table.demos.cameras)
        images = {key: batch[0] for key, batch in image_batches.items()}
        observation = {**images, STATE: table.state[row], TASK: table.tasks[table.task[row]]}
        self._observation = self.agent.interface.adapt_observation(observation)
        self._position = DatasetPosition(recording, frame, frame_count, self._episode_ids)
        self.panel.position = self._position

    def _take_step(self) -> None:
        position = self._position
        if position.frame == position.frame_count - 1:
            self.panel.publish_state(Phase.STOPPED)
            return
        self._episode.act(self._observation)
        self._move_to_frame(position.recording, position.frame + 1)
        self.panel.publish_state(observation=self._observation)

    def _handle_command(self, command: Command) -> None:
        if isinstance(command, SeekCommand):
            self._move_to_frame(command.recording, command.frame)
            self.start_episode()
        else:
            super()._handle_command(command)
