"""In each simulator, one task end to end: record, pretrain a nano, fit, and steer. Then experts, shifts and habits.

    python scripts/reproduce/simulators.py [libero|simpler|robocasa]

Name one simulator to run its part alone. The same command resumes a stopped study.
"""

import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, REPOSITORY_ROOT, STUDY_DIRECTORY, Episodes, load_or_compute, make_lock
from common.tables import compute_rate, compute_success_difference, compute_success_rate, publish_section
from gpl.data.table import FrameTable
from gpl.evaluation.suite import STOCK_ARM, UNSTEERED_ARM
from gpl.report.markdown import format_markdown_table
from gpl.rollout import roll_out
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory

SIMULATOR_DIRECTORY = STUDY_DIRECTORY / "sims"
PRETRAINING_SCRIPT = REPOSITORY_ROOT / "scripts" / "nano" / "robot.py"
MODES = ["left", "right"]
EPISODES_PER_MODE = 50
EXPERT_EPISODE_COUNT = 30
DEPLOYMENT_COUNT = 3
UNSCORED_EPISODE_COUNT = 5  # at the start of each deployment
FOLLOWING_HEADER = ["Steered episodes", "Followed", "Followed and succeeded"]


@dataclass(frozen=True)
class Study:
    task: str
    demo_count: int
    mode_schedule: str
    first_frame_count: int  # of other scenes, on which the nano learns to locate the targets
    pretraining_steps: int
    shift: str | None = None
    deployment_length: int = 0  # episodes


STUDIES = {
    "libero": Study("libero/two-bowls@small", 300, "pairs", 800, 3000),
    "simpler": Study("simpler/two-cubes@small", 600, "turns", 3000, 2000, "left-unreliable", 40),
    "robocasa": Study("robocasa/two-drawers@small", 160, "turns", 600, 3000, "left-stuck", 20),
}


def record_demos(simulator: str) -> Path:
    study = STUDIES[simulator]
    path = SIMULATOR_DIRECTORY / f"{simulator}-demos"
    with make_lock(path.name):
        if not path.exists():
            library.record(study.task, study.demo_count, path, modes=study.mode_schedule)
    return path


def pretrain_base(simulator: str) -> Path:
    study = STUDIES[simulator]
    path = SIMULATOR_DIRECTORY / f"{simulator}-nano"
    with make_lock(path.name):
        if not (path / "model.safetensors").exists():
            options = [f"--out={path}", f"--steps={study.pretraining_steps}", f"--openings={study.first_frame_count}"]
            subprocess.run(
                [sys.executable, PRETRAINING_SCRIPT, study.task, record_demos(simulator), *options], check=True
            )
    return path


def fit_run(simulator: str, subset: str = "all") -> Path:
    path = SIMULATOR_DIRECTORY / f"{simulator}-run-{subset}"
    with make_lock(path.name):
        if not (path / "run.json").exists():
            config = None if subset == "all" else {"episodes": list_libero_subsets()[subset]}
            library.fit(pretrain_base(simulator), record_demos(simulator), path, config=config, resume=True)
    return path


@cache
def list_libero_subsets() -> dict[str, list[int]]:
    """Two halves of LIBERO's pairs: each scene's demo that takes the nearer bowl, or both demos of half the scenes."""
    table = FrameTable(LeRobotDemos(record_demos("libero")))
    distances = np.linalg.norm(table.get_vectors("plan") - table.state[:, :2], axis=1)
    pair_distances = distances[table.starts].reshape(-1, 2)
    scene_count = len(pair_distances)
    nearer_episodes = 2 * np.arange(scene_count) + pair_distances.argmin(axis=1)
    return {"habit": nearer_episodes.tolist(), "pairs": list(range(scene_count))}


def evaluate_steering(simulator: str) -> dict[str, Episodes]:
    """The unsteered run and the stock nano get the scenes of the requests, and as many again."""
    run = fit_run(simulator)
    task = STUDIES[simulator].task
    options: dict[str, Any] = {"out": SIMULATOR_DIRECTORY / f"{simulator}-suite", "seed": FIRST_TEST_SEED}
    unsteered_rows = library.evaluate_suite(run, task, 2 * EPISODES_PER_MODE, **options)
    steered_rows = library.evaluate_suite(run, task, EPISODES_PER_MODE, requests=MODES, **options)
    return {row.arm: list(map(asdict, row.evaluation.episodes)) for row in (*steered_rows, *unsteered_rows)}


