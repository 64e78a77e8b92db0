"""Demos written to disk as they are collected, so that an interrupted recording resumes after its last scene.

Each scene is one file, `SEED.npz`, with an array for each frame key and one of the demos' boundaries.
"""

from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from gpl.data.collection import Frame, SceneDemos
from gpl.utils.files import write_atomically

BOUNDARIES_KEY = "arr_0"  # NumPy's name for the first positional array


def iter_spooled_demos(
    directory: Path,
    first_seed: int,
    resume_collection: Callable[[int, int], Iterator[SceneDemos]],
) -> Iterator[list[Frame]]:
    """Yield the demos stored in `directory`, and then collect, store and yield the remaining ones.

    Args:
        directory: The spool. It need not exist.
        first_seed: The seed of the first scene, if the spool is empty.
        resume_collection: Collects the remaining demos, given the next seed and the number of stored demos.
    """
    next_seed = first_seed
    stored_count = 0
    stored_paths = directory.glob("[0-9]*.npz")
    for path in sorted(stored_paths, key=_parse_seed):
        demos = _read_demos(path)
        next_seed = _parse_seed(path) + 1
        stored_count += len(demos)
        yield from demos

    for scene in resume_collection(next_seed, stored_count):
        _write_demos(directory / f"{scene.scene_seed}.npz", scene.demos)
        yield from scene.demos


def _parse_seed(path: Path) -> int:
    return int(path.stem)


def _write_demos(path: Path, demos: list[list[Frame]]) -> None:
    frames = list(chain.from_iterable(demos))
    columns = {}
    for key in frames[0]:
        columns[key] = np.stack([frame[key] for frame in frames])
    boundaries = np.cumsum([0, *map(len, demos)])
    buffer = BytesIO()
    np.savez_compressed(buffer, boundaries, allow_pickle=False, **columns)
    write_atomically(path, buffer.getvalue())


def _read_demos(path: Path) -> list[list[Frame]]:
    with np.load(path) as archive:
        arrays = dict(archive)
    boundaries = arrays.pop(BOUNDARIES_KEY)
    frames: list[Frame] = [{} for _ in range(boundaries[-1])]
    for key, array in arrays.items():
        is_text = array.dtype.kind == "U"
        values = array.tolist() if is_text else array
        for frame, value in zip(frames, values, strict=True):
            frame[key] = value
    return [frames[start:end] for start, end in pairwise(boundaries)]
