"""The scene that the tabletop tasks share: a table, a floating parallel gripper and one camera.

Lengths are in meters and angles in radians.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from jaxtyping import Float

from gpl.task import ACTION, PLAN, STATE
from gpl.utils.validation import match_choice
from gpl_tasks.appearance import Appearance
from gpl_tasks.camera import RayCamera

SCENE_PATH = Path(__file__).with_name("tabletop.xml")
CAMERA = "observation.images.front"
IMAGE_SIZE = 64
FPS = 10
STATE_NAMES = ("x", "y", "z", "yaw", "gap")
ACTION_NAMES = ("dx", "dy", "dz", "dyaw", "close")
PLAN_MARKER_HEIGHT = 0.016  # at which a plan's (x, y) is projected into the image

# Indices into MuJoCo's `qpos` and `ctrl`.
POSE_JOINTS = slice(0, 4)  # x, y, z and yaw
FINGER_JOINTS = slice(4, 6)
FINGER_GEOMS = ("left_finger", "right_finger")

MAX_STEP = np.array([0.02, 0.02, 0.02, 0.3])  # along x, y and z, and about z
MAX_GAP = 0.08  # between the fingers
GRASP_GAP_RANGE = (0.005, MAX_GAP - 0.002)  # Outside it, the fingers are fully closed or fully open.
MAX_HOME_OFFSET = np.array([0.03, 0.03, 0.015])
MAX_X = 0.16
MAX_Y = 0.13
MAX_YAW = 1.6
MIN_HEIGHT = 0.012  # of the gripper

DISTURBANCES = ("calm", "hidden", "moved", "removed")
DISTURBED = (*DISTURBANCES[1:], "disturbed")  # the shifts of a task that has a movable target
MAX_DISTURBANCE_STEP = 4
REMOVAL_STEP_COUNT = 4  # until a task's only target is restored
OFFSCREEN_DISTANCE = 0.6  # along x: outside the camera's view and the gripper's workspace
MIN_DISPLACEMENT = 0.04  # of a target that is moved
DISPLACEMENT_ATTEMPTS = 64

CAMERA_BUMPED = "camera-bumped"
BUMP_ANGLE = np.radians(3)
DEFAULT_SHIFT_DIRECTION = np.pi / 4

RED = (0.88, 0.2, 0.15, 1)
GREEN = (0.2, 0.7, 0.3, 1)
YELLOW = (0.95, 0.75, 0.1, 1)
GREY = (0.45, 0.42, 0.4, 1)
OBJECT_MASS = 0.1  # kilograms
OBJECT_FRICTION = (0.4, 0.005, 1e-4)  # sliding, torsional and rolling
DECAL_HALF_HEIGHT = 2e-4  # of a flat marking
VISUAL_ONLY: dict[str, Any] = {"contype": 0, "conaffinity": 0, "mass": 0}  # for a geom that never collides

type Vector = Sequence[float] | np.ndarray
type Region = tuple[Vector, Vector]  # the minimum and the maximum (x, y)


class Tabletop(gym.Env, ABC):
    """The base class of the tabletop tasks.

    The state is the gripper's (x, y, z), yaw and finger gap, and x points to the image's right. An action is a
    translation and a rotation in units of `MAX_STEP`, then a finger command that closes the fingers if it is positive.

    Args:
        shift: One of `shifts`. Under `disturbed`, seeds cycle through `DISTURBANCES`, each at a random step.
        when: The number of steps after which the shift `hidden`, `moved` or `removed` takes effect.
        naming: A mode, whose instruction replaces `task_description`.
        render_mode: Gymnasium's render mode.
        variant: The seed of the colors, the distractors and the camera's pose, or None for the default appearance.
        image_size: The image's width and height, in pixels.
        shift_direction: For a shift that has a direction, its angle anticlockwise from the right. `camera-bumped`
            rotates the camera toward that side of its image.

    Attributes:
        task_description: The instruction, which names no mode.
        instructions: For each mode, the instruction that requests it. Its keys become `modes`.
        shifts: The valid values of `shift`.
        plan_names: The names of a plan's dimensions.
        home: The center of the gripper's initial positions.
        max_height: The gripper's maximum height.
        initial_gap: The finger gap at the start of an episode.
        executed: The mode that `judge` has detected in this episode, or None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012
    task_description: str
    instructions: dict[str, str]
    modes: tuple[str, ...]
    shifts: tuple[str, ...]
    plan_names: tuple[str, ...] = ("x", "y")
    home = (0.0, 0.0, 0.1)
    max_height = 0.16
    initial_gap = MAX_GAP

    def __init_subclass__(cls) -> None:
        cls.modes = tuple(cls.instructions)

    def __init__(
        self,
        shift: str | None = None,
        when: int = 2,
        naming: str | None = None,
        render_mode: str | None = None,
        variant: int | None = None,
        image_size: int = IMAGE_SIZE,
        shift_direction: float = DEFAULT_SHIFT_DIRECTION,
    ) -> None:
        if naming is not None:
            named_mode = match_choice(naming, self.modes, "mode")
            self.task_description = self.instructions[named_mode]
        self.shift = None if shift is None else match_choice(shift, self.shifts, "shift")
        self.shift_direction = shift_direction
        self.when = when
        self.render_mode = render_mode

        self._empty_scene = mujoco.MjSpec.from_file(str(SCENE_PATH))
        self.appearance = None if variant is None else Appearance.from_seed(variant)
        if self.appearance is not None:
            self.appearance.set_background(self._empty_scene)
        self.camera = RayCamera(self._empty_scene.compile(), "front", image_size)
        if self.shift == CAMERA_BUMPED:
            self.camera.rotate_view(BUMP_ANGLE, shift_direction)

        image_space = gym.spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        state_space = gym.spaces.Box(-2, 2, (len(STATE_NAMES),))
        self.observation_space = gym.spaces.Dict({CAMERA: image_space, STATE: state_space})
        self.action_space = gym.spaces.Box(-1, 1, (len(ACTION_NAMES),))
        self.feature_names = {
            STATE: list(STATE_NAMES),
            ACTION: list(ACTION_NAMES),
            PLAN: list(self.plan_names),
        }

    @abstractmethod
    def arrange(self) -> None:
        """Add the objects of a new episode with `add` and `add_target`, sampling from `self.np_random`."""

    @abstractmethod
    def judge(self) -> bool:
        """Update `self.executed`, and return whether the task has succeeded. Called after every step."""

    @abstractmethod
    def expert(self, mode: str) -> Float[np.ndarray, "5"]:
        """Return the next action that executes `mode` from the current state."""

    @abstractmethod
    def plan(self, mode: str) -> Float[np.ndarray, "plan"]:
        """Return the ground-truth plan of `mode`. Its dimensions are `plan_names`, and start with an x and a y."""

    @abstractmethod
    def landmarks(self) -> list[float]:
        """Return up to nine values that describe the scene, in meters or at that scale. The nanos regress them."""

    def add(self, name: str, place: Vector, size: Vector, rgba: Vector, yaw: float = 0, **geom: Any) -> mujoco.MjsBody:
        """Add a fixed object that stands on the table, and return its body.

        Args:
            name: The name of the body and of its geom.
            place: Its (x, y) position.
            size: A box's three half sizes, or an upright cylinder's radius and half height.
            rgba: Its color.
            yaw: Its rotation about z.
            geom: Attributes of the MuJoCo geom to override.
        """
        body = self.scene.worldbody.add_body(name=name, pos=[*place, size[-1]], euler=[0, 0, np.degrees(yaw)])
        self.bodies[name] = body
        is_box = len(size) == 3
        body_geom = body.add_geom(
            name=name,
            type=mujoco.mjtGeom.mjGEOM_BOX if is_box else mujoco.mjtGeom.mjGEOM_CYLINDER,
            size=list(size) if is_box else [*size, 0],
            rgba=rgba,
            mass=OBJECT_MASS,
            friction=list(OBJECT_FRICTION),
        )
        for attribute, value in geom.items():
            setattr(body_geom, attribute, value)
        return body

    def add_target(
        self, name: str, region: Region, size: Vector, rgba: Vector, yaw: float = 0, **geom: Any
    ) -> mujoco.MjsBody:
        """Add a movable object at a random position in `region`, and return its body. Disturbances act on targets.

        The other arguments are those of `add`.
        """
        self.target_regions[name] = region
        position = self.np_random.uniform(*region)
        body = self.add(name, position, size, rgba, yaw, **geom)
        body.add_freejoint(name=name)
        return body

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        initial_position = self.home + self.np_random.uniform(-MAX_HOME_OFFSET, MAX_HOME_OFFSET)
        self.steps = 0
        self.path_length = 0.0
        self.executed: str | None = None
        self.scene = self._empty_scene.copy()
        self.target_regions: dict[str, Region] = {}
        self.bodies: dict[str, mujoco.MjsBody] = {}  # MuJoCo 3.3 finds none by name until the scene is compiled.
        self.arrange()
        self._schedule_disturbance(seed)
        if self.appearance is not None:
            (distractor_rng,) = self.np_random.spawn(1)  # A variant must not change the task's random draws.
            self.appearance.set_foreground(self.scene, list(self.bodies.values()), distractor_rng)

        self.model = self.scene.compile()
        self.data = mujoco.MjData(self.model)
        for joint_values in (self.data.qpos, self.data.ctrl):
            joint_values[POSE_JOINTS] = self._clip_pose([*initial_position, 0])
            joint_values[FINGER_JOINTS] = self.initial_gap / 2
        mujoco.mj_forward(self.model, self.data)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict[str, Any]]:
        pose_change = MAX_STEP * np.clip(action[:4], -1, 1)
        self.data.ctrl[POSE_JOINTS] = self._clip_pose(self.data.qpos[POSE_JOINTS] + pose_change)
        self.data.ctrl[FINGER_JOINTS] = 0 if action[4] > 0 else MAX_GAP / 2

        previous_position = self.gripper[:2].copy()
        substep_count = round(1 / FPS / self.model.opt.timestep)
        mujoco.mj_step(self.model, self.data, substep_count)
        self.path_length += float(np.linalg.norm(self.gripper[:2] - previous_position))
        self.steps += 1
        self._apply_disturbance()
        mujoco.mj_forward(self.model, self.data)

        is_success = bool(self.judge())
        info = {"is_success": is_success, "executed_mode": self.executed, "path_length": self.path_length}
        return self.observe(), float(is_success), is_success, False, info

    def observe(self) -> dict[str, np.ndarray]:
        """Return the current observation."""
        state = np.array([*self.data.qpos[POSE_JOINTS], self.gap], np.float32)
        return {CAMERA: self.render(), STATE: state}

    def render(self) -> Any:
        return self.camera.render(self.model, self.data)

    def project_plans(self, plans: Float[np.ndarray, "k plan"]) -> Float[np.ndarray, "k 2"]:
        """Return the (column, row) in the image of each plan's first (x, y)."""
        heights = np.full(len(plans), PLAN_MARKER_HEIGHT)
        return self.camera.project_points(np.column_stack([plans[:, :2], heights]))

    @property
    def gripper(self) -> Float[np.ndarray, "3"]:
        """The position of the point between the fingertips."""
        return self.data.qpos[:3]

    @property
    def yaw(self) -> float:
        """The gripper's rotation about z."""
        return float(self.data.qpos[3])

    @property
    def gap(self) -> float:
        """The distance between the fingers."""
        return float(self.data.qpos[FINGER_JOINTS].sum())

    def place(self, name: str) -> Float[np.ndarray, "2"]:
        """Return the current (x, y) position of the object `name`."""
        return self.data.body(name).xpos[:2]

    def rise(self, name: str) -> float:
        """Return the height of the object `name` above its initial position."""
        return float(self.data.body(name).xpos[2] - self.model.body(name).pos[2])

    def count_finger_contacts(self, name: str) -> int:
        """Return the number of fingers that touch the object `name`."""
        geom_pairs = self.data.contact.geom
        involves_object = (geom_pairs == self.model.geom(name).id).any(axis=1)
        contact_geoms = geom_pairs[involves_object]
        return sum(self.model.geom(finger).id in contact_geoms for finger in FINGER_GEOMS)

    def is_grasped(self, name: str) -> bool:
        """Return whether the fingers are closed on the object `name`. Open fingers that rest on it do not count."""
        if self.count_finger_contacts(name) < len(FINGER_GEOMS):
            return False
        min_gap, max_gap = GRASP_GAP_RANGE
        is_closing = not self.data.ctrl[FINGER_JOINTS].any()
        return is_closing and min_gap < self.gap < max_gap

    def _clip_pose(self, pose: Vector) -> Float[np.ndarray, "4"]:
        """Clip the gripper's (x, y, z, yaw) to its workspace."""
        min_pose = [-MAX_X, -MAX_Y, MIN_HEIGHT, -MAX_YAW]
        max_pose = [MAX_X, MAX_Y, self.max_height, MAX_YAW]
        return np.clip(pose, min_pose, max_pose)

    def _schedule_disturbance(self, seed: int | None) -> None:
        self.disturbance = self.shift
        self.disturbance_step = self.when
        if self.shift == "disturbed":
            index = int(self.np_random.integers(len(DISTURBANCES))) if seed is None else seed
            self.disturbance = DISTURBANCES[index % len(DISTURBANCES)]
            self.disturbance_step = int(self.np_random.integers(MAX_DISTURBANCE_STEP)) + 1

    def _apply_disturbance(self) -> None:
        elapsed_steps = self.steps - self.disturbance_step
        if elapsed_steps == 0 and self.disturbance == "hidden":
            self._hide_targets()
        elif elapsed_steps == 0 and self.disturbance in ("moved", "removed"):
            self._displace_nearest_target()
        elif elapsed_steps == REMOVAL_STEP_COUNT and self.disturbance == "removed" and len(self.target_regions) == 1:
            # The task cannot succeed without its only target, so that reappears at another position.
            (name,) = self.target_regions
            self.data.joint(name).qpos[:2] = self._displaced_position

    def _hide_targets(self) -> None:
        for name in self.target_regions:
            geom_mask = self.model.geom_bodyid == self.model.body(name).id
            self.model.geom_rgba[geom_mask, 3] = 0

    def _displace_nearest_target(self) -> None:
        distances = {name: float(np.linalg.norm(self.place(name) - self.gripper[:2])) for name in self.target_regions}
        name = min(distances, key=distances.__getitem__)
        candidates = self.np_random.uniform(*self.target_regions[name], (DISPLACEMENT_ATTEMPTS, 2))
        displacements = np.linalg.norm(candidates - self.place(name), axis=1)
        # The first candidate that is far enough away, or else the farthest.
        self._displaced_position = candidates[displacements.clip(max=MIN_DISPLACEMENT).argmax()]
        is_moved = self.disturbance == "moved"
        self.data.joint(name).qpos[:2] = self._displaced_position if is_moved else (OFFSCREEN_DISTANCE, 0)
