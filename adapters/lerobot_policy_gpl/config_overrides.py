"""The options that `fit`, `inspect` and the LeRobot plugin share, as layers of a fit config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpl.config import read_yaml
from gpl.modes.label_csv import read_labels
from gpl.plans.formats import PlanFunction
from lerobot_policy_gpl.backbones.recipes import get_bundled_recipe

type ConfigSource = str | Path | Mapping[str, Any] | None
type LabelSource = str | Path | Mapping[int, str] | None


def collect_overrides(
    config: ConfigSource, plan: str | PlanFunction | None, labels: LabelSource, **options: Any
) -> tuple[list[Mapping[str, Any]], PlanFunction | None]:
    """Convert a function's arguments to layers for `merge_configs`.

    Args:
        config: A YAML file, a simulator's name or a mapping.
        plan: The config's `plan`, or a function that computes the plans.
        labels: The modes of some episodes, as a CSV file or a mapping.
        options: Other config keys. A value of None overrides nothing.

    Returns:
        The layers, in which the other arguments override `config`, and `plan` if it is a function.
    """
    if isinstance(config, str | Path):
        config = read_yaml(_find_config_file(config))
    if isinstance(labels, str | Path):
        labels = read_labels(Path(labels).expanduser())
    plan_function = plan if callable(plan) else None
    options["labels"] = labels
    options["plan"] = plan if plan_function is None else "function"
    return [config or {}, options], plan_function


def _find_config_file(config: str | Path) -> Path:
    """Return `config` as a path, or the bundled recipe if it names a simulator and no file."""
    from gpl_tasks.catalog import SIMULATORS  # Not every LeRobot command should register the tasks.

    path = Path(config).expanduser()
    simulator_name = str(config).strip().lower()
    if not path.is_file() and simulator_name in SIMULATORS:
        return get_bundled_recipe(simulator_name)
    return path
