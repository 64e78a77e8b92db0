"""The features by which episodes are clustered: which arms grasp, their contact poses and their paths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from gpl.data.table import FrameTable
from gpl.plans.arms import Arm, compute_arc_lengths, resample_path
from gpl.plans.grippers import CalibratedGripper, GripperEvent

POINTS_PER_SEGMENT = 9
POINTS_PER_TRAJECTORY = 128
CONTACT_NAMES = ("first grasp", "last grasp", "first release", "last release")
DEFAULT_CONTACT_FRACTIONS = (0.5, 0.5, 1, 1)  # of the path's length, for an episode with no gripper event
STEP_SIZE_QUANTILE = 0.75  # over the episodes

MIN_GRASP_RATE_DIFFERENCE = 0.9
MIN_EFFECT_SIZE = 1
EFFECT_SIZE_REGULARIZER = 0.1
EFFECT_SIZE_TIE_RATIO = 0.9  # Of the features within this ratio of the largest effect, the first is reported.

type EpisodeIndices = Int[np.ndarray, "episode"]


@dataclass(frozen=True)
class TrajectoryFeatures:
    """The features of each episode. Poses are in units of `Arm.scale`.

    Attributes:
        has_events: Whether each arm grasps or releases an object.
        contacts: Each arm's poses at the `CONTACT_NAMES`.
        paths: Each arm's resampled path.
        trajectories: All arms' poses over the whole episode, resampled by arc length. No gripper event affects them.
        openings: Each gripper's opening at the points of `trajectories`, as a fraction of its travel.
        pose_names: The name of each pose dimension, over all arms.
        step_sizes: The largest displacement of each pose dimension between two frames of a typical episode. Closer
            poses may differ only in when they were sampled, or by a discontinuity in the sensor's reading.
    """

    has_events: Bool[np.ndarray, "episode arm"]
    contacts: Float[np.ndarray, "episode contact pose"]
    paths: Float[np.ndarray, "episode path_point pose"]
    trajectories: Float[np.ndarray, "episode point pose"]
    openings: Float[np.ndarray, "episode point gripper"]
    pose_names: list[str]
    step_sizes: Float[np.ndarray, "pose"]

    def __len__(self) -> int:
        return len(self.trajectories)

    @classmethod
    def from_table(cls, table: FrameTable, arms: Sequence[Arm]) -> Self:
        """Compute the features of every episode of `table`, from the motion of `arms`."""
        contacts, paths = zip(*(_extract_arm_features(table, arm) for arm in arms), strict=True)
        has_events = [[bool(events) for events in arm.events] for arm in arms]

        poses = np.concatenate([arm.scaled_pose for arm in arms], 1)
        trajectories, openings = _resample_episodes(table, poses, arms)
        max_steps = [np.abs(np.diff(poses[span], axis=0)).max(0, initial=0) for span in table.spans]
        return cls(
            has_events=np.array(has_events).T,
            contacts=np.concatenate(contacts, -1),
            paths=np.concatenate(paths, -1),
            trajectories=trajectories,
            openings=openings,
            pose_names=[name for arm in arms for name in arm.names],
            step_sizes=np.quantile(max_steps, STEP_SIZE_QUANTILE, axis=0),
        )

    def select_episodes(self, episodes: EpisodeIndices) -> Self:
        """Return the features of `episodes`, in that order."""
        return replace(
            self,
            has_events=self.has_events[episodes],
            contacts=self.contacts[episodes],
            paths=self.paths[episodes],
            trajectories=self.trajectories[episodes],
            openings=self.openings[episodes],
        )

    def drop_events(self) -> Self:
        """Return the features that the episodes would have if no gripper event had been detected."""
        last_point = POINTS_PER_TRAJECTORY - 1
        contact_points = np.round(last_point * np.array(DEFAULT_CONTACT_FRACTIONS)).astype(int)
        path_points = np.linspace(0, last_point, 2 * POINTS_PER_SEGMENT).round().astype(int)
        return replace(
            self,
            has_events=np.zeros_like(self.has_events),
            contacts=self.trajectories[:, contact_points],
            paths=self.trajectories[:, path_points],
        )

    def get_vectors(self, episodes: EpisodeIndices) -> Float[np.ndarray, "episode feature"]:
        """Return the flattened concatenation of the `contacts` and `paths` of `episodes`."""
        return flatten_poses(np.concatenate([self.contacts[episodes], self.paths[episodes]], 1))

    def describe_difference(self, episodes: EpisodeIndices, other_episodes: EpisodeIndices) -> str:
        """Return a phrase for the feature that best distinguishes `episodes` from `other_episodes`."""
        grasp_rates = self.has_events[episodes].mean(0)
        rate_differences = grasp_rates - self.has_events[other_episodes].mean(0)
        differing_arms = np.flatnonzero(np.abs(rate_differences) > MIN_GRASP_RATE_DIFFERENCE)
        if len(differing_arms) > 0:
            arm_index = differing_arms[0]
            behavior = "grasps" if rate_differences[arm_index] > 0 else "grasps nothing"
            return f"arm {arm_index + 1} {behavior}"

        contacts = self.contacts[episodes]
        other_contacts = self.contacts[other_episodes]
        mean_differences = contacts.mean(0) - other_contacts.mean(0)
        total_std = contacts.std(0) + other_contacts.std(0) + EFFECT_SIZE_REGULARIZER
        effect_sizes = np.abs(mean_differences) / total_std
        if effect_sizes.max() <= MIN_EFFECT_SIZE:
            return "another path"

        contact, dimension = np.argwhere(effect_sizes > EFFECT_SIZE_TIE_RATIO * effect_sizes.max())[0]
        direction = "higher" if mean_differences[contact, dimension] > 0 else "lower"
        description = f"{direction} {self.pose_names[dimension]}"
        if self.has_events[episodes].any():
            description += f" at the {CONTACT_NAMES[contact]}"
        return description


def flatten_poses(poses: Float[np.ndarray, "episode point pose"]) -> Float[np.ndarray, "episode feature"]:
    """Return one vector for each episode."""
    episode_count, point_count, pose_size = poses.shape
    return poses.reshape(episode_count, point_count * pose_size)


def _resample_episodes(
    table: FrameTable, poses: Float[np.ndarray, "frame pose"], arms: Sequence[Arm]
) -> tuple[Float[np.ndarray, "episode point pose"], Float[np.ndarray, "episode point gripper"]]:
    """Return each episode's poses and gripper openings at evenly spaced fractions of the arc length of `poses`."""
    openings = [arm.gripper.get_signals(table)[1] for arm in arms if isinstance(arm.gripper, CalibratedGripper)]
    signals = np.column_stack([poses, *openings])
    resampled_signals = []
    for span in table.spans:
        arc_lengths = compute_arc_lengths(poses[span])
        query_lengths = np.linspace(0, arc_lengths[-1], POINTS_PER_TRAJECTORY)
        resampled_signals.append([np.interp(query_lengths, arc_lengths, signal) for signal in signals[span].T])
    resampled_poses, resampled_openings = np.split(np.swapaxes(resampled_signals, 1, 2), [poses.shape[1]], axis=-1)
    return resampled_poses, resampled_openings


