"""`compare`: several runs on paired scenes, or on the same held-out episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpl.evaluation.comparison import Comparison
from gpl.evaluation.mode_judge import Judge
from gpl.evaluation.offline_comparison import compare_errors, measure_errors, select_held_out_episodes
from gpl.report import check_report
from gpl.report.comparison import write_comparison_report
from gpl.report.page import format_subtitle
from gpl.requests.parser import RequestLike, list_requests
from gpl.runs.stored_run import StoredRun
from gpl.utils.argument_checks import check_compared_runs
from lerobot_policy_gpl.api.evaluate import evaluate
from lerobot_policy_gpl.api.load import load
from lerobot_policy_gpl.backbones.checkpoint import resolve_source
from lerobot_policy_gpl.convention_selection import AUTO
from lerobot_policy_gpl.dataset import load_table
from lerobot_policy_gpl.run_source import fetch_run


def compare(
    runs: Sequence[str | Path],
    task: str,
    episodes: int,
    *,
    seed: int = 0,
    steer: RequestLike = None,
    shift: str | None = None,
    judge: str | Judge | None = None,
    batch_size: int | None = None,
    convention: str = AUTO,
    report: str | Path | None = None,
    **loading: Any,
) -> Comparison:
    """Evaluate policies in closed loop on the same scenes, and compare each with the first. One is loaded at a time.

    Args:
        runs: Two or more runs or stock bases, as `load` accepts them.
        task: A name from `tasks`, or a Gymnasium `module:id`.
        episodes: The number of episodes of each policy.
        seed: The first seed.
        steer: The request of every policy.
        shift: The name of one of the task's shifts.
        judge: As in `evaluate`.
        batch_size: As in `evaluate`.
        convention: As in `evaluate`.
        report: An HTML file to write.
        loading: Options of `load`, for every policy.

    Raises:
        Refusal: If an argument is invalid, or as `evaluate` does.
    """
    names = check_compared_runs(runs)
    report_path = check_report(report)
    for run in runs:
        resolve_source(run, None, kind="run or base")  # A missing run raises before the first evaluation.
    options: dict[str, Any] = {"judge": judge, "batch_size": batch_size, "convention": convention} | loading
    evaluations = [evaluate(run, task, episodes, seed=seed, steer=steer, shift=shift, **options) for run in runs]
    comparison = Comparison.from_evaluations(names, evaluations)
    if report_path:
        request_text = ", ".join(map(str, list_requests(steer)))
        conditions = {"Seeds": f"{seed} to {seed + episodes - 1}", "Request": request_text, "Shift": shift}
        write_comparison_report(report_path, comparison, f"Comparison on {task}", format_subtitle(conditions))
    return comparison


def compare_offline(
    runs: Sequence[str | Path], dataset: str | Path, *, report: str | Path | None = None, **loading: Any
) -> Comparison:
    """Compare each run's errors with the first's, on up to 64 episodes that none of them was trained on.

    Args:
        runs: Two or more runs: directories or Hub ids.
        dataset: A LeRobot dataset's directory or Hub id. The first run's config selects its columns and its frames.
        report: An HTML file to write.
        loading: Options of `load`, for every run.

    Raises:
        Refusal: If an argument is invalid, the dataset is not of the runs' robot, or it has no such episode.
    """
    names = check_compared_runs(runs)
    report_path = check_report(report)
    stored_runs = [StoredRun(str(run), *fetch_run(run)) for run in runs]
    table = load_table(dataset, stored_runs[0].manifest.config.model_copy(update={"episodes": None}))
    episodes = select_held_out_episodes(stored_runs, table)
    run_errors = [measure_errors(load(run, **loading), table, episodes) for run in runs]
    comparison = compare_errors(names, run_errors, table)
    if report_path:
        title = f"Offline comparison on {Path(dataset).name}"
        write_comparison_report(report_path, comparison, title, "No run was trained on these episodes")
    return comparison
