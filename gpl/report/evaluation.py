"""The report of `gpl eval --task`."""

from dataclasses import asdict
from pathlib import Path

from gpl.evaluation.closed_loop import EpisodeResult, Evaluation
from gpl.inference.agent import Agent
from gpl.report.images import WEBP_MEDIA_TYPE, encode_video
from gpl.report.page import ReportImage, Section, build_table_section, format_subtitle, write_report
from gpl.report.plans import build_sampled_plans_section
from gpl.report.replanning import build_timeline_sections


def write_evaluation_report(path: Path, agent: Agent, evaluation: Evaluation, task: str, shift: str | None) -> None:
    """Write the HTML report of a closed-loop evaluation.

    Args:
        path: The HTML file.
        agent: The evaluated agent.
        evaluation: Its results.
        task: The task's name.
        shift: The name of the task's shift, if one was applied.
    """
    videos = [[build_episode_video(evaluation, seed, f"Scene {seed}")] for seed in evaluation.videos]
    sections = [Section("Results", metrics=evaluation.format_summary(), image_groups=videos)]
    if agent.run is not None:
        sections.append(build_sampled_plans_section(agent, evaluation))
    sections += build_timeline_sections(evaluation)
    episode_rows = [_format_episode_row(episode) for episode in evaluation.episodes]
    sections.append(build_table_section("Episodes", episode_rows))

    properties = {
        "Backbone": agent.backbone.identity,
        "Run": None if agent.run is None else agent.run.id,
        "Request": agent.request,
        "Shift": shift,
    }
    write_report(path, f"Evaluation on {task}", format_subtitle(properties), sections)


def build_episode_video(evaluation: Evaluation, seed: int, label: str) -> ReportImage:
    """Encode a recorded episode.

    Args:
        evaluation: The evaluation that recorded it.
        seed: Its key in `evaluation.videos`.
        label: The start of the caption.
    """
    content = encode_video(evaluation.videos[seed])
    caption = format_video_caption(evaluation.get_episode(seed), label)
    return ReportImage(content, WEBP_MEDIA_TYPE, caption)


def format_video_caption(episode: EpisodeResult, label: str) -> str:
    """Return `label`, followed by the episode's executed mode and whether it succeeded."""
    status = "succeeded" if episode.success else "failed"
    if episode.executed_mode:
        return f"{label}: executed {episode.executed_mode}, {status}"
    return f"{label}: {status}"


def _format_episode_row(episode: EpisodeResult) -> dict[str, object]:
    decision_texts = [f"{decision.kind} {decision.execute}" for decision in episode.decisions]
    cells = asdict(episode)
    cells["decisions"] = ", ".join(decision_texts) or None
    return {name.replace("_", " ").capitalize(): value for name, value in cells.items()}
