"""Copies and edits of runs and checkpoints."""

import json
import shutil

from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS


def copy_directory(source, target):
    """Copy the directory `source` to `target` and return that. The copy is writable even if `source` is not."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in (target, *target.rglob("*")):
        if path.is_dir():
            path.chmod(0o755)
    return target


def copy_base(name, target):
    """Copy the bundled base `name` to `target` and return that."""
    return copy_directory(BUNDLED_BASE_PATHS[name], target)


def edit_json(path, update_content):
    """Rewrite the JSON file `path`, after `update_content` has modified its parsed content in place."""
    content = json.loads(path.read_text())
    update_content(content)
    path.write_text(json.dumps(content))
