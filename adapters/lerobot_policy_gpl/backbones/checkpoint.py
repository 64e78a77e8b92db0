"""The files of a LeRobot policy, which are checked before any weights load.

LeRobot's `from_pretrained` for π0 and π0.5 returns random weights on any error, so it is never called.
"""

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import constants
from lerobot.utils.hub import split_hub_reference
from transformers import AutoTokenizer

from gpl.backbone import CheckpointId, should_use_bf16
from gpl.config import ExecutorConfig, FitConfig, Precision, Scope
from gpl.data.table import FrameTable
from gpl.errors import CheckpointError
from gpl.utils.sources import BUNDLED_BASES_HINT
from lerobot_policy_gpl.backbones import devices
from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.build import build_meta_device_model, get_backbone_class
from lerobot_policy_gpl.backbones.lora import prepare_trainable_weights
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.backbones.policy_config import read_policy_config
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig
from lerobot_policy_gpl.backbones.protocol import ScheduleScales, WeightSizes
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE, load_weights
from lerobot_policy_gpl.hub import ArtifactSource

SCOPE_DESCRIPTIONS = {
    "lora": "a LoRA on the action expert",
    "projections": "a LoRA on the action expert, and the state and action projections",
    "expert": "the whole action expert, with its state and action projections",
}


class Checkpoint:
    """The `Base` of a LeRobot policy. The constructor reads its config, preprocessor and tokenizer, and no weights.

    Args:
        source: A bundled name, a directory or a Hub id.
        revision: The Hub revision.

    Attributes:
        config: LeRobot's policy config.
        family: The backbone class of its type.

    Raises:
        CheckpointError: If a file is missing or damaged, or the family does not support the policy's options.
    """

    has_action_head = True

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.location = resolve_source(source, revision)
        self.name = str(source) if source in BUNDLED_BASE_PATHS else self.location.name
        directory = self.location.fetch_files("config.json", "policy_*", "tokenizer/*")
        self.config = read_policy_config(directory / "config.json", self.name)
        self.kind: str = self.config.type
        self.family = get_backbone_class(self.config)
        self.has_few_step_study = self.family.has_few_step_study
        self.preprocessor = PreprocessorConfig.from_directory(directory, self.name)
        self._check_preprocessor()
        self.spec = self.family.build_spec(self.config, self.preprocessor)
        self.tokenizer = _load_tokenizer(self.preprocessor.tokenizer_source, self.preprocessor.max_prompt_length)

    def _check_preprocessor(self) -> None:
        unsupported_steps = self.preprocessor.list_unsupported_steps(self.family.preprocessor_steps)
        if self.preprocessor.has_image_normalization and not self.family.supports_image_normalization:
            unsupported_steps.append("image normalization")
        if unsupported_steps:
            raise CheckpointError(
                f"The base {self.name} preprocesses with {', '.join(unsupported_steps)}, which GPL does not support."
            )
        has_relative_step = self.preprocessor.relative is not None
        if getattr(self.config, "use_relative_actions", False) != has_relative_step:
            raise CheckpointError(
                f"The config and the processors of the base {self.name} disagree on use_relative_actions."
            )

    @cached_property
    def weights_path(self) -> Path:
        """The weights file. The first access downloads it."""
        path = self.location.fetch_files(WEIGHTS_FILE) / WEIGHTS_FILE
        if not path.is_file():
            raise CheckpointError(f"The base {self.name} has no {WEIGHTS_FILE}. Download or copy it again.")
        return path

    @cached_property
    def identity(self) -> CheckpointId:
        with self.weights_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return CheckpointId(kind=self.kind, source=self.name, revision=self.location.revision, sha256=digest)

    @property
    def max_frame_size(self) -> int:
        return self.family.get_max_frame_size(self.spec)

    def choose_overrides(self, config: FitConfig, table: FrameTable, cameras: Sequence[str]) -> dict[str, Any]:
        return {}

    def with_robot(self, cameras: Sequence[str], state_size: int, action_size: int, config: FitConfig) -> Self:
        """A policy's cameras and sizes do not depend on the robot."""
        return self

    def check_cameras(self, slots: Collection[str]) -> None:
        self.family.check_cameras(self.spec, slots)

    def compute_schedule_scales(self, behavior_scale: float, frame_count: int) -> ScheduleScales:
        return ScheduleScales(steps=behavior_scale, reuse=1)

    def describe_trained_weights(self, scope: Scope) -> str:
        return SCOPE_DESCRIPTIONS[scope]

    def measure_weights(self, config: ExecutorConfig, bf16: bool) -> WeightSizes:
        model = build_meta_device_model(self.config, bf16)
        trainable_weights = prepare_trainable_weights(
            model, config.scope, config.lora_rank, config.lora_targets, self.family.weight_groups
        )
        frozen_weights = [weight for weight in model.parameters() if not weight.requires_grad]
        return WeightSizes(
            frozen_bytes=sum(weight.nbytes for weight in frozen_weights),
            trainable_count=sum(weight.numel() for weight in trainable_weights.values()),
        )

    def load_backbone(
        self, device: str | None = None, precision: Precision = "base", compile: bool | None = None
    ) -> LeRobotBackbone:
        """Return the frozen backbone, with every weight read from the file. See `Base.load_backbone`."""
        target_device = devices.select_device(device)
        weights_path = self.weights_path  # It is downloaded before a second thread accesses it.
        with ThreadPoolExecutor(1) as pool:
            identity_future = pool.submit(lambda: self.identity)  # Hashing the file takes as long as loading it.
            model = self._load_model(weights_path, target_device, should_use_bf16(precision, target_device))
        return self.family(
            model,
            self.tokenizer,
            self.spec,
            identity_future.result(),
            devices.choose_fastest_path(target_device, compile),
            self.preprocessor.build_image_normalizers(self.spec.slots),
        )

    def _load_model(self, weights_path: Path, device: torch.device, bf16: bool) -> Any:
        model = build_meta_device_model(self.config, bf16)
        if device.type == "cuda":
            self.family.prepare_for_cuda(model)
        load_weights(model, weights_path, device, self.family.map_weight_names, f"{self.name} (type {self.kind})")
        return model.requires_grad_(False).eval()


def resolve_source(source: str | Path, revision: str | None = None, kind: str = "base") -> ArtifactSource:
    """Return the location of a base or a run.

    Args:
        source: A bundled base's name, a directory or a Hub id. A `Path` is always a directory.
        revision: The Hub revision.
        kind: What `source` should hold, for error messages.
    """
    bundled_path = BUNDLED_BASE_PATHS.get(source) if isinstance(source, str) else None
    return ArtifactSource(bundled_path or source, revision, kind, hint=BUNDLED_BASES_HINT)


def _load_tokenizer(source: str | Path, max_length: int) -> Any:
    """Load a tokenizer from a directory in the checkpoint, given as a `Path`, or from a Hub reference."""
    name: str | Path = source
    revision = None
    fix = "Download or copy the base again."
    if isinstance(source, str):
        name, revision = split_hub_reference(source)
        fix = f"If it is gated, accept its terms at {constants.ENDPOINT}/{name} and run `hf auth login`."
    try:
        return AutoTokenizer.from_pretrained(
            name, revision=revision, model_max_length=max_length, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot load the tokenizer {name}. {fix}") from error
