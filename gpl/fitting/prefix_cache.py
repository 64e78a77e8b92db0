"""Backbone passes over demo frames, cached up to a memory limit.

A frame has a fixed set of views: the recorded images, and augmented copies. The cache is keyed by view, not by frame,
so the training data does not depend on the cache's capacity.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from gpl.backbone import Backbone, EncodedFrame, Prefix
from gpl.data.robot import RobotInterface
from gpl.data.table import FrameTable
from gpl.fitting.augmentation import augment_image
from gpl.nn import distributed
from gpl.nn.rng import make_generator
from gpl.utils.progress import track_progress

type View = tuple[int, int]
"""A row, and the index of one of its views."""

RECORDED_VIEW = 0  # the index of the view without augmentation
MAX_READER_THREADS = 4
BYTES_PER_GIGABYTE = 1e9


class _PendingBatch(NamedTuple):
    views: Sequence[View]
    missing_views: list[View]  # those that were not cached when the batch was submitted
    missing_images: Future[dict[str, Tensor]] | None


class PrefixCache:
    """Encodes views with the backbone, and keeps the results in main memory until it is full. It evicts nothing.

    Args:
        backbone: The frozen base.
        table: The demos.
        interface: The conversion between the demos' robot and the base.
        gigabytes: The capacity for the whole machine, which its processes share equally.
    """

    def __init__(
        self,
        backbone: Backbone,
        table: FrameTable,
        interface: RobotInterface,
        gigabytes: float,
    ) -> None:
        self.backbone = backbone
        self.table = table
        self.interface = interface
        self.remaining_bytes = gigabytes * BYTES_PER_GIGABYTE / distributed.get_local_world_size()
        self.entries: dict[View, EncodedFrame] = {}

    def __getitem__(self, views: Sequence[View]) -> Prefix:
        """Return `views` as one batch on the backbone's device, encoding those that are not cached."""
        (frames,) = self.iter_batches([views])
        return self.stack_frames(frames)

    def iter_batches(self, view_batches: Iterable[Sequence[View]]) -> Iterator[list[EncodedFrame]]:
        """Yield each batch's encoded views, while threads decode and augment the images of the next batches."""
        thread_count = min(MAX_READER_THREADS, torch.get_num_threads())
        pending_batches: deque[_PendingBatch] = deque()
        with ThreadPoolExecutor(thread_count) as readers:
            for views in view_batches:
                pending_batches.append(self._submit_batch(readers, views))
                if len(pending_batches) > thread_count:
                    yield self._complete_batch(pending_batches.popleft())
            while pending_batches:
                yield self._complete_batch(pending_batches.popleft())

    def _submit_batch(self, readers: ThreadPoolExecutor, views: Sequence[View]) -> _PendingBatch:
        missing_views = sorted({view for view in views if view not in self.entries})
        missing_images = None
        if missing_views:
            missing_images = readers.submit(self._read_images, missing_views)
        return _PendingBatch(views, missing_views, missing_images)

    def _complete_batch(self, batch: _PendingBatch) -> list[EncodedFrame]:
        new_frames: dict[View, EncodedFrame] = {}
        if batch.missing_images is not None:
            images = batch.missing_images.result()
            new_frames = self.encode_views(batch.missing_views, images)
        return [new_frames.get(view) or self.entries[view] for view in batch.views]

    def _read_images(self, views: Sequence[View]) -> dict[str, Tensor]:
        rows = [row for row, _ in views]
        camera_keys = list(self.interface.used_cameras)
        images = self.table.demos.read_images(rows, camera_keys)
        for camera_index, camera_images in enumerate(images.values()):
            for index, (row, view_index) in enumerate(views):
                if view_index != RECORDED_VIEW:
                    generator = make_generator(row, view_index, camera_index)
                    camera_images[index] = augment_image(camera_images[index], generator)
        return images

    def encode_views(self, views: Sequence[View], images: Mapping[str, Tensor]) -> dict[View, EncodedFrame]:
        """Encode views, and cache those for which there is capacity.

        Args:
            views: Distinct views.
            images: By camera key, the views' augmented images.
        """
        rows = [row for row, _ in views]
        frames = self.encode_images(rows, images).split_frames()
        view_frames = dict(zip(views, frames, strict=True))
        for view, frame in view_frames.items():
            has_capacity = frame.byte_count <= self.remaining_bytes
            if has_capacity and view not in self.entries:
                self.remaining_bytes -= frame.byte_count
                self.entries[view] = frame.move_to("cpu")
        return view_frames

    def encode_images(self, rows: list[int], images: Mapping[str, Tensor]) -> Prefix:
        """Run the backbone, bypassing the cache.

        Args:
            rows: The frames whose states and tasks to use.
            images: By camera key, an image in [0, 1] for each row.
        """
        tasks = [self.table.tasks[index] for index in self.table.task[rows]]
        states = torch.from_numpy(self.table.state[rows])
        observations = self.interface.make_batch(images, states, tasks)
        return self.backbone.encode(observations)

    def encode_contexts(self, views: Sequence[View], batch_size: int) -> tuple[list[Tensor], Tensor]:
        """Encode views, and show the progress.

        Args:
            views: The views to encode.
            batch_size: The number of views in one backbone pass.

        Returns:
            On the CPU, each view's unpadded context tokens, and the views' stacked thumbnails.
        """
        view_batches = list(batched(views, batch_size))
        encoded_batches = self.iter_batches(view_batches)
        tokens = []
        thumbnails = []
        for frames in track_progress(encoded_batches, "Encoding the demos", len(view_batches)):
            for frame in frames:
                tokens.append(frame.tokens.cpu())
                thumbnails.append(frame.pixels.cpu())
        return tokens, torch.stack(thumbnails)

    def stack_frames(self, frames: Sequence[EncodedFrame], min_token_count: int = 0) -> Prefix:
        """Return encoded frames as one batch on the backbone's device.

        Args:
            frames: The batch's frames.
            min_token_count: The minimum padded length. An eager runner ignores it, and pads to the longest frame.
        """
        token_count = 0
        if not self.backbone.runner.is_eager:
            frame_lengths = [len(frame.cache) for frame in frames]
            token_count = self._choose_token_count(max(min_token_count, *frame_lengths))
        device_frames = [frame.move_to(self.backbone.device) for frame in frames]
        return Prefix.from_frames(device_frames, token_count)

    def _choose_token_count(self, required_count: int) -> int:
        """Round up to the length of one of the prompt's buckets, since graphs are reused only at those lengths."""
        patch_count = self.backbone.patches * len(self.interface.used_cameras)
        bucket_counts = [patch_count + length for length in self.backbone.prompt_lengths]
        return min(count for count in bucket_counts if count >= required_count)
