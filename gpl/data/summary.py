"""What a run stores about its training data, beside the statistics."""

from typing import Self

from pydantic import BaseModel

from gpl.data.table import FrameTable
from gpl.task import ACTION, STATE


class DatasetSummary(BaseModel, frozen=True):
    """The origin and the layout of a run's training data.

    Attributes:
        names: The Hub id of each dataset, or the name of its directory.
        episode_count: The number of episodes that the fit used, including the held-out ones.
        fps: The number of frames per second.
        state_names: The name of each state dimension, or none if the dataset has no names.
        action_names: The same for the action.
    """

    names: tuple[str, ...]
    episode_count: int
    fps: float
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]

    @classmethod
    def from_table(cls, table: FrameTable, names: tuple[str, ...]) -> Self:
        """Summarize `table`, which was read from the datasets `names`."""
        return cls(
            names=names,
            episode_count=len(table.starts),
            fps=table.fps,
            state_names=tuple(table.demos.get_dimension_names(STATE)),
            action_names=tuple(table.demos.get_dimension_names(ACTION)),
        )
