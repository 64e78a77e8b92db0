"""The vla-eval harness's protocol: an episode's start, one action for each observation, and the episode's end."""

import logging
from typing import Any

import numpy as np
from jaxtyping import Float
from vla_eval.protocol.messages import Message, MessageType, make_hello_payload, pack_message, unpack_message

from gpl.errors import ObservationError, UsageError, summarize_error
from gpl.inference.episode import Episode
from lerobot_policy_gpl.serving.observations import extract_observation
from lerobot_policy_gpl.serving.robots import ServedRobot

logger = logging.getLogger(__name__)

# An error reply to an undecodable message takes this one's sequence number.
_PLACEHOLDER_MESSAGE = Message(MessageType.OBSERVATION, {})


class VlaEvalSession:
    """One connection, which runs one episode at a time. `default_prompt` replaces a missing instruction."""

    def __init__(self, robot: ServedRobot, default_prompt: str = "") -> None:
        self._default_prompt = default_prompt
        self._robot = robot
        self._agent = robot.agent
        self._episode: Episode | None = None
        self._latest_message = _PLACEHOLDER_MESSAGE

    def build_metadata_message(self) -> bytes | None:
        return None

    def build_error_message(self, text: str) -> bytes | str | None:
        # The harness reads no reply to EPISODE_END, and would receive the error in place of its next action.
        if self._latest_message.type is MessageType.EPISODE_END:
            logger.info(f"An outcome was not recorded: {text}")
            return None
        return self._pack_reply(MessageType.ERROR, {"error": text})

    async def handle_message(self, data: bytes | str) -> bytes | None:
        self._latest_message = _PLACEHOLDER_MESSAGE
        try:
            self._latest_message = unpack_message(data)
            payload = dict(self._latest_message.payload)
        except (ValueError, TypeError) as error:
            raise ObservationError(f"The message is not in vla-eval's format: {summarize_error(error)}") from error
        match self._latest_message.type:
            case MessageType.HELLO:
                return self._build_hello_reply()
            case MessageType.EPISODE_START:
                self._episode = self._robot.start_episode()
            case MessageType.OBSERVATION:
                action = await self._select_action(payload)
                return self._pack_reply(MessageType.ACTION, {"actions": action})
            case MessageType.EPISODE_END:
                await self._end_episode(payload)
        return None

    def _pack_reply(self, message_type: MessageType, payload: dict[str, Any]) -> bytes:
        return pack_message(Message(message_type, payload, self._latest_message.seq))

    def _build_hello_reply(self) -> bytes:
        observation_params = {
            "send_state": True,
            "send_wrist_image": len(self._agent.interface.used_cameras) > 1,
            "quat_no_antipodal": True,  # LIBERO's demos keep the angle near +π, and never wrap it to -π.
        }
        payload = make_hello_payload(model_server="GPL", observation_params=observation_params)
        return self._pack_reply(MessageType.HELLO, payload)

    async def _select_action(self, payload: dict[str, Any]) -> Float[np.ndarray, "action"]:
        episode = self._episode
        if episode is None:
            raise UsageError("An observation arrived outside an episode. Send episode_start first.")
        observation = extract_observation(payload, self._agent.interface, self._default_prompt)
        await self._robot.wait_for_start(observation, episode)
        if not episode.has_next_action():
            chunk = await self._robot.request_chunk(observation, episode)
            episode.replace_actions(chunk[: episode.horizon])
        action = episode.pop_action(observation)
        self._robot.add_frame(observation, action)
        self._robot.publish_state(observation)
        return action

    async def _end_episode(self, payload: dict[str, Any]) -> None:
        episode = self._episode
        self._episode = None
        success = payload.get("metrics", {}).get("success")
        if episode is not None and episode.plan_id is not None and success is not None:
            await self._robot.record_outcome(episode.plan_id, success)
        self._robot.end_episode(success if isinstance(success, bool) else None)
