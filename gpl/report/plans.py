"""Plans drawn on the camera images, and the report of an offline check."""

from collections.abc import Sequence
from io import BytesIO
from itertools import cycle
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps

from gpl.data.cameras import read_float_image
from gpl.evaluation.closed_loop import Evaluation
from gpl.evaluation.offline_result import DimensionError, OfflineCheck, SceneDraws
from gpl.inference.agent import Agent
from gpl.inference.projection import PlanPixel, locate_plans
from gpl.report.figures import COLORS
from gpl.report.images import convert_to_pil
from gpl.report.page import ReportImage, Section, format_subtitle, write_report

# In pixels.
IMAGE_SIZE = 448
DOT_RADIUS = 6
RING_RADIUS = 12
RING_WIDTH = 3
FONT_SIZE = 24
LEGEND_MARGIN = 6

MAX_LEGEND_MODES = 6
JPEG_QUALITY = 90
DOTS_TEXT = "Each dot is where one drawn plan expects an object, in its mode's color. Many overlap."
NO_MAP_TEXT = "This run has no plan-to-pixel map, so its plans cannot be drawn on the images."


def write_check_report(path: Path, agent: Agent, check: OfflineCheck, dataset: str) -> None:
    """Write the HTML report of an offline check.

    Args:
        path: The HTML file.
        agent: The checked agent.
        check: Its results.
        dataset: The dataset's path or Hub id.
    """
    problems = {f"Problem {number}": problem for number, problem in enumerate(check.problems, start=1)}
    scene_text = f"{DOTS_TEXT} A black ring is the demonstrated plan."
    sections = [
        Section("Problems", "" if problems else "The check found none.", problems),
        Section("Results", f"The plans are {check.plan_format}.", check.format_summary()),
        _build_scene_section(check.scenes, agent.modes, scene_text),
    ]
    if check.plan_error is not None:
        sections.append(_build_error_section("Plan error by dimension", check.plan_error.dimensions))
    if check.action_error is not None:
        sections.append(_build_error_section("Action error by dimension", check.action_error.dimensions))
    subtitle = format_subtitle({"Run": agent.fitted.id, "Backbone": agent.backbone.identity})
    write_report(path, f"Offline check on {Path(dataset).name}", subtitle, sections)


def build_sampled_plans_section(agent: Agent, evaluation: Evaluation) -> Section:
    """Return a section with plans for the first frame of each recorded episode, sampled under the agent's request."""
    space = agent.fitted.planner.space
    scenes = []
    for seed, observations in evaluation.videos.items():
        observation = agent.interface.adapt_observation(observations[0])
        images = {key: read_float_image(key, observation[key]) for key in agent.interface.used_cameras}
        draws = agent.draw(observation, agent.settings.draws, seed)
        plans = space.normalize_plans(torch.from_numpy(draws.plans))
        mode_indices = torch.tensor([agent.modes.index(mode) for mode in draws.modes])
        pixels = locate_plans(agent, plans, mode_indices, images)
        scenes.append(SceneDraws(f"Scene {seed}", images, pixels, expected=[]))
    return _build_scene_section(scenes, agent.modes, DOTS_TEXT)


def _build_error_section(title: str, dimensions: Sequence[DimensionError]) -> Section:
    rows = [
        {
            "Dimension": dimension.name,
            "Error": f"{dimension.error:.3g}",
            "Image-blind error": f"{dimension.blind_error:.3g}",
        }
        for dimension in dimensions
    ]
    return Section(title, "Mean absolute errors, in the dataset's units.", rows=rows)


def _build_scene_section(scenes: Sequence[SceneDraws], modes: Sequence[str], text: str) -> Section:
    mode_colors = dict(zip(modes, cycle(COLORS)))
    image_groups = []
    for scene in scenes:
        image_groups.append([_draw_plans(scene, camera, mode_colors) for camera in scene.images])
    has_pixel_map = any(scene.draws for scene in scenes)
    return Section("Plans", text if has_pixel_map else NO_MAP_TEXT, image_groups=image_groups)


def _draw_plans(scene: SceneDraws, camera: str, mode_colors: dict[str, str]) -> ReportImage:
    camera_image = convert_to_pil(scene.images[camera])
    image = ImageOps.contain(camera_image, (IMAGE_SIZE, IMAGE_SIZE))
    scale = image.width / camera_image.width
    canvas = ImageDraw.Draw(image)

    sampled_pixels = [pixel for pixel in scene.draws if pixel.camera == camera]
    expected_pixels = [pixel for pixel in scene.expected if pixel.camera == camera]
    for pixel in sampled_pixels:
        center = _scale_position(pixel, scale)
        canvas.circle(center, DOT_RADIUS, mode_colors[pixel.mode], outline="white")
    for pixel in expected_pixels:
        center = _scale_position(pixel, scale)
        canvas.circle(center, RING_RADIUS, outline="black", width=RING_WIDTH)

    sampled_modes = sorted({pixel.mode for pixel in sampled_pixels})
    for line_index, mode in enumerate(sampled_modes[:MAX_LEGEND_MODES]):
        position = (LEGEND_MARGIN, line_index * FONT_SIZE)
        canvas.text(position, mode, mode_colors[mode], font_size=FONT_SIZE, stroke_width=2, stroke_fill="white")

    camera_name = camera.rpartition(".")[2]
    return ReportImage(_encode_jpeg(image), "image/jpeg", f"{scene.title}, {camera_name}")


def _scale_position(pixel: PlanPixel, scale: float) -> tuple[float, float]:
    """Convert from coordinates whose origin is the first pixel's center to those of the resized image."""
    return scale * (pixel.x + 0.5), scale * (pixel.y + 0.5)


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
