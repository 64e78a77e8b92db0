"""Four identical cubes, two in each region of `two-cubes`. Lengths are in meters."""

from gpl_tasks.two_cubes import (
    CUBE_HALF_SIZES,
    MAX_CUBE_Y,
    MAX_CUBE_YAW,
    NORMAL_FRICTION,
    SIDE_SIGNS,
    TwoCubes,
    get_cube_region,
)

MIN_CUBE_Y = 0.03  # from the table's center line, so that the fingers fit between two cubes
Y_RANGES = {"front": (-MAX_CUBE_Y, -MIN_CUBE_Y), "back": (MIN_CUBE_Y, MAX_CUBE_Y)}


class FourCubes(TwoCubes):
    """Lift any of four cubes. To a run that was fitted on `two-cubes`, each mode has two objects."""

    instructions = {  # noqa: RUF012
        f"{row}-{side}": f"pick up the {row} {side} cube" for row in Y_RANGES for side in SIDE_SIGNS
    }
    shifts = ()

    def arrange(self) -> None:
        self.large = None
        for mode in self.modes:
            row, side = mode.split("-")
            (min_x, _), (max_x, _) = get_cube_region(side, is_large=False)
            min_y, max_y = Y_RANGES[row]
            yaw = self.np_random.uniform(-MAX_CUBE_YAW, MAX_CUBE_YAW)
            self.add_cube(mode, ((min_x, min_y), (max_x, max_y)), CUBE_HALF_SIZES, yaw, NORMAL_FRICTION)

    def landmarks(self) -> list[float]:
        return [coordinate for mode in self.modes for coordinate in self.place(mode)]
