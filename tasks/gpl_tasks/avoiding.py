"""A 2-D obstacle course with 24 routes, after the Avoiding task of D3IL (Jia et al., ICLR 2024).

The geometry is the benchmark's. The arm is replaced by a damped spring on each axis, which is updated 3 times a step:

    velocity ← VELOCITY_RETENTION * velocity + STIFFNESS * (target - position)
    position ← position + velocity

The four constants are a least-squares fit to the benchmark's 96 demos, at one update for each recorded frame.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from string import ascii_lowercase
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from gpl.errors import ConfigError
from gpl.task import ACTION, PLAN, STATE
from gpl.utils.mode_names import join_decisions
from gpl.utils.validation import match_choice

type Point = Float[np.ndarray, "2"]

# Lengths are in meters.
START = np.array([0.525, -0.28])
FINISH_Y = 0.35
ROD_RADIUS = 0.01
WORKSPACE_LOW = np.array([0.1, -0.35])
WORKSPACE_HIGH = np.array([0.9, 0.55])
HALF_CYLINDER_SPACING = 0.075

SUBSTEP_COUNT = 3
STIFFNESS = np.array([0.1705, 0.0559])
VELOCITY_RETENTION = np.array([0.7214, 0.8941])
MAX_TARGET_STEP = 0.0375  # on each axis
DEFAULT_OPEN_GAPS = ("1b", "2a", "2c", "3b", "3d")

EXPERT_SPEED = 0.01  # per substep
EXPERT_POSITION_GAIN = 0.15  # per substep
EXPERT_VELOCITY_GAIN = 0.2  # per substep
EXPERT_ALIGNMENT_TOLERANCE = 0.035  # from a gap's x, within which the expert enters it
EXPERT_ENTRY_DISTANCE = 0.075  # before a row
EXPERT_EXIT_DISTANCE = 0.035  # after a row

CAMERA = "observation.images.top"
IMAGE_SIZE = 64
SUPERSAMPLING = 4
VIEW_TOP_LEFT = np.array([0.05, 0.55])
VIEW_WIDTH = 0.9
DRAWN_ROD_RADIUS = 0.02  # At its true radius the rod would cover less than two pixels.


@dataclass(frozen=True)
class CylinderRow:
    """A row of cylinders, which is one decision. Its gaps include the two at its ends.

    Attributes:
        number: The decision's number, from 1.
        y: The y of the cylinders' centers.
        radius: The cylinders' radius.
        cylinder_xs: The x of each cylinder's center, ascending.
    """

    number: int
    y: float
    radius: float
    cylinder_xs: tuple[float, ...]

    @property
    def gaps(self) -> list[str]:
        """The names of the gaps by ascending x, such as `2a`, `2b` and `2c`."""
        letters = ascii_lowercase[: len(self.cylinder_xs) + 1]
        return [f"{self.number}{letter}" for letter in letters]

    def find_gap(self, x: float) -> str:
        """Return the gap that contains `x`."""
        return self.gaps[np.searchsorted(self.cylinder_xs, x)]

    def get_gap_x(self, gap: str) -> float:
        """Return the x of the center of `gap`."""
        return self.cylinder_xs[0] + HALF_CYLINDER_SPACING * (2 * self.gaps.index(gap) - 1)

    def is_touched(self, position: Point) -> bool:
        """Return whether a rod at `position` touches a cylinder."""
        distances = np.hypot(position[0] - np.array(self.cylinder_xs), position[1] - self.y)
        return bool(distances.min() < self.radius + ROD_RADIUS)


ROWS = (
    CylinderRow(1, y=-0.1, radius=0.03, cylinder_xs=(0.5,)),
    CylinderRow(2, y=0.08, radius=0.025, cylinder_xs=(0.425, 0.575)),
    CylinderRow(3, y=0.26, radius=0.025, cylinder_xs=(0.35, 0.5, 0.65)),
)
GAPS = tuple(gap for row in ROWS for gap in row.gaps)
ROUTES = {join_decisions(gaps): gaps for gaps in product(*(row.gaps for row in ROWS))}


def find_route(path: Float[np.ndarray, "frame 2"]) -> str | None:
    """Return the route of the gaps in which `path` first crosses each row, or None if it does not cross them all."""
    gaps = []
    for row in ROWS:
        points_beyond = path[path[:, 1] >= row.y]
        if len(points_beyond) == 0:
            return None
        gaps.append(row.find_gap(points_beyond[0, 0]))
    return join_decisions(gaps)


class Avoiding(gym.Env):
    """Move a rod past three rows of cylinders to the finish line. Any contact ends the episode as a failure.

    The state is the rod's (x, y), then its target's. An action moves the target, in units of `MAX_TARGET_STEP`.

    Args:
        shift: None, or `blocked`, under which invisible walls close every gap that is not in `open_gaps`.
        open_gaps: The gaps that `blocked` leaves open. The default leaves 4 routes.
        render_mode: Gymnasium's render mode.
        image_size: The image's width and height, in pixels.

    Attributes:
        path: The rod's position at each substep of the episode.

    Raises:
        ConfigError: If `shift` or a gap is unknown, or `open_gaps` is given without the shift.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    task_description = "cross the green line without touching a cylinder"
    modes = tuple(ROUTES)
    shifts = ("blocked",)

    def __init__(
        self,
        shift: str | None = None,
        open_gaps: Collection[str] | None = None,
        render_mode: str | None = None,
        image_size: int = IMAGE_SIZE,
    ) -> None:
        self.open_gaps = set(GAPS)
        if shift is not None:
            match_choice(shift, self.shifts, "shift")
            requested_gaps = DEFAULT_OPEN_GAPS if open_gaps is None else open_gaps
            self.open_gaps = {match_choice(gap, GAPS, "gap") for gap in requested_gaps}
        elif open_gaps is not None:
            raise ConfigError("open_gaps requires shift='blocked'.")
        self.render_mode = render_mode
        self.image_size = image_size

        image_space = gym.spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        state_space = gym.spaces.Box(-1, 1, (4,))
        self.observation_space = gym.spaces.Dict({CAMERA: image_space, STATE: state_space})
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        # Only the rod's dimensions are named as axes, so that plans and requests take them as the position.
        self.feature_names = {
            STATE: ["x", "y", "target[0]", "target[1]"],
            ACTION: ["dx", "dy"],
            PLAN: [f"gap{row.number}.x" for row in ROWS],
        }
        self.background = self._draw_background()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = START
        self.target = START
        self.velocity = np.zeros(2)
        self.path = [START]
        return self.make_observation(self.position, self.target), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict[str, Any]]:
        target_increment = MAX_TARGET_STEP * np.clip(action, -1, 1) / SUBSTEP_COUNT
        for _ in range(SUBSTEP_COUNT):
            self._simulate_substep(target_increment)
            has_collided = self._has_collided()
            is_success = bool(not has_collided and self.position[1] > FINISH_Y)
            if has_collided or is_success:
                break
        info = {"is_success": is_success, "executed_mode": find_route(np.array(self.path))}
        observation = self.make_observation(self.position, self.target)
        return observation, float(is_success), has_collided or is_success, False, info

    def expert(self, mode: str) -> Float[np.ndarray, "2"]:
        """Return the next action along the route `mode`. It inverts the spring to track a velocity."""
        waypoint_offset = self._find_waypoint(mode) - self.position
        desired_velocity = np.clip(EXPERT_POSITION_GAIN * waypoint_offset, -EXPERT_SPEED, EXPERT_SPEED)
        drag = (1 - VELOCITY_RETENTION) * desired_velocity
        correction = EXPERT_VELOCITY_GAIN * (desired_velocity - self.velocity)
        next_position = self.position + (SUBSTEP_COUNT - 1) * self.velocity
        desired_target = next_position + (drag + correction) / STIFFNESS
        action = (desired_target - self.target) / MAX_TARGET_STEP
        return action.clip(-1, 1).astype(np.float32)

    def plan(self, mode: str) -> Float[np.ndarray, "3"]:
        """Return the x of each gap of the route `mode`."""
        gap_xs = [row.get_gap_x(gap) for row, gap in zip(ROWS, ROUTES[mode], strict=True)]
        return np.array(gap_xs, np.float32)

    def render(self) -> UInt8[np.ndarray, "height width 3"]:
        return self._render_rod(self.position)

    def make_observation(self, position: Point, target: Point) -> dict[str, np.ndarray]:
        """Return the observation of a rod at `position`, which may come from a recording."""
        state = np.concatenate([position, target], dtype=np.float32)
        return {CAMERA: self._render_rod(position), STATE: state}

    def _simulate_substep(self, target_increment: Point) -> None:
        self.target = np.clip(self.target + target_increment, WORKSPACE_LOW, WORKSPACE_HIGH)
        self.velocity = VELOCITY_RETENTION * self.velocity + STIFFNESS * (self.target - self.position)
        self.position = np.clip(self.position + self.velocity, WORKSPACE_LOW, WORKSPACE_HIGH)
        self.path.append(self.position)

    def _has_collided(self) -> bool:
        """Return whether the last substep touched a cylinder, or crossed a row in a closed gap."""
        x, y = self.position
        previous_y = self.path[-2][1]
        for row in ROWS:
            has_crossed = (previous_y < row.y) != (y < row.y)
            if row.is_touched(self.position) or (has_crossed and row.find_gap(x) not in self.open_gaps):
                return True
        return False

    def _find_waypoint(self, mode: str) -> Point:
        """Return the entry of the next gap or, once the rod is aligned with that gap, a point far beyond it."""
        x, y = self.position
        for row, gap_x in zip(ROWS, self.plan(mode), strict=True):
            if y < row.y + EXPERT_EXIT_DISTANCE:
                is_aligned = abs(gap_x - x) < EXPERT_ALIGNMENT_TOLERANCE
                return np.array([gap_x, WORKSPACE_HIGH[1] if is_aligned else row.y - EXPERT_ENTRY_DISTANCE])
        return np.array([x, WORKSPACE_HIGH[1]])

    def _draw_background(self) -> Image.Image:
        canvas_size = SUPERSAMPLING * self.image_size
        canvas = Image.new("RGB", (canvas_size, canvas_size), "gainsboro")
        draw = ImageDraw.Draw(canvas)
        finish_line = [self._project_point((x, FINISH_Y)) for x in (WORKSPACE_LOW[0], WORKSPACE_HIGH[0])]
        draw.line(finish_line, "green", SUPERSAMPLING)
        for row in ROWS:
            for x in row.cylinder_xs:
                draw.circle(self._project_point((x, row.y)), row.radius * self._canvas_scale, "firebrick")
        return canvas

    def _render_rod(self, position: Point) -> UInt8[np.ndarray, "height width 3"]:
        canvas = self.background.copy()
        ImageDraw.Draw(canvas).circle(self._project_point(position), DRAWN_ROD_RADIUS * self._canvas_scale, "navy")
        return np.array(canvas.reduce(SUPERSAMPLING))

    @property
    def _canvas_scale(self) -> float:
        """The supersampled canvas's pixels per meter."""
        return SUPERSAMPLING * self.image_size / VIEW_WIDTH

    def _project_point(self, point: Point | tuple[float, float]) -> tuple[float, float]:
        """Return the (column, row) of an (x, y) on the supersampled canvas."""
        x_offset, y_offset = self._canvas_scale * (point - VIEW_TOP_LEFT)
        return x_offset, -y_offset
