"""A run on disk: `run.json` and one safetensors file, with no base weights and no pickle.

The weights file is named by its hash and `run.json` is replaced after it, so a directory always holds a complete run,
either the old one or the new one. A fit in progress keeps its state in `unfinished/`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from gpl.backbone import Backbone
from gpl.data.robot import RobotInterface
from gpl.errors import CheckpointError
from gpl.models.estimator import PlanEstimator
from gpl.models.executor import Executor, NewScene
from gpl.models.planner import Planner
from gpl.nn.rng import seed_initialization
from gpl.runs.manifest import (
    DERIVED_FILES,
    MANIFEST_FILE,
    RUN_ID_LENGTH,
    FitSpec,
    Manifest,
    compute_run_id,
    get_weights_filename,
)
from gpl.utils.files import write_atomically


@dataclass(frozen=True)
class Run:
    """The models that a fit adds to a base, and their manifest."""

    manifest: Manifest
    planner: Planner
    executor: Executor

    @property
    def id(self) -> str:
        """The hash of the weights, which outcome files store to identify their run."""
        return self.manifest.id

    @classmethod
    def from_fit(
        cls,
        output_directory: Path | None,
        fit_spec: FitSpec,
        interface: RobotInterface,
        planner: Planner,
        executor: Executor,
        metrics: dict[str, float],
        denoising_steps: int | None = None,
    ) -> Self:
        """Create a run from trained models.

        Args:
            output_directory: Where to write the run, replacing any run that is there. None writes nothing.
            fit_spec: The fit's inputs.
            interface: The robot's cameras and statistics.
            planner: The trained planner.
            executor: The trained executor.
            metrics: The fit's held-out metrics.
            denoising_steps: The run's default number of denoising steps. None selects the base's.
        """
        tensors = {name: tensor.contiguous() for name, tensor in _collect_tensors(planner, executor).items()}
        weights_content = safetensors.torch.save(tensors)
        manifest = Manifest(
            base=fit_spec.base,
            demos_sha256=fit_spec.demos_sha256,
            config=fit_spec.config,
            dataset=fit_spec.dataset,
            id=compute_run_id(weights_content),
            interface=interface,
            plans=planner.space,
            estimator=None if planner.estimator is None else planner.estimator.layout,
            metrics=metrics,
            denoising_steps=denoising_steps,
        )
        if output_directory:
            _write_run(output_directory, manifest, weights_content)
        return cls(manifest, planner, executor)

    @classmethod
    def from_weights(cls, manifest: Manifest, weights: dict[str, Tensor], backbone: Backbone) -> Self:
        """Rebuild a stored run.

        Args:
            manifest: The run's manifest.
            weights: The result of `manifest.read_weights`.
            backbone: The run's base. Its action expert receives the trained weights, and `finish` is not called.

        Raises:
            CheckpointError: If the names or shapes of `weights` are not those that `manifest` implies.
        """
        planner, executor = _build_models(manifest, backbone)
        model_tensors = _collect_tensors(planner, executor)
        if _get_shapes(model_tensors) != _get_shapes(weights):
            raise CheckpointError(f"The run's weights do not fit its {MANIFEST_FILE}. Undo any edit to that file.")
        for name, tensor in model_tensors.items():
            tensor.copy_(weights[name])
        planner.requires_grad_(False).eval()
        return cls(manifest, planner, executor)


def _build_models(manifest: Manifest, backbone: Backbone) -> tuple[Planner, Executor]:
    """Return untrained models on the backbone's device, without advancing the caller's random generator."""
    config = manifest.config
    space = manifest.plans
    state_size = len(manifest.interface.state)
    with seed_initialization(0):
        planner = Planner(config.head, space, backbone, manifest.interface)
        if manifest.estimator is not None:
            planner.estimator = PlanEstimator(manifest.estimator, space, backbone, state_size)
        new_scene = NewScene.from_estimator(planner.estimator, config.new_scene)
        executor = Executor(backbone, config.executor, space.size, state_size, new_scene)
    planner.to(backbone.device)
    return planner, executor


def _collect_tensors(planner: Planner, executor: Executor) -> dict[str, Tensor]:
    """Return the tensors that a run stores, by name. They share memory with the models."""
    executor_tensors = {f"executor.{name}": weight.detach() for name, weight in executor.weights.items()}
    return planner.state_dict(prefix="planner.") | executor_tensors


def _get_shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _write_run(directory: Path, manifest: Manifest, weights_content: bytes) -> None:
    weights_path = directory / get_weights_filename(manifest.id)
    write_atomically(weights_path, weights_content)
    for filename in DERIVED_FILES:
        derived_path = directory / filename
        if derived_path.exists():
            derived_path.unlink()  # It describes the run that this one replaces.
    write_atomically(directory / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())

    weights_pattern = get_weights_filename("[0-9a-f]" * RUN_ID_LENGTH)
    stale_paths = set(directory.glob(weights_pattern)) - {weights_path}
    for stale_path in stale_paths:
        stale_path.unlink()
