"""A client of `gpl serve` in openpi's protocol."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from gpl.rollout import roll_out
from gpl.task import STATE, TASK
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.serving.openpi import pack_message, unpack_message
from lerobot_policy_gpl.serving.server import MAX_MESSAGE_BYTES
from support.constants import CAMERA
from support.servers import open_connection

ACTIONS_PER_REQUEST = 2
OVERSIZED_MESSAGE_BYTES = MAX_MESSAGE_BYTES + 1
OVERLONG_PROMPT = "go " * 300  # within the limit on characters, and over the base's limit on tokens


@contextmanager
def open_client(address):
    """Yield a function that sends a dict or raw data, and returns the decoded reply or the error string."""
    with open_connection(address) as connection:
        connection.recv()  # the metadata message

        def send_request(message):
            connection.send(pack_message(message) if isinstance(message, dict) else message)
            reply = connection.recv()
            return reply if isinstance(reply, str) else unpack_message(reply)

        yield send_request


def build_request(observation, **gpl_fields):
    message = {
        "observation/image": observation[CAMERA],
        "observation/state": observation[STATE],
        "prompt": observation[TASK],
    }
    if gpl_fields:
        message["gpl"] = gpl_fields
    return message


@dataclass
class ClientEpisode:
    seed: int
    plans: list = field(default_factory=list)  # the `gpl` field of each reply
    actions: list = field(default_factory=list)
    queue: list = field(default_factory=list)
    success: bool = False
    executed_mode: str | None = None


def iter_episodes(send_request, seeds, shift=None, sends_episode_key=True, **gpl_fields):
    """Run two-cubes through the server, and yield each `ClientEpisode` as it ends."""

    def select_actions(observations, episodes):
        (episode,) = episodes
        if not episode.queue:
            episode_fields = {"episode": episode.seed, "seed": episode.seed} if sends_episode_key else {}
            reply = send_request(build_request(observations[0], **episode_fields, **gpl_fields))
            episode.plans.append(reply["gpl"])
            episode.queue.extend(reply["actions"][:ACTIONS_PER_REQUEST])
        action = episode.queue.pop(0)
        episode.actions.append(action)
        return [action]

    make_env = make_env_factory("two-cubes", shift)
    for rollout in roll_out(make_env, seeds, lambda _, seed: ClientEpisode(seed), select_actions):
        episode = rollout.state
        episode.success = rollout.success
        episode.executed_mode = rollout.info["executed_mode"]
        yield episode
