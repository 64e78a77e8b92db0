"""The states of a fit's output directory."""

import pytest

from gpl.backbone import CheckpointId
from gpl.config import FitConfig, NewSceneConfig
from gpl.errors import ConfigError, StorageError
from gpl.runs.directory import RunDirectory
from gpl.runs.manifest import FitSpec, Manifest
from support.constants import STORED_DIRECTORY
from support.files import copy_directory

BASE = CheckpointId(kind="pi0", source="base", revision=None, sha256="0" * 64)
FIT_SPEC = FitSpec(base=BASE, demos_sha256="demos", config=FitConfig())


@pytest.fixture
def checkpoint_path(tmp_path):
    """A checkpoint of an unfinished fit in `tmp_path`."""
    directory = RunDirectory(tmp_path)
    directory.start_fit(FIT_SPEC)
    path = directory.scratch / "planner"
    path.touch()
    return path


def test_resume_and_overwrite_are_mutually_exclusive(tmp_path):
    with pytest.raises(ConfigError, match="--resume and --overwrite"):
        RunDirectory(tmp_path, resume=True, overwrite=True)


def test_an_unfinished_fit_requires_resume_or_overwrite(tmp_path, checkpoint_path):
    with pytest.raises(StorageError, match="unfinished fit"):
        RunDirectory(tmp_path)


@pytest.mark.parametrize("resume", [False, True])
def test_checkpoints_are_kept_only_when_resuming(tmp_path, checkpoint_path, resume):
    directory = RunDirectory(tmp_path, resume=resume, overwrite=not resume)
    assert not directory.has_finished_fit(FIT_SPEC)
    directory.start_fit(FIT_SPEC)
    assert checkpoint_path.exists() == resume


def test_resuming_with_other_demos_raises(tmp_path, checkpoint_path):
    other_spec = FIT_SPEC.model_copy(update={"demos_sha256": "other"})
    with pytest.raises(ConfigError, match="another dataset"):
        RunDirectory(tmp_path, resume=True).has_finished_fit(other_spec)


def test_a_run_before_format_4_is_done_for_any_new_scene_config(tmp_path):
    path = copy_directory(STORED_DIRECTORY / "run-3", tmp_path / "run")
    manifest = Manifest.from_directory(path)
    config = manifest.config.model_copy(update={"new_scene": NewSceneConfig(steps=7)})
    fit_spec = FitSpec(base=manifest.base, demos_sha256=manifest.demos_sha256, config=config)
    assert RunDirectory(path, resume=True).has_finished_fit(fit_spec)


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize(
    "filename",
    ["unfinished/notes.txt", "unfinished/planner", "unfinished/recipe.json", "unfinished", "config.json", "run.json"],
)
def test_another_programs_file_is_refused(tmp_path, filename, options):
    path = tmp_path / filename
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"owner": "user"}')
    with pytest.raises(StorageError, match="is not a file of a GPL fit"):
        RunDirectory(tmp_path, **options)


def test_another_programs_config_beside_an_unfinished_fit_is_refused(tmp_path, checkpoint_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StorageError, match=r"config\.json"):
        RunDirectory(tmp_path, resume=True)


def test_file_added_to_the_scratch_directory_during_a_fit_is_kept(tmp_path, checkpoint_path):
    directory = RunDirectory(tmp_path, resume=True)
    notes_path = checkpoint_path.with_name("notes.txt")
    notes_path.touch()
    directory.clear_scratch()
    assert list(directory.scratch.iterdir()) == [notes_path]
