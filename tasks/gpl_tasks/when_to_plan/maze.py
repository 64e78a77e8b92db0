"""Maze: a grid with random walls, observed as an image. Five consecutive tasks share their walls."""

import gymnasium as gym
import numpy as np

from gpl_tasks.when_to_plan.grid import (
    DIRECTIONS,
    Cell,
    GridRenderer,
    compute_manhattan_distance,
    get_neighbor,
    list_cells,
    sample_cells,
)
from gpl_tasks.when_to_plan.task import DiscreteTask

GRID_SIZE = 10
WALL_PROBABILITY = 0.3
TASKS_PER_MAZE = 5
WALL_RNG_STREAM = 1


class Maze(DiscreteTask[Cell]):
    """The state is the agent's cell, and an action moves it to a free neighbor."""

    action_space = gym.spaces.Discrete(len(DIRECTIONS))

    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        super().__init__()
        maze_number = task_number // TASKS_PER_MAZE
        wall_rng = np.random.default_rng([maze_number, WALL_RNG_STREAM])
        walls = wall_rng.random((GRID_SIZE, GRID_SIZE)) < WALL_PROBABILITY
        # A free first row and column guarantee a path of at least `MIN_PATH_LENGTH` steps.
        walls[0] = False
        walls[:, 0] = False
        free_cells = list_cells(~walls)
        self.free_cells = set(free_cells)
        self.start_state, self.goal = sample_cells(free_cells, 2, rng)
        self.renderer = GridRenderer(walls, self.goal)

    def apply_action(self, state: Cell, action: int) -> Cell:
        neighbor = get_neighbor(state, action)
        return neighbor if neighbor in self.free_cells else state

    def estimate_distance(self, state: Cell) -> float:
        return compute_manhattan_distance(state, self.goal)

    def build_observation(self, state: Cell) -> np.ndarray:
        return self.renderer.render_image(state)