def _extract_arm_features(
    table: FrameTable, arm: Arm
) -> tuple[Float[np.ndarray, "episode contact pose"], Float[np.ndarray, "episode point pose"]]:
    poses = arm.scaled_pose
    contacts = []
    paths = []
    for span, events in zip(table.spans, arm.events, strict=True):
        episode_contacts, path = _extract_episode_features(poses, span, events)
        contacts.append(episode_contacts)
        paths.append(path)
    return np.array(contacts), np.array(paths)


def _extract_episode_features(
    poses: Float[np.ndarray, "frame pose"], span: slice, events: Sequence[GripperEvent]
) -> tuple[Float[np.ndarray, "contact pose"], Float[np.ndarray, "point pose"]]:
    """Return one episode's contact poses and path.

    The path has two segments: from the start to the first grasp, and from the last grasp to the last release. Retries
    and the return to the home pose are excluded, since they are not part of a strategy.
    """
    if not events:
        contacts = resample_path(poses[span], np.array(DEFAULT_CONTACT_FRACTIONS))
        path = resample_path(poses[span], np.linspace(0, 1, 2 * POINTS_PER_SEGMENT))
        return contacts, path

    grasp_rows = [event.row for event in events if event.kind == "grasp"] or [span.start]
    release_rows = [event.row for event in events if event.kind == "release"]
    if events[-1].kind == "grasp":
        release_rows.append(span.stop - 1)
    contacts = poses[[grasp_rows[0], grasp_rows[-1], release_rows[0], release_rows[-1]]]

    fractions = np.linspace(0, 1, POINTS_PER_SEGMENT)
    approach = resample_path(poses[span.start : grasp_rows[0] + 1], fractions)
    transport = resample_path(poses[grasp_rows[-1] : release_rows[-1] + 1], fractions)
    return contacts, np.concatenate([approach, transport])
