"""The contents of `run.json`, and the names of a run's files."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Self

import safetensors.torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from gpl.backbone import CheckpointId
from gpl.config import ALL_FRAMES_OVERRIDES, FitConfig
from gpl.data.image_format import ImageFormat
from gpl.data.robot import RobotInterface
from gpl.data.summary import DatasetSummary
from gpl.errors import CheckpointError, summarize_error
from gpl.models.estimator import EstimatorLayout
from gpl.plans.space import PlanSpace

RUN_FORMAT = 4
MIN_RUN_FORMAT = 2  # the first that was released
RUN_ID_LENGTH = 16  # hexadecimal digits
MANIFEST_FILE = "run.json"
POLICY_CONFIG_FILE = "config.json"  # LeRobot's
SCRATCH_DIRECTORY = "unfinished"
FIT_SPEC_FILE = "recipe.json"
ALARM_FILE = "alarm.json"
CHECK_RESULT_FILE = "offline-check.json"
CHECK_REPORT_FILE = "offline-check.html"
DERIVED_FILES = (ALARM_FILE, CHECK_RESULT_FILE, CHECK_REPORT_FILE)  # They hold only for one set of weights.


class FitSpec(BaseModel, frozen=True):
    """Everything that determines a fit's result.

    Attributes:
        base: The frozen base.
        demos_sha256: The hash of the labeled demos.
        config: The settings, with all defaults and overrides resolved.
        dataset: A description of the demos, or None for a run that did not store it.
    """

    base: CheckpointId
    demos_sha256: str
    config: FitConfig
    dataset: DatasetSummary | None = None

    def list_differences(self, other: Self) -> list[str]:
        """Return the names of the inputs that differ in `other`. `cache_gb` is ignored, since it affects only speed."""
        differences = []
        if self.base.sha256 != other.base.sha256:
            differences.append("base")
        if self.demos_sha256 != other.demos_sha256:
            differences.append("dataset")
        other_config = other.config.model_copy(update={"cache_gb": self.config.cache_gb})
        if self.config != other_config:
            differences.append("config or --steps")
        return differences


class Manifest(FitSpec, frozen=True):
    """The contents of `run.json`.

    Attributes:
        format: The version of the run's files.
        id: The result of `compute_run_id` for the weights file.
        interface: The robot's cameras and statistics.
        plans: The plan space.
        estimator: The sizes of the plan estimator, or None before format 4.
        metrics: The fit's held-out metrics.
        denoising_steps: The run's default number of denoising steps. None selects the base's.
    """

    format: int = RUN_FORMAT
    id: Annotated[str, Field(pattern=rf"^[0-9a-f]{{{RUN_ID_LENGTH}}}$")]
    interface: RobotInterface
    plans: PlanSpace
    estimator: EstimatorLayout | None = None
    metrics: dict[str, float] = {}
    denoising_steps: PositiveInt | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest of the run in `directory`.

        Raises:
            CheckpointError: If the file is missing or invalid, or its format is not supported.
        """
        try:
            fields = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8-sig"))
            _check_format(fields["format"])
            fields["config"] = ALL_FRAMES_OVERRIDES | fields["config"]
            manifest = cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"Cannot read the run in {directory}: {summarize_error(error)}") from error
        interface = manifest.interface
        if interface.image_formats:
            return manifest
        image_formats = _read_image_formats(directory, interface.used_cameras)
        return manifest.model_copy(update={"interface": interface.model_copy(update={"image_formats": image_formats})})

    def check_base(self, base: CheckpointId) -> None:
        """Raise `CheckpointError` unless `base` has the weights that this run was fitted on."""
        if base.sha256 != self.base.sha256:
            raise CheckpointError(
                f"This run was fitted on {self.base}, not on {base}.\nSet --base to a copy of the original base."
            )

    def read_weights(self, directory: Path) -> dict[str, Tensor]:
        """Return the tensors of the run in `directory`, by name.

        Raises:
            CheckpointError: If the weights file is missing, or its hash does not match `id`.
        """
        path = directory / get_weights_filename(self.id)
        if path.is_file():
            content = path.read_bytes()
            if compute_run_id(content) == self.id:
                return safetensors.torch.load(content)
        raise CheckpointError(f"The run's weights, {path}, are missing or damaged. Copy the run again.")


def compute_run_id(weights_content: bytes) -> str:
    """Return a run's id: the first `RUN_ID_LENGTH` digits of the SHA-256 of its weights file."""
    return hashlib.sha256(weights_content).hexdigest()[:RUN_ID_LENGTH]


def get_weights_filename(run_id: str) -> str:
    """Return the name of the weights file of the run with this id."""
    return f"weights-{run_id}.safetensors"


def _read_image_formats(directory: Path, camera_slots: dict[str, str]) -> dict[str, ImageFormat]:
    """Return the image sizes in a run's policy config by slot, or none if that optional file does not have them."""
    try:
        features = json.loads((directory / POLICY_CONFIG_FILE).read_bytes())["input_features"]
        image_formats = {}
        for key, slot in camera_slots.items():
            _, height, width = features[key]["shape"]
            image_formats[slot] = ImageFormat(height=height, width=width)
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return image_formats


def _check_format(version: int) -> None:
    """The messages continue that of `Manifest.from_directory`."""
    if version > RUN_FORMAT:
        raise CheckpointError(f"it has format {version}, and this GPL reads up to {RUN_FORMAT}. Upgrade GPL.")
    if version < MIN_RUN_FORMAT:
        raise CheckpointError(f"it has format {version}, which predates the first release. Fit it again.")