def count_expert_successes(task: str, mode: str) -> int:
    def get_actions(observations: Any, envs: list[Any]) -> list[np.ndarray]:
        return [envs[0].expert(mode)]

    seeds = range(FIRST_TEST_SEED, FIRST_TEST_SEED + EXPERT_EPISODE_COUNT)
    rollouts = roll_out(make_env_factory(f"{task}@small"), seeds, lambda env, seed: env.unwrapped, get_actions)
    return sum(bool(rollout.success and rollout.info["executed_mode"] == mode) for rollout in rollouts)


def run_deployment(simulator: str, index: int, is_adapting: bool) -> Episodes:
    study = STUDIES[simulator]
    seed = FIRST_TEST_SEED + study.deployment_length * index
    run = fit_run(simulator)
    with TemporaryDirectory() as directory:
        outcomes = Path(directory, "outcomes.db") if is_adapting else None
        result = library.evaluate(
            run, study.task, study.deployment_length, seed=seed, shift=study.shift, outcomes=outcomes
        )
    return list(map(asdict, result.episodes))


def evaluate_subset(subset: str) -> dict[str, Any]:
    config = {"episodes": list_libero_subsets()[subset]}
    inspection = library.inspect(record_demos("libero"), base=pretrain_base("libero"), config=config)
    run = fit_run("libero", subset)
    episodes: Episodes = []
    for mode in MODES:
        result = library.evaluate(run, STUDIES["libero"].task, EPISODES_PER_MODE // 2, seed=FIRST_TEST_SEED, steer=mode)
        episodes += map(asdict, result.episodes)
    return {"redundancy": inspection.to_json()["redundancy"], "episodes": episodes}


def build_following_cells(episodes: Episodes) -> list[Any]:
    followed = compute_rate(episodes, lambda episode: episode["followed"])
    succeeded = compute_rate(episodes, lambda episode: episode["followed"] and episode["success"])
    return [len(episodes), followed, succeeded]


def format_steering_table(simulators: list[str]) -> str:
    rows = []
    for simulator in simulators:
        study = STUDIES[simulator]
        results = load_or_compute(evaluate_steering, simulator)
        unsteered = results[UNSTEERED_ARM]
        stock = results[STOCK_ARM]
        row = [f"`{study.task}`", study.demo_count, *build_following_cells(results["left"] + results["right"])]
        row += [compute_success_rate(unsteered), compute_success_rate(stock)]
        rows.append([*row, compute_success_difference(unsteered, stock)])
    return format_markdown_table(
        ["Task", "Demos", *FOLLOWING_HEADER, "Unsteered", "Stock nano", "Unsteered minus stock"], rows
    )


def format_expert_table(simulators: list[str]) -> str:
    rows = []
    for task in library.tasks():
        name = task["name"]
        if name.partition("/")[0] in simulators and task["modes"]:
            counts = [f"{mode} {load_or_compute(count_expert_successes, name, mode)}" for mode in task["modes"]]
            rows.append([f"`{name}`", ", ".join(counts)])
    return format_markdown_table(["Expert", f"Successes in the mode, of {EXPERT_EPISODE_COUNT}"], rows)


def format_adaptation_table(simulators: list[str]) -> str:
    rows = []
    for simulator in simulators:
        study = STUDIES[simulator]
        if study.shift is None:
            continue
        unadapted, adapted = [], []
        for index in range(DEPLOYMENT_COUNT):
            unadapted += load_or_compute(run_deployment, simulator, index, False)[UNSCORED_EPISODE_COUNT:]
            adapted += load_or_compute(run_deployment, simulator, index, True)[UNSCORED_EPISODE_COUNT:]
        rates = [compute_success_rate(unadapted), compute_success_rate(adapted)]
        gain = compute_success_difference(adapted, unadapted)
        rows.append([f"`{study.task}`, `{study.shift}`", len(adapted), *rates, gain])
    return format_markdown_table(
        ["Shift", "Episodes after the fifth", "Without outcomes", "With outcomes", "Gain"], rows
    )


def format_habit_table() -> str:
    rows = []
    for subset, episode_indices in list_libero_subsets().items():
        result = load_or_compute(evaluate_subset, subset)
        cells = build_following_cells(result["episodes"])
        rows.append([subset.capitalize(), len(episode_indices), f"{result['redundancy']:.2f}", *cells])
    return format_markdown_table(["LIBERO's demos", "Demos", "Redundancy", *FOLLOWING_HEADER], rows)


def main() -> None:
    simulators = sys.argv[1:] or list(STUDIES)
    tables = [format_steering_table(simulators), format_expert_table(simulators), format_adaptation_table(simulators)]
    if "libero" in simulators:
        tables.append(format_habit_table())
    if len(simulators) == len(STUDIES):
        publish_section("simulators", *tables)
    else:
        print("\n\n".join(tables))


if __name__ == "__main__":
    main()
