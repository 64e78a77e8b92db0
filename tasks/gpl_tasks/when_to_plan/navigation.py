"""Navigation: continuous displacements move a point among rectangular obstacles, observed as an image."""

import gymnasium as gym
import numpy as np

from gpl_tasks.when_to_plan.grid import GridRenderer, list_cells, sample_cells
from gpl_tasks.when_to_plan.lattice import LatticeTask, Point

GRID_SIZE = 12
OBSTACLE_COUNT = 6
MAX_OBSTACLE_SIZE = 4  # Cells along each axis.


class Navigation(LatticeTask[Point]):
    """The state is the point's position, and an action is its displacement in cells."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        obstacles = rng.integers(
            low=[0, 0, 1, 1],
            high=[GRID_SIZE - 1, GRID_SIZE - 1, MAX_OBSTACLE_SIZE + 1, MAX_OBSTACLE_SIZE + 1],
            size=(OBSTACLE_COUNT, 4),
        )
        blocked = np.zeros((GRID_SIZE, GRID_SIZE), bool)
        for top, left, height, width in obstacles:
            blocked[top : top + height, left : left + width] = True
        start, goal = sample_cells(list_cells(~blocked), 2, rng)
        super().__init__(blocked, goal)
        self.start_state = np.array(start, float)
        self.renderer = GridRenderer(blocked, goal)

    def get_position(self, state: Point) -> Point:
        return state

    def apply_unobstructed(self, state: Point, action: np.ndarray) -> Point:
        return state + action

    def compute_action(self, state: Point, offset: Point) -> np.ndarray:
        return offset.clip(-1, 1)

    def build_observation(self, state: Point) -> np.ndarray:
        return self.renderer.render_image(state)
