"""The config of a fit, and its YAML loader. docs/fit.md describes each key."""

import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from gpl.errors import ConfigError, summarize_error

AUTO = "auto"
CLUSTER = "cluster"
BASE_INPUT_CHOICES = (AUTO, "current", "lerobot-0.4")
MAX_CONFIG_BYTES = 100_000
THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}\.000")
YAML_NULL_VALUES = ("", "~", "null")


def _normalize_choice(value: Any) -> str:
    return str(value).strip().lower().replace("_", "-")


def _make_keyword_validator(*keywords: str) -> AfterValidator:
    """Return a validator that lowercases `keywords` only. The names of columns and functions are case-sensitive."""

    def normalize_keyword(value: str) -> str:
        return value.lower() if value.lower() in keywords else value

    return AfterValidator(normalize_keyword)


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


CASE_INSENSITIVE = BeforeValidator(_normalize_choice)

type HeadKind = Annotated[str, CASE_INSENSITIVE]  # a name in `gpl.models.heads.HEADS`
type Scope = Annotated[Literal["lora", "projections", "expert"], CASE_INSENSITIVE]
type Precision = Annotated[Literal["auto", "base", "bf16"], CASE_INSENSITIVE]
type BaseInputs = Annotated[Literal["auto", "current", "lerobot-0.4"], CASE_INSENSITIVE]
type Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type ColumnNames = Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_wrap_string)]

type PlanSource = Annotated[Name, _make_keyword_validator(AUTO)]
"""`auto`, a name in `gpl.plans.formats.PLAN_FORMATS`, a column or `module:function`.

It is not resolved here, so that a stored config does not depend on which formats are installed.
"""

type ModeSource = Annotated[Name, _make_keyword_validator(AUTO, CLUSTER)]
"""`auto`, `cluster` or a column."""


class BaseConfig(BaseModel):
    """An immutable config that rejects unknown keys and values that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_thousands_separator(cls, value: Any, validate_value: ValidatorFunctionWrapHandler) -> Any:
        """pydantic reads `5.000` as the integer 5, but its author may mean 5000."""
        result = validate_value(value)
        if isinstance(result, int) and isinstance(value, str) and THOUSANDS_PATTERN.fullmatch(value):
            raise ValueError(f"{value} is ambiguous. Write {result} or {result * 1000}")
        return result


class HeadConfig(BaseConfig):
    """The architecture and the training of the plan head."""

    kind: HeadKind = "mode-first"
    estimator: Annotated[Literal["combined", "ridge"], CASE_INSENSITIVE] = "combined"
    steps: PositiveInt = 2000
    batch: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.1
    width: PositiveInt = 128
    reading: PositiveInt = 8
    flow_steps: PositiveInt = 16
    frames: PositiveInt = 4000


class ExecutorConfig(BaseConfig):
    """The training of the plan projector and the action expert."""

    scope: Scope = "lora"
    steps: PositiveInt = 5000
    batch: PositiveInt = 8
    noise_samples: PositiveInt = 2
    reuse: PositiveInt = 1
    buffer_frames: PositiveInt = 1024
    learning_rate: PositiveFloat = 2e-4
    priming_steps: NonNegativeInt = 1500
    plan_tokens: PositiveInt = 8
    plan_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.15
    few_step_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.25
    lora_rank: PositiveInt = 16
    lora_targets: Annotated[tuple[str, ...], Field(min_length=1)] = (
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
        "action_in_proj",
        "action_out_proj",
    )


class NewSceneConfig(BaseConfig):
    """How the executor is trained in a scene whose objects the base's features do not locate."""

    assumed: bool = False  # whether `scene: auto` selects a new scene if no keypoint is found
    steps: PositiveInt | None = None  # in place of `executor.steps`
    context_dropout: Annotated[float, Field(ge=0, le=1)] = 0.25
    keypoint_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.25
    plan_noise: NonNegativeFloat = 1.0
    projector_width: PositiveInt = 256
    projector_rate_scale: NonNegativeFloat = 0.1
    priming_steps: NonNegativeInt = 500


class EncoderConfig(BaseConfig):
    """For a base that has no action expert. A value of None is chosen from the dataset."""

    image_size: Annotated[int, Field(ge=32, le=1024)] | None = None
    chunk: Annotated[int, Field(ge=1, le=200)] | None = None
    width: PositiveInt = 256
    depth: PositiveInt = 2


class GripperConfig(BaseConfig):
    """A gripper, in place of automatic detection.

    Attributes:
        action: The command's dimension in the action.
        state: The fingers' dimension in the state.
        empty: The state when the fingers are closed with no object, or None to infer it.
    """

    action: NonNegativeInt
    state: NonNegativeInt
    empty: float | None = None


