"""The report of `gpl inspect`."""

from collections.abc import Mapping
from io import BytesIO
from itertools import cycle

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from PIL import ImageOps
from torch import Tensor

from gpl.data.table import FrameTable
from gpl.fitting.inspection import Inspection, TaskInspection
from gpl.fitting.labelling import Labelling
from gpl.plans.arms import Arm
from gpl.plans.grippers import CalibratedGripper
from gpl.report.figures import COLORS, GREEN, disable_math_parsing, format_legend_label, render_figure
from gpl.report.images import THUMBNAIL_SIZE, WEBP_MEDIA_TYPE, convert_to_pil
from gpl.report.page import ReportImage, Section, build_table_section

CAMERA_KEY_PREFIX = "observation.images."
MAX_TASKS_WITH_IMAGES = 12
EXAMPLES_PER_MODE = 2
TRAJECTORIES_PER_MODE = 25
GRIPPER_EPISODE_COUNT = 3
MAX_JOINT_COUNT = 7  # In joint space, the plotted dimensions are among this many.
MAX_THUMBNAIL_HEIGHT = 9 * THUMBNAIL_SIZE  # Large, so that every camera is resized to the same width.


def build_inspection_sections(inspection: Inspection) -> list[Section]:
    """Return sections for the excluded data, each task and the grippers, and a table of the gripper events."""
    sections = [
        _build_task_section(inspection, task, has_images=index < MAX_TASKS_WITH_IMAGES)
        for index, task in enumerate(inspection.tasks)
    ]
    labelling = inspection.labelling
    if labelling.table.exclusions:
        sections.insert(0, Section("Excluded data", " ".join(labelling.table.exclusions)))
    grippers = [arm.gripper for arm in labelling.arms if isinstance(arm.gripper, CalibratedGripper)]
    gripper_plots = [[_plot_gripper_signals(labelling.table, gripper)] for gripper in grippers]
    gripper_text = ". ".join(inspection.describe_grippers())
    sections.append(Section("Grippers", gripper_text, image_groups=gripper_plots))
    sections.append(build_table_section("Events", inspection.events))
    return sections


def _build_task_section(inspection: Inspection, task: TaskInspection, has_images: bool) -> Section:
    metrics = {mode: inspection.describe_mode(task, mode) for mode in task.modes}
    if task.redundancy is not None:
        metrics["Redundancy"] = f"{task.redundancy:.2f}, from {inspection.probe}"
    image_groups = _build_task_images(inspection.labelling, task) if has_images else []
    return Section(f"Task: {task.task}", task.verdict, metrics, image_groups)


def _build_task_images(labelling: Labelling, task: TaskInspection) -> list[list[ReportImage]]:
    episodes_by_mode = {}
    for mode, episode_ids in task.modes.items():
        is_in_mode = np.isin(labelling.table.episode_ids, episode_ids)
        episodes_by_mode[mode] = np.flatnonzero(is_in_mode)

    image_groups = []
    for mode, episodes in episodes_by_mode.items():
        for episode in episodes[:EXAMPLES_PER_MODE]:
            image_groups += _build_example_images(labelling, mode, episode)
    for arm_index in range(len(labelling.arms)):
        image_groups.append([_plot_trajectories(labelling, arm_index, episodes_by_mode)])
    return image_groups


def _build_example_images(labelling: Labelling, mode: str, episode: int) -> list[list[ReportImage]]:
    """Return each camera's images of an episode's first frame, its first event or else middle frame, and its last."""
    table = labelling.table
    first_row = table.starts[episode]
    last_row = table.ends[episode] - 1
    event_rows = [event.row for arm in labelling.arms for event in arm.events[episode]]
    middle_row = min(event_rows, default=(first_row + last_row) // 2)
    rows = np.array([first_row, middle_row, last_row])

    image_groups = []
    for camera, images in table.demos.read_images(rows.tolist(), table.demos.cameras).items():
        camera_name = camera.removeprefix(CAMERA_KEY_PREFIX)
        captions = [f"{mode}, camera {camera_name}: {table.describe_row(row)}" for row in rows]
        image_groups.append([_build_thumbnail(image, caption) for image, caption in zip(images, captions, strict=True)])
    return image_groups


def _build_thumbnail(image: Float[Tensor, "3 height width"], caption: str) -> ReportImage:
    thumbnail = ImageOps.contain(convert_to_pil(image), (THUMBNAIL_SIZE, MAX_THUMBNAIL_HEIGHT))
    buffer = BytesIO()
    thumbnail.save(buffer, "WEBP")
    return ReportImage(buffer.getvalue(), WEBP_MEDIA_TYPE, caption)


def _plot_trajectories(labelling: Labelling, arm_index: int, episodes_by_mode: Mapping[str, np.ndarray]) -> ReportImage:
    """Plot an arm's trajectories, and the waypoints of each episode's first plan."""
    arm = labelling.arms[arm_index]
    table = labelling.table
    x_index, y_index = _select_plot_dimensions(arm)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=arm.names[x_index], ylabel=arm.names[y_index])
    for (mode, episodes), color in zip(episodes_by_mode.items(), cycle(COLORS)):
        axes.plot([], [], color=color, label=format_legend_label(mode))
        for episode in episodes[:TRAJECTORIES_PER_MODE]:
            first_row = int(table.starts[episode])
            poses = arm.pose[first_row : table.ends[episode]]
            axes.plot(poses[:, x_index], poses[:, y_index], color=color, alpha=0.4, linewidth=1)
            waypoints_by_arm = labelling.format.waypoints(first_row)
            if arm_index < len(waypoints_by_arm):  # A user-defined format has no waypoints.
                waypoints = waypoints_by_arm[arm_index]
                axes.plot(waypoints[:, x_index], waypoints[:, y_index], ".", color=color)
    legend = axes.legend()
    disable_math_parsing([axes.xaxis.label, axes.yaxis.label, *legend.get_texts()])
    caption = f"Arm {arm_index + 1}: trajectories as lines, and plans as dots ({labelling.format.about})."
    return render_figure(figure, caption, is_wide=True)


def _select_plot_dimensions(arm: Arm) -> np.ndarray:
    """Return the two position or joint dimensions with the largest standard deviation. A single one is repeated."""
    candidate_count = arm.position or MAX_JOINT_COUNT
    stds = arm.pose[:, :candidate_count].std(axis=0)
    return np.resize(np.argsort(-stds, kind="stable"), 2)


def _plot_gripper_signals(table: FrameTable, gripper: CalibratedGripper) -> ReportImage:
    frame_count = table.ends[:GRIPPER_EPISODE_COUNT][-1]
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Frame", yticks=[0, 1], yticklabels=["closed", "open"])
    command, fingers = gripper.get_signals(table)
    axes.plot(command[:frame_count], label="command", linewidth=1.2)
    axes.plot(fingers[:frame_count], label="fingers", linewidth=1.2)
    for start, end, _ in gripper.find_holds(table):
        if start < frame_count:
            axes.axvspan(start, end - 1, color=GREEN, alpha=0.2, linewidth=0)
    episode_boundaries = table.starts[1:GRIPPER_EPISODE_COUNT]
    axes.vlines(episode_boundaries, 0, 1, color="gray", linewidth=0.7)
    figure.legend(loc="outside upper right", ncols=2)
    caption = f"Action dimension {gripper.action} in the first episodes. An object is grasped in the shaded intervals."
    return render_figure(figure, caption, is_wide=True)
