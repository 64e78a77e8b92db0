"""Two identical cubes, and an instruction that names neither. Lengths are in meters and angles in radians."""

import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, pick
from gpl_tasks.tabletop import DISTURBED, OFFSCREEN_DISTANCE, RED, Region, Tabletop, Vector

SIDE_SIGNS = {"left": -1, "right": 1}
CUBE_HALF_SIZES = (0.016, 0.016, 0.016)
LARGE_CUBE_HALF_SIZES = (0.043, 0.043, 0.022)
X_DISTANCE_RANGE = (0.04, 0.12)  # from the table's center line
LARGE_X_DISTANCE_RANGE = (0.08, 0.12)
MAX_CUBE_Y = 0.08
MAX_CUBE_YAW = 0.3
SUCCESS_HEIGHT = 0.054
SLIP_PROBABILITIES = {"left": 0.8, "right": 0.1}
NORMAL_FRICTION = 1.0
SLIPPERY_FRICTION = 0.005
TORSIONAL_FRICTION = 0.005
LANDMARK_FLAG = 0.05  # positive for a cube that is too large, and negative for one that is removed


class TwoCubes(Tabletop):
    """Lift either cube. A plan is the (x, y) of the cube to lift.

    Under `left-unreliable`, a cube may be too slippery to hold, with no visible difference. Under `too-large`, one
    cube is wider than the open fingers.

    Attributes:
        large: The mode whose cube is too large, or None.
    """

    task_description = "pick up a cube"
    instructions = {side: f"pick up the {side} cube" for side in SIDE_SIGNS}  # noqa: RUF012
    shifts: tuple[str, ...] = ("left-unreliable", "too-large", *DISTURBED)

    def arrange(self) -> None:
        self.large = self.np_random.choice(self.modes) if self.shift == "too-large" else None
        for side in self.modes:
            is_large = side == self.large
            yaw, uniform_sample = self.np_random.uniform([-MAX_CUBE_YAW, 0], [MAX_CUBE_YAW, 1])
            is_slippery = self.shift == "left-unreliable" and uniform_sample < SLIP_PROBABILITIES[side]
            sliding_friction = SLIPPERY_FRICTION if is_slippery else NORMAL_FRICTION
            half_sizes = LARGE_CUBE_HALF_SIZES if is_large else CUBE_HALF_SIZES
            self.add_cube(side, get_cube_region(side, is_large), half_sizes, yaw, sliding_friction)

    def add_cube(self, mode: str, region: Region, half_sizes: Vector, yaw: float, sliding_friction: float) -> None:
        """Add the cube of `mode` at a random position in `region`."""
        friction = [sliding_friction, TORSIONAL_FRICTION, 0]
        # With the higher priority, the cube's friction determines that of its contacts.
        self.add_target(mode, region, half_sizes, RED, yaw, priority=1, friction=friction)

    def judge(self) -> bool:
        """The executed mode is the cube that was lifted or, if none was, the first that was touched."""
        for side in self.modes:
            if not self.count_finger_contacts(side):
                continue
            if self.is_grasped(side) and self.rise(side) > SUCCESS_HEIGHT:
                self.executed = side
                return True
            if self.executed is None:
                self.executed = side
        return False

    def expert(self, mode: str) -> Action:
        """If the requested cube has been removed, the expert lifts the other."""
        side = next(side for side in (mode, *self.modes) if not self._is_removed(side))
        return pick(self, side)

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        return self.place(mode).astype(np.float32)

    def landmarks(self) -> list[float]:
        positions: list[float] = []
        flags = []
        for side in self.modes:
            is_removed = self._is_removed(side)
            positions.extend([np.nan, np.nan] if is_removed else self.place(side))
            flag_sign = int(side == self.large) - int(is_removed)
            flags.append(LANDMARK_FLAG * flag_sign)
        return [*positions, 0, 0, *flags]

    def _is_removed(self, side: str) -> bool:
        return self.place(side)[0] > OFFSCREEN_DISTANCE / 2


def get_cube_region(side: str, is_large: bool) -> Region:
    """Return the region of the table in which the cube on `side` starts."""
    distance_range = LARGE_X_DISTANCE_RANGE if is_large else X_DISTANCE_RANGE
    min_x, max_x = sorted(SIDE_SIGNS[side] * distance for distance in distance_range)
    return (min_x, -MAX_CUBE_Y), (max_x, MAX_CUBE_Y)
