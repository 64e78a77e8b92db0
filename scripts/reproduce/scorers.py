"""The default scorer beside the paper's table, on simulated modes with known success probabilities.

No policy runs. The modes are sampled, the outcomes stored and the samples selected by the code that the agent uses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from common.cache import load_or_compute
from common.tables import estimate_mean, publish_section
from gpl.inference.selection import select_sample
from gpl.models.mode_prior import sample_quantiles, select_modes
from gpl.nn.rng import make_generator
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.scorers import SCORERS
from gpl.outcomes.store import OutcomeStore
from gpl.report.markdown import format_markdown_table
from gpl.settings import Settings

TASK = "task"
TABLE_BETAS = (8, 20)
RANDOM_PROBLEM_COUNT = 50
RUNS_PER_RANDOM_PROBLEM = 3
MIN_MODE_FREQUENCY = 0.03
MISSING_FRACTION = 0.2
REPORTING_LABELS = {
    "full": "Full reports",
    "worst-voided": "The worst mode is always voided",
    "missing": f"{MISSING_FRACTION:.0%} never reported",
    "voided": f"{MISSING_FRACTION:.0%} voided",
}


@dataclass(frozen=True)
class Problem:
    """A bandit problem. The success probabilities change once, at `change_episode`."""

    mode_frequencies: list[float]  # in the demos
    probabilities_before: list[float]
    probabilities_after: list[float]
    change_episode: int
    scored_episodes: range


PROBLEMS = {
    "Modes succeed 0.2 and 0.9; 30 episodes": Problem([1, 1], [], [0.2, 0.9], 0, range(30)),
    "The same, but the good mode is 5% of the demos": Problem([0.95, 0.05], [], [0.2, 0.9], 0, range(30)),
    "0.95 and 0.7; the best drops to 0.1 after 100; the next 50": Problem(
        [1, 1], [0.95, 0.7], [0.1, 0.7], 100, range(100, 150)
    ),
    "0.9 and 0.2 swap after 100; the next 50": Problem([1, 1], [0.9, 0.2], [0.2, 0.9], 100, range(100, 150)),
    "0.5, 0.6, 0.9 and 0.3; 200 episodes": Problem([1] * 4, [], [0.5, 0.6, 0.9, 0.3], 0, range(200)),
}


def make_random_problem(index: int) -> Problem:
    """Two to five modes with uniform probabilities, for 200 episodes. In odd problems they are resampled midway."""
    rng = np.random.default_rng([2027, index])
    mode_count = int(rng.integers(2, 6))
    frequencies = MIN_MODE_FREQUENCY + (1 - MIN_MODE_FREQUENCY * mode_count) * rng.dirichlet(np.ones(mode_count))
    before, after = rng.random((2, mode_count))
    change_episode = int(rng.integers(50, 151)) if index % 2 else 0
    return Problem(frequencies.tolist(), before.tolist(), after.tolist(), change_episode, range(200))


def compute_regret(problem: Problem, scorer_name: str, beta: float, seed: int, reporting: str = "full") -> float:
    """Return the expected number of failures beyond an oracle's. `reporting` is a key of `REPORTING_LABELS`."""
    missing_rng = np.random.default_rng([seed, 2])
    outcome_rng = np.random.default_rng([seed, 0])
    scorer_rng = np.random.default_rng([seed, 1])
    generator = make_generator(seed)
    scorer = SCORERS.get(scorer_name)()
    plans = torch.zeros(Settings.draws, 1)
    candidate_mask = torch.ones(Settings.draws, dtype=torch.bool)
    frequencies = torch.tensor([problem.mode_frequencies])
    is_uniform = torch.tensor([scorer.samples_modes_uniformly])

    def select_mode(store: OutcomeStore) -> int:
        quantiles = sample_quantiles(Settings.draws, generator)
        (modes,) = select_modes(frequencies, is_uniform, quantiles[None])

        def compute_log_weights(indices: list[int]) -> np.ndarray:
            candidates = CandidatePlans(modes[indices].numpy().astype(str), plans[indices].numpy(), np.zeros(0))
            return scorer.compute_log_weights(store, TASK, candidates, beta, scorer_rng)

        return int(modes[select_sample(plans, modes, candidate_mask, compute_log_weights, scorer_rng.random())])

    regret = 0.0
    with OutcomeStore(":memory:", "simulated") as store:
        for episode in range(problem.scored_episodes.stop):
            has_changed = episode >= problem.change_episode
            probabilities = problem.probabilities_after if has_changed else problem.probabilities_before
            mode = select_mode(store)
            plan_id = store.add_plan(TASK, str(mode), [0])
            is_success = outcome_rng.random() < probabilities[mode]
            is_missing = missing_rng.random() < MISSING_FRACTION
            is_worst_mode = probabilities[mode] == min(probabilities)
            if (reporting == "worst-voided" and is_worst_mode) or (reporting == "voided" and is_missing):
                store.void(plan_id)
            elif not (reporting == "missing" and is_missing):
                store.report(plan_id, is_success)
            if episode in problem.scored_episodes:
                regret += max(probabilities) - probabilities[mode]
    return regret


