"""The protocol of the console's websocket. A browser sends one JSON request, and gets one JSON reply.

Nothing is pushed, so a slow browser skips frames and no data accumulates for it.
"""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, StrictBool, TypeAdapter, ValidationError

from gpl.errors import Refusal, UsageError
from gpl.inference.agent import Agent
from lerobot_policy_gpl.web.commands import Command, Message
from lerobot_policy_gpl.web.history import OutcomeHistory
from lerobot_policy_gpl.web.panel import Phase, RobotPanel, RobotSnapshot
from lerobot_policy_gpl.web.view import Json, ViewEncoder


class ViewRequest(Message, frozen=True):
    """Asks for the changes of a robot. If it is not connected, the first robot replaces it."""

    type: Literal["view"]
    robot: str | None = None


class HistoryRequest(Message, frozen=True):
    """Asks for the outcomes, with the summary of a robot's task."""

    type: Literal["history"]
    robot: str | None = None


class CommandRequest(Message, frozen=True):
    """Submits a command for the episode that the operator is looking at."""

    type: Literal["command"]
    robot: str
    episode_id: str
    command: Command


class CorrectionRequest(Message, frozen=True):
    """Replaces a past episode's outcome."""

    type: Literal["correction"]
    plan_id: str
    outcome: StrictBool | Literal["void"]


type BrowserRequest = ViewRequest | HistoryRequest | CommandRequest | CorrectionRequest

_REQUEST_ADAPTER = TypeAdapter[BrowserRequest](Annotated[BrowserRequest, Field(discriminator="type")])


class BrowserSession:
    """One authenticated browser.

    Args:
        agent: The agent of all robots.
        panels: The connected robots, by name. Other threads add and remove them.
        history: The outcome file, or None if the agent is not adapting.
    """

    def __init__(self, agent: Agent, panels: Mapping[str, RobotPanel], history: OutcomeHistory | None) -> None:
        self._agent = agent
        self._panels = panels
        self._history = history
        self._view_encoder = ViewEncoder(agent)

    def describe_run(self) -> Json:
        """Return the reply to a valid token."""
        agent = self._agent
        return {
            "run": None if agent.run is None else agent.run.id,
            "modes": agent.modes,
            "is_adapting": self._history is not None,
            "has_meta_policy": agent.engine.meta_policy is not None,
        }

    async def handle_message(self, data: str | bytes) -> Json:
        """Return the reply to a request. That of a refused request has only the key `error`."""
        try:
            request = _REQUEST_ADAPTER.validate_json(data)
        except ValidationError as error:
            return {"error": f"The console's request is invalid: {error.errors()[0]['msg']}."}
        try:
            return await self._handle_request(request)
        except Refusal as error:
            return {"error": str(error)}

    async def _handle_request(self, request: BrowserRequest) -> Json:
        match request:
            case ViewRequest():
                return self._build_view(request.robot)
            case HistoryRequest():
                return await self._read_history(request.robot)
            case CommandRequest():
                self._get_panel(request.robot).submit_command(request.command, request.episode_id)
            case CorrectionRequest():
                if request.plan_id in self._list_active_plan_ids():
                    raise UsageError("This episode has not ended, so its outcome cannot be corrected.")
                await asyncio.to_thread(self._get_history().correct_outcome, request.plan_id, request.outcome)
        return {}

    def _get_snapshots(self) -> dict[str, RobotSnapshot]:
        panels = list(self._panels.values())  # The copy is atomic, and an iteration is not.
        return {panel.name: panel.snapshot for panel in panels if panel.snapshot is not None}

    def _get_panel(self, name: str) -> RobotPanel:
        panel = self._panels.get(name)
        if panel is None:
            raise UsageError("The command was ignored, because its robot has disconnected.")
        return panel

    def _get_history(self) -> OutcomeHistory:
        if self._history is None:
            raise UsageError("The server has no outcome store. Start it with --outcomes FILE.")
        return self._history

    def _list_active_plan_ids(self) -> list[str | None]:
        snapshots = self._get_snapshots().values()
        return [snapshot.plan_id for snapshot in snapshots if snapshot.phase not in (Phase.ENDED, Phase.HELD)]

    def _build_view(self, robot_name: str | None) -> Json:
        snapshots = self._get_snapshots()
        if robot_name not in snapshots:
            robot_name = next(iter(snapshots), None)
        changes = self._view_encoder.encode_changes(None if robot_name is None else snapshots[robot_name])
        robots = [{"name": name, "is_alarmed": snapshot.alarm_step is not None} for name, snapshot in snapshots.items()]
        return {"robots": robots, "robot": robot_name, **changes}

    async def _read_history(self, robot_name: str | None) -> Json:
        snapshot = self._get_snapshots().get(robot_name or "")
        task = None if snapshot is None else snapshot.task
        history = await asyncio.to_thread(self._get_history().read_history, task)
        active_plan_ids = self._list_active_plan_ids()
        past_episodes = [row for row in history["episodes"] if row["id"] not in active_plan_ids]
        return history | {"episodes": past_episodes}
