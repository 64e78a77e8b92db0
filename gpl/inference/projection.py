"""Projection of plans into the user's camera images, with a run's plan-to-pixel map."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from gpl.backbone import Backbone
from gpl.inference.agent import Agent
from gpl.inference.image_geometry import ImageGeometry


class PlanPixel(NamedTuple):
    """The image position at which a plan expects an object. The center of the top left pixel is (0, 0)."""

    camera: str
    mode: str
    x: float
    y: float


def locate_plans(
    agent: Agent,
    plans: Float[Tensor, "k plan"],
    modes: Int[Tensor, "k"],
    images: Mapping[str, Float[Tensor, "3 height width"]],
    get_geometry: Callable[[Backbone, int, int], ImageGeometry] = ImageGeometry.from_backbone,
) -> list[PlanPixel]:
    """Return one position for each plan and keypoint that the run has a map for.

    Args:
        agent: An agent with a run.
        plans: Normalized plans.
        modes: Their modes.
        images: An image of each camera that the run uses. Only their sizes are read.
        get_geometry: Measures the geometry of an image of a height and a width. A frequent caller can cache it.
    """
    estimator = agent.fitted.planner.estimator
    if estimator is None:
        return []
    device = agent.backbone.device
    positions = estimator.project_plans(plans.to(device), modes.to(device)).cpu()
    has_pixel_map = estimator.has_pixel_map.cpu()[modes]
    camera_keys = agent.get_camera_keys()
    pixels = []
    for keypoint_index, camera_index in enumerate(estimator.layout.keypoint_cameras):
        camera_key = camera_keys[camera_index]
        _, height, width = images[camera_key].shape
        geometry = get_geometry(agent.backbone, height, width)
        coordinates = geometry.convert_to_pixels(positions[:, keypoint_index])
        (plan_indices,) = has_pixel_map[:, keypoint_index].nonzero(as_tuple=True)
        for plan_index in plan_indices.tolist():
            mode_name = agent.modes[modes[plan_index]]
            x, y = coordinates[plan_index].tolist()
            pixels.append(PlanPixel(camera_key, mode_name, x, y))
    return pixels
