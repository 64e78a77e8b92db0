"""Box Push: push three boxes onto three targets, on a 6 × 6 grid. A box on the border can never leave it."""

from itertools import permutations, product
from math import inf

import gymnasium as gym
import numpy as np

from gpl_tasks.when_to_plan.grid import DIRECTIONS, Cell, compute_manhattan_distance, get_neighbor, sample_cells
from gpl_tasks.when_to_plan.task import DiscreteTask

GRID_SIZE = 6
BOX_COUNT = 3
ALL_CELLS = set(product(range(GRID_SIZE), repeat=2))
INTERIOR_CELLS = set(product(range(1, GRID_SIZE - 1), repeat=2))

type State = tuple[Cell, frozenset[Cell]]  # The agent's cell, and the boxes' cells.


class BoxPush(DiscreteTask[State]):
    """An action moves the agent by one cell, and pushes a box in that cell if the next one is free."""

    action_space = gym.spaces.Discrete(len(DIRECTIONS))

    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        super().__init__()
        self._cache_methods(self._count_min_pushes)
        cells = sample_cells(sorted(INTERIOR_CELLS), 2 * BOX_COUNT, rng)
        self.targets = frozenset(cells[:BOX_COUNT])
        boxes = frozenset(cells[BOX_COUNT:])
        (agent,) = sample_cells(sorted(ALL_CELLS - boxes), 1, rng)
        self.start_state = (agent, boxes)

    def sample_initial_state(self, rng: np.random.Generator) -> State:
        """Fall back to `start_state` if the random actions move a box, since that could make the task unsolvable."""
        agent, boxes = super().sample_initial_state(rng)
        _, start_boxes = self.start_state
        if boxes != start_boxes:
            return self.start_state
        return agent, boxes

    def apply_action(self, state: State, action: int) -> State:
        agent, boxes = state
        next_agent = get_neighbor(agent, action)
        if next_agent not in ALL_CELLS:
            return state
        if next_agent not in boxes:
            return next_agent, boxes
        next_box = get_neighbor(next_agent, action)
        if next_box not in ALL_CELLS or next_box in boxes:
            return state
        return next_agent, (boxes - {next_agent}) | {next_box}

    def estimate_distance(self, state: State) -> float:
        """Return the fewest pushes, plus the steps to reach the nearest box that is not on a target."""
        agent, boxes = state
        misplaced_boxes = boxes - self.targets
        approach_steps = [compute_manhattan_distance(agent, box) - 1 for box in misplaced_boxes]
        return self._count_min_pushes(boxes) + min(approach_steps, default=0)

    def build_observation(self, state: State) -> np.ndarray:
        """Return three binary planes: the agent, the boxes and the targets."""
        agent, boxes = state
        planes = np.zeros((3, GRID_SIZE, GRID_SIZE), np.float32)
        for plane, cells in zip(planes, ([agent], boxes, self.targets), strict=True):
            for cell in cells:
                plane[cell] = 1
        return planes

    def _count_min_pushes(self, boxes: frozenset[Cell]) -> float:
        """Return the smallest total distance over assignments of boxes to targets, or inf if a box is on the border."""
        if not boxes <= INTERIOR_CELLS:
            return inf
        assignments = permutations(self.targets)
        return min(sum(map(compute_manhattan_distance, boxes, targets)) for targets in assignments)
