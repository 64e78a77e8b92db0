"""Requests by plan and by instruction in `two-cubes`, and which of them wins in a conflict."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from common.cache import Episodes, load_or_compute
from common.runs import BASES, TASK_MODES, tag_episodes
from common.scene_runs import SceneRun, load_scene_run, run_scenes
from common.tables import compute_follow_rate, format_columns, publish_section
from gpl.inference.agent import Agent

MODES = TASK_MODES["two-cubes"]
RUNS = [SceneRun(base, task) for task in ("two-cubes", "two-cubes@variant5") for base in BASES]


class Condition(NamedTuple):
    """How the expected mode is communicated."""

    is_requested: bool
    instruction: str  # "same" names the expected mode, and "other" the other one.
    has_mode_names: bool
    scene_count: int


CONDITIONS = {
    "A request against the instruction": Condition(True, "other", has_mode_names=True, scene_count=120),
    "The same, with unnamed modes": Condition(True, "other", has_mode_names=False, scene_count=40),
    "The instruction alone": Condition(False, "same", has_mode_names=True, scene_count=20),
    "The instruction alone, with unnamed modes": Condition(False, "same", has_mode_names=False, scene_count=40),
}


def remove_mode_names(agent: Agent) -> Agent:
    """Return an agent with the same weights, whose modes have the names that clustering would give them."""
    planner = copy(agent.fitted.planner)
    names = tuple(f"mode-{number}" for number, _ in enumerate(agent.modes, 1))
    planner.space = planner.space.model_copy(update={"modes": names})
    return Agent(agent.backbone, agent.interface, replace(agent.fitted, planner=planner))


def evaluate_condition(run: SceneRun, label: str) -> Episodes:
    condition = CONDITIONS[label]
    named_agent = load_scene_run(run)
    agent = named_agent if condition.has_mode_names else remove_mode_names(named_agent)
    episodes = []
    for mode, other_mode in (MODES, MODES[::-1]):
        request = agent.modes[named_agent.modes.index(mode)] if condition.is_requested else None
        named_mode = mode if condition.instruction == "same" else other_mode
        results = run_scenes(agent.variant(request), run.task, condition.scene_count, naming=named_mode)
        episodes += tag_episodes(results, requested_mode=mode)
    return episodes


def main() -> None:
    columns = {}
    for run in RUNS:
        column = {}
        for label, condition in CONDITIONS.items():
            episodes = load_or_compute(evaluate_condition, run, label)
            column[f"{label}: {len(MODES) * condition.scene_count} episodes"] = compute_follow_rate(episodes)
        columns[f"`{Path(run.base).name}`, `{run.task}`"] = column
    publish_section("words", format_columns("Followed and succeeded", columns))


if __name__ == "__main__":
    main()
