"""The frames that a fit does not train on: failed, repeated and aborted episodes, and idle lead-in frames."""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float, Int

from gpl.config import FitConfig
from gpl.data.rollouts import IS_UNSUCCESSFUL
from gpl.data.table import FrameTable
from gpl.errors import ConfigError, DatasetError

MOTION_THRESHOLD = 0.03  # of a dimension's mean range within an episode
SETTLING_SECONDS = 0.25  # A follower arm jumps to its leader's pose when a recording starts.
MIN_IDLE_SECONDS = 0.5
MAX_STEP_ENERGY_RATIO = 1.5  # of squared steps to squared deviations, which is 2 for white noise and near 0 for motion
MAX_IDLE_SPEED_RATIO = 0.25  # to the mean speed in the rest of the episode

# An aborted episode is shorter than a fraction of the median length. The larger fraction applies to brief episodes.
ABORTED_LENGTH_FRACTION = 0.2
BRIEF_ABORTED_LENGTH_FRACTION = 0.5
BRIEF_EPISODE_SECONDS = 1.0
MIN_TASK_EPISODE_COUNT = 3  # for a task to have its own median length

MAX_LISTED_RANGES = 12


def exclude_frames(table: FrameTable, config: FitConfig) -> FrameTable:
    """Return `table` without its aborted episodes and idle lead-in frames, which `exclusions` then describes.

    Args:
        table: All valid frames of a dataset.
        config: Its keys `trim_idle` and `min_episode_frames` select the frames.

    Raises:
        ConfigError: If no episode has `min_episode_frames` frames.
    """
    lengths = table.ends - table.starts
    idle_counts = _count_idle_frames(table) if config.trim_idle else np.zeros_like(lengths)
    active_lengths = lengths - idle_counts
    is_motionless = active_lengths == 0
    if config.min_episode_frames is None:
        is_short = _find_short_episodes(table, active_lengths)
    else:
        is_short = active_lengths < config.min_episode_frames
    is_kept = ~(is_short | is_motionless)
    if not is_kept.any():
        raise ConfigError(
            f"`min_episode_frames` is {config.min_episode_frames}, but the longest episode has {active_lengths.max()}."
        )

    exclusions = []
    if is_motionless.any():
        exclusions.append(
            f"The robot never moves in {format_episode_ids(table.episode_ids[is_motionless])}: left out as aborted. "
            "`trim_idle: false` keeps idle frames."
        )
    if (is_aborted := is_short & ~is_motionless).any():
        exclusions.append(
            f"Left out as aborted: {format_episode_ids(table.episode_ids[is_aborted])}, with at most "
            f"{active_lengths[is_aborted].max()} frames of motion where the others have a median of "
            f"{np.median(active_lengths[is_kept]):.0f}. `min_episode_frames: 1` keeps short episodes."
        )
    if (is_trimmed := is_kept & (idle_counts > 0)).any():
        exclusions.append(
            f"{idle_counts[is_trimmed].sum()} idle frames are left out at the start of "
            f"{format_episode_ids(table.episode_ids[is_trimmed])}, up to "
            f"{idle_counts[is_trimmed].max() / table.fps:.1f} s in each. `trim_idle: false` keeps them."
        )
    if not exclusions:
        return table

    first_active_rows = table.starts + idle_counts
    is_active = np.arange(len(table)) >= first_active_rows[table.episode]
    return table.select_rows(np.flatnonzero(is_active & is_kept[table.episode]), exclusions)


def exclude_episodes(table: FrameTable, is_excluded: Bool[np.ndarray, "episode"], description: str) -> FrameTable:
    """Return `table` without some episodes.

    Args:
        table: The frames.
        is_excluded: Whether each episode is to be left out.
        description: A plural noun phrase for those episodes.

    Raises:
        DatasetError: If no episode would remain.
    """
    if not is_excluded.any():
        return table
    if is_excluded.all():
        raise DatasetError(f"All {len(is_excluded)} episodes are {description}. Add a dataset of demos.")
    exclusion = f"Left out as {description}: {format_episode_ids(table.episode_ids[is_excluded])}."
    return table.select_rows(np.flatnonzero(~is_excluded[table.episode]), [exclusion])


def exclude_unsuccessful_rollouts(table: FrameTable) -> FrameTable:
    """Return `table` without the rollouts whose outcome is a failure, void or unknown."""
    if IS_UNSUCCESSFUL not in table.demos.columns:
        return table
    return exclude_episodes(table, table.get_column(IS_UNSUCCESSFUL)[table.starts], "rollouts with no reported success")


def exclude_repeated_episodes(table: FrameTable) -> FrameTable:
    """Return `table` with one copy of each episode. A second copy could be trained on while the first is held out."""
    contents = [table.state[span].tobytes() + table.action[span].tobytes() for span in table.spans]
    _, first_indices = np.unique(np.array(contents, object), return_index=True)
    is_repeated = ~np.isin(np.arange(len(contents)), first_indices)
    return exclude_episodes(table, is_repeated, "copies of earlier episodes")


