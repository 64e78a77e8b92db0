"""`fit`: from a base and a LeRobot dataset to a run."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState

from gpl.config import FitConfig, merge_configs
from gpl.fitting.initial_run import InitialRun
from gpl.inference.agent import Agent
from gpl.nn import distributed
from gpl.nn.loop import MetricLogger
from gpl.plans.formats import PlanFunction
from gpl.runs.directory import RunDirectory
from gpl.utils.argument_checks import check_fit_arguments
from gpl.utils.logs import set_log_level
from lerobot_policy_gpl.api.load import find_base, load
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.backbones.protocol import Base
from lerobot_policy_gpl.config_overrides import ConfigSource, LabelSource, collect_overrides
from lerobot_policy_gpl.fit_job import FitJob
from lerobot_policy_gpl.run_source import fetch_run

logger = logging.getLogger(__name__)

LOG_INTERVAL_STEPS = 10
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)  # The other processes wait while one decodes the videos.


def fit(
    base: str | Path | None = None,
    dataset: str | Path | Sequence[str | Path] = (),
    out: str | Path | None = None,
    *,
    init: str | Path | None = None,
    config: ConfigSource = None,
    plan: str | PlanFunction | None = None,
    labels: LabelSource = None,
    names: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    compile: bool | None = None,
    trackio: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Agent:
    """Fit GPL on a frozen base, write the run, and return its agent.

    Args:
        base: A LeRobot policy or a Transformers encoder: a directory, a Hub id or a bundled name. With `init`, it is
            needed only if that run's base has moved.
        dataset: A LeRobot dataset's directory or Hub id, or a list of them. Of recorded rollouts, only the successes
            are used.
        out: The run's directory. It is required.
        init: A run to continue from, which is not changed. The fit inherits its base, config, datasets and mode names,
            and starts from its action expert.
        config: A YAML file, a simulator's name or a mapping, which overrides the base's recipe.
        plan: The plan format: "sketch", "learned", a column of the dataset or a function of an episode.
        labels: The modes of some episodes, as a CSV file or a mapping from episode index to mode.
        names: A new name for each mode that is to be renamed.
        rename: The base's camera key for each of the dataset's that differs. An empty key omits a camera.
        steps: The number of the executor's training steps.
        seed: The seed of every random draw.
        device: A PyTorch device. None selects CUDA if it is available.
        compile: Whether to use compiled passes or eager ones. None compiles them only on a CUDA GPU.
        trackio: The name of a Trackio project to log the metrics to.
        resume: Whether to continue an unfinished fit in `out`, or to load a finished one. With more `steps`, the
            training of either continues.
        overwrite: Whether to replace a run or an unfinished fit in `out`.

    Raises:
        Refusal: If an argument, the base or the dataset is invalid, or the training diverges.
    """
    check_fit_arguments(base, dataset, out, init)
    assert out is not None
    init_process_group(device)
    run_directory = RunDirectory(Path(out).expanduser(), resume, overwrite)
    executor_overrides = None if steps is None else {"steps": steps}
    overrides, plan_function = collect_overrides(
        config, plan, labels, names=names, rename=rename, seed=seed, executor=executor_overrides
    )
    merge_configs(*overrides)  # An invalid config raises before the base is downloaded.
    initial_run = None if init is None else InitialRun(str(init), *fetch_run(init))
    job = FitJob(
        _open_fit_base(base, initial_run),
        dataset,
        *overrides,
        device=device,
        function=plan_function,
        compile=compile,
        initial_run=initial_run,
    )
    if run_directory.has_finished_fit(job.fit_spec):
        logger.info(f"The fit in {out} is already finished.")
        return load(run_directory.path, base=base, device=device, compile=compile)
    with _open_tracker(trackio, run_directory, job.config) as log_metrics:
        return job.run_fit(run_directory, log_metrics)


def _open_fit_base(source: str | Path | None, initial_run: InitialRun | None) -> Base:
    if initial_run is None:
        assert source is not None
        return open_base(source)
    base = find_base(initial_run.manifest, source)
    initial_run.manifest.check_base(base.identity)
    return base


def init_process_group(device: str | None) -> None:
    """Under `accelerate launch`, connect to the other processes and select this one's GPU, unless `device` is "cpu"."""
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    if process_count <= 1:
        return
    use_cpu = device == "cpu" or not torch.cuda.is_available()
    state = PartialState(cpu=use_cpu, timeout=PROCESS_GROUP_TIMEOUT)
    if not state.is_main_process:
        set_log_level(logging.WARNING)


@contextmanager
def _open_tracker(project: str | None, run_directory: RunDirectory, config: FitConfig) -> Iterator[MetricLogger | None]:
    """Yield a function that logs metrics to Trackio, which stores them on this machine, or None without `project`."""
    if project is None:
        yield None
        return
    if distributed.get_rank() > 0:
        yield lambda *_: None  # Held-out metrics are computed only with a logger, and need every process.
        return

    import trackio

    tracker = trackio.init(
        project,
        run_directory.path.resolve().name,
        config=config.model_dump(mode="json"),
        resume="allow" if run_directory.resume else "never",
        embed=False,
    )

    def log_metrics(metrics: dict[str, float], step: int) -> None:
        if step == 1 or step % LOG_INTERVAL_STEPS == 0 or "held_out_loss" in metrics:
            tracker.log(metrics, step)

    try:
        yield log_metrics
    finally:
        trackio.finish()
