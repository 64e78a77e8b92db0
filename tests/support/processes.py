"""Commands that tests run in other processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.constants import REPOSITORY_ROOT

UV = shutil.which("uv") or REPOSITORY_ROOT / ".venv/uv/bin/uv"


def build_command(name, *arguments):
    """Return the command line of a console script that is installed beside this interpreter."""
    return [Path(sys.executable).with_name(name), *map(str, arguments)]


def build_environment(**overrides):
    """Return the environment variables of an offline command that can import the `support` package."""
    import_paths = filter(None, [str(REPOSITORY_ROOT / "tests"), os.environ.get("PYTHONPATH")])
    return os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(import_paths)} | overrides


def run_lerobot(command, *arguments):
    """Run `lerobot-COMMAND`, and raise if it fails."""
    subprocess.run(build_command(f"lerobot-{command}", *arguments), check=True, env=build_environment())
