"""The part of a connection that no protocol changes: its episodes, outcomes, log lines, metrics and operator."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from gpl.errors import Refusal, UsageError
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.task import Observation
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.episode_log import Outcome, log_episode
from lerobot_policy_gpl.serving.batcher import Chunk, RequestBatcher
from lerobot_policy_gpl.serving.metrics import ServerMetrics
from lerobot_policy_gpl.web.commands import Command, OutcomeCommand, StartCommand, SteerCommand, StopCommand
from lerobot_policy_gpl.web.console import Console
from lerobot_policy_gpl.web.panel import Phase, RobotPanel

if TYPE_CHECKING:  # a slow import
    from lerobot_policy_gpl.dataset.recorder import EpisodeRecording

logger = logging.getLogger(__name__)


class ClientDisconnectedError(Exception):
    """A client disconnected while the operator was holding its request."""


class Fleet:
    """What the connections of one server share.

    Args:
        agent: The agent.
        batch_size: The maximum number of requests in one backbone pass.
        console: The web console that shows the robots, if there is one.
        recorder: The dataset that their episodes are appended to, if there is one.
    """

    def __init__(
        self, agent: Agent, batch_size: int, console: Console | None = None, recorder: DeploymentRecorder | None = None
    ) -> None:
        self.agent = agent
        self.console = console
        self.recorder = recorder
        self.metrics = ServerMetrics()
        self.batcher = RequestBatcher(agent, batch_size, self.metrics)

    @asynccontextmanager
    async def open_robot(self, name: str, disconnection: asyncio.Future[None]) -> AsyncIterator["ServedRobot"]:
        """Yield the robot of a new connection, and end its last episode on exit.

        Args:
            name: A name that no other connection has.
            disconnection: Completes when the connection closes.
        """
        robot = ServedRobot(self, name, disconnection)
        with ExitStack() as resources:
            resources.enter_context(self.metrics.connections.track_inprogress())
            if self.console is not None:
                resources.enter_context(self.console.attach_panel(robot.panel))
            command_task = asyncio.create_task(robot.process_commands())
            try:
                yield robot
            finally:
                disconnection.cancel()
                await command_task
                robot.end_episode()


class ServedRobot:
    """One client. Its session calls these methods while holding `lock`, so that no command interrupts a message.

    Attributes:
        agent: The fleet's agent.
        panel: The link to the console.
        lock: Held while a message or a command is handled. It is released while a request waits for the operator.
        episode: The latest episode.
        has_operator: Whether a console can score its episodes.
        is_recording: Whether its frames are appended to a dataset.
    """

    def __init__(self, fleet: Fleet, name: str, disconnection: asyncio.Future[None]) -> None:
        self.agent = fleet.agent
        self.lock = asyncio.Condition()
        self.episode: Episode | None = None
        self.has_operator = fleet.console is not None
        self.is_recording = fleet.recorder is not None
        self._recorder = fleet.recorder
        self._recording: EpisodeRecording | None = None  # from the current episode's first frame
        self._batcher = fleet.batcher
        self._metrics = fleet.metrics
        self._disconnection = disconnection
        self._is_stopped = False
        self._is_episode_open = False
        self._is_alarm_counted = False
        self._wake_event = asyncio.Event()
        disconnection.add_done_callback(lambda _: self._wake_event.set())

        command_types = {"start", "stop"}
        if self.agent.run is not None:
            command_types.add("steer")
        if self.agent.outcomes is not None:
            command_types.add("outcome")
        wake_from_thread = partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake_event.set)
        self.panel = RobotPanel(name, command_types, wake_from_thread)

    def start_episode(self, seed: int | None = None, *, is_recorded: bool = True) -> Episode:
        """End the current episode, and return a new one. The arguments are those of `Agent.episode`."""
        self.end_episode()
        self.episode = self.agent.episode(seed, is_recorded=is_recorded)
        self._is_episode_open = True
        self._is_alarm_counted = False
        self.panel.start_episode(self.episode)
        return self.episode

    def end_episode(self, outcome: Outcome | None = None) -> None:
        """Log and count the current episode, and finish its recording. A second call does nothing."""
        episode = self.episode
        if episode is None or not self._is_episode_open:
            return
        self._is_episode_open = False
        self.publish_state()
        if episode.backbone_calls == 0:  # All of its requests were refused.
            return
        log_episode(self.panel.name, self.panel.episode_number, episode, outcome)
        self._metrics.episodes.labels(episode.mode or "").inc()
        if self._recorder is None:
            return
        if self._recording is None:
            logger.warning("That episode is not in the dataset: its client sent no step with gpl.action.")
            return
        self._recorder.finish_recording(self._recording, episode.plan_id, outcome)
        self._recording = None

    def add_frame(self, observation: Observation, action: ArrayLike) -> None:
        """Record one env step of the current episode, if the server is recording and the episode has not ended.

        Raises:
            Refusal: If `observation` or `action` is invalid.
        """
        if self._recorder is None or self.episode is None or not self._is_episode_open:
            return
        self._recording = self._recording or self._recorder.start_recording(self.episode)
        self._recording.add_frame(observation, action)

    def publish_state(self, observation: Observation | None = None) -> None:
        """Show the current episode in the console, with `observation` or else the previous one."""
        if self._is_episode_open:
            phase = Phase.STOPPED if self._is_stopped else Phase.RUNNING
        else:
            phase = Phase.HELD if self._is_stopped else Phase.ENDED
        self.panel.publish_state(phase, observation)

    async def wait_for_start(self, observation: Observation, episode: Episode) -> None:
        """While the operator has stopped the robot, show the plan for `observation` and wait.

        Raises:
            ClientDisconnectedError: If the connection closes first.
            Refusal: If `observation` is invalid, or no sampled plan satisfies the episode's request.
        """
        if not self._is_stopped:
            return
        await self._batcher.run_in_worker(episode.preview, observation)
        self.publish_state(observation)
        await self.lock.wait_for(lambda: not self._is_stopped or self._disconnection.done())
        if self._is_stopped:
            raise ClientDisconnectedError

    async def request_chunk(self, observation: Observation, episode: Episode) -> Chunk:
        """Return a chunk of actions. It raises as `RequestBatcher.request_chunk` does."""
        start_time = time.perf_counter()
        chunk = await self._batcher.request_chunk(self, observation, episode)
        self._metrics.chunk_latency.observe(time.perf_counter() - start_time)
        if episode.is_alarmed and not self._is_alarm_counted:
            self._is_alarm_counted = True
            self._metrics.alarms.inc()
        return chunk

    async def record_outcome(self, plan_id: str, outcome: Outcome, *, may_continue: bool = False) -> None:
        """Write an outcome to disk. One of the current plan ends its episode.

        Args:
            plan_id: Any plan in the outcome store.
            outcome: Its outcome.
            may_continue: Whether the client may still request actions in that episode.

        Raises:
            Refusal: If the plan is unknown, or `outcome` is invalid or conflicts with the stored one.
        """
        is_current = self.episode is not None and self.episode.plan_id == plan_id
        episode = self.episode if is_current else None
        await self._batcher.run_in_worker(self._store_outcome, plan_id, outcome, episode, may_continue)
        if is_current:
            self.end_episode(outcome)

    def count_refusal(self, error: Exception) -> None:
        """Count a message that got an error, and show it to the operator if it is a `Refusal`."""
        self._metrics.refusals.labels(type(error).__name__).inc()
        if isinstance(error, Refusal):
            self.panel.publish_refusal(error)

    async def process_commands(self) -> None:
        """Handle the operator's commands, until the connection has closed and none is pending."""
        is_connected = True
        while is_connected:
            await self._wake_event.wait()
            self._wake_event.clear()
            is_connected = not self._disconnection.done()
            async with self.lock:
                while (command := self.panel.poll_command()) is not None:
                    try:
                        await self._handle_command(command)
                    except Refusal as error:
                        self.panel.publish_refusal(error)
                    except Exception:  # A later Stop must still be handled.
                        logger.exception("A console command failed.")
                self.lock.notify_all()

    async def _handle_command(self, command: Command) -> None:
        match command:
            case StartCommand() | StopCommand():
                self._is_stopped = isinstance(command, StopCommand)
                self.publish_state()
            case SteerCommand():
                await self._batcher.run_in_worker(self.panel.apply_request, command)
            case OutcomeCommand():
                if self.episode is None or self.episode.plan_id is None:
                    raise UsageError("Cannot record the outcome: the episode has no plan yet.")
                await self.record_outcome(self.episode.plan_id, command.outcome, may_continue=True)

    def _store_outcome(self, plan_id: str, outcome: Outcome, episode: Episode | None, may_continue: bool) -> None:
        store = self.agent.outcomes
        assert store is not None
        row = store.get_plan(plan_id)
        if isinstance(outcome, str):
            if episode is None:
                store.void(plan_id)
            else:
                episode.void()
        elif episode is None or may_continue:  # After `Episode.report`, an episode cannot act.
            store.report(plan_id, outcome)
        else:
            episode.report(outcome)
        is_first_outcome = row["score"] is None and not row["void"]
        if is_first_outcome:
            self._metrics.count_outcome(row["mode"], outcome)
        if self._recorder is not None and not row["void"]:
            self._recorder.correct_outcome(plan_id, outcome)
