"""openpi's websocket protocol: a request is a msgpack observation, and a reply is a chunk or an error string.

GPL's additional fields are under the key `gpl`, and all are optional. docs/deploy.md lists them.
"""

import logging
import time
from typing import Annotated, Any, Literal

import msgpack
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, StrictBool, StrictInt, ValidationError

from gpl.errors import ObservationError, UsageError, summarize_error
from gpl.inference.episode import Episode
from gpl.task import TASK, Observation
from lerobot_policy_gpl.episode_log import Outcome
from lerobot_policy_gpl.serving.episode_boundaries import EpisodeBoundaryDetector
from lerobot_policy_gpl.serving.observations import extract_observation
from lerobot_policy_gpl.serving.robots import ServedRobot

logger = logging.getLogger(__name__)

MAX_QUOTED_LENGTH = 40  # characters of a client's field name in an error message

type EpisodeName = Annotated[str, Field(max_length=200)]


class RequestFields(BaseModel, extra="forbid"):
    """The fields under a message's key `gpl`."""

    episode: StrictInt | EpisodeName | None = None
    request: str | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    outcome: StrictBool | FiniteFloat | Literal["void"] | None = None
    plan_id: Annotated[str, Field(pattern=r"^p[0-9a-f]{20}$")] | None = None
    action: list[FiniteFloat] | None = None


def pack_message(message: dict[str, Any]) -> bytes:
    """Serialize `message`, with its NumPy arrays in openpi's encoding."""
    return msgpack.packb(message, default=_encode_array)


def unpack_message(data: bytes | str) -> Any:
    """Deserialize `data`, with its NumPy arrays in openpi's encoding. The arrays are read-only."""
    return msgpack.unpackb(data, object_hook=_decode_array)


