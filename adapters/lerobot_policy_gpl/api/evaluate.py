"""`evaluate`: closed-loop evaluation of a run or a base on a task."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from gpl.data.rollouts import check_rollout_output
from gpl.evaluation.closed_loop import Evaluation, IncompleteEvaluationError, Recorder, ScoreFunction, evaluate_agent
from gpl.evaluation.mode_judge import Judge
from gpl.inference.agent import Agent
from gpl.report import check_report
from gpl.report.evaluation import write_evaluation_report
from gpl.requests.parser import RequestLike
from gpl.task import EnvFactory
from gpl.utils.argument_checks import check_counts
from gpl.utils.files import write_atomically
from gpl.utils.registry import import_function
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.api.record import DEFAULT_FPS
from lerobot_policy_gpl.convention_selection import (
    AUTO,
    PolicyMetadata,
    apply_convention_settings,
    log_convention,
    match_convention_name,
    select_convention,
)
from lerobot_policy_gpl.convention_wrapper import add_convention
from lerobot_policy_gpl.envs import add_judge, make_env_factory

REPORT_VIDEO_COUNT = 6
PARTIAL_RESULTS_DIRECTORY = Path("outputs")


def evaluate(
    run: Agent | str | Path,
    task: str,
    episodes: int,
    *,
    seed: int = 0,
    steer: RequestLike = None,
    shift: str | None = None,
    outcomes: str | Path | None = None,
    score: ScoreFunction | None = None,
    judge: str | Judge | None = None,
    batch_size: int | None = None,
    report: str | Path | None = None,
    convention: str = AUTO,
    record: str | Path | None = None,
    **loading: Any,
) -> Evaluation:
    """Evaluate a run or a stock base in closed loop.

    Args:
        run: An agent, or the first argument of `load`.
        task: A name from `tasks`, or a Gymnasium `module:id`.
        episodes: The number of episodes.
        seed: The first seed. Episode i has the scene of seed `seed + i`.
        steer: The request, as for `Agent.steer`.
        shift: The name of one of the task's shifts.
        outcomes: An outcome file. The agent adapts to its outcomes, and adds each episode's.
        score: Computes the outcome from an episode's last `info`. The default outcome is the success.
        judge: A function, or its name as `module:function`, that determines the executed mode in place of the task.
        batch_size: The number of concurrent envs. The default depends on the task, and is 1 with `outcomes`.
        report: An HTML file to write.
        convention: The name of the policy's convention in a simulator, or "none". By default the policy's metadata
            identifies it. The settings' `execute` and `rename` take precedence over it.
        record: A dataset's directory, to which each episode is appended with its plan, mode and outcome.
        loading: Options of `load`.

    Returns:
        Each episode's result, and the aggregate metrics.

    Raises:
        Refusal: If an argument is invalid, or the connection to the simulator is lost. In that case the finished
            episodes are written to a JSON file in `outputs/`.
    """
    check_counts(episodes, seed, batch_size)
    make_env = make_env_factory(task, shift)
    convention = match_convention_name(convention)
    report_path = check_report(report)
    if record is not None:
        check_rollout_output(Path(record).expanduser())
    if isinstance(judge, str):
        judge = import_function(judge, "judge")
    agent = resolve_agent(run, steer, **loading)
    make_env = add_judge(make_env, judge, agent.modes)
    selected_convention = select_convention(PolicyMetadata.from_agent(agent), make_env, convention)
    log_convention(selected_convention, convention, "the policy")
    agent = apply_convention_settings(agent, selected_convention)
    make_env = add_convention(make_env, selected_convention)

    video_count = REPORT_VIDEO_COUNT if report_path else 0
    adaptation = nullcontext() if outcomes is None else agent.adapting(outcomes)
    with _save_partial_results(), adaptation, _open_recorder(record, agent, make_env) as recorder:
        evaluation = evaluate_agent(
            agent, make_env, episodes, seed, batch_size, video_count, score=score, recorder=recorder
        )
    if report_path:
        write_evaluation_report(report_path, agent, evaluation, task, shift)
    return evaluation


def _open_recorder(
    path: str | Path | None, agent: Agent, make_env: EnvFactory
) -> AbstractContextManager[Recorder | None]:
    if path is None:
        return nullcontext()
    from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder  # a slow import

    with make_env() as env:
        fps = env.metadata.get("render_fps", DEFAULT_FPS)
    return EpisodeRecorder(path, agent, fps, is_real_time=False)


@contextmanager
def _save_partial_results() -> Iterator[None]:
    """On `IncompleteEvaluationError`, write the finished episodes to a file, and add its path to the message."""
    try:
        yield
    except IncompleteEvaluationError as error:
        if not error.episodes:
            raise
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        path = PARTIAL_RESULTS_DIRECTORY / f"unfinished-eval-{timestamp}-{os.getpid()}.json"
        content = json.dumps(Evaluation(error.episodes).to_json())
        write_atomically(path, content.encode())
        message = (
            f"{error}\nThe {len(error.episodes)} finished episodes are in {path}. "
            "`gpl suite` can resume a long evaluation."
        )
        raise IncompleteEvaluationError(message, error.episodes) from error
