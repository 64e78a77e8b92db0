"""`migrate_outcomes`: from one run's outcome file to another's."""

from pathlib import Path

from gpl.inference.agent import Agent
from gpl.inference.scene_features import compute_scene_signature
from gpl.outcomes.migration import Migration, MigrationTarget, migrate_outcome_file
from gpl.plans.autoencoder import LEARNED_FORMAT
from gpl.plans.formats import normalize_format_name
from gpl.runs.manifest import MANIFEST_FILE, Manifest
from lerobot_policy_gpl.backbones.checkpoint import resolve_source


def migrate_outcomes(old: str | Path, new: str | Path, run: Agent | str | Path) -> Migration:
    """Copy the plans and outcomes of an outcome file into a new one for a refitted run, by task and mode name.

    Args:
        old: The existing outcome file. It is not changed.
        new: The file to create.
        run: The run that `new` will belong to: an agent, a directory or a Hub id. Its base is not loaded.

    Returns:
        The number of plans that were copied, and those that were omitted because `run` lacks their task or mode.

    Raises:
        StorageError: If `old` is not an outcome file, `new` exists, or `run` has the task and the mode of no plan.
        CheckpointError: If `run` is missing or is not a run.
    """
    if isinstance(run, Agent):
        manifest = run.fitted.manifest
    else:
        manifest = Manifest.from_directory(resolve_source(run, kind="run").fetch_files(MANIFEST_FILE))
    has_learned_plans = normalize_format_name(manifest.config.plan) == LEARNED_FORMAT  # Each fit has its own codes.
    target = MigrationTarget(
        run_id=manifest.id,
        tasks=manifest.plans.tasks,
        modes=manifest.plans.modes,
        plan_names=() if has_learned_plans else manifest.plans.names,
        scene_signature=None if has_learned_plans else compute_scene_signature(manifest),
    )
    return migrate_outcome_file(Path(old).expanduser(), Path(new).expanduser(), target)
