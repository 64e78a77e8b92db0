"""Installation of the committed tree, outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.constants import REPOSITORY_ROOT
from support.processes import UV

PACKAGE_DIRECTORIES = ("gpl", "adapters", "tasks", "configs", "scripts/gpl_cli")
MIN_REPORT_BYTES = 100_000


def run_command(directory, *command):
    """Run `command` in `directory`, raise if it fails, and return its standard output."""
    return subprocess.check_output(command, cwd=directory, text=True)


def build_wheel(directory):
    """Clone the repository to `directory / "clone"`, and return the path of a wheel that is built from it."""
    run_command(directory, "git", "clone", "--quiet", REPOSITORY_ROOT, "clone")
    run_command(directory, UV, "build", "--wheel", "--python", sys.executable, "--out-dir", directory, "clone")
    return next(directory.glob("*.whl"))


def test_wheel_contains_every_tracked_file_of_the_packages(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        wheel_paths = [path for path in wheel.namelist() if ".dist-info" not in path]
    tracked_paths = run_command(tmp_path / "clone", "git", "ls-files", *PACKAGE_DIRECTORIES).split()
    filenames = sorted(Path(path).name for path in wheel_paths)
    expected_filenames = sorted(Path(path).name for path in tracked_paths)
    assert filenames == expected_filenames


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_in_a_new_virtual_environment(source, tmp_path):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{REPOSITORY_ROOT.as_uri()}"
    run_command(tmp_path, UV, "venv", "--python", sys.executable, "env")
    run_command(tmp_path, UV, "pip", "install", "--python", "env", requirement)
    output = run_command(tmp_path, tmp_path / "env/bin/gpl", "demo", "--json")
    shutil.rmtree(tmp_path / "env")
    report_path = tmp_path / json.loads(output)["report"]
    assert report_path.stat().st_size > MIN_REPORT_BYTES
