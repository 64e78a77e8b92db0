"""Resolves a request by pixel in the first observation after it is made.

A pixel identifies an object only in that frame: later, the arm may hide or carry it. So the request is resolved once,
and no later sample satisfies it, which makes every replanning rule keep the plan.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from gpl.backbone import Backbone, Context
from gpl.data.cameras import read_image
from gpl.data.robot import RobotInterface
from gpl.errors import RequestError
from gpl.inference.image_geometry import ImageGeometry
from gpl.inference.state import CurrentPlan, StateUpdate
from gpl.models.pixel_planner import PixelPlanner
from gpl.models.planner import Planner
from gpl.requests.constraint import PixelTarget
from gpl.task import Observation


def has_new_pixel(update: StateUpdate) -> bool:
    """Return whether the episode's request has a pixel, and its plan was not selected under that request."""
    request = update.request
    if request is None or request.pixel is None:
        return False
    return update.plan is None or update.plan.request != request


def make_anchor_mask(plans: Sequence[CurrentPlan | None]) -> Bool[Tensor, "batch"] | None:
    """Return whether each episode's plan is for the object at a requested pixel, or None if no plan is."""
    is_anchored = []
    for plan in plans:
        met_request = plan.request if plan is not None and plan.meets_request else None
        is_anchored.append(met_request is not None and met_request.pixel is not None)
    return torch.tensor(is_anchored) if any(is_anchored) else None


@dataclass(frozen=True)
class PixelResolver:
    """Finds the plans for the object at a pixel of the user's image.

    Attributes:
        backbone: The base.
        interface: The robot's cameras.
        planner: The run's planner.
    """

    backbone: Backbone
    interface: RobotInterface
    planner: Planner

    def list_mapped_cameras(self) -> list[str]:
        """Return the keys of the cameras that have a plan-to-pixel map."""
        estimator = self.planner.estimator
        if estimator is None:
            return []
        is_mapped = estimator.has_pixel_map.any(dim=0).cpu()
        camera_indices = torch.tensor(estimator.layout.keypoint_cameras)[is_mapped].tolist()
        return [key for index, key in enumerate(self._list_cameras()) if index in camera_indices]

    def stage_object_plans(
        self, observation: Observation, context: Context, state: Float[Tensor, "1 state"], update: StateUpdate
    ) -> None:
        """Set the `object_plans` of `update.request`, which is a request by pixel.

        Args:
            observation: The episode's observation, as the user passed it.
            context: The VLM's features of that observation.
            state: The normalized state.
            update: The episode.

        Raises:
            RequestError: If the pixel is outside the image.
        """
        request = update.request
        planner = self.planner
        assert request is not None and request.pixel is not None and planner.estimator is not None
        position = self._convert_pixel(request.pixel, observation)
        camera_index = self._list_cameras().index(request.pixel.camera)
        modes = [mode for mode in planner.get_task_modes(update.task) if mode in request.modes]
        (task_index,) = planner.get_task_indices([update.task]).tolist()
        groups = planner.estimate_of[task_index]
        pixel_planner = PixelPlanner(planner.estimator, context, state, groups)
        update.request = replace(request, object_plans=pixel_planner.estimate_plans(camera_index, position, modes))

    def _list_cameras(self) -> list[str]:
        return self.interface.order_cameras(self.backbone.spec.slots)

    def _convert_pixel(self, pixel: PixelTarget, observation: Observation) -> Float[Tensor, "2"]:
        """Return the position of `pixel` in the base's input."""
        key = pixel.camera
        value = self.interface.adapt_observation(observation)[key]
        _, height, width = read_image(key, value, "cpu").shape
        if pixel.x > width or pixel.y > height:
            raise RequestError(
                f"The pixel {pixel.x:g},{pixel.y:g} is outside {key}, which is {width} pixels wide and {height} high. "
                "Give x from the left edge, and then y from the top edge."
            )
        # The base receives the image without any padding that a client has centered it in.
        _, content_height, content_width = self.interface.read_camera(key, value, "cpu").shape
        padding = torch.tensor([width - content_width, height - content_height]) // 2
        geometry = ImageGeometry.from_backbone(self.backbone, content_height, content_width)
        return geometry.convert_to_positions(torch.tensor([pixel.x, pixel.y]) - padding)
