"""The contents of a base's saved LeRobot preprocessor: camera renames, statistics and the tokenizer."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gpl.backbone import BackboneSpec, RelativeActionSpec
from gpl.errors import CheckpointError, summarize_error
from gpl.nn.normalization import NormalizationMethod, Normalizer
from gpl.task import ACTION, STATE

PREPROCESSOR_FILE = "policy_preprocessor.json"
# GPL implements these steps for every family. Any other may change the model's input, so it cannot be skipped.
COMMON_STEPS = frozenset(
    {
        "device_processor",
        "normalizer_processor",
        "relative_actions_processor",
        "rename_observations_processor",
        "to_batch_processor",
        "tokenizer_processor",
    }
)
STATISTIC_NAMES = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}

type Steps = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class PreprocessorConfig:
    """The settings of the steps in `policy_preprocessor.json`.

    Attributes:
        step_names: The registry names of the enabled steps.
        methods: The normalization method of each feature type: "STATE", "ACTION" and "VISUAL".
        statistics: The normalizer's tensors, by names such as "action.mean".
        tokenizer_source: The tokenizer's directory in the checkpoint, or its Hub id.
        max_prompt_length: The most tokens that a prompt may have.
        renames: The slot of each camera key, if the base was tuned with other keys.
        relative: The rule for relative actions, or None if they are absolute.
    """

    step_names: frozenset[str]
    methods: dict[str, NormalizationMethod]
    statistics: dict[str, Tensor]
    tokenizer_source: str | Path
    max_prompt_length: int
    renames: dict[str, str]
    relative: RelativeActionSpec | None

    @classmethod
    def from_directory(cls, directory: Path, base_name: str) -> Self:
        """Read the preprocessor of the checkpoint in `directory`.

        Raises:
            CheckpointError: If its files are missing or damaged, or it has no normalizer or no tokenizer.
        """
        try:
            steps = _read_enabled_steps(directory / PREPROCESSOR_FILE)
            normalizer = steps["normalizer_processor"]
            statistics = load_file(directory / normalizer["state_file"]) if "state_file" in normalizer else {}
            identity_methods = dict.fromkeys(("STATE", "ACTION", "VISUAL"), "IDENTITY")
            methods = identity_methods | normalizer["config"]["norm_map"]
            tokenizer = _find_tokenizer_step(steps)
            tokenizer_source = tokenizer["config"]["tokenizer_name"]
            max_prompt_length = tokenizer["config"]["max_length"]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise CheckpointError(
                f"Cannot read {PREPROCESSOR_FILE} and its statistics in the base {base_name} "
                f"({summarize_error(error)}). Download or copy the whole checkpoint again."
            ) from error
        if "tokenizer_name" in tokenizer.get("artifacts", {}):
            tokenizer_source = directory / tokenizer_source
        return cls(
            step_names=frozenset(steps),
            methods=methods,
            statistics=statistics,
            tokenizer_source=tokenizer_source,
            max_prompt_length=max_prompt_length,
            renames=_read_renames(steps),
            relative=_read_relative_actions(steps),
        )

    def list_unsupported_steps(self, family_steps: Collection[str]) -> list[str]:
        """Return the names of the enabled steps that are in neither `COMMON_STEPS` nor `family_steps`."""
        return sorted(self.step_names.difference(COMMON_STEPS, family_steps))

    @property
    def has_image_normalization(self) -> bool:
        return self.methods["VISUAL"] != "IDENTITY"

    def build_image_normalizers(self, slots: Sequence[str]) -> dict[str, Normalizer]:
        """Return the normalizer of each slot's color channels. LeRobot skips a camera that has no statistics."""
        if not self.has_image_normalization:
            return {}
        normalizers = {slot: self._build_normalizer(slot, "VISUAL") for slot in slots}
        return {slot: normalizer for slot, normalizer in normalizers.items() if normalizer is not None}

    def build_spec(
        self,
        *,
        slots: Sequence[str],
        image_size: int,
        max_state: int,
        max_action: int,
        chunk: int,
        execute: int,
        denoising_steps: int,
    ) -> BackboneSpec:
        """Return a `BackboneSpec` with these sizes, and with this preprocessor's renames and statistics.

        Args:
            slots: The model's camera keys, in the order that it reads them.
            image_size: The side of the images that `resize` returns, in pixels.
            max_state: The number of state dimensions that the model reads.
            max_action: The number of action dimensions that it predicts.
            chunk: The number of actions that it predicts at once.
            execute: The number of those that the stock policy executes.
            denoising_steps: The stock policy's number of Euler steps.
        """
        return BackboneSpec(
            slots=tuple(slots),
            renames=self.renames,
            image_size=image_size,
            max_state=max_state,
            max_action=max_action,
            chunk=chunk,
            execute=execute,
            denoising_steps=denoising_steps,
            state_method=self.methods["STATE"],
            action_method=self.methods["ACTION"],
            state_scale=self._build_normalizer(STATE, "STATE"),
            action_scale=self._build_normalizer(ACTION, "ACTION"),
            relative=self.relative,
        )

    def _build_normalizer(self, key: str, feature_type: str) -> Normalizer | None:
        """Return the base's normalizer of the feature `key`, or None if it lacks the statistics."""
        method = self.methods[feature_type]
        statistic_names = STATISTIC_NAMES.get(method, STATISTIC_NAMES["MEAN_STD"])
        tensor_names = [f"{key}.{name}" for name in statistic_names]
        if not all(name in self.statistics for name in tensor_names):
            return None

        tensors = [self.statistics[name].flatten().double() for name in tensor_names]
        if method == "IDENTITY":
            return Normalizer.from_values(tensors[0][None].numpy(), method)
        center, spread = tensors if method == "MEAN_STD" else _convert_bounds(*tensors)
        nonzero_spread = spread.where(spread > 0, 1)
        return Normalizer(center=tuple(center.tolist()), spread=tuple(nonzero_spread.tolist()))


def _convert_bounds(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center and the half width of each dimension's interval."""
    center = (lower + upper) / 2
    half_width = (upper - lower) / 2
    # LeRobot maps a constant column to -1, and any other value in it to about 1e8. Only the -1 is reproduced.
    return center.where(half_width > 0, center + 1), half_width


def _read_enabled_steps(path: Path) -> Steps:
    pipeline = json.loads(path.read_text(encoding="utf-8-sig"))
    steps = {}
    for step in pipeline["steps"]:
        if step["config"].get("enabled", True):
            step_name = step.get("registry_name") or step["class"]
            steps[step_name] = step
    return steps


def _find_tokenizer_step(steps: Steps) -> dict[str, Any]:
    """A policy may register a subclass of LeRobot's tokenizer step under another name."""
    for step in steps.values():
        if "tokenizer_name" in step["config"]:
            return step
    raise ValueError("it has no tokenizer step")


def _read_renames(steps: Steps) -> dict[str, str]:
    if "rename_observations_processor" not in steps:
        return {}
    return steps["rename_observations_processor"]["config"].get("rename_map", {})


def _read_relative_actions(steps: Steps) -> RelativeActionSpec | None:
    if "relative_actions_processor" not in steps:
        return None
    config = steps["relative_actions_processor"]["config"]
    excluded_joints = tuple(config.get("exclude_joints") or ())
    action_names = tuple(config.get("action_names") or ())
    return RelativeActionSpec(excluded_joints, action_names)
