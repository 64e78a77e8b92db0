"""The output directory of a fit."""

import shutil
from pathlib import Path

from gpl.config import NewSceneConfig
from gpl.errors import ConfigError, StorageError
from gpl.runs.manifest import (
    FIT_SPEC_FILE,
    MANIFEST_FILE,
    PLANNER_CHECKPOINT_FILE,
    SCRATCH_DIRECTORY,
    FitSpec,
    Manifest,
)
from gpl.runs.ownership import is_scratch_file, list_conflicting_paths
from gpl.utils.files import check_writable, write_atomically


class RunDirectory:
    """The directory that a fit writes to. The constructor checks it, and writes nothing.

    Files that do not belong to the run are never modified.

    Args:
        path: The directory. It need not exist.
        resume: Whether to continue the fit that is in the directory, if there is one.
        overwrite: Whether to replace the run or the unfinished fit that is in the directory.

    Attributes:
        scratch: The subdirectory for the checkpoints and caches of a fit in progress.

    Raises:
        ConfigError: If both `resume` and `overwrite` are set.
        StorageError: If `path` is not writable, holds a fit and neither option is set, holds only other files,
            or holds another program's file under a name that a fit writes.
    """

    def __init__(self, path: Path, resume: bool = False, overwrite: bool = False) -> None:
        if resume and overwrite:
            raise ConfigError("Choose one of --resume and --overwrite.")
        self.path = path
        self.resume = resume
        self.scratch = path / SCRATCH_DIRECTORY
        self._manifest_path = path / MANIFEST_FILE
        self._fit_spec_path = self.scratch / FIT_SPEC_FILE  # It exists exactly while a fit is unfinished.

        check_writable(path, is_directory=True)
        self._check_no_unrelated_files()
        if not resume and not overwrite:
            self._check_no_previous_fit()

    def has_finished_fit(self, fit_spec: FitSpec) -> bool:
        """Return whether `resume` is set and the directory already holds the finished run of `fit_spec`.

        Raises:
            ConfigError: If `resume` is set and the directory holds a fit that differs in more than having fewer steps.
        """
        if not self.resume:
            return False
        if self._fit_spec_path.exists():
            previous_spec = FitSpec.model_validate_json(self._fit_spec_path.read_bytes())
            self._check_same_fit(fit_spec, previous_spec)
            return False
        if not self._manifest_path.exists():
            return False
        manifest = Manifest.from_directory(self.path)
        self._check_same_fit(fit_spec, manifest)
        is_new_scene = manifest.is_new_scene
        return fit_spec.get_executor_steps(is_new_scene) == manifest.get_executor_steps(is_new_scene)

    def find_extendable_run(self, fit_spec: FitSpec) -> Manifest | None:
        """Return the directory's run if `resume` is set and `fit_spec` only adds steps to it, and otherwise None."""
        is_refitting = (self.scratch / PLANNER_CHECKPOINT_FILE).exists()  # after an interrupted `overwrite`
        if not self.resume or is_refitting or not self._manifest_path.exists():
            return None
        manifest = Manifest.from_directory(self.path)
        return None if _list_conflicts(fit_spec, manifest) else manifest

    def start_fit(self, fit_spec: FitSpec) -> None:
        """Record that `fit_spec` is in progress. Unless `resume` is set, an unfinished fit is deleted first."""
        if self._fit_spec_path.exists() and not self.resume:
            self.clear_scratch()
        write_atomically(self._fit_spec_path, fit_spec.model_dump_json().encode())

    def clear_scratch(self) -> None:
        """Delete the fit's files in `scratch`, and the directory unless another file was put there.

        A killed process never leaves checkpoints without their spec: the directory is renamed first, or the spec is
        deleted last.
        """
        paths = list(self.scratch.iterdir())
        if all(map(is_scratch_file, paths)):
            discarded_directory = self.path / f".{SCRATCH_DIRECTORY}.discarded"
            shutil.rmtree(discarded_directory, ignore_errors=True)
            self.scratch.rename(discarded_directory)
            shutil.rmtree(discarded_directory)
            return
        for path in filter(is_scratch_file, paths):
            if path != self._fit_spec_path:
                path.unlink()
        self._fit_spec_path.unlink()

    def _check_no_previous_fit(self) -> None:
        if self._fit_spec_path.exists():
            raise StorageError(
                f"{self.path} holds an unfinished fit. Add --resume to continue it, or --overwrite to restart."
            )
        if self._manifest_path.exists():
            raise StorageError(
                f"{self.path} already holds a run. Choose another --out, or add --overwrite to replace it."
            )

    def _check_no_unrelated_files(self) -> None:
        conflicts = list_conflicting_paths(self.path)
        if conflicts:
            raise StorageError(
                f"{conflicts[0]} is not a file of a GPL fit, and a fit would replace it. "
                "Move it, or choose a new or empty directory for --out."
            )
        has_fit = self._manifest_path.exists() or self._fit_spec_path.exists()
        other_paths = set(self.path.glob("[!.]*")) - {self.scratch}
        if not has_fit and other_paths:
            raise StorageError(f"{self.path} holds other files and no run. Choose a new or empty directory for --out.")

    def _check_same_fit(self, fit_spec: FitSpec, previous_spec: FitSpec) -> None:
        differences = " and ".join(_list_conflicts(fit_spec, previous_spec))
        if differences:
            raise ConfigError(
                f"The fit in {self.path} had another {differences}. Repeat its command with --resume, "
                "or replace it with --overwrite. Only --steps may increase."
            )


def _list_conflicts(fit_spec: FitSpec, previous_spec: FitSpec) -> list[str]:
    """Return `FitSpec.list_differences`, except for an increase in the executor's steps."""
    scene_kinds = [False, True]  # An unfinished fit may not have determined whether its scene is new.
    if isinstance(previous_spec, Manifest):
        scene_kinds = [previous_spec.is_new_scene]
        if previous_spec.estimator is None:  # A run before format 4 has no `new_scene` settings to compare.
            config = fit_spec.config.model_copy(update={"new_scene": NewSceneConfig()})
            fit_spec = fit_spec.model_copy(update={"config": config})
    added_steps = [fit_spec.get_executor_steps(kind) - previous_spec.get_executor_steps(kind) for kind in scene_kinds]
    if min(added_steps) >= 0 and max(added_steps) > 0:
        fit_spec = fit_spec.with_schedule_of(previous_spec)
    return fit_spec.list_differences(previous_spec)
