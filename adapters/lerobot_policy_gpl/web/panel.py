"""`RobotPanel`: the thread-safe link between one robot's control loop and its operators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from queue import Empty, SimpleQueue
from typing import NamedTuple
from uuid import uuid4

from gpl.errors import Refusal, UsageError
from gpl.inference.episode import Episode
from gpl.inference.state import CurrentPlan
from gpl.replanning.options import Decision
from gpl.task import Observation
from lerobot_policy_gpl.web.commands import Command, SeekCommand, SteerCommand, StopCommand

MAX_PENDING_COMMANDS = 8
MAX_DISPLAYED_DECISIONS = 60


class Phase(StrEnum):
    """What a robot is doing."""

    READY = "ready"  # The episode has not started.
    RUNNING = "running"
    STOPPED = "stopped"  # The episode can resume.
    SCORING = "scoring"  # The episode is over, and needs an outcome.
    ENDED = "ended"  # The next episode is about to begin.
    HELD = "held"  # The episode has ended, and the next one waits for a `StartCommand`.


COMMAND_TYPES_BY_PHASE = {
    Phase.READY: {"start", "repeat", "steer", "seek"},
    Phase.RUNNING: {"stop", "steer", "outcome", "seek"},
    Phase.STOPPED: {"start", "repeat", "steer", "outcome", "seek"},
    Phase.SCORING: {"outcome"},
    Phase.ENDED: {"stop"},
    Phase.HELD: {"start"},
}


class DatasetPosition(NamedTuple):
    """The frame that a dataset's panel shows. `recording` indexes `episode_ids`."""

    recording: int
    frame: int
    frame_count: int
    episode_ids: Sequence[int]


@dataclass(frozen=True, eq=False)
class RobotSnapshot:
    """One robot at one control step. Any thread may read it.

    Attributes:
        episode_id: A random id, so that a delayed command cannot apply to another episode, even after a restart.
        episode_number: The episode's number among the robot's, from 1.
        phase: What the robot is doing.
        supported_types: The types of the commands that its control loop handles.
        observation: Its latest observation, with the policy's keys.
        task: The episode's task.
        step: The number of env steps so far.
        plan: The plan that is executed.
        plan_id: That plan's id in the outcome store.
        plans_by_mode: For each mode index, the episode's latest plan whose draws include that mode.
        request: The active request's text, which is empty if there is none.
        decisions: The meta-policy's latest decisions.
        alarm_step: The step of the failure alarm, or None if there is none.
        notice: The message of the latest refusal, until the next command or episode.
        position: The frame, if the observations come from a dataset.
    """

    episode_id: str
    episode_number: int
    phase: Phase
    supported_types: frozenset[str]
    observation: Observation
    task: str
    step: int
    plan: CurrentPlan | None
    plan_id: str | None
    plans_by_mode: Mapping[int, CurrentPlan]
    request: str
    decisions: Sequence[Decision]
    alarm_step: int | None
    notice: str
    position: DatasetPosition | None

    @property
    def command_types(self) -> frozenset[str]:
        """The types of the commands that the robot accepts now."""
        return self.supported_types & COMMAND_TYPES_BY_PHASE[self.phase]


