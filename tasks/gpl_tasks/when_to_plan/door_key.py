"""DoorKey: MiniGrid's 8 × 8 room. Pick up the key, open the door and reach the goal. MiniGrid computes each step."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.envs import DoorKeyEnv

from gpl_tasks.when_to_plan.grid import Cell, compute_manhattan_distance
from gpl_tasks.when_to_plan.task import DiscreteTask

ROOM_SIZE = 8
VIEW_SIZE = 3  # The smallest, and so the fastest. MiniGrid's own observation is not used.
SEED_LIMIT = 2**31
HEADING_COUNT = 4
MINIGRID_ACTIONS = (Actions.left, Actions.right, Actions.forward, Actions.pickup, Actions.toggle)
OBJECT_TYPES = ("wall", "key", "door", "goal")


class State(NamedTuple):
    """Everything in the room that an action can change. `cell` is MiniGrid's (x, y)."""

    cell: Cell
    heading: int
    has_key: bool
    is_door_locked: bool
    is_door_open: bool


class DoorKey(DiscreteTask[State]):
    """An action is an index into `MINIGRID_ACTIONS`. Each method loads its `state` into the one MiniGrid env."""

    action_space = gym.spaces.Discrete(len(MINIGRID_ACTIONS))

    def __init__(self, task_number: int, rng: np.random.Generator) -> None:
        super().__init__()
        self._cache_methods(self._simulate_step)
        self.minigrid: Any = DoorKeyEnv(size=ROOM_SIZE, agent_view_size=VIEW_SIZE)
        self.minigrid.reset(seed=int(rng.integers(SEED_LIMIT)))
        objects: dict[str, Any] = {item.type: item for item in self.minigrid.grid.grid if item}
        self.key = objects["key"]
        self.door = objects["door"]
        self.key_cell = _to_cell(self.key.init_pos)
        self.door_cell = _to_cell(self.door.init_pos)
        self.goal_cell = _to_cell(objects["goal"].init_pos)
        self.start_state = self._read_state()

    def apply_action(self, state: State, action: int) -> State:
        return self._simulate_step(state, int(action))  # A zero-dimensional array could not be a cache key.

    def estimate_distance(self, state: State) -> float:
        """Return the length of the path through the key and the door, where those are still ahead."""
        is_past_wall = state.cell[0] >= self.door_cell[0]
        if is_past_wall:
            return compute_manhattan_distance(state.cell, self.goal_cell)
        if state.has_key:
            step_count = compute_manhattan_distance(state.cell, self.door_cell)
        else:
            step_count = compute_manhattan_distance(state.cell, self.key_cell)
            step_count += compute_manhattan_distance(self.key_cell, self.door_cell)
            step_count -= 1  # The key is picked up from a neighboring cell.
        if not state.is_door_open:
            step_count += 1
        return step_count + compute_manhattan_distance(self.door_cell, self.goal_cell)

    def build_observation(self, state: State) -> np.ndarray:
        """Return a binary plane for each object type and for each heading of the agent, without the outer wall."""
        self._load_state(state)
        plane_count = len(OBJECT_TYPES) + HEADING_COUNT
        planes = np.zeros((plane_count, ROOM_SIZE, ROOM_SIZE), np.float32)
        for flat_index, item in enumerate(self.minigrid.grid.grid):
            is_open_door = item is self.door and state.is_door_open
            if item and not is_open_door:
                planes[OBJECT_TYPES.index(item.type)].flat[flat_index] = 1
        column, row = state.cell
        planes[len(OBJECT_TYPES) + state.heading, row, column] = 1
        return planes[:, 1:-1, 1:-1]

    def _simulate_step(self, state: State, action: int) -> State:
        self._load_state(state)
        self.minigrid.step(MINIGRID_ACTIONS[action])
        return self._read_state()

    def _read_state(self) -> State:
        return State(
            cell=_to_cell(self.minigrid.agent_pos),
            heading=int(self.minigrid.agent_dir),
            has_key=self.minigrid.carrying is not None,
            is_door_locked=self.door.is_locked,
            is_door_open=self.door.is_open,
        )

    def _load_state(self, state: State) -> None:
        self.minigrid.agent_pos = state.cell
        self.minigrid.agent_dir = state.heading
        self.minigrid.carrying = self.key if state.has_key else None
        self.minigrid.grid.set(*self.key_cell, None if state.has_key else self.key)
        self.door.is_locked = state.is_door_locked
        self.door.is_open = state.is_door_open


def _to_cell(position: Any) -> Cell:
    return tuple(map(int, position))
