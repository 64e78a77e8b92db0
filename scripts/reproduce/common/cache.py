"""The studies' working directory and result cache. A stopped study resumes, and concurrent ones share their work.

The directory is named after a hash of the source, so that changed code never republishes an old result.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gpl.utils.files import write_atomically

REPOSITORY_ROOT = Path(__file__).parents[3]
SOURCE_DIRECTORIES = ("gpl", "adapters", "tasks", "configs", "scripts/bench", "scripts/nano", "scripts/reproduce")
SOURCE_SUFFIXES = {".py", ".yaml", ".xml", ".bddl", ".json", ".safetensors"}
FIRST_TEST_SEED = 10_000  # No scene from here to 11,000 is trained or tuned on.

type Episodes = list[dict[str, Any]]


def compute_source_hash(root: Path) -> str:
    """Return a hash of the code, the recipes and the bundled weights in the checkout at `root`."""
    digest = hashlib.sha256()
    for directory in SOURCE_DIRECTORIES:
        for path in sorted((root / directory).rglob("*")):
            if path.suffix in SOURCE_SUFFIXES:
                digest.update(path.relative_to(root).as_posix().encode())
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


STUDY_DIRECTORY = Path(os.environ.get("GPL_STUDIES", "outputs/studies")) / compute_source_hash(REPOSITORY_ROOT)


def make_lock(name: str) -> FileLock:
    """Return a lock that the processes of all studies share."""
    return FileLock(STUDY_DIRECTORY / "locks" / name)


def get_result_path(function: Callable[..., Any], *arguments: Any) -> Path:
    """Return the file that caches `function(*arguments)`."""
    script_name = Path(function.__code__.co_filename).stem
    name = " ".join(map(str, (script_name, function.__name__, *arguments)))
    filename = name.replace("/", "-").replace(":", "-")
    return STUDY_DIRECTORY / "results" / f"{filename}.json"


def load_or_compute(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` as JSON data, computing it only if it is not cached."""
    path = get_result_path(function, *arguments)
    with make_lock(path.stem):
        if not path.exists():
            result = function(*arguments)
            write_atomically(path, json.dumps(result).encode())
            print(f"Measured: {path.stem}", file=sys.stderr)
    return json.loads(path.read_bytes())


def compute_unless_locked(function: Callable[..., Any], *arguments: Any) -> None:
    """Cache `function(*arguments)`, unless another process is computing it through this function."""
    lock = make_lock(f"taken {get_result_path(function, *arguments).stem}")
    with suppress(Timeout), lock.acquire(timeout=0):
        load_or_compute(function, *arguments)
