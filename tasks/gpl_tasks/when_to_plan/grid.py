"""Cell arithmetic and rendering for the grid envs."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8

type Cell = tuple[int, ...]
type Position = Cell | Float[np.ndarray, "2"]  # (row, column), in cells

DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # Up, right, down and left, as (row, column) offsets.
PIXELS_PER_CELL = 2
MAX_PIXEL_VALUE = 255
WALL_CHANNEL, GOAL_CHANNEL, AGENT_CHANNEL = range(3)


def get_neighbor(cell: Cell, direction: int) -> Cell:
    """Return the cell next to `cell`. `direction` is an index into `DIRECTIONS`."""
    row_offset, column_offset = DIRECTIONS[direction]
    return cell[0] + row_offset, cell[1] + column_offset


def compute_manhattan_distance(cell: Cell, other: Cell) -> int:
    """Return the L1 distance between two cells of a 2D grid."""
    return abs(cell[0] - other[0]) + abs(cell[1] - other[1])


def list_cells(mask: Bool[np.ndarray, "..."]) -> list[Cell]:
    """Return the cells at which `mask` is true, in row-major order."""
    return [tuple(indices) for indices in np.argwhere(mask).tolist()]


def sample_cells(cells: Sequence[Cell], sample_count: int, rng: np.random.Generator) -> list[Cell]:
    """Sample from `cells` uniformly, without replacement."""
    indices = rng.choice(len(cells), sample_count, replace=False)
    return [cells[index] for index in indices]


class GridRenderer:
    """Renders a square grid from above. Walls are red, the goal is a green Gaussian blob and the agent a blue one.

    Args:
        walls: Whether each cell is blocked.
        goal: The goal's cell.
    """

    def __init__(self, walls: Bool[np.ndarray, "size size"], goal: Cell) -> None:
        image_size = PIXELS_PER_CELL * len(walls)
        self._pixel_centers = (np.arange(image_size) + 0.5) / PIXELS_PER_CELL - 0.5  # In cells.
        wall_pixels = walls.repeat(PIXELS_PER_CELL, axis=0).repeat(PIXELS_PER_CELL, axis=1)
        self._background = np.zeros((image_size, image_size, 3), np.uint8)
        self._background[..., WALL_CHANNEL] = MAX_PIXEL_VALUE * wall_pixels
        self._background[..., GOAL_CHANNEL] = self._render_blob(goal)

    def render_image(self, agent: Position) -> UInt8[np.ndarray, "height width 3"]:
        """Return a new image with the agent at this position."""
        image = self._background.copy()
        image[..., AGENT_CHANNEL] = self._render_blob(agent)
        return image

    def _render_blob(self, center: Position) -> Float[np.ndarray, "height width"]:
        offsets = self._pixel_centers - np.array(center)[:, None]
        row_profile, column_profile = np.exp(-(offsets**2))
        return MAX_PIXEL_VALUE * row_profile[:, None] * column_profile
