"""Converts a robot's snapshots to the JSON that the page draws."""

from base64 import b64encode
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cv2
import torch
from jaxtyping import Shaped
from torch import Tensor

from gpl.data.cameras import read_image
from gpl.inference.agent import Agent
from gpl.inference.image_geometry import ImageGeometry
from gpl.inference.projection import locate_plans
from lerobot_policy_gpl.web.panel import RobotSnapshot

MAX_DISPLAYED_SIDE = 640  # pixels
JPEG_QUALITY = 90
# The page enlarges a small image, and with it any compression artifacts.
MAX_SMALL_SIDE = 200  # pixels
SMALL_JPEG_QUALITY = 100
FULL_CHROMA_OPTION = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)

type Json = dict[str, Any]
type Image = Shaped[Tensor, "3 height width"]


class ViewEncoder:
    """Encodes the snapshots that one browser is shown, and omits the parts that it already has.

    Args:
        agent: The agent of all robots.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._previous: RobotSnapshot | None = None
        self._get_geometry: Callable[..., ImageGeometry] = lru_cache(ImageGeometry.from_backbone)

    def encode_changes(self, snapshot: RobotSnapshot | None) -> Json:
        """Return those of `status`, `cameras` and `markers` that differ from the previous call's.

        Raises:
            ObservationError: If one of the snapshot's images is invalid.
        """
        previous = self._previous
        if snapshot is previous:
            return {}
        if snapshot is None:
            self._previous = None
            return {"status": None, "cameras": [], "markers": []}

        changes: Json = {"status": self._describe_status(snapshot)}
        images = {key: read_image(key, snapshot.observation[key], "cpu") for key in self._agent.interface.used_cameras}
        if previous is None or snapshot.observation is not previous.observation:
            changes["cameras"] = [_encode_camera(key, image) for key, image in images.items()]
        if previous is None or snapshot.plan is not previous.plan:
            changes["markers"] = self._locate_markers(snapshot, images)
        self._previous = snapshot
        return changes

    def _describe_status(self, snapshot: RobotSnapshot) -> Json:
        agent = self._agent
        task_modes = [] if agent.run is None else agent.run.planner.get_task_modes(snapshot.task)
        return {
            "episode_id": snapshot.episode_id,
            "episode_number": snapshot.episode_number,
            "phase": snapshot.phase,
            "command_types": sorted(snapshot.command_types),
            "supported_types": sorted(snapshot.supported_types),
            "task": snapshot.task,
            "step": snapshot.step,
            "mode": None if snapshot.plan is None else agent.modes[snapshot.plan.mode],
            "modes": [agent.modes[mode] for mode in task_modes],
            "plan_id": snapshot.plan_id,
            "request": snapshot.request,
            "decisions": [(decision.step, decision.kind, decision.execute) for decision in snapshot.decisions],
            "signals": snapshot.decisions[-1].signals if snapshot.decisions else {},
            "alarm_step": snapshot.alarm_step,
            "notice": snapshot.notice,
            "position": None if snapshot.position is None else snapshot.position._asdict(),
        }

    def _locate_markers(self, snapshot: RobotSnapshot, images: dict[str, Image]) -> list[Json]:
        """Return the image positions of the draws, followed by those of the selected plan."""
        plan = snapshot.plan
        if plan is None:
            return []
        markers = []
        for mode, source_plan in snapshot.plans_by_mode.items():
            assert source_plan.draws is not None
            plans, modes = source_plan.draws
            kind = "draw" if source_plan is plan else "earlier-draw"
            pixels = locate_plans(self._agent, plans[modes == mode], modes[modes == mode], images, self._get_geometry)
            markers += [{"kind": kind, **pixel._asdict()} for pixel in pixels]
        selected_plan = self._agent.fitted.planner.space.normalize_plans(torch.from_numpy(plan.vector))
        pixels = locate_plans(self._agent, selected_plan[None], torch.tensor([plan.mode]), images, self._get_geometry)
        return markers + [{"kind": "selected", **pixel._asdict()} for pixel in pixels]


def _encode_camera(key: str, image: Image) -> Json:
    """OpenCV releases the GIL, so encoding does not block a control loop."""
    _, height, width = image.shape
    pixels = image.permute(1, 2, 0).numpy()
    if image.is_floating_point():
        pixels = cv2.convertScaleAbs(pixels, alpha=255)
    scale = MAX_DISPLAYED_SIDE / max(height, width)
    if scale < 1:
        pixels = cv2.resize(pixels, (max(1, round(scale * width)), max(1, round(scale * height))))
    quality = SMALL_JPEG_QUALITY if max(height, width) <= MAX_SMALL_SIDE else JPEG_QUALITY
    options = (cv2.IMWRITE_JPEG_QUALITY, quality, *FULL_CHROMA_OPTION)
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
    return {"key": key, "width": width, "height": height, "jpeg": b64encode(jpeg.tobytes()).decode()}