class RobotPanel:
    """Other threads read `snapshot` and call `submit_command`. Only the control loop uses the other members.

    Args:
        name: The robot's name, which is unique in its console.
        command_types: The types of the commands that the control loop handles.
        on_command: Called on the submitting thread, after a command is queued.

    Attributes:
        snapshot: The latest published state, or None before the first `publish_state`.
        episode_number: The number of episodes that have started.
        position: The frame to publish, if the observations come from a dataset.
    """

    def __init__(
        self, name: str, command_types: Collection[str], on_command: Callable[[], object] | None = None
    ) -> None:
        self.name = name
        self.snapshot: RobotSnapshot | None = None
        self.episode_number = 0
        self.position: DatasetPosition | None = None
        self._command_types = frozenset(command_types)
        self._on_command = on_command
        self._commands = SimpleQueue[tuple[Command, str]]()
        self._episode: Episode | None = None
        self._episode_id = ""
        self._plans_by_mode: Mapping[int, CurrentPlan] = {}
        self._notice = ""

    @property
    def phase(self) -> Phase | None:
        """The published phase."""
        return None if self.snapshot is None else self.snapshot.phase

    def start_episode(self, episode: Episode) -> None:
        """Describe `episode` from the next `publish_state`."""
        self.episode_number += 1
        self._episode = episode
        self._episode_id = uuid4().hex
        self._plans_by_mode = {}
        self._notice = ""

    def publish_state(self, phase: Phase | None = None, observation: Observation | None = None) -> None:
        """Replace `snapshot`. It copies no image and waits for nothing.

        Args:
            phase: The robot's phase. None keeps the published one.
            observation: An observation with the policy's keys. None keeps the published one.
        """
        previous = self.snapshot
        if previous is not None:
            phase = phase or previous.phase
            observation = observation or previous.observation
        episode = self._episode
        if episode is None or phase is None or observation is None:
            return  # There is nothing to show before the first observation.
        plan = episode.state.plan
        if plan is not None and plan.draws is not None and self._plans_by_mode.get(plan.mode) is not plan:
            _, drawn_modes = plan.draws
            self._plans_by_mode = {**self._plans_by_mode, **dict.fromkeys(drawn_modes.tolist(), plan)}
        self.snapshot = RobotSnapshot(
            episode_id=self._episode_id,
            episode_number=self.episode_number,
            phase=phase,
            supported_types=self._command_types,
            observation=observation,
            task=episode.task,
            step=episode.steps,
            plan=plan,
            plan_id=episode.plan_id,
            plans_by_mode=self._plans_by_mode,
            request="" if episode.request is None else episode.request.text,
            decisions=episode.decisions[-MAX_DISPLAYED_DECISIONS:],
            alarm_step=episode.alarm_step,
            notice=self._notice,
            position=self.position,
        )

    def publish_refusal(self, error: Refusal) -> None:
        """Show the message of `error`, until the next command or episode."""
        self._notice = str(error)
        self.publish_state()

    def submit_command(self, command: Command, episode_id: str) -> None:
        """Queue `command` for the control loop. A `StopCommand` is never refused.

        Args:
            command: The command.
            episode_id: The `episode_id` of the snapshot that the operator was looking at.

        Raises:
            UsageError: If the robot does not accept `command` now, or `MAX_PENDING_COMMANDS` are queued.
        """
        if not isinstance(command, StopCommand):
            self._check_command(command, episode_id)
            if self._commands.qsize() >= MAX_PENDING_COMMANDS:
                raise UsageError(f"{MAX_PENDING_COMMANDS} commands are pending, so this one was ignored. Try again.")
        self._commands.put((command, episode_id))
        if self._on_command is not None:
            self._on_command()

    def poll_command(self, timeout: float = 0) -> Command | None:
        """Return the next command that is still valid, or None if none arrives for `timeout` seconds."""
        while True:
            try:
                command, episode_id = self._commands.get(timeout=timeout)
            except Empty:
                return None
            try:
                self._check_command(command, episode_id)
            except UsageError as error:
                self.publish_refusal(error)
                continue
            self._notice = ""
            return command

    def apply_request(self, command: SteerCommand) -> None:
        """Steer the episode, and publish its plan for the published observation.

        After a refusal, the episode keeps its request, plan and actions, so that a wrong click cannot end it.
        """
        episode = self._episode
        assert episode is not None and self.snapshot is not None
        previous_request = episode.state.request
        try:
            episode.steer(command.build_request())
            episode.preview(self.snapshot.observation)
        except Refusal as error:
            episode.state.set_request(previous_request)
            self.publish_refusal(error)
            return
        episode.clear_actions()
        self.publish_state()

    def _check_command(self, command: Command, episode_id: str) -> None:
        snapshot = self.snapshot
        if snapshot is None or command.type not in snapshot.command_types:
            raise UsageError(f"The command {command.type!r} was ignored, because the robot does not accept it now.")
        applies_to_any_episode = isinstance(command, StopCommand | SeekCommand)
        if episode_id != self._episode_id and not applies_to_any_episode:
            raise UsageError(f"The command {command.type!r} was ignored, because its episode has ended.")
