"""What `fit` and `load` require of a base's files, whether they hold a LeRobot policy or a Transformers encoder."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol, Self

from gpl.backbone import Backbone, BackboneSpec, CheckpointId
from gpl.config import ExecutorConfig, FitConfig, Precision, Scope
from gpl.data.table import FrameTable


class LicenseTerms(NamedTuple):
    """The terms that a run inherits from its base, for the run's model card."""

    identifier: str  # the Hub's name of the license
    text: str  # Markdown


class WeightSizes(NamedTuple):
    """The size of a model during a fit."""

    frozen_bytes: int
    trainable_count: int


class ScheduleScales(NamedTuple):
    """The factors on a recipe's number of training steps and on its `executor.reuse`."""

    steps: float
    reuse: float


class Base(Protocol):
    """A base whose configuration has been read, and whose weights have not.

    Attributes:
        kind: LeRobot's policy type, or "encoder".
        name: The bundled name, directory or Hub id.
        spec: The inputs and outputs. It is final in the result of `with_robot`.
        has_action_head: Whether it can act without a fit.
        has_few_step_study: Whether closed-loop studies show that `FEW_STEP_COUNT` denoising steps lose no success.
    """

    kind: str
    name: str
    spec: BackboneSpec
    has_action_head: bool
    has_few_step_study: bool

    @property
    def identity(self) -> CheckpointId:
        """The source and the hash of the weights. The first access downloads them."""

    @property
    def max_frame_size(self) -> int:
        """The length in pixels that a video frame's longer side may be reduced to, in the cache of a fit."""

    def choose_overrides(self, config: FitConfig, table: FrameTable, cameras: Sequence[str]) -> dict[str, Any]:
        """Return the config values that this base derives from the demos in `table`, of which it reads `cameras`."""

    def with_robot(self, cameras: Sequence[str], state_size: int, action_size: int, config: FitConfig) -> Self:
        """Return this base with its `spec` for one robot. `config` must include the result of `choose_overrides`."""

    def check_cameras(self, slots: Collection[str]) -> None:
        """Raise `ObservationError` if the model cannot run with images for `slots` alone."""

    def compute_schedule_scales(self, behavior_scale: float, frame_count: int) -> ScheduleScales:
        """Return the factors that adapt the recipe to a dataset.

        Args:
            behavior_scale: The factor on the steps that the dataset's number of tasks and modes requires.
            frame_count: The number of frames in the dataset.
        """

    def describe_trained_weights(self, scope: Scope) -> str:
        """Return a noun phrase for the weights that a fit with this `executor.scope` trains."""

    def measure_weights(self, config: ExecutorConfig, bf16: bool) -> WeightSizes:
        """Return the model's size during a fit, without loading its weights.

        Raises:
            ConfigError: If `config.lora_targets` names no layer of the model.
        """

    def load_backbone(
        self, device: str | None = None, precision: Precision = "base", compile: bool | None = None
    ) -> Backbone:
        """Read the weights, and return the frozen backbone.

        Args:
            device: A PyTorch device. None selects CUDA if it is available.
            precision: "base" keeps the checkpoint's dtypes, and "auto" selects bfloat16 on a GPU that supports it.
            compile: Whether to compile the passes. None compiles them only on a CUDA GPU.

        Raises:
            CheckpointError: If the weights are missing or damaged, or do not match the config.
        """
