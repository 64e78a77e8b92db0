"""A puck to sweep into either far corner. Lengths are in meters."""

import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, push
from gpl_tasks.tabletop import DECAL_HALF_HEIGHT, DISTURBED, GREEN, GREY, VISUAL_ONLY, YELLOW, Tabletop

PUCK_REGION = ((-0.04, -0.05), (0.04, 0))
PUCK_RADIUS = 0.024
PUCK_HALF_HEIGHT = 0.012
CORNERS = {
    "left-corner": np.array([-0.11, 0.09]),
    "right-corner": np.array([0.11, 0.09]),
}
CORNER_RADIUS = 0.04
LIP_X_DISTANCE = 0.082  # from the table's center line
LIP_Y = 0.058
LIP_HALF_SIZES = (0.065, 0.004, 0.012)
MIN_PROGRESS = 0.02  # toward a corner, before that counts as the executed mode
HEIGHT_TOLERANCE = 0.003
LIP_LANDMARK_SCALE = 0.05


class Sweep(Tabletop):
    """Slide the puck's center onto a green disc. A plan is the (x, y) of the puck, and then that of the corner.

    Under `lip`, a ridge blocks the path to one corner.

    Attributes:
        lip: The side of the ridge: -1 for the left corner, 1 for the right, or 0 if there is none.
    """

    task_description = "sweep the puck to a corner"
    instructions = {name: f"sweep the puck to the {name.replace('-', ' ')}" for name in CORNERS}  # noqa: RUF012
    shifts = ("lip", *DISTURBED)
    plan_names = ("puck.x", "puck.y", "corner.x", "corner.y")
    home = (0.0, -0.05, 0.09)

    def arrange(self) -> None:
        self.add_target("puck", PUCK_REGION, (PUCK_RADIUS, PUCK_HALF_HEIGHT), YELLOW)
        for name, position in CORNERS.items():
            self.add(name, position, (CORNER_RADIUS, DECAL_HALF_HEIGHT), GREEN, **VISUAL_ONLY)
        self.lip = 0
        if self.shift == "lip":
            self.lip = int(self.np_random.choice([-1, 1]))
            lip_position = (self.lip * LIP_X_DISTANCE, LIP_Y)
            self.add("lip", lip_position, LIP_HALF_SIZES, GREY, yaw=-self.lip * np.pi / 4)

    def judge(self) -> bool:
        """The executed mode is the corner nearest to the puck, once the puck has approached it by `MIN_PROGRESS`."""
        distances = {name: float(np.linalg.norm(self.place("puck") - corner)) for name, corner in CORNERS.items()}
        nearest_corner = min(distances, key=distances.__getitem__)
        distance = distances[nearest_corner]
        initial_distance = np.linalg.norm(self.model.body("puck").pos[:2] - CORNERS[nearest_corner])
        if distance < initial_distance - MIN_PROGRESS:
            self.executed = nearest_corner
        return distance < CORNER_RADIUS and self.rise("puck") < HEIGHT_TOLERANCE

    def expert(self, mode: str) -> Action:
        return push(self, "puck", CORNERS[mode])

    def plan(self, mode: str) -> Float[np.ndarray, "4"]:
        return np.array([*self.place("puck"), *CORNERS[mode]], np.float32)

    def landmarks(self) -> list[float]:
        return [*self.place("puck"), 0, 0, 0, 0, 0, LIP_LANDMARK_SCALE * self.lip]
