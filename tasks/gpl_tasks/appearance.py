"""Scene variants: a seeded appearance for a tabletop task. It changes the images, but not the physics."""

import colorsys
from dataclasses import dataclass
from typing import Self

import mujoco
import numpy as np
from jaxtyping import Float

VARIANT_STREAM = 7919  # separates a variant's random numbers from those of the scene with the same seed
MAX_AZIMUTH = np.radians(40)
ELEVATION_RANGE = np.radians([46, 64])
DISTANCE_RANGE = (0.6, 0.68)  # meters from the camera to the point that it looks at
MAX_TARGET_OFFSET = 0.015  # meters from the table's center to that point
TARGET_HEIGHT = 0.03  # meters from the table to that point
DISTRACTOR_COUNT = 4
DISTRACTOR_REGION = np.array([0.15, 0.12])  # half sizes, in meters
HALF_WIDTH_RANGE = (0.011, 0.021)  # meters
HALF_HEIGHT_RANGE = (0.005, 0.02)
MIN_CLEARANCE = 0.012  # meters between a distractor and any other object, at the start of an episode
SAMPLING_ATTEMPTS = 64
CYLINDER_PROBABILITY = 0.5
MIN_HUE_DISTANCE = 0.08  # of a full turn, from the table and each distractor to each of the task's colors
TASK_HUES = np.array([0.01, 0.13, 0.37])  # red, yellow and green, before the hue shift
COLOR_SCALE_RANGE = (0.75, 1.05)  # of the saturation and the value of the task's colors
TABLE_SATURATION_RANGE = (0.05, 0.45)
TABLE_VALUE_RANGE = (0.4, 0.9)
DISTRACTOR_SATURATION_RANGE = (0.5, 0.95)
DISTRACTOR_VALUE_RANGE = (0.5, 0.95)

type Color = tuple[float, float, float, float]


@dataclass(frozen=True)
class Distractor:
    """A visible object that never collides, so that the scripted experts need not avoid it."""

    is_cylinder: bool
    half_size: tuple[float, float, float]
    color: Color


@dataclass(frozen=True)
class Appearance:
    """The colors, distractors and camera pose that are constant over a variant's episodes."""

    hue_shift: float
    saturation_scale: float
    value_scale: float
    table_color: Color
    distractors: tuple[Distractor, ...]
    camera_position: Float[np.ndarray, "3"]
    camera_quaternion: Float[np.ndarray, "4"]

    @classmethod
    def from_seed(cls, variant: int) -> Self:
        """Return the appearance of the variant whose seed is `variant`."""
        rng = np.random.default_rng([VARIANT_STREAM, variant])
        hue_shift = rng.random()
        saturation_scale, value_scale = rng.uniform(*COLOR_SCALE_RANGE, 2)
        table_color = _sample_color(rng, hue_shift, TABLE_SATURATION_RANGE, TABLE_VALUE_RANGE)
        distractors = tuple(_sample_distractor(rng, hue_shift) for _ in range(DISTRACTOR_COUNT))
        position, quaternion = _sample_camera_pose(rng)
        return cls(hue_shift, saturation_scale, value_scale, table_color, distractors, position, quaternion)

    def set_background(self, scene: mujoco.MjSpec) -> None:
        """Set the table's color and the camera's pose in a scene that has no objects yet."""
        scene.worldbody.first_geom().rgba = self.table_color
        camera = scene.worldbody.first_camera()
        camera.pos = self.camera_position
        camera.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
        camera.quat = self.camera_quaternion

    def set_foreground(self, scene: mujoco.MjSpec, bodies: list[mujoco.MjsBody], rng: np.random.Generator) -> None:
        """Recolor the task's `bodies`, and add the distractors at random positions around them."""
        for body in bodies:
            for geom in body.geoms:
                geom.rgba = self._shift_color(geom.rgba)
        positions = [body.pos[:2] for body in bodies]
        radii = [float(np.linalg.norm(body.geoms[0].size[:2])) for body in bodies]
        for distractor in self.distractors:
            radius = float(np.linalg.norm(distractor.half_size[:2]))
            position = _sample_free_position(rng, np.array(positions), np.array(radii) + radius)
            _add_distractor(scene, distractor, position, yaw_degrees=rng.uniform(0, 180))
            positions.append(position)
            radii.append(radius)

    def _shift_color(self, color: np.ndarray) -> Color:
        hue, saturation, value = colorsys.rgb_to_hsv(*color[:3])
        shifted_hue = (hue + self.hue_shift) % 1
        scaled_saturation = min(1, saturation * self.saturation_scale)
        scaled_value = min(1, value * self.value_scale)
        return *colorsys.hsv_to_rgb(shifted_hue, scaled_saturation, scaled_value), color[3]


