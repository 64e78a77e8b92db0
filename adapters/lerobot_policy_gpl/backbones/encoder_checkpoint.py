"""The files of a Transformers vision or vision-language model that serves as a base."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import isqrt
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast
from transformers.utils import logging as transformers_logging

from gpl.backbone import BackboneSpec, CheckpointId, should_use_bf16
from gpl.config import ExecutorConfig, FitConfig, Precision, Scope
from gpl.data.table import FrameTable
from gpl.errors import CheckpointError, summarize_error
from gpl.nn.compilation import ExecutionPath
from lerobot_policy_gpl.backbones import devices
from lerobot_policy_gpl.backbones.encoder import EncoderBackbone, build_action_head
from lerobot_policy_gpl.backbones.encoder_towers import (
    MAX_INSTRUCTION_TOKENS,
    SUPPORTED_HINT,
    ImageTower,
    TextTower,
)
from lerobot_policy_gpl.backbones.protocol import LicenseTerms, ScheduleScales, WeightSizes
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe
from lerobot_policy_gpl.hub import ArtifactSource

MIN_IMAGE_SIZE = 112  # Smaller camera images are enlarged to this, which gives at least 7 × 7 patches of 16 pixels.
MAX_IMAGE_SIZE = 224  # for one camera. Several cameras share its number of pixels.
CHUNK_SECONDS = 0.8
MIN_CHUNK = 8  # actions
MAX_CHUNK = 50
PASSES_PER_CHUNK = 4
DENOISING_STEPS = 2
RECIPE_FRAME_COUNT = 1200  # The recipe's steps suit a dataset of this size.
MAX_FRAME_SCALE = 4  # on the recipe's steps, for a larger dataset


class EncoderCheckpoint:
    """The `Base` of an encoder. Its `spec` is complete once `with_robot` has given it a robot's cameras and sizes.

    Args:
        location: A directory or Hub repository whose config.json has a `model_type`.

    Raises:
        CheckpointError: If Transformers does not know the model, or the model takes no images.
    """

    kind = "encoder"
    has_action_head = False
    has_few_step_study = False
    default_recipe = get_bundled_recipe("encoder")
    new_robot_recipe = None  # The head is trained from scratch for every robot.
    license_terms = LicenseTerms("other", "The base is a Transformers model. The terms on its own page apply.")

    def __init__(self, location: ArtifactSource) -> None:
        self.location = location
        self.name = location.name
        directory = location.fetch_files("*.json")
        try:
            self.config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        except (OSError, ValueError, KeyError) as error:
            raise CheckpointError(
                f"Transformers cannot read config.json of the base {self.name}: {summarize_error(error)}"
            ) from error
        self.vision_config = getattr(self.config, "vision_config", self.config)
        if not any(hasattr(self.vision_config, name) for name in ("patch_size", "num_channels")):
            raise CheckpointError(
                f"The base {self.name} is a {self.config.model_type} model, which takes no images and so has no patch "
                f"tokens. {SUPPORTED_HINT}"
            )
        self.pixel_mean, self.pixel_std = _read_pixel_statistics(directory / "preprocessor_config.json", self.name)
        self.fit_config = FitConfig()
        self.spec = BackboneSpec(
            slots=(),
            renames={},
            image_size=MAX_IMAGE_SIZE,
            max_state=0,
            max_action=0,
            chunk=MIN_CHUNK,
            execute=1,
            denoising_steps=DENOISING_STEPS,
            state_method="MEAN_STD",
            action_method="MEAN_STD",
            state_scale=None,
            action_scale=None,
        )

    def choose_overrides(self, config: FitConfig, table: FrameTable, cameras: Sequence[str]) -> dict[str, Any]:
        """Return `encoder.image_size` and `encoder.chunk`, each chosen from the demos where it is None in `config`."""
        default_image_size = self._choose_image_size(table, cameras)
        default_chunk = min(max(round(CHUNK_SECONDS * table.fps), MIN_CHUNK), MAX_CHUNK)
        sizes = {
            "image_size": config.encoder.image_size or default_image_size,
            "chunk": config.encoder.chunk or default_chunk,
        }
        return {"encoder": sizes}

    def _choose_image_size(self, table: FrameTable, cameras: Sequence[str]) -> int:
        patch_size = getattr(self.vision_config, "patch_size", None)
        is_hierarchical = hasattr(self.vision_config, "depths")
        if is_hierarchical or not isinstance(patch_size, int):
            return MAX_IMAGE_SIZE
        images = table.demos.read_images([0], cameras).values()
        camera_size = max((max(image.shape[2:]) for image in images), default=0)
        pixel_budget_size = isqrt(MAX_IMAGE_SIZE**2 // max(1, len(cameras)))
        image_size = max(MIN_IMAGE_SIZE, min(camera_size, pixel_budget_size))
        return patch_size * round(image_size / patch_size)

    def with_robot(self, cameras: Sequence[str], state_size: int, action_size: int, config: FitConfig) -> Self:
        """Return a copy of this base with one slot for each camera."""
        image_size = config.encoder.image_size
        chunk = config.encoder.chunk
        if image_size is None or chunk is None:
            raise CheckpointError(
                f"This run was not fitted on an encoder such as {self.name}. Point --base at the run's base."
            )
        checkpoint = copy(self)
        checkpoint.fit_config = config
        checkpoint.spec = replace(
            self.spec,
            slots=tuple(cameras),
            image_size=image_size,
            max_state=state_size,
            max_action=action_size,
            chunk=chunk,
            execute=max(1, chunk // PASSES_PER_CHUNK),
        )
        return checkpoint

    @cached_property
    def weight_paths(self) -> list[Path]:
        """The weights file, or its shards. The first access downloads them."""
        directory = self.location.fetch_files("model*.safetensors")
        paths = sorted(directory.glob("model*.safetensors"))
        if not paths:
            raise CheckpointError(f"The base {self.name} has no model.safetensors. GPL does not load pickled weights.")
        return paths

    @cached_property
    def identity(self) -> CheckpointId:
        digest = hashlib.sha256()
        for path in self.weight_paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        sha256 = digest.hexdigest()
        return CheckpointId(kind=self.kind, source=self.name, revision=self.location.revision, sha256=sha256)

    @property
    def max_frame_size(self) -> int:
        """An image is stretched to a square, so its shorter side must keep its detail too."""
        return 2 * self.spec.image_size

    def check_cameras(self, slots: Collection[str]) -> None:
        """`with_robot` makes one slot for each camera, so none can be missing."""

    def compute_schedule_scales(self, behavior_scale: float, frame_count: int) -> ScheduleScales:
        """A head from scratch needs steps in proportion to the frames. Scaling `reuse` too keeps the encoding time."""
        frame_scale = min(frame_count / RECIPE_FRAME_COUNT, MAX_FRAME_SCALE)
        scale = max(behavior_scale, frame_scale)
        return ScheduleScales(steps=scale, reuse=scale)

    def describe_trained_weights(self, scope: Scope) -> str:
        spec = self.spec
        return f"a new action head, on images of {spec.image_size} pixels with chunks of {spec.chunk} actions"

    def measure_weights(self, config: ExecutorConfig, bf16: bool) -> WeightSizes:
        """Return the bytes of the frozen weights as they are stored, and the number of weights in the head."""
        stage_widths = getattr(self.vision_config, "hidden_sizes", None) or [self.vision_config.hidden_size]
        with torch.device("meta"):
            head = build_action_head(self.spec, self.fit_config, stage_widths[-1], patch_count=1)
        return WeightSizes(
            frozen_bytes=sum(path.stat().st_size for path in self.weight_paths),
            trainable_count=sum(weight.numel() for weight in head.parameters()),
        )

    def load_backbone(
        self, device: str | None = None, precision: Precision = "base", compile: bool | None = None
    ) -> EncoderBackbone:
        """Return the frozen encoder, with no head yet. See `Base.load_backbone`."""
        target_device = devices.select_device(device)
        dtype = torch.bfloat16 if should_use_bf16(precision, target_device) else torch.float32
        model = self._load_model(dtype).to(target_device)
        image_tower = ImageTower(model, self.spec.image_size, self.pixel_mean, self.pixel_std, self.name)
        text_tower = None
        if hasattr(self.config, "text_config"):
            text_tower = TextTower(model.get_decoder(), self._load_tokenizer())
        # No Triton kernel applies. The compiled path captures the Transformers layers, and compiles the plan flow.
        fastest_path = min(devices.choose_fastest_path(target_device, compile), ExecutionPath.COMPILED)
        return EncoderBackbone(image_tower, text_tower, self.spec, self.fit_config, self.identity, fastest_path)

    def _load_tokenizer(self) -> Any:
        """Read tokenizer.json directly, since the model's tokenizer class may need SentencePiece and protobuf."""
        path = self.location.fetch_files("tokenizer.json") / "tokenizer.json"
        try:
            return PreTrainedTokenizerFast(tokenizer_file=str(path), model_max_length=MAX_INSTRUCTION_TOKENS)
        except Exception as error:  # The tokenizers library raises the base class.
            raise CheckpointError(
                f"The base {self.name} has no readable {path.name}: {summarize_error(error)}"
            ) from error

    def _load_model(self, dtype: torch.dtype) -> Any:
        directory = self.weight_paths[0].parent
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        try:
            with _silence_transformers():
                model, loading_info = AutoModel.from_pretrained(directory, dtype=dtype, **options)
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            raise CheckpointError(f"Transformers cannot load the base {self.name}: {summarize_error(error)}") from error
        # Transformers gives a missing weight random values. A classifier's file has no pooler, which nothing reads.
        missing_names = sorted(name for name in loading_info["missing_keys"] if "pooler" not in name)
        if missing_names:
            raise CheckpointError(
                f"The base {self.name} lacks {len(missing_names)} weights, such as {missing_names[0]}. "
                "Download or copy it again."
            )
        return model.requires_grad_(False).eval()


def _read_pixel_statistics(path: Path, name: str) -> tuple[list[float], list[float]]:
    try:
        fields = json.loads(path.read_bytes())
        if not fields.get("do_normalize", True):
            return [0.0], [1.0]
        return fields["image_mean"], fields["image_std"]
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"The base {name} needs a {path.name} with image_mean and image_std: {summarize_error(error)}"
        ) from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Its loading report lists each unused weight, such as a language head's, as if that were an error."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
