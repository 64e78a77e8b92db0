"""Success through `gpl serve` of a client that sends episode ids, and of the same client with no `gpl` key.

Both use one connection for all episodes, on the same scenes.

python scripts/bench/episode_boundaries.py RUN --task sweep --episodes 200
"""

import argparse
import asyncio
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from websockets.sync.client import ClientConnection, connect

import lerobot_policy_gpl as gpl
from gpl.rollout import roll_out
from gpl.task import STATE, TASK, Observation, get_camera_keys
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.serving.openpi import OpenPiSession, pack_message, unpack_message
from lerobot_policy_gpl.serving.robots import Fleet
from lerobot_policy_gpl.serving.server import Server

FIRST_SEED = 10_000


@dataclass
class ClientEpisode:
    """One episode's seed, the mode in each reply, and the actions that remain from the last reply."""

    seed: int
    modes: list[str] = field(default_factory=list)
    action_queue: list[np.ndarray] = field(default_factory=list)


def request_actions(
    connection: ClientConnection, observation: Observation, episode: ClientEpisode, sends_ids: bool
) -> None:
    """Send a request with the keys of openpi's LIBERO client, and add its reply to `episode`."""
    (camera,) = get_camera_keys(observation)
    message = {
        "observation/image": observation[camera],
        "observation/state": observation[STATE],
        "prompt": observation[TASK],
    }
    if sends_ids:
        message["gpl"] = {"episode": episode.seed}
    connection.send(pack_message(message))
    reply = unpack_message(connection.recv())
    episode.modes.append(reply["gpl"]["mode"])
    episode.action_queue.extend(reply["actions"][: reply["gpl"]["execute"]])


def measure_client(address: str, task: str, episode_count: int, sends_ids: bool) -> None:
    """Run the episodes, and print their successes and modes."""
    with connect(address, compression=None, proxy=None) as connection:
        connection.recv()  # the metadata message

        def select_actions(observations: list[Observation], episodes: list[ClientEpisode]) -> list[np.ndarray]:
            if not episodes[0].action_queue:
                request_actions(connection, observations[0], episodes[0], sends_ids)
            return [episodes[0].action_queue.pop(0)]

        seeds = range(FIRST_SEED, FIRST_SEED + episode_count)
        rollouts = list(roll_out(make_env_factory(task), seeds, lambda _, seed: ClientEpisode(seed), select_actions))

    success_count = sum(rollout.success for rollout in rollouts)
    mode_change_count = sum(len(set(rollout.state.modes)) > 1 for rollout in rollouts)
    first_mode_counts = Counter(rollout.state.modes[0] for rollout in rollouts)
    print(
        f"{'Episode ids' if sends_ids else 'No gpl key'}: {success_count} of {episode_count} succeeded, "
        f"{mode_change_count} changed their mode, first modes {dict(first_mode_counts)}",
        flush=True,
    )


async def compare_clients(run: str, task: str, episode_count: int) -> None:
    """Serve `run` on a free loopback port, and measure both clients."""
    server = Server(Fleet(gpl.load(run), batch_size=1), OpenPiSession, token="")
    async with server.open_listener("127.0.0.1", 0) as address:
        for sends_ids in (False, True):
            await asyncio.to_thread(measure_client, address, task, episode_count, sends_ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--task", default="sweep")
    parser.add_argument("--episodes", type=int, default=200)
    options = parser.parse_args()
    asyncio.run(compare_clients(options.run, options.task, options.episodes))