def _sample_color(
    rng: np.random.Generator, hue_shift: float, saturation_range: tuple[float, float], value_range: tuple[float, float]
) -> Color:
    """Return a color whose hue is at least `MIN_HUE_DISTANCE` from each of the task's."""
    hues = rng.random(SAMPLING_ATTEMPTS)
    circular_differences = (hues[:, None] - TASK_HUES + 0.5) % 1 - 0.5
    circular_distances = np.abs(circular_differences).min(axis=1)
    hue = hues[circular_distances.clip(max=MIN_HUE_DISTANCE).argmax()]
    shifted_hue = (hue + hue_shift) % 1
    saturation = rng.uniform(*saturation_range)
    value = rng.uniform(*value_range)
    return *colorsys.hsv_to_rgb(shifted_hue, saturation, value), 1


def _sample_distractor(rng: np.random.Generator, hue_shift: float) -> Distractor:
    half_width, half_depth = rng.uniform(*HALF_WIDTH_RANGE, 2)
    half_height = rng.uniform(*HALF_HEIGHT_RANGE)
    color = _sample_color(rng, hue_shift, DISTRACTOR_SATURATION_RANGE, DISTRACTOR_VALUE_RANGE)
    is_cylinder = rng.random() < CYLINDER_PROBABILITY
    return Distractor(is_cylinder, (half_width, half_depth, half_height), color)


def _sample_camera_pose(rng: np.random.Generator) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, "4"]]:
    azimuth = rng.uniform(-MAX_AZIMUTH, MAX_AZIMUTH)
    elevation = rng.uniform(*ELEVATION_RANGE)
    target = np.array([*rng.uniform(-MAX_TARGET_OFFSET, MAX_TARGET_OFFSET, 2), TARGET_HEIGHT])
    # A MuJoCo camera looks along its negative z axis, with x to the right and y up.
    back = np.array(
        [
            np.sin(azimuth) * np.cos(elevation),
            -np.cos(azimuth) * np.cos(elevation),
            np.sin(elevation),
        ]
    )
    right = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    up = np.cross(back, right)
    rotation = np.column_stack([right, up, back])
    quaternion = np.empty(4)
    mujoco.mju_mat2Quat(quaternion, rotation.ravel())
    position = target + rng.uniform(*DISTANCE_RANGE) * back
    return position, quaternion


def _sample_free_position(
    rng: np.random.Generator,
    object_positions: Float[np.ndarray, "object 2"],
    contact_distances: Float[np.ndarray, "object"],
) -> Float[np.ndarray, "2"]:
    """Return the first random position with `MIN_CLEARANCE`, or the one with the most clearance."""
    candidates = rng.uniform(-DISTRACTOR_REGION, DISTRACTOR_REGION, (SAMPLING_ATTEMPTS, 2))
    distances = np.linalg.norm(candidates[:, None] - object_positions.reshape(-1, 2), axis=-1)
    clearances = (distances - contact_distances).min(axis=1, initial=MIN_CLEARANCE)
    return candidates[clearances.argmax()]


def _add_distractor(scene: mujoco.MjSpec, distractor: Distractor, position: np.ndarray, yaw_degrees: float) -> None:
    half_width, half_depth, half_height = distractor.half_size
    body = scene.worldbody.add_body(pos=[*position, half_height], euler=[0, 0, yaw_degrees])
    geom = body.add_geom(size=[half_width, half_depth, half_height], rgba=distractor.color, contype=0, conaffinity=0)
    geom.type = mujoco.mjtGeom.mjGEOM_BOX
    if distractor.is_cylinder:
        geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
        geom.size = [half_width, half_height, 0]
