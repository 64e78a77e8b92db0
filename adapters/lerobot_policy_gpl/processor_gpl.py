"""The plugin's processors, which LeRobot looks up by name.

They do not normalize, so LeRobot cannot replace the statistics that a run depends on.
"""

from typing import Any

from lerobot.processor import make_default_policy_processor_steps, make_policy_processor_pipelines

from lerobot_policy_gpl.configuration_gpl import GPLConfig


def make_gpl_pre_post_processors(config: GPLConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    """Return the preprocessor and the postprocessor of a new policy. `dataset_stats` is ignored."""
    return make_gpl_pre_post_processors_from_pretrained(config)


def make_gpl_pre_post_processors_from_pretrained(
    config: GPLConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> tuple[Any, Any]:
    """Return the preprocessor and the postprocessor of a saved run.

    Args:
        config: The policy's config.
        preprocessor_overrides: LeRobot's overrides, by step name. Only the `rename_map` applies.
    """
    overrides = preprocessor_overrides or {}
    rename_options = overrides.get("rename_observations_processor", {})
    steps = make_default_policy_processor_steps(config)
    steps.rename_observations.rename_map = rename_options.get("rename_map") or {}
    input_steps = [steps.rename_observations, steps.add_batch_dim]
    return make_policy_processor_pipelines(input_steps, [steps.to_cpu])
