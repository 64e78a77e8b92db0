"""Reset, step and render one task: `python -m gpl_tasks.render_check TASK`.

`gpl doctor` runs this in a subprocess, since a faulty graphics driver can crash the interpreter. On failure the exit
status is nonzero, and the last line on standard error is the cause.
"""

import sys
from typing import Any

import numpy as np

from gpl.errors import SimulatorError, summarize_error
from gpl_tasks.catalog import make_env_factory

MIN_PIXEL_STD = 1


def check_rendering(task: str) -> None:
    """Reset the env of `task`, take a zero action and render it.

    Raises:
        SimulatorError: If the image is blank.
    """
    make_env = make_env_factory(task)
    with make_env() as env:
        env.reset(seed=0)
        env.step(np.zeros_like(env.action_space.sample()))
        image: Any = env.unwrapped.render()
    if image.std() <= MIN_PIXEL_STD:
        raise SimulatorError("The camera's image is blank.")


if __name__ == "__main__":
    try:
        check_rendering(sys.argv[1])
    except Exception as error:  # A missing driver or file can raise almost any type.
        sys.exit(summarize_error(error))
