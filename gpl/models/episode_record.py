"""Data that a run stores for each training episode, so that an offline check can score held-out estimates."""

from hashlib import sha256

import torch
from jaxtyping import Int
from torch import Tensor, nn

from gpl.data.table import FrameTable

HASH_BYTE_COUNT = 8


class EpisodeRecord(nn.Module):
    """One row for each training episode.

    Args:
        episode_count: The number of training episodes.
        plan_size: The number of dimensions of a normalized plan.

    Attributes:
        hashes: The result of `hash_episodes`.
        modes: The mode of the first frame.
        plans: The normalized plan of the first frame.
        estimates: The estimate of that plan, from a fit without the episode.
        blind_estimates: The same, from the state alone.
        is_held_out: Whether the episode was excluded from the executor's training.
    """

    def __init__(self, episode_count: int, plan_size: int) -> None:
        super().__init__()
        self.hashes = nn.Buffer(torch.zeros(episode_count, dtype=torch.long))
        self.modes = nn.Buffer(torch.zeros(episode_count, dtype=torch.long))
        self.plans = nn.Buffer(torch.zeros(episode_count, plan_size))
        self.estimates = nn.Buffer(torch.zeros(episode_count, plan_size))
        self.blind_estimates = nn.Buffer(torch.zeros(episode_count, plan_size))
        self.is_held_out = nn.Buffer(torch.zeros(episode_count, dtype=torch.bool))

    def find_episodes(self, table: FrameTable) -> Int[Tensor, "episode"]:
        """Return the row of each of the table's episodes, or -1 for one that is not a training episode."""
        rows_by_hash = {episode_hash: row for row, episode_hash in enumerate(self.hashes.tolist())}
        table_hashes = hash_episodes(table).tolist()
        return torch.tensor([rows_by_hash.get(episode_hash, -1) for episode_hash in table_hashes])


def hash_episodes(table: FrameTable) -> Int[Tensor, "episode"]:
    """Return 64 bits of the SHA-256 of each episode's states and actions."""
    hashes = []
    for span in table.get_untrimmed_spans():
        content = table.source_table.state[span].tobytes() + table.source_table.action[span].tobytes()
        digest = sha256(content).digest()
        hashes.append(int.from_bytes(digest[:HASH_BYTE_COUNT], signed=True))
    return torch.tensor(hashes)
