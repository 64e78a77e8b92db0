"""The verdicts of `inspect` on datasets of many tasks."""

import numpy as np
import torch

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.fitting.inspection import Inspection
from gpl.fitting.labelling import Labelling
from support.datasets import SyntheticDemos

FRAME_COUNT = 2


def inspect_tasks(task_count, episode_count, determined_task=None):
    """Inspect tasks with random modes. The first frames are identical, except that one task's show the mode."""
    episode = (np.arange(FRAME_COUNT)[:, None], np.zeros((FRAME_COUNT, 1)))
    tasks = [f"task {index:03}" for index in np.repeat(range(task_count), episode_count)]
    demos = SyntheticDemos([episode] * len(tasks), tasks=tasks)
    modes = np.random.default_rng(0).integers(2, size=len(tasks)).repeat(FRAME_COUNT)
    demos.data |= {"mode": modes, "plan": modes}
    demos.columns = (*demos.columns, "mode", "plan")
    table = FrameTable(demos)

    def compute_features(rows):
        features = modes[rows] * (table.task[rows] == determined_task)
        return torch.tensor(features[:, None]).float(), [1]

    return Inspection.from_probe(Labelling(table, FitConfig()), compute_features, "test features")


def test_only_the_task_whose_scene_shows_the_mode_is_determined_among_400():
    *undetermined_tasks, determined_task = inspect_tasks(400, 50, determined_task=399).tasks
    assert all("does not determine the mode" in task.verdict for task in undetermined_tasks)
    assert "the first frame determines the mode" in determined_task.verdict
    assert determined_task.redundancy > 0.9


def test_too_few_episodes_give_no_verdict_on_the_scene():
    (task,) = inspect_tasks(1, 6, determined_task=0).tasks
    assert "cannot test" in task.verdict
