"""`inspect`: the modes and gripper events of a dataset, before a fit."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpl.config import FitConfig, merge_configs
from gpl.errors import DatasetError
from gpl.fitting.inspection import Inspection, ProbeFeatures, compute_pixel_features
from gpl.fitting.labelling import Labelling
from gpl.models.features import FeatureExtractor
from gpl.plans.formats import PlanFunction
from gpl.report import check_report, write_report
from gpl.report.inspection import build_inspection_sections
from lerobot_policy_gpl.config_overrides import ConfigSource, LabelSource, collect_overrides
from lerobot_policy_gpl.dataset import load_table


def inspect(
    dataset: str | Path,
    *,
    base: str | Path | None = None,
    config: ConfigSource = None,
    plan: str | PlanFunction | None = None,
    labels: LabelSource = None,
    names: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    device: str | None = None,
    report: str | Path | None = None,
) -> Inspection:
    """Find the gripper events and modes that `fit` would with the same options, and compute each task's redundancy.

    Args:
        dataset: A LeRobot dataset's directory or Hub id.
        base: A base whose features of the first frames the probe reads. If None, it reads their pixels and states.
        config: A YAML file, a simulator's name or a mapping of config keys.
        plan: A registered plan format such as `sketch` or `learned`, a column, `module:function` or a plan function.
        labels: A CSV file or a mapping of mode names by episode id.
        names: New mode names by current name.
        rename: The base's camera keys by the dataset's camera key. It applies only with `base`.
        device: The PyTorch device that runs `base`, or None to select one.
        report: The path of an HTML report to write.

    Returns:
        The modes, redundancy and verdict of each task, and the gripper events.

    Raises:
        Refusal: If an option is invalid, or the dataset or the base cannot be used.
    """
    report_path = check_report(report)
    overrides, plan_function = collect_overrides(config, plan, labels, names=names, rename=rename)
    fit_config = merge_configs(*overrides)  # With a base too, so that a config error precedes any download.
    if base is None:
        inspection = _inspect_with_pixels(dataset, fit_config, plan_function)
    else:
        inspection = _inspect_with_base(dataset, base, overrides, plan_function, device)

    if report_path:
        title = f"GPL on {Path(dataset).name}"
        summary = " · ".join(inspection.labelling.format_summary())
        write_report(report_path, title, summary, build_inspection_sections(inspection))
    return inspection


def _inspect_with_pixels(dataset: str | Path, config: FitConfig, plan_function: PlanFunction | None) -> Inspection:
    table = load_table(dataset, config)
    if not table.demos.cameras:
        raise DatasetError(f"The dataset {dataset} has no camera, and a policy needs one.")
    labelling = Labelling(table, config, plan_function)
    compute_features = partial(compute_pixel_features, table)
    return Inspection.from_probe(labelling, compute_features, "the first frames' pixels and states")


def _inspect_with_base(
    dataset: str | Path,
    base: str | Path,
    overrides: Sequence[Mapping[str, Any]],
    plan_function: PlanFunction | None,
    device: str | None,
) -> Inspection:
    # These imports are slow, and only this path needs them.
    from lerobot_policy_gpl.backbones.bases import open_base
    from lerobot_policy_gpl.fit_job import FitJob

    job = FitJob(open_base(base), dataset, *overrides, {"cache_gb": 0}, device=device, function=plan_function)
    backbone = job.training_data.backbone
    patch_count = backbone.patches * len(job.interface.used_cameras)
    extractor = FeatureExtractor(backbone.context_width, patch_count)

    def compute_features(rows: list[int]) -> ProbeFeatures:
        views = [(row, 0) for row in rows]
        tokens, _ = job.training_data.cache.encode_contexts(views, job.config.executor.batch)
        return extractor.fit_statistics(tokens), extractor.blocks

    return Inspection.from_probe(job.labelling, compute_features, f"{job.base.name}'s features of the first frames")
