"""Default fits on scenes that no base has seen, beside a CNN, and whether the offline check tells good runs from bad.

Several copies of this script share the work: each skips what another is measuring, and the tables hold what is done.
"""

import json
import time
from collections.abc import Callable, Iterable
from itertools import product
from statistics import median
from typing import Any

import lerobot_policy_gpl as library
from common.cache import STUDY_DIRECTORY, Episodes, compute_unless_locked, get_result_path, load_or_compute
from common.cnn_baseline import evaluate_cnn
from common.runs import SHARED_TASKS, get_task_id
from common.scene_data import evaluate_requests, record_unlabelled
from common.tables import compute_follow_rate, publish_section
from gpl.report.markdown import format_markdown_table
from gpl.runs.manifest import CHECK_RESULT_FILE

BASES = {"pi0-nano": "pi0-nano", "dinov2-small": "facebook/dinov2-small"}
TEST_VARIANTS = range(5, 10)
DEMO_COUNT = 50
FEW_DEMO_COUNT = 24
EPISODES_PER_MODE = 20
CONFIGS: dict[str, dict[str, Any]] = {
    "default": {},
    "ridge alone": {"executor": {"steps": 300}, "head": {"steps": 600, "estimator": "ridge"}},
    "short training": {"executor": {"steps": 10}, "head": {"steps": 500}, "new_scene": {"priming_steps": 0}},
}
BAD_SUCCESS, GOOD_SUCCESS = 0.6, 0.9

type RunKey = tuple[str, str, int, str]  # the base, the task, the number of demos and the config


def fit_and_evaluate(base: str, task: str, demo_count: int, config: str) -> dict[str, Any]:
    """Fit a run, and return its offline check, its fit's seconds and its closed-loop episodes."""
    dataset = record_unlabelled(task, demo_count)
    directory = STUDY_DIRECTORY / "runs" / f"{base} {dataset.name} {config}"
    started_at = time.perf_counter()
    agent = library.fit(BASES[base], dataset, directory, config=CONFIGS[config], overwrite=True)
    seconds = time.perf_counter() - started_at
    episodes = evaluate_requests(agent, task, dataset, EPISODES_PER_MODE)
    return {"check": json.loads((directory / CHECK_RESULT_FILE).read_bytes()), "seconds": seconds, "episodes": episodes}


def evaluate_baseline(task: str, demo_count: int) -> Episodes:
    return evaluate_cnn(task, record_unlabelled(task, demo_count), EPISODES_PER_MODE)


def list_scenes() -> dict[tuple[str, int], list[str]]:
    """Return the tasks of each row of the table, by its name and number of demos."""
    cases = [*product([*SHARED_TASKS, "scara"], [DEMO_COUNT]), ("two-cubes", FEW_DEMO_COUNT)]
    return {
        (name, count): [f"{get_task_id(name)}@variant{variant}" for variant in TEST_VARIANTS] for name, count in cases
    }


def list_weak_runs() -> list[RunKey]:
    """Runs that are meant to fail: without keypoints, with little training, and with few demos."""
    tasks = [f"{name}@variant{variant}" for name, variant in zip(SHARED_TASKS, TEST_VARIANTS, strict=False)]
    runs = [("pi0-nano", task, DEMO_COUNT, "ridge alone") for task in tasks]
    runs += [("pi0-nano", task, DEMO_COUNT, "short training") for task in tasks[::3]]
    return [*runs, ("pi0-nano", tasks[0], 10, "default")]


def list_default_runs() -> list[RunKey]:
    scenes = [(task, count) for (_, count), tasks in list_scenes().items() for task in tasks]
    return [(base, task, count, "default") for task, count in scenes for base in BASES]


def read_results(measure: Callable[..., Any], keys: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Return the results that have been measured so far."""
    return [load_or_compute(measure, *key) for key in keys if get_result_path(measure, *key).exists()]


def format_cell(variant_episodes: list[Episodes]) -> str:
    if not variant_episodes:
        return "Not run"
    pooled = compute_follow_rate([episode for episodes in variant_episodes for episode in episodes])
    worst = min(compute_follow_rate(episodes).value for episodes in variant_episodes)
    return f"{pooled}; worst of {len(variant_episodes)}: {100 * worst:.0f}"


def format_success_table() -> str:
    rows = []
    for (name, count), tasks in list_scenes().items():
        cells = []
        for base in BASES:
            runs = read_results(fit_and_evaluate, [(base, task, count, "default") for task in tasks])
            cells.append(format_cell([run["episodes"] for run in runs]))
        cells.append(format_cell(read_results(evaluate_baseline, [(task, count) for task in tasks])))
        rows.append([f"`{name}`", count, *cells])
    return format_markdown_table(["Task", "Demos", *(f"`{base}`" for base in BASES), "CNN"], rows)


def format_time_table() -> str:
    rows = []
    for base in BASES:
        keys = [(base, f"{name}@variant{n}", DEMO_COUNT, "default") for name, n in product(SHARED_TASKS, TEST_VARIANTS)]
        seconds = [run["seconds"] for run in read_results(fit_and_evaluate, keys)]
        rows.append([f"`{base}`", len(seconds), f"{median(seconds):.0f}", f"{max(seconds):.0f}"])
    return format_markdown_table(["Base", "Fits of 50 tabletop demos", "Median seconds", "Longest"], rows)


def format_check_table() -> str:
    bands: dict[str, list[bool]] = {"Under 60%": [], "60% to 90%": [], "Over 90%": []}
    for run in read_results(fit_and_evaluate, list_default_runs() + list_weak_runs()):
        success = compute_follow_rate(run["episodes"]).value
        band = list(bands)[(success >= BAD_SUCCESS) + (success > GOOD_SUCCESS)]
        bands[band].append(bool(run["check"]["problems"]))
    rows = [[band, len(flags), sum(flags)] for band, flags in bands.items()]
    return format_markdown_table(
        ["Followed and succeeded, in closed loop", "Runs", "Runs with a problem reported"], rows
    )


def publish_tables() -> None:
    publish_section("new-scenes", format_success_table(), format_time_table())
    publish_section("offline-check", format_check_table())


if __name__ == "__main__":
    for run_key in list_weak_runs() + list_default_runs():
        compute_unless_locked(fit_and_evaluate, *run_key)
    for (_, row_demo_count), row_tasks in list_scenes().items():
        for row_task in row_tasks:
            compute_unless_locked(evaluate_baseline, row_task, row_demo_count)
    publish_tables()