def format_episode_ids(episode_ids: Iterable[int]) -> str:
    """Return a phrase such as `episode 4` or `episodes 0 to 3, 7`, which is truncated after `MAX_LISTED_RANGES`."""
    sorted_ids = np.unique(list(episode_ids))
    if not len(sorted_ids):
        return "no episodes"
    ranges = np.split(sorted_ids, np.flatnonzero(np.diff(sorted_ids) > 1) + 1)
    listed_ranges = [f"{ids[0]} to {ids[-1]}" if len(ids) > 1 else str(ids[0]) for ids in ranges[:MAX_LISTED_RANGES]]
    unlisted_count = sum(map(len, ranges[MAX_LISTED_RANGES:]))
    noun = "episode" if len(sorted_ids) == 1 else "episodes"
    suffix = f" and {unlisted_count} more" if unlisted_count else ""
    return f"{noun} {', '.join(listed_ranges)}{suffix}"


def _find_short_episodes(table: FrameTable, lengths: Int[np.ndarray, "episode"]) -> Bool[np.ndarray, "episode"]:
    """Return which episodes are much shorter than the others of their task. A length of 0 is in no median."""
    episode_tasks = table.task[table.starts]
    median_lengths = np.full(len(lengths), np.median(lengths[lengths > 0]))
    for task in np.unique(episode_tasks):
        is_in_task = (episode_tasks == task) & (lengths > 0)
        if is_in_task.sum() >= MIN_TASK_EPISODE_COUNT:
            median_lengths[is_in_task] = np.median(lengths[is_in_task])
    is_brief = lengths <= BRIEF_EPISODE_SECONDS * table.fps
    fractions = np.where(is_brief, BRIEF_ABORTED_LENGTH_FRACTION, ABORTED_LENGTH_FRACTION)
    return lengths < fractions * median_lengths


def _count_idle_frames(table: FrameTable) -> Int[np.ndarray, "episode"]:
    """Return the number of idle frames at the start of each episode, which is its length if it has no motion."""
    states = _normalize_moving_dimensions(table, table.state)
    actions = _normalize_moving_dimensions(table, table.action)
    idle_counts = np.array([_count_episode_idle_frames(states[span], actions[span], table.fps) for span in table.spans])
    has_motion = states.size and (idle_counts < table.ends - table.starts).any()
    return idle_counts if has_motion else np.zeros_like(idle_counts)


def _normalize_moving_dimensions(
    table: FrameTable, values: Float[np.ndarray, "frame size"]
) -> Float[np.ndarray, "frame moving"]:
    """Divide each dimension by its mean range within an episode, and drop those that are constant or only noise."""
    ranges = np.maximum.reduceat(values, table.starts) - np.minimum.reduceat(values, table.starts)
    step_energy = np.zeros(values.shape[1])
    deviation_energy = np.zeros(values.shape[1])
    for span in table.spans:
        episode_values = values[span].astype(float)
        step_energy += np.square(np.diff(episode_values, axis=0)).sum(axis=0)
        deviation_energy += np.square(episode_values - episode_values.mean(axis=0)).sum(axis=0)

    is_moving = step_energy < MAX_STEP_ENERGY_RATIO * deviation_energy
    return values[:, is_moving] / ranges.mean(axis=0)[is_moving]


def _count_episode_idle_frames(
    states: Float[np.ndarray, "frame state"], actions: Float[np.ndarray, "frame action"], fps: float
) -> int:
    """Count the leading frames in which the action is constant and does not change the state."""
    frame_count = len(states)
    settled_frame = round(SETTLING_SECONDS * fps)
    min_idle_count = max(math.ceil(MIN_IDLE_SECONDS * fps), settled_frame + 2)
    if frame_count < min_idle_count:
        return 0

    constant_action_count = _count_constant_frames(actions)
    constant_state_count = settled_frame + _count_constant_frames(states[settled_frame:])
    if constant_action_count == constant_state_count == frame_count:
        return frame_count
    # The frame before the state changes holds the action that changes it.
    idle_count = min(constant_action_count, constant_state_count - 1)
    if idle_count < min_idle_count:
        return 0

    # A constant velocity command can take as long to cross the threshold, but at the episode's usual speed.
    idle_distance = np.abs(states[idle_count] - states[settled_frame]).max(initial=0)
    idle_speed = idle_distance / (idle_count - settled_frame)
    active_speeds = np.abs(np.diff(states[idle_count - 1 :], axis=0)).max(axis=1, initial=0)
    return idle_count if idle_speed <= MAX_IDLE_SPEED_RATIO * active_speeds.mean() else 0


def _count_constant_frames(values: Float[np.ndarray, "frame size"]) -> int:
    """Count the leading frames that are within `MOTION_THRESHOLD` of the first."""
    has_moved = (np.abs(values - values[0]) > MOTION_THRESHOLD).any(axis=1)
    return int(has_moved.argmax()) if has_moved.any() else len(values)