class FitConfig(BaseConfig):
    """All options of a fit. A run stores it in its manifest."""

    seed: NonNegativeInt = 0
    episodes: tuple[NonNegativeInt, ...] | None = None
    state_columns: ColumnNames | None = None
    action_columns: ColumnNames | None = None
    trim_idle: bool = True
    min_episode_frames: PositiveInt | None = None
    plan: PlanSource = AUTO
    plan_size: Annotated[int, Field(ge=1, le=64)] = 2
    grippers: tuple[GripperConfig, ...] | None = None
    modes: ModeSource = AUTO
    labels: dict[NonNegativeInt, Name] = {}
    names: dict[str, Name] = {}
    rename: dict[str, str] = {}
    robot: Annotated[Literal["auto", "known", "new"], CASE_INSENSITIVE] = "auto"
    scene: Annotated[Literal["auto", "known", "new"], CASE_INSENSITIVE] = "auto"
    relative_actions: bool = False
    base_inputs: BaseInputs = "auto"
    precision: Precision = "auto"
    cache_gb: NonNegativeFloat = 2.0
    views: PositiveInt = 16
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    held_out_frames: PositiveInt = 64
    head: HeadConfig = HeadConfig()
    executor: ExecutorConfig = ExecutorConfig()
    new_scene: NewSceneConfig = NewSceneConfig()
    encoder: EncoderConfig = EncoderConfig()


# A stored config that lacks these keys belongs to a run that was fitted on every frame.
ALL_FRAMES_OVERRIDES = {"trim_idle": False, "min_episode_frames": 1}

SECTIONS: dict[object, type[BaseConfig]] = {
    "head": HeadConfig,
    "executor": ExecutorConfig,
    "new_scene": NewSceneConfig,
    "encoder": EncoderConfig,
}


def merge_configs(*layers: Mapping[str, Any] | Path) -> FitConfig:
    """Return the default config, overridden by each layer in order.

    Args:
        layers: Mappings or YAML files. Nested mappings are merged by key, and a value of None overrides nothing.
            Config keys are case-insensitive, and may have hyphens or spaces in place of underscores.

    Raises:
        ConfigError: If a file is unreadable, a key is unknown or duplicated within a layer, or a value is invalid.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        overrides = read_yaml(layer) if isinstance(layer, Path) else layer
        for key, value in _normalize_overrides(overrides).items():
            if key in SECTIONS and isinstance(value, Mapping):
                value = _normalize_overrides(value)
            previous_value = merged.get(key)
            if isinstance(previous_value, Mapping) and isinstance(value, Mapping):
                value = {**previous_value, **value}
            merged[key] = value

    try:
        return FitConfig.model_validate(merged)
    except ValidationError as error:
        raise ConfigError(_describe_validation_error(error)) from error


def _normalize_key(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def _normalize_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize the keys of one level of a config, and drop its None values."""
    normalized_overrides = {}
    for key, value in overrides.items():
        if value is None:
            continue
        normalized_key = _normalize_key(key)
        if normalized_key in normalized_overrides:
            raise ConfigError(f"The config key {normalized_key!r} is given twice, in different spellings. Keep one.")
        normalized_overrides[normalized_key] = value
    return normalized_overrides


def _describe_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        return f"Invalid value for the config key {key}: {details['msg']}."
    nested_types = SECTIONS | {"grippers": GripperConfig}
    config_type = nested_types.get(details["loc"][0], FitConfig)
    return f"Unknown config key {key!r}. Choose from: {', '.join(config_type.model_fields)}."


class StringYamlLoader(yaml.BaseLoader):
    """Loads a config file with normalized config keys, and rejects aliases and duplicate keys.

    Scalars stay strings for pydantic to convert, so `no` can name a mode and `010` is ten.
    """

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few lines of nested aliases can expand to gigabytes.
            raise yaml.MarkedYAMLError(problem="replace the alias with its value", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        _normalize_key_nodes(node, SECTIONS)
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in YAML_NULL_VALUES
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        previous_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value).casefold()
            if key.isdecimal():
                key = str(int(key))  # `7` and `07` are the same episode.
            if key in previous_keys:
                problem = f"{key_node.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            previous_keys.add(key)
        return super().construct_mapping(node, deep)


def _normalize_key_nodes(node: yaml.Node, section_keys: Container[object] = ()) -> None:
    """Normalize in place the keys of a mapping node, and those of its children under `section_keys`.

    Other children, such as `names` and `rename`, have mode names and camera names as keys, which must not change.
    """
    if not isinstance(node, yaml.MappingNode):
        return
    for key_node, value_node in node.value:
        if isinstance(key_node, yaml.ScalarNode):
            key_node.value = _normalize_key(key_node.value)
            if key_node.value in section_keys:
                _normalize_key_nodes(value_node)


def read_yaml(path: Path) -> Mapping[str, Any]:
    """Read the config file at `path` as a layer for `merge_configs`. Its values are not validated.

    Raises:
        ConfigError: If the file is unreadable, too large, invalid YAML or not a mapping.
    """
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise OSError(f"it is over {MAX_CONFIG_BYTES:,} bytes")
        content = yaml.load(path.read_bytes(), StringYamlLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else "?"
        message = f"The config file {path} is not valid YAML at line {line_number}: {error.problem}."
        raise ConfigError(message) from error
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the config file {path}: {summarize_error(error)}") from error

    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"The config file {path} must hold `key: value` lines.")
    return content
