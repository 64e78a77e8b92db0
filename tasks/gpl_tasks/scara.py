"""A task that shares no code with the tabletop: a SCARA arm in joint space, drawn in 2-D with Pillow."""

from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from gpl.task import ACTION, PLAN, STATE

JOINT_NAMES = ["shoulder.pos", "elbow.pos", "lift.pos", "gripper.pos"]
ARM_JOINTS = slice(0, 2)
LIFT_JOINT = 2
GRIPPER_JOINT = 3
# Degrees, degrees, millimeters above the table, and percent open.
JOINT_LOW = np.array([-60, 10, 0, 0], np.float32)
JOINT_HIGH = np.array([120, 165, 100, 100], np.float32)
MAX_JOINT_STEP = np.array([6, 8, 20, 40])
HOME = np.array([18, 144, 80, 100])
MAX_HOME_OFFSET = np.array([6, 4, 10, 0])
ACTION_NOISE_FRACTIONS = np.array([0.15, 0.15, 0.15, 0])  # of `MAX_JOINT_STEP`
LINK_LENGTH = 0.2  # meters, of each of the two links
GRIPPER_CLOSED = 0
GRIPPER_OPEN = 100

DISC_REGIONS = {
    "left": ((-0.15, 0.18), (-0.04, 0.32)),
    "right": ((0.04, 0.18), (0.15, 0.32)),
}
DISC_RADIUS = 0.018  # meters
DISC_OPENING = 45  # percent, at which the fingers stall on a disc
GRASP_RADIUS = 0.015  # meters from the gripper to a disc's center
GRASP_HEIGHT = 15  # millimeters
SUCCESS_HEIGHT = 60  # millimeters
CLOSING_RADIUS = 0.6 * GRASP_RADIUS  # within which the expert closes the fingers
APPROACH_RANGE = (0.015, 0.06)  # meters from the disc, over which the expert's height rises to `APPROACH_HEIGHT`
APPROACH_HEIGHT = 60  # millimeters

DISTRACTOR_COUNT = 4
DISTRACTOR_REGION = ((-0.2, 0.12), (0.2, 0.38))
MIN_DISTRACTOR_DISTANCE = 0.05  # meters from each disc
PLACEMENT_ATTEMPTS = 64

CAMERA = "observation.images.top"
IMAGE_HEIGHT = 96
IMAGE_WIDTH = 128
IMAGE_SHAPE = (IMAGE_HEIGHT, IMAGE_WIDTH, 3)
SUPERSAMPLING = 2
PIXELS_PER_METER = 230
VIEW_CENTER = np.array([0, 0.22])
MAX_CAMERA_ANGLE = 0.4  # radians
PIXEL_NOISE_STD = 3
TABLE_COLOR_RANGE = (90, 170)
TEXTURE_STD = 14
TEXTURE_SHAPE = (6, 24, 1)
# Radii in the image, relative to a disc's.
DISTRACTOR_RELATIVE_RADIUS = 1.2
CLOSED_GRIPPER_RELATIVE_RADIUS = 0.6


