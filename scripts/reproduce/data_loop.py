"""Two rounds of recorded rollouts and `gpl fit --init`, from 15 labelled demos, in new scenes.

The table is published after each deployment, so it always holds those that are done.
"""

import argparse
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, REPOSITORY_ROOT, STUDY_DIRECTORY, Episodes, load_or_compute
from common.runs import BATCH_SIZE, TASK_MODES
from common.tables import compute_follow_rate, compute_success_rate, group_episodes, publish_section
from gpl.evaluation.statistics import PairedDifference
from gpl.inference.agent import Agent
from gpl.report.markdown import format_markdown_table

PAGE = REPOSITORY_ROOT / "docs" / "data-loop.md"
BASE = "pi0-nano"
TASK = "grasp-angle"
FIRST_VARIANT = 5
DEPLOYMENT_COUNT = 1
DEMO_COUNT = 15
ROUND_COUNT = 2
ROLLOUTS_PER_ROUND = 100  # Their seeds start at 0, and so are neither the demos' nor the test scenes'.
TEST_SCENE_COUNT = 50


def get_round_directory(task: str, round_number: int) -> Path:
    return STUDY_DIRECTORY / "data-loop" / task / f"round-{round_number}"


def record_rollouts(task: str, round_number: int) -> int:
    """Record the previous round's run with no request, and return the number of successes."""
    dataset = get_round_directory(task, round_number) / "rollouts"
    shutil.rmtree(dataset, ignore_errors=True)  # An interrupted recording would be appended to.
    run = get_round_directory(task, round_number - 1) / "run"
    first_seed = (round_number - 1) * ROLLOUTS_PER_ROUND
    evaluation = library.evaluate(run, task, ROLLOUTS_PER_ROUND, seed=first_seed, batch_size=BATCH_SIZE, record=dataset)
    return evaluation.success.hits


def fit_round(task: str, round_number: int) -> Agent:
    """Fit on the demos in round 0, and afterwards continue from the previous round's run with its rollouts."""
    directory = get_round_directory(task, round_number)
    if round_number == 0:
        demos = library.record(task, DEMO_COUNT, directory / "demos", overwrite=True)
        return library.fit(BASE, demos, directory / "run", resume=True)
    load_or_compute(record_rollouts, task, round_number)
    initial_run = get_round_directory(task, round_number - 1) / "run"
    return library.fit(dataset=directory / "rollouts", out=directory / "run", init=initial_run, resume=True)


def measure_round(task: str, round_number: int) -> Episodes:
    """Fit one round's run, and request each mode on the same test scenes."""
    agent = fit_round(task, round_number)
    episodes = []
    for mode in TASK_MODES[TASK]:
        evaluation = library.evaluate(
            agent, task, TEST_SCENE_COUNT, seed=FIRST_TEST_SEED, steer=mode, batch_size=BATCH_SIZE
        )
        for episode in evaluation.episodes:
            episodes.append(asdict(episode) | {"scene": f"{task} {episode.seed}", "requested_mode": mode, "task": task})
    return episodes


def is_followed(episode: dict[str, Any]) -> bool:
    return episode["success"] and episode["executed_mode"] == episode["requested_mode"]


def format_row(label: str, episodes: Episodes, initial_episodes: Episodes) -> list[object]:
    trials = list(map(is_followed, episodes))
    initial_trials = list(map(is_followed, initial_episodes))
    gain = PairedDifference.from_trials(trials, initial_trials, [episode["scene"] for episode in episodes])
    mode_rates = [
        compute_follow_rate(mode_episodes).value
        for task_episodes in group_episodes(episodes, "task").values()
        for mode_episodes in group_episodes(task_episodes, "requested_mode").values()
    ]
    failure_counts = [
        sum(not is_followed(episode) for episode in task_episodes)
        for task_episodes in group_episodes(episodes, "task").values()
    ]
    return [
        label,
        compute_success_rate(episodes),
        compute_follow_rate(episodes),
        "" if episodes is initial_episodes else gain,
        " + ".join(map(str, failure_counts)),
        f"{100 * min(mode_rates):.0f}",
    ]


def run_study(deployment_count: int) -> None:
    rounds: list[Episodes] = [[] for _ in range(ROUND_COUNT + 1)]
    for variant in range(FIRST_VARIANT, FIRST_VARIANT + deployment_count):
        for round_number, episodes in enumerate(rounds):
            episodes.extend(load_or_compute(measure_round, f"{TASK}@variant{variant}", round_number))
        labels = [f"{DEMO_COUNT} demos", *(f"Round {number}" for number in range(1, ROUND_COUNT + 1))]
        rows = [format_row(label, episodes, rounds[0]) for label, episodes in zip(labels, rounds, strict=True)]
        header = ["Run", "Success", "Followed and succeeded", "Gain", "Failures in each deployment", "Worst mode"]
        publish_section("data-loop", format_markdown_table(header, rows), page=PAGE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deployments", type=int, default=DEPLOYMENT_COUNT)
    run_study(parser.parse_args().deployments)
