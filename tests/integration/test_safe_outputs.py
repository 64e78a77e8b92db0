"""Commands lose neither the user's files nor the user's options."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path

import pytest

import lerobot_policy_gpl as gpl
from gpl.runs.manifest import Manifest
from support.constants import QUICK_FIT_CONFIG
from support.files import copy_directory
from support.processes import build_environment

FIT_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "estimator": "ridge"}}


@contextmanager
def limit_file_size(byte_count):
    """Make larger writes fail, as they do on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_failed_checkpoint_write_raises_and_the_fit_resumes(tiny_dataset, tmp_path):
    run = tmp_path / "run"
    with limit_file_size(100_000), pytest.raises(gpl.StorageError, match=r"unfinished(?s:.*)--resume"):
        gpl.fit("pi0-nano", tiny_dataset, run, config=FIT_CONFIG)
    agent = gpl.fit("pi0-nano", tiny_dataset, run, config=FIT_CONFIG, resume=True)
    assert Manifest.from_directory(run).id == agent.fitted.id
    assert not (run / "unfinished").exists()


@pytest.mark.parametrize("filename", ["meta/labels.csv", "data/chunk-000/notes.txt", ".env"])
def test_record_does_not_overwrite_a_recording_with_added_files(filename, tiny_dataset, tmp_path):
    dataset = copy_directory(tiny_dataset, tmp_path / "demos")
    (dataset / filename).write_text("user data")
    with pytest.raises(gpl.StorageError, match=Path(filename).name):
        gpl.record("two-cubes", 1, dataset, overwrite=True)
    assert (dataset / filename).read_text() == "user data"


def test_record_into_the_working_directory_keeps_that_directory(tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_directory(tiny_dataset, tmp_path / "demos"))
    gpl.record("two-cubes", 1, ".", overwrite=True)
    assert os.path.samestat(Path().stat(), (tmp_path / "demos").stat())
    assert len(gpl.examples(Path())) == 1


@pytest.mark.parametrize("option", ["--out", "--base", "--config", "--labels"])
def test_repeated_option_is_refused(option, run_cli_expecting_error):
    message = run_cli_expecting_error("fit", option, "first", option, "second")
    assert "'first' and 'second'" in message


def test_task_suffix_sets_the_step_limit():
    (episode,) = gpl.evaluate("pi0-nano", "two-cubes@3steps", 1).episodes
    assert episode.steps == 3


@pytest.mark.skipif(find_library("OSMesa") is None, reason="needs the OSMesa library")
def test_tasks_import_after_mujoco_has_loaded_osmesa():
    command = [sys.executable, "-c", "import mujoco, gpl_tasks"]
    assert subprocess.run(command, env=build_environment(MUJOCO_GL="osmesa")).returncode == 0
