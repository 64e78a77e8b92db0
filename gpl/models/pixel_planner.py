"""The plans for the object at an image position, which a request by pixel executes.

1. Each keypoint of the camera is detected near the position, without the modes' position priors.
2. A mode is a candidate if its demos had that keypoint's object in the same region of the image.
3. The estimator reads the mode's plan from the detection. No estimate from the whole image is used, since it would
   describe another of several identical objects.
4. The plan is kept if the plan-to-pixel map takes it back to the detection.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.distributions import MultivariateNormal

from gpl.backbone import Context
from gpl.models.anchoring import ANCHOR_RADIUS
from gpl.models.estimator import PlanEstimator
from gpl.requests.constraint import ObjectPlan

MIN_CONFIDENCE = 0.4
MIN_REGION_STD = 0.04  # in image coordinates
MAX_REGION_DISTANCE = 4.0  # standard deviations from the mean of a mode's object positions
MAX_LOG_DENSITY_GAP = 3.0  # nats below the best mode's, beyond which the object belongs to other modes
MAX_REPROJECTION_ERROR = ANCHOR_RADIUS / 2
SAME_OBJECT_DISTANCE = ANCHOR_RADIUS / 2

type Position = Float[Tensor, "2"]


class _Candidate(NamedTuple):
    mode: int
    position: Position
    log_density: float
    plan: ObjectPlan


class PixelPlanner:
    """Estimates plans for the objects of one scene.

    Args:
        estimator: The run's estimator.
        context: The base's features of the scene, not standardized.
        state: The normalized state.
        groups: Each mode's index in `PlanSpace.groups`, for the scene's task.
    """

    def __init__(
        self, estimator: PlanEstimator, context: Context, state: Float[Tensor, "1 state"], groups: Int[Tensor, "mode"]
    ) -> None:
        self.estimator = estimator
        self.context = context
        self.state = state.to(estimator.start_mean)
        self.groups = groups

    @torch.no_grad()
    def estimate_plans(self, camera: int, position: Position, modes: Iterable[int]) -> dict[int, ObjectPlan]:
        """Return the plan of each of `modes` that acts on the object at `position`. There may be none.

        Args:
            camera: The index of a camera in the context.
            position: An (x, y) in [-1, 1] of the base's input image.
            modes: The modes to consider.
        """
        position = position.to(self.state)
        candidates = list(self._iter_candidates(camera, position, modes))
        if not candidates:
            return {}
        nearest = min(candidates, key=lambda candidate: float(torch.dist(candidate.position, position)))
        candidates = [
            candidate
            for candidate in candidates
            if torch.dist(candidate.position, nearest.position) < SAME_OBJECT_DISTANCE
        ]
        min_log_density = max(candidate.log_density for candidate in candidates) - MAX_LOG_DENSITY_GAP
        plans: dict[int, ObjectPlan] = {}
        for candidate in candidates:
            if candidate.log_density >= min_log_density:
                plans.setdefault(candidate.mode, candidate.plan)  # The most useful keypoint is the first.
        return plans

    def _iter_candidates(self, camera: int, position: Position, modes: Iterable[int]) -> Iterator[_Candidate]:
        estimator = self.estimator
        keypoint_cameras = estimator.layout.keypoint_cameras
        anchors = position.expand(1, len(keypoint_cameras), 2)
        (keypoints,) = estimator.detect_near(self.context, anchors)
        for mode in modes:
            for index, keypoint in enumerate(keypoints):
                is_mapped = keypoint_cameras[index] == camera and estimator.has_pixel_map[mode, index]
                if not is_mapped or keypoint[2] < MIN_CONFIDENCE:
                    continue
                candidate = self._make_candidate(mode, index, keypoint[:2])
                if candidate is not None:
                    yield candidate

    def _make_candidate(self, mode: int, keypoint_index: int, position: Position) -> _Candidate | None:
        """Return None if the mode's demos or its estimated plan are far from the object at `position`."""
        estimator = self.estimator
        is_in_mode = estimator.record.modes == mode
        demo_positions = estimator.project_plans(estimator.record.plans[is_in_mode], estimator.record.modes[is_in_mode])
        region = _fit_region(demo_positions[:, keypoint_index])
        log_density = float(region.log_prob(position))
        if region.log_prob(region.mean) - log_density > MAX_REGION_DISTANCE**2 / 2:
            return None

        modes = torch.tensor([mode], device=position.device)
        keypoints = estimator.detector(self.context, modes[:, None])[:, 0]
        # Keypoints that follow the same object, as in another camera, move with it. The others stay.
        displacement = position - keypoints[0, keypoint_index, :2]
        slopes = _regress_positions(demo_positions, keypoint_index, region)
        anchors = keypoints[..., :2] + displacement @ slopes
        anchors[0, keypoint_index] = position
        keypoints = estimator.anchor_keypoints(self.context, keypoints, anchors, modes)

        plans = estimator.estimate_from_keypoints(self.context, self.state, keypoints, self.groups[modes])
        projected_position = estimator.project_plans(plans, modes)[0, keypoint_index]
        if torch.dist(projected_position, position) > MAX_REPROJECTION_ERROR:
            return None
        is_contact = estimator.pixel_weights[mode, keypoint_index].any(dim=1)
        return _Candidate(mode, position, log_density, ObjectPlan(plans[0], is_contact))


def _fit_region(positions: Float[Tensor, "episode 2"]) -> MultivariateNormal:
    min_covariance = MIN_REGION_STD**2 * torch.eye(2, device=positions.device)
    return MultivariateNormal(positions.mean(dim=0), positions.T.cov(correction=0) + min_covariance)


def _regress_positions(
    positions: Float[Tensor, "episode keypoint 2"], keypoint_index: int, region: MultivariateNormal
) -> Float[Tensor, "keypoint 2 2"]:
    """Return the slopes of each keypoint's position on that of one keypoint, whose distribution is `region`."""
    deviations = positions - positions.mean(dim=0)
    covariances = torch.einsum("ei,ekj->kij", deviations[:, keypoint_index], deviations) / len(positions)
    return region.precision_matrix @ covariances
