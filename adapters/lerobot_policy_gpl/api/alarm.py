"""`calibrate_alarm`: the threshold of a run's failure alarm."""

from pathlib import Path
from typing import Any

from gpl.config import ALL_FRAMES_OVERRIDES, merge_configs
from gpl.errors import ConfigError
from gpl.evaluation.alarm_calibration import measure_recorded_scores, measure_simulated_scores
from gpl.inference.agent import Agent
from gpl.inference.alarm import DEFAULT_FALSE_ALARM_RATE, Alarm, check_episode_count
from gpl.runs.manifest import ALARM_FILE, MANIFEST_FILE
from gpl.task import get_batch_size
from gpl.utils.argument_checks import check_counts
from gpl.utils.files import check_writable
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.envs import make_env_factory

FIRST_CALIBRATION_SEED = 3_000_000  # Disjoint from the seeds of `gpl eval`, `gpl record` and `gpl meta train`.


def calibrate_alarm(
    run: Agent | str | Path,
    task: str | None = None,
    *,
    dataset: str | Path | None = None,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    shift: str | None = None,
    episodes: int = 100,
    seed: int = FIRST_CALIBRATION_SEED,
    **loading: Any,
) -> Alarm:
    """Calibrate a run's failure alarm on successful episodes. Failed ones are not used.

    The rate holds for episodes like those, so calibrate with the settings and the disturbances of the deployment.

    Args:
        run: A run's directory, in which the alarm is stored for `load`. Or an agent, whose `alarm` is set.
        task: The name of a task to run episodes in.
        dataset: In place of `task`, this run's rollouts, as `--record` wrote them.
        false_alarm_rate: The maximum fraction of successful episodes that may raise the alarm.
        shift: The name of a shift to apply to `task`.
        episodes: The number of episodes to run in `task`.
        seed: The first episode's seed.
        **loading: Options of `load`, such as `settings`.

    Raises:
        Refusal: If an argument is invalid, or too few episodes succeed to guarantee `false_alarm_rate`.
    """
    if (task is None) == (dataset is None):
        raise ConfigError("Give either a task to run episodes in, or a dataset of recorded rollouts.")
    check_counts(episodes, seed)
    run_directory = None if isinstance(run, Agent) else _check_run_directory(run)
    if task is not None:
        check_episode_count(episodes, false_alarm_rate)
        make_env = make_env_factory(task, shift)
        with make_env() as env:
            batch_size = get_batch_size(env)
        agent = resolve_agent(run, **loading)
        scores = measure_simulated_scores(agent, make_env, range(seed, seed + episodes), batch_size)
    else:
        from lerobot_policy_gpl.dataset import load_table  # A slow import, which a task does not need.

        assert dataset is not None
        table = load_table(dataset, merge_configs(ALL_FRAMES_OVERRIDES))
        check_episode_count(len(table.starts), false_alarm_rate)
        agent = resolve_agent(run, **loading)
        scores = measure_recorded_scores(agent, table)

    alarm = Alarm.from_peak_scores(agent.fitted.id, scores, false_alarm_rate)
    if isinstance(run, Agent):
        run.alarm = alarm
    if run_directory is not None:
        alarm.save(run_directory)
    return alarm


def _check_run_directory(run: str | Path) -> Path:
    directory = Path(run).expanduser()
    if not (directory / MANIFEST_FILE).exists():
        raise ConfigError(f"{run} is not a run's directory, in which the alarm is stored. Download or fit a run first.")
    check_writable(directory / ALARM_FILE, is_directory=False)
    return directory
