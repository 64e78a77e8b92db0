"""The modes and gripper events of a dataset, and whether a plan will help on it.

The paper's redundancy is R = 1 - H(y | c) / ln m, for the m modes y of a task and a probe of the first frame c.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import batched, chain
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.stats import entropy
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from gpl.data.table import FrameTable
from gpl.fitting.labelling import Labelling
from gpl.models.mode_prior import MIN_PROBE_EPISODES, ModePrior
from gpl.nn.normalization import Normalizer
from gpl.plans.arms import Arm
from gpl.plans.gripper_detection import describe_missing_gripper
from gpl.plans.grippers import Gripper, UncalibratedGripper
from gpl.utils.progress import track_progress

GRID_SIZES = (4, 16)
IMAGE_BATCH_SIZE = 16
TOTAL_SAMPLE_SIZE = 2000  # episodes for the probes, divided among the tasks
MIN_TASK_SAMPLE_SIZE = 100
MIN_EPISODES_FOR_TWO_MODES = 25  # for clustering to find two modes of equal frequency
MAX_LISTED_EPISODES = 5

# Thresholds on the fraction of the modes' entropy that the first frame explains.
PARTLY_DETERMINED_THRESHOLD = 0.25
DETERMINED_THRESHOLD = 0.75

type EpisodesByMode = dict[str, list[int]]
type ProbeFeatures = tuple[Float[Tensor, "row feature"], Sequence[int]]
"""The features of some frames, and the size of each of their consecutive blocks."""
type FeatureFunction = Callable[[list[int]], ProbeFeatures]
"""Maps rows of the `FrameTable` to their features."""


@dataclass(frozen=True)
class TaskInspection:
    """The result for one task.

    Attributes:
        task: The task's text.
        modes: The dataset's episode ids, by mode name.
        redundancy: R, from 0 to 1, or None if the task has one mode.
        verdict: Whether a plan will help, and why.
        confidences: The stability of each discovered mode under resampling of the episodes, from 0 to 1.
    """

    task: str
    modes: EpisodesByMode
    redundancy: float | None
    verdict: str
    confidences: dict[str, float]


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`.

    Attributes:
        labelling: The plans, modes and arms of the demos.
        tasks: The result for each task.
        probe: A description of the probe's input features.
    """

    labelling: Labelling
    tasks: list[TaskInspection]
    probe: str

    @classmethod
    def from_probe(cls, labelling: Labelling, compute_features: FeatureFunction, probe: str) -> Self:
        """Fit a probe for each task with several modes, and compute its redundancy.

        Args:
            labelling: The demos and their modes.
            compute_features: Computes the probe's input. It is called once for each such task.
            probe: A description of the features, for the summary.
        """
        table = labelling.table
        episode_tasks = table.task[table.starts]
        task_indices = np.unique(episode_tasks)
        sample_size = max(MIN_TASK_SAMPLE_SIZE, TOTAL_SAMPLE_SIZE // len(task_indices))
        tasks = [
            _inspect_task(labelling, np.flatnonzero(episode_tasks == task), compute_features, sample_size)
            for task in track_progress(task_indices.tolist(), "Probing the first frames")
        ]
        return cls(labelling, tasks, probe)

    @property
    def redundancy(self) -> float | None:
        """The mean redundancy of the tasks with several modes, or None if there is no such task."""
        redundancies = [task.redundancy for task in self.tasks if task.redundancy is not None]
        return float(np.mean(redundancies)) if redundancies else None

    @property
    def events(self) -> list[dict[str, Any]]:
        """The `episode`, `frame`, `gripper` and `kind` of every grasp and release, in order."""
        table = self.labelling.table
        events = [event for arm in self.labelling.arms for event in chain.from_iterable(arm.events)]
        records = []
        for event in sorted(events, key=lambda event: event.row):
            episode = table.episode[event.row]
            records.append(
                {
                    "episode": int(table.episode_ids[episode]),
                    "frame": int(table.frame_indices[event.row]),
                    "gripper": event.gripper,
                    "kind": event.kind,
                }
            )
        return records

    def describe_grippers(self) -> list[str]:
        """Return one line for each gripper, with its calibration and its event counts."""
        lines = [_describe_gripper(arm, arm.gripper) for arm in self.labelling.arms if arm.gripper]
        return lines or [describe_missing_gripper(self.labelling.table)]

    def describe_mode(self, task: TaskInspection, mode: str) -> str:
        """Return the episodes of `mode`, and the feature that distinguishes it from the other modes of `task`."""
        mode_ids = task.modes[mode]
        id_list = ", ".join(map(str, mode_ids[:MAX_LISTED_EPISODES]))
        if len(mode_ids) > MAX_LISTED_EPISODES:
            id_list += ", ..."
        description = f"{len(mode_ids)} episodes ({id_list})"
        if mode in task.confidences:
            description += f", confidence {task.confidences[mode]:.0%}"

        other_ids = [episode_id for name, ids in task.modes.items() if name != mode for episode_id in ids]
        if not other_ids or not self.labelling.arms:
            return description
        episode_ids = self.labelling.table.episode_ids
        difference = self.labelling.trajectory_features.describe_difference(
            np.flatnonzero(np.isin(episode_ids, mode_ids)),
            np.flatnonzero(np.isin(episode_ids, other_ids)),
        )
        return f"{description}; {difference}"

    def format_summary(self) -> list[str]:
        """Return the lines that `gpl inspect` prints."""
        lines = self.labelling.format_summary()
        lines += [exclusion for exclusion in self.labelling.table.exclusions if exclusion not in lines]
        lines += self.describe_grippers()
        for task in self.tasks:
            lines += ["", f"Task {task.task!r}"]
            lines += [f"  {mode}: {self.describe_mode(task, mode)}" for mode in task.modes]
            if task.redundancy is not None:
                lines.append(f"  Redundancy: {task.redundancy:.2f}, from {self.probe}")
            lines.append(f"  {task.verdict}")
        return lines

    def to_json(self) -> dict[str, Any]:
        """Return the value that `gpl inspect --json` prints."""
        all_episodes = np.arange(len(self.labelling.table.starts))
        return {
            "modes": _serialize_modes(_group_episodes_by_mode(self.labelling, all_episodes)),
            "redundancy": self.redundancy,
            "events": self.events,
            "grippers": self.describe_grippers(),
            "exclusions": self.labelling.table.exclusions,
            "plan": self.labelling.format.about,
            "tasks": [asdict(task) | {"modes": _serialize_modes(task.modes)} for task in self.tasks],
        }


def compute_pixel_features(table: FrameTable, rows: list[int]) -> ProbeFeatures:
    """Compute probe features without a base.

    Args:
        table: The demos.
        rows: The frames to read.

    Returns:
        The features, and the size of each of their blocks: the images pooled to each of `GRID_SIZES`, then the
        normalized state.
    """
    pooled_batches: dict[int, list[Tensor]] = {grid_size: [] for grid_size in GRID_SIZES}
    for batch_rows in batched(rows, IMAGE_BATCH_SIZE):
        camera_images = table.demos.read_images(batch_rows, table.demos.cameras).values()
        for grid_size in GRID_SIZES:
            pooled_images = [adaptive_avg_pool2d(images, grid_size).flatten(1) for images in camera_images]
            pooled_batches[grid_size].append(torch.cat(pooled_images, 1))

    blocks = [torch.cat(batches) for batches in pooled_batches.values()]
    states = table.state[rows]
    blocks.append(Normalizer.from_values(states).normalize(torch.from_numpy(states)))
    return torch.cat(blocks, 1), [block.shape[1] for block in blocks]


def _inspect_task(
    labelling: Labelling, episodes: Int[np.ndarray, "episode"], compute_features: FeatureFunction, sample_size: int
) -> TaskInspection:
    """Probe a fixed random sample of at most `sample_size` of one task's `episodes`."""
    table = labelling.table
    first_rows = table.starts[episodes]
    modes = _group_episodes_by_mode(labelling, episodes)
    episode_counts = [len(episode_ids) for episode_ids in modes.values()]
    sampled_rows = np.sort(np.random.default_rng(0).permutation(first_rows)[:sample_size])
    explained_fraction = _compute_explained_fraction(labelling, sampled_rows, compute_features)

    redundancy = None
    if len(modes) > 1:
        conditional_entropy = (1 - explained_fraction) * entropy(episode_counts)
        redundancy = max(0.0, float(1 - conditional_entropy / np.log(len(modes))))
    verdict = _select_verdict(episode_counts, explained_fraction)
    task = int(table.task[first_rows[0]])
    all_confidences = labelling.modes.confidences
    confidences = {name: all_confidences[task, name] for name in modes if (task, name) in all_confidences}
    return TaskInspection(table.tasks[task], modes, redundancy, verdict, confidences)


def _compute_explained_fraction(
    labelling: Labelling, rows: Int[np.ndarray, "episode"], compute_features: FeatureFunction
) -> float:
    """Return the fraction of the entropy of the modes at `rows` that a probe explains on held-out episodes.

    The baseline is the entropy of this sample, so its mode frequencies are not mistaken for information in the scene.
    """
    _, modes, mode_counts = np.unique(labelling.mode[rows], return_inverse=True, return_counts=True)
    if len(mode_counts) == 1 or len(rows) < MIN_PROBE_EPISODES:
        return 0.0
    features, block_sizes = compute_features(rows.tolist())
    if (features == features[0]).all():
        return 0.0
    tasks = np.zeros_like(modes)
    prior = ModePrior(features.shape[1], task_count=1, mode_count=len(mode_counts))
    prior.fit_frequencies(tasks, modes)
    negative_log_likelihoods = prior.fit_probe(features, tasks, modes, block_sizes)
    return float(1 - negative_log_likelihoods.mean() / entropy(mode_counts))


def _select_verdict(episode_counts: Sequence[int], explained_fraction: float) -> str:
    if len(episode_counts) == 1:
        verdict = "A plan will not help: these demos take one strategy."
        if sum(episode_counts) < MIN_EPISODES_FOR_TWO_MODES:
            verdict += (
                f" With under {MIN_EPISODES_FOR_TWO_MODES} episodes, clustering can miss a second strategy:"
                " if there is one, label some of its episodes."
            )
        return verdict

    if sum(episode_counts) < MIN_PROBE_EPISODES:
        return (
            f"A plan may help: with under {MIN_PROBE_EPISODES} episodes, "
            "the probe cannot test whether the first frame determines the mode."
        )
    if explained_fraction < PARTLY_DETERMINED_THRESHOLD:
        return "A plan will help: the first frame does not determine the mode, so you can steer it and adapt it."
    if explained_fraction < DETERMINED_THRESHOLD:
        return "A plan will help in some scenes: the first frame partly determines the mode."
    return "A plan will not help: the first frame determines the mode. The modes may only reflect object positions."


def _group_episodes_by_mode(labelling: Labelling, episodes: Int[np.ndarray, "episode"]) -> EpisodesByMode:
    modes = labelling.mode[labelling.table.starts[episodes]]
    episode_ids = labelling.table.episode_ids[episodes]
    return {labelling.modes.names[mode]: episode_ids[modes == mode].tolist() for mode in np.unique(modes)}


def _serialize_modes(modes: EpisodesByMode) -> list[dict[str, Any]]:
    return [{"name": name, "episodes": episode_ids} for name, episode_ids in modes.items()]


def _describe_gripper(arm: Arm, gripper: Gripper) -> str:
    description = f"Gripper: {gripper.describe_calibration()}"
    if isinstance(gripper, UncalibratedGripper):
        return description
    kinds = [event.kind for event in chain.from_iterable(arm.events)]
    episode_count = sum(1 for events in arm.events if events)
    if episode_count == 0:
        return f"{description}: no grasp was detected, so the arm's path is used instead"
    event_counts = f"{kinds.count('grasp')} grasps and {kinds.count('release')} releases"
    return f"{description}: {event_counts}, in {episode_count} episodes"
