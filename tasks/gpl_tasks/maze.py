"""A wall with two doors between the gripper and its goal. Lengths are in meters."""

from itertools import batched

import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, move_toward
from gpl_tasks.tabletop import DECAL_HALF_HEIGHT, GREEN, GREY, VISUAL_ONLY, Tabletop

SIDE_SIGNS = {"left": -1, "right": 1}
WALL_Y_RANGE = (-0.01, 0.03)
WALL_HALF_LENGTH = 0.3
WALL_HALF_DEPTH = 0.012
WALL_HALF_HEIGHT = 0.016
DOOR_HALF_WIDTH = 0.028
DOOR_X_DISTANCE_RANGE = (0.06, 0.12)  # from the table's center line
GOAL_REGION = ((-0.06, 0.095), (0.06, 0.12))
GOAL_RADIUS = 0.025
TRANSPARENT = (1, 1, 1, 0)
WALL_CLEARANCE = 0.042  # from the wall's center line, where the fingers can move along it
EXIT_TOLERANCE = 0.014  # Within this of `WALL_CLEARANCE` behind the wall, the expert turns to the goal.
# As the x distance to the door grows over this range, the expert's target moves from behind the wall to before it.
DOOR_ALIGNMENT_RANGE = (0.012, 0.03)


class Maze(Tabletop):
    """Reach the goal through either door, since the gripper cannot rise over the wall. A plan is the door's (x, y).

    Under `left-forbidden`, an invisible glass pane blocks the left door.
    """

    task_description = "go to the goal"
    instructions = {side: f"go to the goal by the {side} door" for side in SIDE_SIGNS}  # noqa: RUF012
    shifts = ("left-forbidden",)
    home = (0.0, -0.1, 0.02)
    max_height = 0.025
    initial_gap = 0

    def arrange(self) -> None:
        wall_y = self.np_random.uniform(*WALL_Y_RANGE)
        self.door_positions = {}
        for side, sign in SIDE_SIGNS.items():
            door_x = sign * self.np_random.uniform(*DOOR_X_DISTANCE_RANGE)
            self.door_positions[side] = np.array([door_x, wall_y])
        self._add_wall(wall_y)

        goal_position = self.np_random.uniform(*GOAL_REGION)
        self.add("goal", goal_position, (GOAL_RADIUS, DECAL_HALF_HEIGHT), GREEN, **VISUAL_ONLY)
        if self.shift == "left-forbidden":
            half_sizes = (DOOR_HALF_WIDTH, WALL_HALF_DEPTH, WALL_HALF_HEIGHT)
            self.add("glass", self.door_positions["left"], half_sizes, TRANSPARENT)

    def judge(self) -> bool:
        """The executed mode is the last door that the fingers were in."""
        for side, door_position in self.door_positions.items():
            door_distances = np.abs(self.gripper[:2] - door_position)
            if (door_distances < DOOR_HALF_WIDTH).all():
                self.executed = side
        goal_distance = np.linalg.norm(self.gripper[:2] - self.place("goal"))
        return bool(goal_distance < GOAL_RADIUS)

    def expert(self, mode: str) -> Action:
        door_x, door_y = self.door_positions[mode]
        gripper_x, gripper_y = self.gripper[:2]
        height = self.home[2]
        if gripper_y > door_y + WALL_CLEARANCE - EXIT_TOLERANCE:
            return move_toward(self, [*self.place("goal"), height])
        y_offset = np.interp(abs(gripper_x - door_x), DOOR_ALIGNMENT_RANGE, [WALL_CLEARANCE, -WALL_CLEARANCE])
        return move_toward(self, [door_x, door_y + y_offset, height])

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        return self.door_positions[mode].astype(np.float32)

    def landmarks(self) -> list[float]:
        return [*self.door_positions["left"], *self.place("goal"), *self.door_positions["right"]]

    def _add_wall(self, wall_y: float) -> None:
        """Add the three wall segments that the doors separate."""
        segment_ends = [-WALL_HALF_LENGTH]
        for door_x, _ in self.door_positions.values():
            segment_ends += [door_x - DOOR_HALF_WIDTH, door_x + DOOR_HALF_WIDTH]
        segment_ends.append(WALL_HALF_LENGTH)
        for index, (start_x, end_x) in enumerate(batched(segment_ends, 2)):
            center = ((start_x + end_x) / 2, wall_y)
            half_sizes = ((end_x - start_x) / 2, WALL_HALF_DEPTH, WALL_HALF_HEIGHT)
            self.add(f"wall{index}", center, half_sizes, GREY)
