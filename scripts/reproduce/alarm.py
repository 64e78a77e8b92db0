"""The failure alarm under `disturbed`, on test variants, with the bundled meta-policy."""

from typing import Any

import lerobot_policy_gpl as library
from common.cache import Episodes, load_or_compute
from common.runs import get_task_id
from common.scene_runs import TEST_RUNS, SceneRun, load_scene_run, run_scenes
from common.tables import compute_rate, publish_section
from gpl.report.markdown import format_markdown_table
from gpl_tasks import TABLETOP_STEP_LIMITS

SHIFT = "disturbed"
CALIBRATION_EPISODE_COUNT = 80
TEST_EPISODE_COUNT = 80
HEADER = [
    "Task",
    "Successes",
    "With an alarm",
    "Failures",
    "With an alarm before half of the step limit",
    "With an alarm at any time",
]


def evaluate_alarm(run: SceneRun) -> Episodes:
    agent = load_scene_run(run).variant(replan="meta")
    library.calibrate_alarm(agent, get_task_id(run.task), shift=SHIFT, episodes=CALIBRATION_EPISODE_COUNT)
    episodes = run_scenes(agent, run.task, TEST_EPISODE_COUNT, shift=SHIFT)
    return [episode | {"step_limit": TABLETOP_STEP_LIMITS[run.family]} for episode in episodes]


def has_alarm(episode: dict[str, Any]) -> bool:
    return episode["alarm_step"] is not None


def has_early_alarm(episode: dict[str, Any]) -> bool:
    return has_alarm(episode) and episode["alarm_step"] < episode["step_limit"] / 2


def build_row(label: str, episodes: Episodes) -> list[Any]:
    successes = [episode for episode in episodes if episode["success"]]
    failures = [episode for episode in episodes if not episode["success"]]
    detection_rates = [compute_rate(failures, predicate) for predicate in (has_early_alarm, has_alarm)]
    return [label, len(successes), compute_rate(successes, has_alarm), len(failures), *detection_rates]


def main() -> None:
    results = {f"`{run.task}`": load_or_compute(evaluate_alarm, run) for run in TEST_RUNS}
    results["**All**"] = [episode for episodes in results.values() for episode in episodes]
    rows = [build_row(label, episodes) for label, episodes in results.items()]
    publish_section("alarm", format_markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
