"""The sample of frames that a planner trains on, encoded by the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from gpl.backbone import Context, stack_contexts
from gpl.fitting.prefix_cache import RECORDED_VIEW
from gpl.fitting.training_data import TrainingData
from gpl.nn.rng import make_generator


@dataclass(frozen=True)
class EncodedFrames:
    """Frames of the demos, with their labels and the base's features, on the CPU.

    Attributes:
        rows: Each frame's row in the table, in ascending order.
        tasks: Each frame's task.
        episodes: Each frame's episode.
        modes: Each frame's mode.
        is_first_frame: Whether a frame is the first of its episode.
        plans: Each frame's normalized plan.
        tokens: Each frame's unpadded context tokens.
        pixels: Each frame's thumbnails.
    """

    rows: Int[np.ndarray, "frame"]
    tasks: Int[np.ndarray, "frame"]
    episodes: Int[np.ndarray, "frame"]
    modes: Int[np.ndarray, "frame"]
    is_first_frame: Bool[np.ndarray, "frame"]
    plans: Float[Tensor, "frame plan"]
    tokens: Sequence[Float[Tensor, "token width"]]
    pixels: UInt8[Tensor, "frame camera 3 size size"]

    @classmethod
    def from_training_data(cls, training_data: TrainingData) -> Self:
        """Sample up to `head.frames` frames and encode one view of each. First frames are not augmented."""
        table = training_data.table
        config = training_data.config
        generator = make_generator(config.seed)
        rows = _sample_rows(training_data, generator)
        is_first_frame = np.isin(rows, table.starts)
        view_indices = torch.randint(config.views, rows.shape, generator=generator).numpy()
        view_indices[is_first_frame] = RECORDED_VIEW
        views = list(zip(rows.tolist(), view_indices.tolist(), strict=True))
        tokens, pixels = training_data.cache.encode_contexts(views, config.executor.batch)
        return cls(
            rows=rows,
            tasks=table.task[rows],
            episodes=table.episode[rows],
            modes=training_data.labelling.mode[rows],
            is_first_frame=is_first_frame,
            plans=training_data.get_plans(rows),
            tokens=tokens,
            pixels=pixels,
        )

    @property
    def first_indices(self) -> Int[np.ndarray, "episode"]:
        """The indices of the frames that start an episode."""
        return np.flatnonzero(self.is_first_frame)

    def get_context(self, indices: Sequence[int] | np.ndarray) -> Context:
        """Return the frames at `indices` as one batch."""
        context = stack_contexts([self.tokens[index] for index in indices])
        return replace(context, pixels=self.pixels[list(indices)])


def _sample_rows(training_data: TrainingData, generator: torch.Generator) -> Int[np.ndarray, "frame"]:
    """Sample rows without replacement: the first frames before any other, and the others by weight."""
    table = training_data.table
    # The rows with the largest log(u) / weight are a weighted sample. Those priorities are negative.
    uniform_samples = torch.rand(len(table), generator=generator)
    priorities = uniform_samples.log() / training_data.weights
    priorities[table.starts] = 1 + torch.rand(len(table.starts), generator=generator)
    frame_count = training_data.config.head.frames
    rows = priorities.argsort(descending=True)[:frame_count]
    return rows.sort().values.numpy()
