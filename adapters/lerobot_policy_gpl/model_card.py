"""The model card of a pushed run."""

from collections.abc import Sequence
from typing import Any

from huggingface_hub import ModelCardData

from gpl.nn.normalization import Normalizer
from gpl.runs.manifest import Manifest
from gpl.task import ACTION, STATE
from gpl.utils.sources import split_revision

# The sections are indented code blocks, in which the Hub renders the user's names literally.
MODEL_CARD_TEMPLATE = """---
{header}
---
# GPL run

A plan head and a tuned action expert for a frozen robot policy. The base's VLM weights are not in this repository.

    base:   {base.source}{revision_suffix}
    sha256: {base.sha256}
    plans:  {plans!r}
    modes:  {modes!r}

{license_notice}

```python
agent = lerobot_policy_gpl.load("{repo_id}"{base_argument})
```

## Training data

{data}

## Cameras, state and action

{robot}

## Offline check

These are errors on held-out demos, and not a success rate.

{check}
"""


def format_model_card(manifest: Manifest, check: dict[str, Any] | None, repo_id: str, is_local_base: bool) -> str:
    """Return the card's Markdown.

    Args:
        manifest: The run's manifest, with no local paths.
        check: The result of `OfflineCheck.to_json`, if the run has one.
        repo_id: The repository.
        is_local_base: Whether the run needs a copy of its base to load.
    """
    from lerobot_policy_gpl.backbones.bases import get_license_terms  # It imports every model family.

    base = manifest.base
    license_id, license_notice = get_license_terms(base.kind)
    sources = manifest.dataset.sources if manifest.dataset else ()
    metadata = ModelCardData(
        base_model=base.source if base.revision else None,  # Only a base from the Hub has a revision.
        datasets=[split_revision(source.location)[0] for source in sources if not source.is_local] or None,
        library_name="lerobot",
        license=license_id,
        pipeline_tag="robotics",
        tags=["gpl", "lerobot"],
    )
    return MODEL_CARD_TEMPLATE.format(
        header=metadata.to_yaml(),
        base=base,
        revision_suffix=f" at {base.revision}" if base.revision else "",
        plans=manifest.plans.about,
        modes=list(manifest.plans.modes),
        license_notice=license_notice,
        repo_id=repo_id,
        base_argument=', base="YOUR COPY OF THE BASE"' if is_local_base else "",
        data=_format_code_block(_describe_data(manifest)),
        robot=_format_code_block(_describe_robot(manifest)),
        check=_format_code_block(_describe_check(check)),
    )


def _format_code_block(lines: Sequence[str]) -> str:
    """A line break in a name would end the block, so it is replaced."""
    return "\n".join("    " + " ".join(line.splitlines()) for line in lines)


def _describe_data(manifest: Manifest) -> list[str]:
    lines = []
    summary = manifest.dataset
    if summary is None:
        lines.append("dataset: not stored by this run")
    else:
        for source in summary.sources:
            name = f"{source.location.removeprefix('/')} (local)" if source.is_local else source.location
            lines.append(f"dataset: {name}")
        lines.append(f"episodes: {summary.demo_count} demos and {summary.rollout_count} successful rollouts")
        lines.append(f"frame rate: {summary.fps:g} fps")
    if manifest.initial_run is not None:
        lines.append(f"continued from the run: {manifest.initial_run}")
    return lines + [f"task: {task!r}" for task in manifest.plans.tasks]


def _describe_robot(manifest: Manifest) -> list[str]:
    interface = manifest.interface
    lines = []
    for key, slot in interface.used_cameras.items():
        image_format = interface.image_formats.get(slot)
        size = f", {image_format.height} × {image_format.width} (height × width)" if image_format else ""
        lines.append(f"{key}: RGB{size}")

    summary = manifest.dataset
    lines += _describe_dimensions(STATE, interface.state_range, summary.state_names if summary else ())
    if interface.action_extremes is None:
        return [*lines, f"{ACTION}: {len(interface.action)} dimensions"]
    return lines + _describe_dimensions(
        ACTION, interface.action_extremes.range, summary.action_names if summary else ()
    )


def _describe_dimensions(key: str, value_range: Normalizer, names: Sequence[str]) -> list[str]:
    """Return each dimension's name and its range in the training data, which shows its units."""
    lines = []
    for index, (center, half_width) in enumerate(zip(value_range.center, value_range.spread, strict=True)):
        name = f" {names[index]}" if len(names) == len(value_range) else ""
        lines.append(f"{key}[{index}]{name}: {center - half_width:.3g} to {center + half_width:.3g}")
    return lines


def _describe_check(check: dict[str, Any] | None) -> list[str]:
    if check is None:
        return ["This run has no offline check. Run one with `gpl eval RUN --dataset DATASET`."]
    lines = []
    if plan_error := check["plan_error"]:
        lines.append(
            f"plan error: median {plan_error['median']:.3g} over {plan_error['episode_count']} episodes, "
            f"and {plan_error['blind_median']:.3g} without images"
        )
    if action_error := check["action_error"]:
        lines.append(
            f"action error: {action_error['relative']:.0%} of an image-blind linear policy's, "
            f"over {action_error['episode_count']} episodes"
        )
    if check["mode_coverage"] is not None:
        lines.append(f"mode coverage: {check['mode_coverage']:.0%}")
    lines += [
        f"requests for {mode!r} followed: {fraction:.0%}" for mode, fraction in check["request_following"].items()
    ]
    return lines + [f"problem: {problem}" for problem in check["problems"] or ["none found"]]
