"""`examples`: a dataset's episodes, as arguments for `Like` and `agent.learn`."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from gpl.config import merge_configs
from gpl.data.trajectory import DemoTrajectory
from gpl.errors import DatasetError
from gpl.modes.label_csv import read_labels
from lerobot_policy_gpl.config_overrides import ConfigSource, collect_overrides

logger = logging.getLogger(__name__)


class Examples(dict[int, DemoTrajectory]):
    """A dataset's episodes, by episode id. Indexing with an unknown id raises `DatasetError`."""

    def __missing__(self, episode_id: int) -> DemoTrajectory:
        raise DatasetError(f"The examples have no episode {episode_id}: their ids are {min(self)} to {max(self)}.")

    def classes(self, labels: str | Path | Mapping[int, str]) -> dict[str, list[DemoTrajectory]]:
        """Group the labeled episodes for `agent.learn`.

        Args:
            labels: A CSV file or a mapping of class names by episode id.

        Returns:
            The episodes of each class, by class name.

        Raises:
            DatasetError: If the file is invalid, or `labels` has an unknown episode id.
        """
        if not isinstance(labels, Mapping):
            labels = read_labels(Path(labels).expanduser())
        episodes_by_class = defaultdict(list)
        for episode_id, class_name in labels.items():
            episodes_by_class[class_name].append(self[episode_id])
        return dict(episodes_by_class)


def examples(dataset: str | Path, *, config: ConfigSource = None) -> Examples:
    """Load a dataset's episodes for `Like` and `agent.learn`.

    Args:
        dataset: A LeRobot dataset's directory or Hub id. It may differ from the dataset of the fit.
        config: A fit's YAML file or mapping of config keys. Those that select the dataset's columns and frames apply,
            and short episodes are kept unless it sets `min_episode_frames`.

    Returns:
        The task and the states of each episode, by episode id.

    Raises:
        Refusal: If the dataset cannot be read.
    """
    from lerobot_policy_gpl.dataset import load_table  # A slow import, which most evaluations do not need.

    overrides, _ = collect_overrides(config, plan=None, labels=None)
    table = load_table(dataset, merge_configs({"min_episode_frames": 1}, *overrides))
    for exclusion in table.exclusions:
        logger.info(exclusion)
    episodes = Examples()
    for episode_id, span in zip(table.episode_ids.tolist(), table.spans, strict=True):
        task = table.tasks[table.task[span.start]]
        episodes[episode_id] = DemoTrajectory(task, table.state[span])
    return episodes
