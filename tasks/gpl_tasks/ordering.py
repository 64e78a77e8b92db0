"""Three buttons to press in any order. Lengths are in meters."""

from itertools import permutations

import mujoco
import numpy as np
from jaxtyping import Float

from gpl_tasks.skills import Action, move_toward
from gpl_tasks.tabletop import GREEN, GREY, Tabletop

BUTTON_REGIONS = {
    "left": ((-0.13, -0.08), (-0.08, 0.08)),
    "middle": ((-0.02, -0.08), (0.02, 0.08)),
    "right": ((0.08, -0.08), (0.13, 0.08)),
}
BUTTON_RADIUS = 0.02
BUTTON_HALF_HEIGHT = 0.014
BUTTON_TRAVEL = 0.006  # at which a button counts as pressed
BUTTON_SPRING = {"stiffness": 100, "damping": 5}
GRIPPER_COLLISION_MASK = 2  # the `contype` of the gripper's geoms
# As the horizontal distance to the button grows over `APPROACH_RANGE`, the gripper rises from one height to the other.
APPROACH_RANGE = (0.012, 0.035)
PRESS_HEIGHT = 0.022
TRAVEL_HEIGHT = 0.06
LANDMARK_FLAG = 0.05  # for a button that is pressed


class Ordering(Tabletop):
    """Press all three buttons. A pressed button turns gray. A plan is the (x, y) of each, in the order of pressing."""

    task_description = "press the buttons"
    instructions = {  # noqa: RUF012
        "-".join(order): f"press {' '.join(order)}" for order in permutations(BUTTON_REGIONS)
    }
    shifts = ()
    plan_names = ("first.x", "first.y", "second.x", "second.y", "third.x", "third.y")
    home = (0.0, 0.0, 0.08)
    initial_gap = 0

    def arrange(self) -> None:
        self.pressed_buttons: list[str] = []
        for name, region in BUTTON_REGIONS.items():
            position = self.np_random.uniform(*region)
            size = (BUTTON_RADIUS, BUTTON_HALF_HEIGHT)
            # A button collides only with the gripper, and sinks into the table against a spring.
            button = self.add(name, position, size, GREEN, contype=0, conaffinity=GRIPPER_COLLISION_MASK)
            button.gravcomp = 1
            button.add_joint(type=mujoco.mjtJoint.mjJNT_SLIDE, axis=[0, 0, 1], **BUTTON_SPRING)

    def judge(self) -> bool:
        """The executed mode is the order of pressing, once every button is pressed."""
        for name in BUTTON_REGIONS:
            if name not in self.pressed_buttons and self.rise(name) < -BUTTON_TRAVEL:
                self.pressed_buttons.append(name)
                self.model.geom(name).rgba[:] = GREY
        if len(self.pressed_buttons) == len(BUTTON_REGIONS):
            self.executed = "-".join(self.pressed_buttons)
        return self.executed is not None

    def expert(self, mode: str) -> Action:
        next_button = next(name for name in mode.split("-") if name not in self.pressed_buttons)
        position = self.place(next_button)
        distance = np.linalg.norm(position - self.gripper[:2])
        height = np.interp(distance, APPROACH_RANGE, [PRESS_HEIGHT, TRAVEL_HEIGHT])
        return move_toward(self, [*position, height])

    def plan(self, mode: str) -> Float[np.ndarray, "6"]:
        positions = [self.place(name) for name in mode.split("-")]
        return np.concatenate(positions, dtype=np.float32)

    def landmarks(self) -> list[float]:
        positions = self.plan("-".join(BUTTON_REGIONS))
        flags = [LANDMARK_FLAG if name in self.pressed_buttons else 0.0 for name in BUTTON_REGIONS]
        return [*positions, *flags]
