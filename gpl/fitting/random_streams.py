"""The independent streams of random numbers in a fit."""

from enum import IntEnum


class RandomStream(IntEnum):
    """The last key in `make_generator(seed, index, stream)`. Changing a value changes the weights of every fit."""

    HELD_OUT_SPLIT = 1
    HELD_OUT_LOSS = 2
    MONITOR_BOOTSTRAP = 3
    MONITOR_STATISTICS = 4
    GROUP_VIEWS = 5
    ENERGY_SCORE = 6
    KEYPOINTS = 7
