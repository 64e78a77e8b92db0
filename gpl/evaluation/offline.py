"""The offline check: compare a run's plans and actions with a dataset's, on episodes that it was not trained on.

The plan head is fitted on every demo, so on a training episode its samples are centered on the estimate of a fit
without that episode. Actions are scored on the episodes that were held out of the executor's training.
"""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch

from gpl.data.cameras import make_camera_mismatch_error
from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from gpl.evaluation.offline_actions import ActionChecker
from gpl.evaluation.offline_plans import FirstFramePlans, PlanChecker, compute_mode_coverage
from gpl.evaluation.offline_result import OfflineCheck, SceneDraws
from gpl.evaluation.references import find_references
from gpl.fitting.prefix_cache import PrefixCache
from gpl.inference.agent import Agent
from gpl.inference.projection import locate_plans
from gpl.nn.rng import make_generator
from gpl.task import ACTION, STATE
from gpl.utils.progress import track_progress

MAX_PLAN_EPISODES = 64
BATCH_SIZE = 8  # Episodes.
REPORT_SCENE_COUNT = 6

# A camera is blank if this quantile of its pixels' standard deviations, over randomly sampled frames, is too low.
CAMERA_FRAME_COUNT = 8
PIXEL_STD_QUANTILE = 0.999
MIN_PIXEL_STD = 0.01


class OfflineChecker:
    """Checks an agent's run on a dataset.

    Args:
        agent: An agent with a run. Its settings apply, and its request does not.
        cache: The encoder of the dataset's frames.
    """

    def __init__(self, agent: Agent, cache: PrefixCache) -> None:
        self.agent = agent
        self.cache = cache
        self.table = cache.table

    @torch.no_grad()
    def run_check(self) -> OfflineCheck:
        """Compute the metrics. They are deterministic for a given run and dataset.

        Raises:
            Refusal: If the dataset's cameras, state or action do not match the run's.
        """
        run = self.agent.fitted
        check_dataset(self.agent, self.table)
        references, unmatched_count = find_references(run, self.table, MAX_PLAN_EPISODES)
        references.sort(key=lambda reference: not reference.is_held_out)

        plan_checker = PlanChecker(self.agent, self.cache)
        batches = list(batched(references[:MAX_PLAN_EPISODES], BATCH_SIZE))
        frames = []
        for batch in track_progress(batches, "Checking the run offline"):
            frames += plan_checker.sample_first_frames(batch)

        action_checker = ActionChecker(self.agent, self.cache)
        held_out_frames = [frame for frame in frames if frame.reference.is_held_out]
        estimator = run.planner.estimator
        cameras = list(self.agent.interface.used_cameras)
        return OfflineCheck(
            plan_format=run.planner.space.about,
            training_episode_count=None if estimator is None else estimator.layout.episode_count,
            unlike_episode_count=unmatched_count,
            keypoint_cameras=self._get_keypoint_cameras(),
            blank_cameras=_find_blank_cameras(self.table, cameras),
            plan_error=plan_checker.compute_plan_error(frames),
            mode_coverage=compute_mode_coverage(frames),
            action_error=action_checker.compute_action_error(held_out_frames),
            request_following=action_checker.compute_request_following(frames),
            scenes=[self._build_scene(frame) for frame in frames[:REPORT_SCENE_COUNT]],
        )

    def _get_keypoint_cameras(self) -> list[str]:
        estimator = self.agent.fitted.planner.estimator
        if estimator is None:
            return []
        camera_keys = self.agent.get_camera_keys()
        return [camera_keys[index] for index in estimator.layout.keypoint_cameras]

    def _build_scene(self, frame: FirstFramePlans) -> SceneDraws:
        reference = frame.reference
        row = int(self.table.starts[reference.episode])
        cameras = list(self.agent.interface.used_cameras)
        image_batches = self.table.demos.read_images([row], cameras)
        images = {camera: batch[0] for camera, batch in image_batches.items()}
        reference_modes = torch.tensor([reference.mode])
        return SceneDraws(
            title=f"Episode {self.table.episode_ids[reference.episode]}",
            images=images,
            draws=locate_plans(self.agent, frame.samples, frame.sample_modes, images),
            expected=locate_plans(self.agent, reference.plan[None], reference_modes, images),
        )


def check_dataset(agent: Agent, table: FrameTable) -> None:
    """Raise `Refusal` unless the dataset has the cameras, the state and the action of the agent's robot."""
    interface = agent.interface
    cameras = list(interface.used_cameras)
    if not set(cameras).issubset(table.demos.cameras):
        raise make_camera_mismatch_error(table.demos.cameras, cameras)
    _check_column_size(STATE, table.state, len(interface.state))
    _check_column_size(ACTION, table.action, len(interface.action))
    interface.check_units({STATE: table.state[0]})


def _check_column_size(column: str, values: np.ndarray, expected_size: int) -> None:
    size = values.shape[1]
    if size != expected_size:
        raise DatasetError(
            f"The dataset's {column} has {size} dimensions, but the run was fitted on {expected_size}. "
            "Use a dataset of the run's robot."
        )


def _find_blank_cameras(table: FrameTable, cameras: Sequence[str]) -> list[str]:
    """Return the cameras whose images are nearly constant across the dataset."""
    rows = torch.randint(len(table), (CAMERA_FRAME_COUNT,), generator=make_generator(0))
    image_batches = table.demos.read_images(rows.tolist(), cameras)
    blank_cameras = []
    for camera, images in image_batches.items():
        pixel_stds = images.std(dim=0).flatten().numpy()
        if np.quantile(pixel_stds, PIXEL_STD_QUANTILE) < MIN_PIXEL_STD:
            blank_cameras.append(camera)
    return blank_cameras
