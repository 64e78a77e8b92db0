"""The settings of a fit that are derived from the demos and the base, where the user's config leaves them open."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float

from gpl.backbone import BackboneSpec, RelativeActionSpec
from gpl.config import FitConfig
from gpl.data.cameras import UNUSED_SLOT
from gpl.data.robot import find_robot_mismatch, get_action_origins
from gpl.data.table import FrameTable
from gpl.errors import ConfigError, DatasetError
from gpl.fitting.denoising_check import is_few_step_lossless
from gpl.fitting.initial_run import InitialRun
from gpl.fitting.labelling import Labelling
from gpl.models.executor import FEW_STEP_COUNT
from gpl.task import ACTION
from lerobot_policy_gpl.backbones.protocol import Base
from lerobot_policy_gpl.dataset.collection import DatasetLike
from lerobot_policy_gpl.dataset.demos import resolve_location

logger = logging.getLogger(__name__)

DEFAULT_RELATIVE_ACTIONS = RelativeActionSpec(("gripper",))
MAX_RELATIVE_ROWS = 20_000  # the frames whose chunks give the statistics of relative actions
RECIPE_BEHAVIOR_COUNT = 3  # A recipe's steps suit this many pairs of a task and a mode.
MAX_BEHAVIOR_SCALE = 2  # on a recipe's steps, for more pairs


def select_datasets(datasets: Sequence[str | Path], initial_run: InitialRun | None) -> list[DatasetLike]:
    """Return `datasets`, followed by the other datasets of `initial_run` that still exist.

    A dataset that the run was fitted on keeps its selection of episodes.

    Raises:
        ConfigError: If a dataset does not exist, or the result would be empty.
    """
    summary = initial_run.manifest.dataset if initial_run else None
    inherited_sources = {source.location: source for source in summary.sources} if summary else {}
    selected: list[DatasetLike] = []
    for location in dict.fromkeys(map(resolve_location, datasets)):
        selected.append(inherited_sources.pop(location, location))
    for source in inherited_sources.values():
        if source.is_local and not Path(source.location).is_dir():
            logger.warning(f"The dataset {source.location} of --init is missing. If it has moved, add --dataset.")
        else:
            selected.append(source)
    if not selected:
        raise ConfigError("A fit needs a dataset. Add --dataset.")
    return selected


def find_unused_cameras(spec: BackboneSpec, rename: Mapping[str, str]) -> set[str]:
    """Return the camera keys that `rename` excludes, or that the base was tuned to ignore."""
    return {key for key, target in {**spec.renames, **rename}.items() if target == UNUSED_SLOT}


def compute_model_actions(
    table: FrameTable, spec: BackboneSpec, use_relative_actions: bool
) -> tuple[tuple[int, ...], Float[np.ndarray, "frame action"]]:
    """Return the indices of the relative action dimensions, and the demos' actions as the model predicts them.

    A relative action is an offset from the state at the start of its chunk. Offsets grow along a chunk, so they are
    sampled from whole chunks.

    Args:
        table: The demos.
        spec: The base's spec, which has its rule for relative actions if it was tuned with one.
        use_relative_actions: Whether the config requests relative actions.

    Raises:
        DatasetError: If a relative dimension has no state dimension of the same index.
    """
    if not (use_relative_actions or spec.relative):
        return (), table.action

    action_size = table.action.shape[1]
    state_size = table.state.shape[1]
    rule = spec.relative or DEFAULT_RELATIVE_ACTIONS
    has_base_action_size = spec.action_scale is not None and len(spec.action_scale) == action_size
    if spec.relative is None or not has_base_action_size:
        rule = replace(rule, names=tuple(table.get_dimension_names(ACTION, action_size)))
    relative_dimensions = rule.get_relative_dimensions(action_size)
    if max(relative_dimensions, default=0) >= state_size:
        raise DatasetError(
            "Relative actions need a state dimension for each action dimension, "
            f"but the action has {action_size} and the state has {state_size}."
        )

    row_stride = len(table) // MAX_RELATIVE_ROWS + 1
    rows = np.arange(0, len(table), row_stride)
    chunks, valid_mask = table.get_action_chunks(rows, spec.chunk)
    states = torch.from_numpy(table.state[rows])
    offsets = chunks - get_action_origins(chunks, states, relative_dimensions)
    return relative_dimensions, offsets[valid_mask].numpy()


def find_new_robot_reason(
    requested: FitConfig, spec: BackboneSpec, states: np.ndarray, actions: np.ndarray
) -> str | None:
    """Return why the demos' robot counts as new to the base, or None if it counts as known.

    Args:
        requested: The user's config.
        spec: The base's spec.
        states: The demos' states.
        actions: The actions from `compute_model_actions`.
    """
    if requested.robot == "known":
        return None
    if requested.robot == "new":
        return "the config sets `robot: new`"
    if requested.relative_actions and not spec.relative:
        return "it was not tuned on relative actions"
    return find_robot_mismatch(spec, states, actions)


def choose_training_steps(
    base: Base, labelling: Labelling, config: FitConfig, requested: FitConfig
) -> dict[str, dict[str, int]]:
    """Return overrides of the recipe's numbers of steps: the user's number, or more for a larger dataset.

    Args:
        base: The base.
        labelling: The demos and their modes.
        config: The recipe with the user's overrides.
        requested: The user's overrides alone.
    """
    requested_fields = requested.executor.model_fields_set
    # `new_scene.steps` replaces `executor.steps` in a new scene, so the recipe's value must change with it.
    recipe_new_scene_steps = config.new_scene.steps if requested.new_scene.steps is None else None
    if "steps" in requested_fields:
        if recipe_new_scene_steps is None:
            return {}
        return {"new_scene": {"steps": config.executor.steps}}

    table = labelling.table
    behaviors = set(zip(table.task, labelling.mode, strict=True))
    behavior_scale = min(max(1, len(behaviors) / RECIPE_BEHAVIOR_COUNT), MAX_BEHAVIOR_SCALE)
    scales = base.compute_schedule_scales(behavior_scale, len(table))
    overrides = {"executor": {"steps": round(config.executor.steps * scales.steps)}}
    if "reuse" not in requested_fields:
        overrides["executor"]["reuse"] = round(config.executor.reuse * scales.reuse)
    if recipe_new_scene_steps is not None:
        overrides["new_scene"] = {"steps": round(recipe_new_scene_steps * scales.steps)}
    return overrides


def choose_denoising_steps(base: Base, metrics: Mapping[str, float]) -> int | None:
    """Return a run's default number of denoising steps, or None for the base's, and log the reason.

    Args:
        base: The run's base.
        metrics: The fit's metrics, which have energy scores if any episode was held out.
    """
    base_step_count = base.spec.denoising_steps
    if "energy_score" not in metrics or base_step_count <= FEW_STEP_COUNT:
        return None

    full_score = metrics["energy_score"]
    few_step_score = metrics["energy_score_few_steps"]
    logger.info(
        f"Held-out energy score: {full_score:.4f} with {base_step_count} denoising steps, "
        f"{few_step_score:.4f} with {FEW_STEP_COUNT}"
    )
    if not is_few_step_lossless(few_step_score, full_score):
        logger.info(f"Denoising steps: {base_step_count}, because {FEW_STEP_COUNT} fail that check")
        return None
    if not base.has_few_step_study:
        logger.info(
            f"Denoising steps: {base_step_count}. `--denoising-steps {FEW_STEP_COUNT}` passes that check, "
            "but has no closed-loop study on this base"
        )
        return None
    logger.info(f"Denoising steps: {FEW_STEP_COUNT}")
    return FEW_STEP_COUNT