def run_fixed_problem(index: int, scorer_name: str, beta: float, reporting: str = "full") -> list[float]:
    problem = list(PROBLEMS.values())[index]
    run_count = 600 if len(problem.scored_episodes) == 30 else 150
    if scorer_name != "auto":
        run_count //= 3
    return [compute_regret(problem, scorer_name, beta, 10_000 * index + run, reporting) for run in range(run_count)]


def run_random_problems(scorer_name: str, beta: float, reporting: str = "full") -> list[float]:
    regrets = []
    for index in range(RANDOM_PROBLEM_COUNT):
        problem = make_random_problem(index)
        seeds = range(RUNS_PER_RANDOM_PROBLEM * index, RUNS_PER_RANDOM_PROBLEM * (index + 1))
        regrets.append(fmean(compute_regret(problem, scorer_name, beta, seed, reporting) for seed in seeds))
    return regrets


def format_regrets(regrets: list[float]) -> str:
    hundredths = [regret / 100 for regret in regrets]  # An `Estimate` prints as a percentage.
    return str(estimate_mean(hundredths, range(len(regrets)), ".2f"))


def build_row(label: str, function: Callable[..., list[float]], *arguments: Any) -> list[str]:
    default_regrets = load_or_compute(function, *arguments, "auto", 0, "full")
    table_regrets = [load_or_compute(function, *arguments, "table", beta) for beta in TABLE_BETAS]
    return [label, format_regrets(default_regrets), format_regrets(min(table_regrets, key=sum))]


def build_reporting_row(label: str, function: Callable[..., list[float]], *arguments: Any) -> list[str]:
    """Return the default scorer's regret under each kind of reporting, and its ratio to that with full reports."""
    full_regret = fmean(load_or_compute(function, *arguments, "auto", 0, "full"))
    row = [label]
    for reporting in REPORTING_LABELS:
        regret = fmean(load_or_compute(function, *arguments, "auto", 0, reporting))
        row.append(f"{regret:.2f} ({regret / full_regret:.2f}×)")
    return row


def build_rows(build_case_row: Callable[..., list[str]]) -> list[list[str]]:
    rows = [build_case_row(label, run_fixed_problem, index) for index, label in enumerate(PROBLEMS)]
    rows.append(build_case_row(f"{RANDOM_PROBLEM_COUNT} random problems", run_random_problems))
    return rows


def main() -> None:
    scorer_headings = ["Case", "`auto`", "`table`, at the better of β = 8 and 20"]
    publish_section("scorers", format_markdown_table(scorer_headings, build_rows(build_row)))
    reporting_headings = ["Case", *REPORTING_LABELS.values()]
    publish_section("missing-outcomes", format_markdown_table(reporting_headings, build_rows(build_reporting_row)))


if __name__ == "__main__":
    main()
