"""A rolling buffer of encoded frames, so that several training steps share each VLM pass.

The frames of a fit form a fixed sequence of groups, each the size of a batch. A window of groups slides over that
sequence once during the fit, and each step samples its batch from the window. A step's batch depends only on its index
and the window's size, so a resumed fit reproduces an uninterrupted one.
"""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import psutil
import torch
from jaxtyping import Int

from gpl.backbone import EncodedFrame, Prefix
from gpl.config import ExecutorConfig
from gpl.fitting.prefix_cache import PrefixCache, View
from gpl.nn import distributed

MIN_WINDOW_GROUPS = 16  # Below this, the buffer moves from a GPU to main memory and does not shrink.
USABLE_MEMORY_FRACTION = 0.75
BYTES_PER_TRAINED_WEIGHT = 16  # two copies of its gradient, and Adam's two moments
ACTIVATIONS_PER_FRAME_BYTE = 32  # Twice what a full-size step keeps for a sample, relative to its encoded frame.

type GroupIterator = Generator[tuple[int, list[EncodedFrame]]]


class _Group(NamedTuple):
    views: list[View]  # of all processes
    local_frames: list[EncodedFrame]  # of this process's slice of `views`


class FrameBuffer:
    """Holds this process's slice of the groups in the window, and encodes each when the window reaches it.

    Args:
        cache: The encoder of the frames.
        sample_group: Returns the views of the group with a given index, the same in every process.
        config: The executor's `steps`, `batch` and `reuse`.
        window_size: The number of groups in the window.
        device: The device that stores the encoded frames.
    """

    def __init__(
        self,
        cache: PrefixCache,
        sample_group: Callable[[int], list[View]],
        config: ExecutorConfig,
        window_size: int,
        device: torch.device,
    ) -> None:
        self.cache = cache
        self.sample_group = sample_group
        self.config = config
        self.device = device
        self.group_count = math.ceil(config.steps / config.reuse)
        self.window_size = min(window_size, self.group_count)
        self.groups: dict[int, _Group] = {}
        self._rank_slice = distributed.get_rank_slice(config.batch)
        self._next_groups: GroupIterator | None = None
        self._max_token_count = 0

    def sample_batch(self, step: int, generator: torch.Generator) -> tuple[Int[np.ndarray, "batch"], Prefix]:
        """Slide the window to `step`, and sample a batch from it.

        Args:
            step: The index of the training step. It must not decrease between calls.
            generator: The source of the choice of groups.

        Returns:
            The rows of the whole batch, and the prefix of this process's slice.
        """
        window_position_count = self.group_count - self.window_size + 1
        first_group = window_position_count * step // self.config.steps
        self._slide_window(first_group)

        # Column j of the batch comes from column j of a group, so the number of processes does not change the batch.
        offsets = torch.randint(self.window_size, (self.config.batch,), generator=generator)
        groups = [self.groups[first_group + offset] for offset in offsets.tolist()]
        views = [group.views[column] for column, group in enumerate(groups)]
        rows = np.array([row for row, _ in views])
        local_groups = groups[self._rank_slice]
        local_frames = [group.local_frames[column] for column, group in enumerate(local_groups)]
        return rows, self.cache.stack_frames(local_frames, self._max_token_count)

    def close(self) -> None:
        """Stop prefetching, and free the encoded frames."""
        if self._next_groups is not None:
            self._next_groups.close()
        self._next_groups = None
        self.groups.clear()

    def _slide_window(self, first_group: int) -> None:
        expired_indices = [index for index in self.groups if index < first_group]
        for index in expired_indices:
            del self.groups[index]
        if self._next_groups is None:
            self._next_groups = self._encode_groups(first_group)
        last_group = first_group + self.window_size - 1
        while last_group not in self.groups:
            index, frames = next(self._next_groups)
            self._store_group(index, frames)

    def _store_group(self, index: int, frames: list[EncodedFrame]) -> None:
        stored_frames = [frame.move_to(self.device) for frame in frames]
        self.groups[index] = _Group(self.sample_group(index), stored_frames)
        if not self.cache.backbone.runner.is_eager:  # Every new token count would compile the step again.
            token_counts = [len(frame.cache) for frame in frames]
            self._max_token_count = max(self._max_token_count, *token_counts)

    def _encode_groups(self, first_group: int) -> GroupIterator:
        indices = range(first_group, self.group_count)
        view_batches = (self.sample_group(index)[self._rank_slice] for index in indices)
        encoded_batches = self.cache.iter_batches(view_batches)
        yield from zip(indices, encoded_batches, strict=True)


def choose_window(
    config: ExecutorConfig,
    frame_bytes: int,
    trained_weight_count: int,
    device: torch.device,
) -> tuple[int, torch.device]:
    """Choose the largest window that fits in the free memory, up to `config.buffer_frames` frames.

    Args:
        config: The executor's settings.
        frame_bytes: The size of one encoded frame.
        trained_weight_count: The number of weights that the fit changes.
        device: The device that trains.

    Returns:
        The number of groups in the window, and the device to store them on.
    """
    max_groups = max(1, config.buffer_frames // config.batch)
    min_groups = min(MIN_WINDOW_GROUPS, max_groups)
    local_batch_size = math.ceil(config.batch / distributed.get_world_size())
    group_bytes = frame_bytes * local_batch_size
    optimizer_bytes = BYTES_PER_TRAINED_WEIGHT * trained_weight_count
    activation_bytes = ACTIVATIONS_PER_FRAME_BYTE * group_bytes * config.noise_samples
    step_bytes = optimizer_bytes + activation_bytes
    usable_bytes = USABLE_MEMORY_FRACTION * (_get_free_bytes(device) - step_bytes)
    group_capacity = int(usable_bytes // group_bytes)
    if group_capacity < min_groups:
        return min_groups, torch.device("cpu")
    return min(group_capacity, max_groups), device


def _get_free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return psutil.virtual_memory().available / distributed.get_local_world_size()
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes
