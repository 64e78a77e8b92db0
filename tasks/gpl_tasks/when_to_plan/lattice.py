"""Continuous tasks: a point moves among obstacles, and the planner searches a lattice of cells over its space."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from math import dist
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from gpl.meta.search import a_star
from gpl_tasks.when_to_plan.grid import Cell, list_cells
from gpl_tasks.when_to_plan.task import Task

type Point = Float[np.ndarray, "axis"]  # In cells.

EUCLIDEAN_WEIGHT = 1e-3  # In the heuristic. Among paths with the same number of steps, it prefers the straighter.


class LatticeTask[State](Task[State]):
    """A task in which an action that would touch an obstacle or leave the space has no effect.

    Args:
        blocked: Whether each cell is an obstacle.
        goal: The cell that the point must reach.
    """

    def __init__(self, blocked: Bool[np.ndarray, "..."], goal: Cell) -> None:
        self.free_cells = set(list_cells(~blocked))
        self.goal = goal
        self._cache_methods(
            self._find_path,
            self._list_successors,
            self._estimate_cell_distance,
            self._is_box_free,
        )

    @abstractmethod
    def get_position(self, state: State) -> Point:
        """Return the position of the point."""

    @abstractmethod
    def apply_unobstructed(self, state: State, action: np.ndarray) -> State:
        """Return the next state for an action within ±1, ignoring obstacles."""

    @abstractmethod
    def compute_action(self, state: State, offset: Point) -> np.ndarray:
        """Return the action that moves the point by `offset`, or as far toward it as one step can."""

    def apply_action(self, state: State, action: np.ndarray) -> State:
        clipped_action = np.minimum(np.maximum(action, -1), 1)
        next_state = self.apply_unobstructed(state, clipped_action)
        cell = _round_to_cell(self.get_position(state))
        next_cell = _round_to_cell(self.get_position(next_state))
        return next_state if self._is_box_free(cell, next_cell) else state

    def estimate_distance(self, state: State) -> float:
        position = self.get_position(state)
        if _round_to_cell(position) == self.goal:
            return 0
        return dist(position.tolist(), self.goal)

    def find_plan(self, state: State, horizon: int) -> Sequence[np.ndarray]:
        """Search the lattice, and simulate one action toward the center of each cell of the path."""
        start_cell = _round_to_cell(self.get_position(state))
        actions = []
        for cell in self._find_path(start_cell, horizon):
            offset = np.subtract(cell, self.get_position(state))
            action = self.compute_action(state, offset)
            actions.append(action)
            state = self.apply_action(state, action)
        return actions

    def sample_action(self, rng: np.random.Generator) -> Any:
        return rng.uniform(-1, 1, self.action_space.shape)

    def _find_path(self, start_cell: Cell, horizon: int) -> list[Cell]:
        return a_star(start_cell, self._list_successors, self._estimate_cell_distance, horizon)

    def _list_successors(self, cell: Cell) -> list[tuple[Cell, Cell]]:
        """Return each reachable neighbor, including diagonal ones, as both the action and the next state."""
        axis_indices = [(index, index - 1, index + 1) for index in cell]
        successors = []
        for neighbor in product(*axis_indices):
            # The bounding box of two neighbors has the cells that take each coordinate from one or the other.
            box_cells = product(*zip(cell, neighbor, strict=True))
            if self.free_cells.issuperset(box_cells):
                successors.append((neighbor, neighbor))
        return successors

    def _estimate_cell_distance(self, cell: Cell) -> float:
        index_pairs = zip(cell, self.goal, strict=True)
        chebyshev_distance = max(abs(index - goal_index) for index, goal_index in index_pairs)
        return chebyshev_distance + EUCLIDEAN_WEIGHT * dist(cell, self.goal)

    def _is_box_free(self, cell: Cell, other: Cell) -> bool:
        """Return whether every cell in the bounding box of `cell` and `other` is free."""
        axis_ranges = []
        for index_pair in zip(cell, other, strict=True):
            low, high = sorted(index_pair)
            axis_ranges.append(range(low, high + 1))
        return self.free_cells.issuperset(product(*axis_ranges))


def _round_to_cell(point: Point) -> Cell:
    return tuple(map(round, point.tolist()))