class Scara(gym.Env):
    """Lift either of two identical discs. The state is the joint positions, and an action is their absolute targets.

    Args:
        variant: The seed of the colors, the table's texture and the camera's rotation.
        render_mode: Gymnasium's render mode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    task_description = "pick up a disc"
    modes = tuple(DISC_REGIONS)
    jostle = ACTION_NOISE_FRACTIONS * MAX_JOINT_STEP

    def __init__(self, variant: int = 0, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        image_space = gym.spaces.Box(0, 255, IMAGE_SHAPE, np.uint8)
        state_space = gym.spaces.Box(JOINT_LOW, JOINT_HIGH)
        self.observation_space = gym.spaces.Dict({CAMERA: image_space, STATE: state_space})
        self.action_space = gym.spaces.Box(JOINT_LOW, JOINT_HIGH)
        self.feature_names = {STATE: JOINT_NAMES, ACTION: JOINT_NAMES, PLAN: ["x", "y"]}

        rng = np.random.default_rng(variant)
        self.disc_color, *self.distractor_colors = _sample_colors(rng, 1 + DISTRACTOR_COUNT)
        self.camera_rotation = _sample_camera_rotation(rng)
        self.background = _sample_background(rng)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        self.joints = HOME + self.np_random.uniform(-MAX_HOME_OFFSET, MAX_HOME_OFFSET)
        self.discs = {mode: self.np_random.uniform(*region) for mode, region in DISC_REGIONS.items()}
        candidates = self.np_random.uniform(*DISTRACTOR_REGION, (PLACEMENT_ATTEMPTS, 2))
        offsets = candidates[:, None] - list(self.discs.values())
        disc_distances = np.linalg.norm(offsets, axis=-1).min(axis=1)
        self.distractors = candidates[disc_distances > MIN_DISTRACTOR_DISTANCE][:DISTRACTOR_COUNT]
        self.held_disc: str | None = None
        self.executed_mode: str | None = None
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict[str, Any]]:
        was_open = self._is_open()
        targets = np.clip(action, JOINT_LOW, JOINT_HIGH)
        self.joints = self.joints + np.clip(targets - self.joints, -MAX_JOINT_STEP, MAX_JOINT_STEP)
        gripper_position = self._compute_link_ends()[-1]
        if self._is_open():
            self.held_disc = None
        elif was_open and self._is_lowered():
            self.held_disc = self._find_graspable_disc(gripper_position)
        if self.held_disc is not None:
            self.joints[GRIPPER_JOINT] = DISC_OPENING
            self.discs[self.held_disc] = gripper_position
            self.executed_mode = self.held_disc
        is_success = bool(self.held_disc is not None and self.joints[LIFT_JOINT] > SUCCESS_HEIGHT)
        info = {"is_success": is_success, "executed_mode": self.executed_mode}
        return self._get_observation(), float(is_success), is_success, False, info

    def expert(self, mode: str) -> Float[np.ndarray, "4"]:
        """Return the next joint targets that execute `mode`. The arm moves along a straight line in joint space."""
        motion = self._compute_goal_joints(mode) - self.joints
        required_steps = np.abs(motion[ARM_JOINTS] / MAX_JOINT_STEP[ARM_JOINTS]).max()
        motion[ARM_JOINTS] /= max(1, required_steps)
        max_lift_step = MAX_JOINT_STEP[LIFT_JOINT]
        motion[LIFT_JOINT] = np.clip(motion[LIFT_JOINT], -max_lift_step, max_lift_step)
        return (self.joints + motion).astype(np.float32)

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        """Return the (x, y) of the disc of `mode`."""
        return self.discs[mode].astype(np.float32)

    def project_plans(self, plans: Float[np.ndarray, "k plan"]) -> Float[np.ndarray, "k 2"]:
        """Return the (column, row) in the image of each plan's (x, y). A pixel's center has integer coordinates."""
        canvas_points = np.array([self._project_point(plan) for plan in plans])
        return (canvas_points + 0.5) / SUPERSAMPLING - 0.5

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        canvas = self.background.copy()
        draw = ImageDraw.Draw(canvas)
        radius = DISC_RADIUS * PIXELS_PER_METER * SUPERSAMPLING
        distractors = zip(self.distractors, self.distractor_colors, strict=False)
        for side_count, (position, color) in enumerate(distractors, start=3):
            bounding_circle = (*self._project_point(position), DISTRACTOR_RELATIVE_RADIUS * radius)
            draw.regular_polygon(bounding_circle, side_count, fill=color)
        for position in self.discs.values():
            draw.circle(self._project_point(position), radius, self.disc_color, outline="black")

        link_ends = [self._project_point(point) for point in self._compute_link_ends()]
        draw.line(link_ends, fill="dimgray", width=round(radius), joint="curve")
        open_fraction = self.joints[GRIPPER_JOINT] / GRIPPER_OPEN
        gripper_radius = radius * (CLOSED_GRIPPER_RELATIVE_RADIUS + open_fraction)
        draw.circle(link_ends[-1], gripper_radius, outline="white", width=SUPERSAMPLING)
        return np.array(canvas.reduce(SUPERSAMPLING))

    def _get_observation(self) -> dict[str, np.ndarray]:
        noisy_image = self.render() + self.np_random.normal(0, PIXEL_NOISE_STD, IMAGE_SHAPE)
        image = noisy_image.clip(0, 255).astype(np.uint8)
        return {CAMERA: image, STATE: self.joints.astype(np.float32)}

    def _is_open(self) -> bool:
        return self.joints[GRIPPER_JOINT] > DISC_OPENING

    def _is_lowered(self) -> bool:
        return self.joints[LIFT_JOINT] < GRASP_HEIGHT

    def _find_graspable_disc(self, gripper_position: np.ndarray) -> str | None:
        for mode, disc_position in self.discs.items():
            if np.linalg.norm(disc_position - gripper_position) < GRASP_RADIUS:
                return mode
        return None

    def _compute_goal_joints(self, mode: str) -> Float[np.ndarray, "4"]:
        if self.held_disc is not None:
            return np.array([*self.joints[ARM_JOINTS], JOINT_HIGH[LIFT_JOINT], GRIPPER_CLOSED])
        disc_position = self.discs[mode]
        distance = np.linalg.norm(disc_position - self._compute_link_ends()[-1])
        height = np.interp(distance, APPROACH_RANGE, [0, APPROACH_HEIGHT])
        should_close = distance < CLOSING_RADIUS and self._is_lowered() and self._is_open()
        opening = GRIPPER_CLOSED if should_close else GRIPPER_OPEN
        return np.array([*_solve_joint_angles(disc_position), height, opening])

    def _compute_link_ends(self) -> Float[np.ndarray, "3 2"]:
        """Return the (x, y) of the base, the elbow and the gripper."""
        angles = np.radians(self.joints[ARM_JOINTS].cumsum())
        links = LINK_LENGTH * np.column_stack([np.cos(angles), np.sin(angles)])
        return np.vstack([np.zeros(2), links.cumsum(axis=0)])

    def _project_point(self, point: np.ndarray) -> tuple[float, float]:
        """Return the (column, row) of an (x, y) on the supersampled canvas."""
        image_center = [IMAGE_WIDTH / 2, IMAGE_HEIGHT / 2]
        column, row = self.camera_rotation @ (point - VIEW_CENTER) * PIXELS_PER_METER + image_center
        return SUPERSAMPLING * column, SUPERSAMPLING * row


def _sample_colors(rng: np.random.Generator, color_count: int) -> list[str]:
    """Return Pillow colors with evenly spaced hues, in random order."""
    first_hue = rng.uniform(0, 360)
    hue_offsets = 360 * rng.permutation(color_count) / color_count
    hues = (first_hue + hue_offsets) % 360
    return [f"hsv({hue:.0f},75%,85%)" for hue in hues]


def _sample_camera_rotation(rng: np.random.Generator) -> Float[np.ndarray, "2 2"]:
    """Return a rotation that also reverses y, since image rows increase downward."""
    angle = rng.uniform(-MAX_CAMERA_ANGLE, MAX_CAMERA_ANGLE)
    cosine = np.cos(angle)
    sine = np.sin(angle)
    return np.array([[cosine, sine], [sine, -cosine]])


def _sample_background(rng: np.random.Generator) -> Image.Image:
    table_color = rng.uniform(*TABLE_COLOR_RANGE, 3)
    texture = table_color + rng.normal(0, TEXTURE_STD, TEXTURE_SHAPE)
    canvas_size = (SUPERSAMPLING * IMAGE_WIDTH, SUPERSAMPLING * IMAGE_HEIGHT)
    return Image.fromarray(texture.astype(np.uint8)).resize(canvas_size)


def _solve_joint_angles(point: np.ndarray) -> Float[np.ndarray, "2"]:
    """Return the shoulder and elbow angles, in degrees, that put the gripper above `point`."""
    half_elbow_angle = np.arccos(np.linalg.norm(point) / (2 * LINK_LENGTH))
    shoulder_angle = np.arctan2(point[1], point[0]) - half_elbow_angle
    return np.degrees([shoulder_angle, 2 * half_elbow_angle])
