"""Synthetic pick-and-place demos, with a configurable strategy and no images."""

from itertools import pairwise

import numpy as np

from gpl.data.table import FrameTable
from support.datasets import SyntheticDemos

DIMENSION_NAMES = ["x", "y", "z", "yaw", "gripper"]
GOAL_POSE = [0.3, 0, 0.02, 0]
OBJECT_WIDTH = 0.4
OPEN = 1
CLOSED = 0


def simulate_episode(rng, yaw=0.0, detour=0.0, is_grasped=True, object_offset=0.0, transport_count=1):
    """Return the states and actions of an arm that carries or pushes a randomly placed object to `GOAL_POSE`.

    Args:
        rng: The source of the object's position, the speed and the noise.
        yaw: The gripper's mean angle at the object, in radians.
        detour: The x offset of the midpoint of the approach.
        is_grasped: Whether the object is between the fingers when they close.
        object_offset: The mean x of the object.
        transport_count: How many times the object is moved to the goal.
    """
    object_position = rng.uniform(-0.15, 0.15, 2) + np.array([object_offset, 0.3])
    home_pose = [*rng.normal(0, 0.01, 2), 0.2, 0]
    object_pose = [*object_position, 0.02, yaw + rng.normal(0, 0.05)]
    midpoint_pose = np.mean([home_pose, object_pose], 0)
    midpoint_pose[0] += detour

    approach = [(*home_pose, OPEN), (*midpoint_pose, OPEN)]
    transport = [
        (*object_pose, OPEN),
        (*object_pose, CLOSED),
        (*GOAL_POSE, CLOSED),
        (*GOAL_POSE, OPEN),
    ]
    keyframes = [*approach, *transport * transport_count, (*home_pose, OPEN)]
    frames_per_segment = rng.integers(15, 25)
    segments = [np.linspace(start, end, frames_per_segment) for start, end in pairwise(keyframes)]
    actions = np.concatenate(segments)

    states = actions + rng.normal(0, 0.002, actions.shape)
    states[:, -1] = states[:, -1].clip(OBJECT_WIDTH if is_grasped else CLOSED)
    return states, actions


def make_table(strategies, episode_count=60, seed=0, tasks=None, columns=()):
    """Return a table whose episodes cycle through `strategies`, each the keyword arguments of `simulate_episode`.

    Each of `columns` is added as a copy of the state's x and y.
    """
    rng = np.random.default_rng(seed)
    episodes = [simulate_episode(rng, **strategies[index % len(strategies)]) for index in range(episode_count)]
    demos = SyntheticDemos(episodes, (DIMENSION_NAMES, DIMENSION_NAMES), tasks=tasks)
    if not columns:
        return FrameTable(demos)
    return FrameTable(_DemosWithColumns(demos, columns))


class _DemosWithColumns:
    def __init__(self, demos, added_columns):
        self.demos = demos
        self.added_columns = added_columns
        self.columns = (*demos.columns, *added_columns)
        self.cameras = demos.cameras
        self.tasks = demos.tasks
        self.fps = demos.fps

    def get_column(self, name):
        if name in self.added_columns:
            return self.demos.get_column("observation.state")[:, :2]
        return self.demos.get_column(name)

    def get_dimension_names(self, column):
        return DIMENSION_NAMES[:2] if column in self.added_columns else DIMENSION_NAMES
