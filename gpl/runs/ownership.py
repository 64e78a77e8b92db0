"""Which files in a fit's output directory GPL wrote. It deletes and replaces no others."""

import json
import re
from pathlib import Path
from typing import Any

from gpl.runs.manifest import DERIVED_FILES, FIT_SPEC_FILE, MANIFEST_FILE, SCRATCH_DIRECTORY

POLICY_CONFIG_FILE = "config.json"
POLICY_TYPE = "gpl"
FIT_SPEC_KEYS = {"base", "demos_sha256", "config"}  # A manifest has them too.
# The spec, the trainers' checkpoints and the decoded frames, with SQLite's journals and atomic writes' temporary files.
SCRATCH_FILE_PATTERN = re.compile(
    r"\.?(recipe\.json|planner|executor|executor\.window|frames-.*\.db(-journal|-wal|-shm)?)(\.partial)?|\.tmp\w+"
)


def list_conflicting_paths(directory: Path) -> list[Path]:
    """Return the paths in `directory` that a fit would replace or delete, and that no fit wrote."""
    manifest_path = directory / MANIFEST_FILE
    has_manifest = _is_fit_spec(manifest_path)
    conflicts = []
    if not has_manifest:
        conflicts += [manifest_path, *(directory / filename for filename in DERIVED_FILES)]
    config_path = directory / POLICY_CONFIG_FILE
    if _read_json_object(config_path).get("type") != POLICY_TYPE:
        conflicts.append(config_path)
    conflicts += _list_scratch_conflicts(directory / SCRATCH_DIRECTORY)
    return [path for path in conflicts if path.exists()]


def is_scratch_file(path: Path) -> bool:
    """Return whether `path`, in a fit's scratch directory, is one of the files that a fit writes there."""
    return path.is_file() and SCRATCH_FILE_PATTERN.fullmatch(path.name) is not None


def _list_scratch_conflicts(scratch_directory: Path) -> list[Path]:
    if scratch_directory.is_symlink() or not scratch_directory.is_dir():
        return [scratch_directory]
    has_fit_spec = _is_fit_spec(scratch_directory / FIT_SPEC_FILE)
    conflicts = []
    for path in sorted(scratch_directory.iterdir()):
        is_expected = has_fit_spec or path.suffix == ".partial"  # The spec is written first.
        if not (is_expected and is_scratch_file(path)):
            conflicts.append(path)
    return conflicts


def _is_fit_spec(path: Path) -> bool:
    return _read_json_object(path).keys() >= FIT_SPEC_KEYS


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dict unless `path` is a file that holds a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