def _encode_array(array: np.ndarray) -> dict[bytes, Any]:
    return {
        b"__ndarray__": True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def _decode_array(entry: dict[Any, Any]) -> Any:
    """Return the array or the scalar that a msgpack map encodes, or any other map unchanged."""
    if b"__ndarray__" in entry:
        dtype = np.dtype(entry[b"dtype"])
        if dtype.kind not in "biuf":
            raise ValueError("an array must have a boolean, integer or float dtype")
        return np.frombuffer(entry[b"data"], dtype).reshape(entry[b"shape"])
    if b"__npgeneric__" in entry:
        return entry[b"data"]
    return entry


def _parse_request(data: bytes | str) -> tuple[dict[Any, Any], RequestFields]:
    """Return the message without its key `gpl`, and the fields under that key."""
    try:
        message = unpack_message(data)
        fields = RequestFields.model_validate(message.pop("gpl", {}))
    except ValidationError as error:
        details = error.errors()[0]
        field_name = str(details["loc"][0]) if details["loc"] else ""
        raise ObservationError(f"Invalid field gpl.{field_name[:MAX_QUOTED_LENGTH]}: {details['msg']}.") from error
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        cause = summarize_error(error)
        raise ObservationError(f"The message is not a msgpack map in openpi's format: {cause}.") from error
    return message, fields


class OpenPiSession:
    """One connection. An episode lasts while `gpl.episode` is constant or, without it, until a detected boundary.

    Args:
        robot: The connection's robot.
        default_prompt: The instruction of requests that have none.
    """

    def __init__(self, robot: ServedRobot, default_prompt: str = "") -> None:
        self._default_prompt = default_prompt
        self._robot = robot
        self._agent = robot.agent
        self._episode: Episode | None = None  # None once the client has sent its outcome
        self._episode_key: int | str | None = None  # the client's `gpl.episode`
        self._request_text = ""
        self._detector: EpisodeBoundaryDetector | None = None  # None while the client sends `gpl.episode`

    def build_metadata_message(self) -> bytes | None:
        agent = self._agent
        metadata = {
            "run": None if agent.run is None else agent.run.id,
            "modes": agent.modes,
            "cameras": list(agent.interface.used_cameras),
            "adapting": agent.outcomes is not None,
        }
        return pack_message({"gpl": metadata})

    def build_error_message(self, text: str) -> bytes | str | None:
        return text

    async def handle_message(self, data: bytes | str) -> bytes | None:
        message, fields = _parse_request(data)
        if fields.outcome is None:
            return await self._handle_observation(message, fields)
        if message:
            raise UsageError("Send gpl.outcome in a separate message, with no observation.")
        plan_id = await self._record_outcome(fields.outcome, fields.plan_id)
        return pack_message({"gpl": {"recorded": plan_id}})

    async def _handle_observation(self, message: dict[Any, Any], fields: RequestFields) -> bytes:
        observation = extract_observation(message, self._agent.interface, self._default_prompt)
        if fields.action is not None:
            return self._record_step(observation, fields.action, fields.episode)
        if fields.episode is not None:
            return await self._compute_reply(observation, self._resolve_keyed_episode(fields))

        request_time = time.monotonic()
        state = self._agent.interface.extract_state(observation).numpy()
        detector = self._detector or self._start_detection()
        if self._episode is None or detector.starts_episode(state, observation[TASK], request_time):
            self._episode = self._start_episode(fields)
        elif detector.is_near_initial_state(state):
            self._episode.refresh()  # The plan must describe the current scene. Its mode is kept.
        self._apply_request(self._episode, fields.request or "")
        reply = await self._compute_reply(observation, self._episode)
        detector.record_request(state, observation[TASK], request_time, time.monotonic())
        return reply

    async def _compute_reply(self, observation: Observation, episode: Episode) -> bytes:
        await self._robot.wait_for_start(observation, episode)
        chunk = await self._robot.request_chunk(observation, episode)
        self._robot.publish_state(observation)
        episode.advance(episode.horizon)
        plan_fields = {
            "plan_id": episode.plan_id,
            "mode": episode.mode,
            "execute": episode.horizon,
            "alarm": episode.is_alarmed,
        }
        return pack_message({"actions": chunk, "gpl": plan_fields})

    def _record_step(self, observation: Observation, action: list[float], episode_key: int | str | None) -> bytes:
        """Record a step that the client has executed. A chunk's request shows only one of its steps."""
        if not self._robot.is_recording:
            raise UsageError("Cannot record gpl.action: the server has no dataset. Start it with --record DATASET.")
        episode = self._episode
        if episode is None or episode.backbone_calls == 0 or episode_key != self._episode_key:
            raise UsageError("Cannot record gpl.action: its episode has had no chunk. Send the same gpl.episode.")
        episode.check_observation(observation)
        self._robot.add_frame(observation, action)
        self._robot.publish_state(observation)
        return pack_message({"gpl": {"recorded": episode.plan_id}})

    def _start_detection(self) -> EpisodeBoundaryDetector:
        if self._agent.outcomes is not None and not self._robot.has_operator:
            logger.warning(
                "A client sends no gpl.episode, so its plans and outcomes are not recorded. "
                "To record them, send gpl.episode with each observation and gpl.outcome after each episode."
            )
        self._detector = EpisodeBoundaryDetector(self._agent.interface.state_range.spread)
        return self._detector

    def _resolve_keyed_episode(self, fields: RequestFields) -> Episode:
        """Return the current episode or a new one, steered by `fields.request`."""
        self._detector = None
        if self._episode is None or fields.episode != self._episode_key:
            self._episode = self._start_episode(fields)
        if fields.request is not None:
            self._apply_request(self._episode, fields.request)
        return self._episode

    def _start_episode(self, fields: RequestFields) -> Episode:
        self._episode_key = fields.episode
        self._request_text = ""
        can_get_outcome = fields.episode is not None or self._robot.has_operator
        return self._robot.start_episode(fields.seed, is_recorded=can_get_outcome)

    def _apply_request(self, episode: Episode, request_text: str) -> None:
        if request_text != self._request_text:
            episode.steer(request_text.strip() or None)
            self._request_text = request_text

    async def _record_outcome(self, outcome: Outcome, plan_id: str | None) -> str:
        """Write the outcome to disk, and return its plan's id. An outcome of the current episode ends it."""
        if self._agent.outcomes is None:
            raise UsageError(
                "Cannot record the outcome: the server has no outcome store. Start it with --outcomes FILE."
            )
        current_plan_id = None if self._robot.episode is None else self._robot.episode.plan_id
        plan_id = plan_id or current_plan_id
        if plan_id is None:
            raise UsageError("Cannot record the outcome: it has no plan id. Send gpl.episode with each observation.")
        await self._robot.record_outcome(plan_id, outcome)
        if plan_id == current_plan_id:
            self._episode = None
        return plan_id
