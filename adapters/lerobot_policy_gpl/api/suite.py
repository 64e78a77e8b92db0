"""`evaluate_suite`: evaluation of several tasks and requests, paired with the stock base."""

import gc
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

from gpl.data.robot import RobotInterface
from gpl.errors import CheckpointError, ConfigError, SimulatorConnectionError
from gpl.evaluation.mode_judge import Judge
from gpl.evaluation.suite import STOCK_ARM, UNSTEERED_ARM, SuiteDirectory, SuiteRow
from gpl.inference.agent import Agent
from gpl.nn import distributed
from gpl.replanning.options import load_meta_policy
from gpl.report.images import encode_video
from gpl.report.page import format_subtitle
from gpl.report.suite import SUITE_REPORT_FILE, write_suite_report
from gpl.requests.context import RequestContext
from gpl.requests.parser import compile_requests
from gpl.runs.manifest import MANIFEST_FILE, Manifest
from gpl.settings import Settings
from gpl.task import EnvFactory, get_camera_keys
from gpl.utils.argument_checks import check_counts
from gpl.utils.registry import import_function
from lerobot_policy_gpl.api.fit import init_process_group
from lerobot_policy_gpl.api.load import find_base, load
from lerobot_policy_gpl.backbones.bases import Base
from lerobot_policy_gpl.backbones.checkpoint import resolve_source
from lerobot_policy_gpl.convention_selection import (
    AUTO,
    NO_CONVENTION,
    PolicyMetadata,
    apply_convention_settings,
    get_default_execute,
    log_convention,
    match_convention_name,
    select_convention,
)
from lerobot_policy_gpl.convention_wrapper import add_convention
from lerobot_policy_gpl.conventions import Convention
from lerobot_policy_gpl.envs import add_judge, expand_suites, make_env_factory

logger = logging.getLogger(__name__)

type TaskConventions = Mapping[str, Convention | None]  # by the task's name


def evaluate_suite(
    run: str | Path,
    task: str | Sequence[str],
    episodes: int,
    out: str | Path,
    *,
    requests: Sequence[str] = (),
    seed: int = 0,
    shift: str | None = None,
    judge: str | Judge | None = None,
    settings: Settings | None = None,
    batch_size: int | None = None,
    base: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    device: str | None = None,
    convention: str = AUTO,
) -> list[SuiteRow]:
    """Evaluate a run with no request and with each of `requests`, and its stock base, all on the same scenes.

    Each episode is stored when it finishes, so repeating the call resumes the evaluation. Under `accelerate launch`,
    the episodes are divided among the processes.

    Args:
        run: A run's directory or Hub id.
        task: One or more names of tasks or suites.
        episodes: The number of episodes for each task and request.
        out: The output directory, for the episodes and `report.html`.
        requests: The requests, as text. Each is evaluated separately.
        seed: The first seed. Episode i has the scene of seed `seed + i`.
        shift: The name of a shift to apply to every task.
        judge: A function, or its name as `module:function`, that determines the executed mode in place of the task.
        settings: The run's inference settings. The stock base uses only `execute`.
        batch_size: The number of concurrent envs. The default depends on the task.
        base: The location of the run's base, if it has moved.
        rename: A mapping from the tasks' camera keys to the run's.
        device: The PyTorch device.
        convention: The name of the run's convention in a simulator, or "none". By default the metadata of the run and
            of the stock base identifies the convention of each.

    Returns:
        A row for each task and request, and pooled rows if there are several tasks. The stock base has rows only if
        it is tuned to the run's robot, or has a convention for every task.

    Raises:
        Refusal: If an argument is invalid, `out` has another configuration's results, or the connection to a simulator
            is lost.
    """
    init_process_group(device)
    check_counts(episodes, seed, batch_size)
    settings = settings or Settings()
    convention = match_convention_name(convention)
    manifest = _read_manifest(run)
    request_by_arm = _build_arms(requests, manifest)
    if isinstance(judge, str):
        judge = import_function(judge, "judge")
    env_factories = _make_env_factories(task, shift, judge, manifest)
    checkpoint = find_base(manifest, base)
    manifest.check_base(checkpoint.identity)

    interface = manifest.interface.rename_cameras(rename or {})
    run_metadata = PolicyMetadata.from_run(interface, checkpoint.spec, get_default_execute(settings, checkpoint.spec))
    run_conventions = _select_conventions(run_metadata, env_factories, convention)
    stock_settings = Settings(execute=settings.execute)
    stock = _prepare_stock_arm(checkpoint, interface, stock_settings, env_factories, convention)
    _log_conventions(run_conventions, convention, "the run")
    stored_conventions = list(run_conventions.values())
    if stock is None:
        logger.info("The stock base is not evaluated, because it is not tuned to this robot.")
    else:
        _log_conventions(stock.conventions, stock.convention_name, "the stock base")
        stored_conventions += stock.conventions.values()

    seeds = range(seed, seed + episodes)
    directory = SuiteDirectory(Path(out).expanduser(), seeds, encode_video)
    directory.write_config(_build_config(manifest, settings, shift, judge, rename, stored_conventions))
    runner = _SuiteRunner(directory, env_factories, batch_size)

    arms = list(request_by_arm)
    if runner.has_missing_episodes(arms):
        agent = load(run, base=base, rename=rename, device=device, settings=settings)
        runner.run_missing_episodes(agent, request_by_arm, run_conventions)
        del agent
        gc.collect()  # Two full-size models may not fit in memory.

    if stock is not None:
        arms.insert(0, STOCK_ARM)
        if runner.has_missing_episodes([STOCK_ARM]):
            backbone = checkpoint.load_backbone(device, manifest.config.precision)
            stock_agent = Agent(backbone, stock.interface, settings=stock_settings)
            runner.run_missing_episodes(stock_agent, {STOCK_ARM: None}, stock.conventions)

    distributed.wait_for_processes()
    task_names = list(env_factories)
    rows = directory.build_rows(task_names, arms)
    if distributed.get_rank() == 0:
        subtitle = format_subtitle({"Backbone": manifest.base, "Run": manifest.id, "Shift": shift})
        write_suite_report(directory.path / SUITE_REPORT_FILE, rows, task_names, subtitle)
    return rows


@dataclass(frozen=True)
class _SuiteRunner:
    """Runs arms on every task. `env_factories` is keyed by the task's name."""

    directory: SuiteDirectory
    env_factories: Mapping[str, EnvFactory]
    batch_size: int | None

    def has_missing_episodes(self, arms: Iterable[str]) -> bool:
        tasks_and_arms = product(self.env_factories, arms)
        return any(self.directory.find_missing_seeds(task, arm) for task, arm in tasks_and_arms)

    def run_missing_episodes(
        self, agent: Agent, request_by_arm: Mapping[str, str | None], conventions: TaskConventions
    ) -> None:
        try:
            for task, make_task_env in self.env_factories.items():
                make_env = add_convention(make_task_env, conventions[task])
                task_agent = apply_convention_settings(agent, conventions[task])
                for arm, request in request_by_arm.items():
                    steered_agent = task_agent.variant(request)
                    self.directory.run_missing_episodes(task, arm, steered_agent, make_env, self.batch_size)
        except SimulatorConnectionError as error:
            message = f"{error}\nThe finished episodes are in {self.directory.path}. Repeat the command to resume."
            raise SimulatorConnectionError(message) from error


@dataclass(frozen=True)
class _StockArm:
    """The stock base's interface, and the conventions that `convention_name` selects for it."""

    interface: RobotInterface
    conventions: TaskConventions
    convention_name: str


def _prepare_stock_arm(
    checkpoint: Base,
    run_interface: RobotInterface,
    settings: Settings,
    env_factories: Mapping[str, EnvFactory],
    convention_name: str,
) -> _StockArm | None:
    """Return how the stock base acts in the tasks, or None if it cannot."""
    spec = checkpoint.spec
    config = getattr(checkpoint, "config", None)
    default_execute = get_default_execute(settings, spec)
    is_tuned_to_run_robot = spec.state_scale == run_interface.state and spec.action_scale == run_interface.action
    if is_tuned_to_run_robot:
        metadata = PolicyMetadata.from_stock(run_interface, config, default_execute)
        return _StockArm(run_interface, _select_conventions(metadata, env_factories, convention_name), convention_name)
    if convention_name == NO_CONVENTION or spec.state_scale is None or spec.action_scale is None:
        return None

    interface = RobotInterface.from_base(spec)
    metadata = PolicyMetadata.from_stock(interface, config, default_execute)
    try:
        conventions = _select_conventions(metadata, env_factories, AUTO)
    except ConfigError:  # The order of its dimensions is ambiguous.
        return None
    for task, convention in conventions.items():
        if convention is None or not _has_cameras(add_convention(env_factories[task], convention), interface):
            return None
    return _StockArm(interface, conventions, AUTO)


def _has_cameras(make_env: EnvFactory, interface: RobotInterface) -> bool:
    """Return whether the task has exactly the cameras of `interface`."""
    with make_env() as env:
        camera_keys = get_camera_keys(dict(env.observation_space))  # type: ignore[call-overload]
    return set(camera_keys) == set(interface.used_cameras)


def _select_conventions(policy: PolicyMetadata, env_factories: Mapping[str, EnvFactory], name: str) -> TaskConventions:
    return {task: select_convention(policy, make_env, name) for task, make_env in env_factories.items()}


def _log_conventions(conventions: TaskConventions, name: str, policy_label: str) -> None:
    """Log each distinct convention once."""
    distinct_conventions = {repr(convention): convention for convention in conventions.values()}
    for convention in distinct_conventions.values():
        log_convention(convention, name, policy_label)


def _read_manifest(run: str | Path) -> Manifest:
    source = resolve_source(run, None, kind="run")
    run_directory = source.fetch_files(MANIFEST_FILE)
    if not (run_directory / MANIFEST_FILE).exists():
        raise CheckpointError(
            f"{run} is not a run: it has no {MANIFEST_FILE}. Pass a run from `gpl fit`; its base is evaluated too."
        )
    return Manifest.from_directory(run_directory)


def _build_arms(requests: Sequence[str], manifest: Manifest) -> dict[str, str | None]:
    """Validate `requests` without loading the model, and return the request of each of the run's arms."""
    if isinstance(requests, str):
        requests = [requests]
    request_by_arm: dict[str, str | None] = {UNSTEERED_ARM: None}
    for request in map(str.strip, requests):
        compile_requests([request], RequestContext(manifest.plans))
        request_by_arm[request] = request
    return request_by_arm


def _make_env_factories(
    task: str | Sequence[str], shift: str | None, judge: Judge | None, manifest: Manifest
) -> dict[str, EnvFactory]:
    names = [task] if isinstance(task, str) else task
    env_factories = {}
    for task_name in expand_suites(names):
        make_env = make_env_factory(task_name, shift)
        env_factories[task_name] = add_judge(make_env, judge, manifest.plans.modes)
    return env_factories


def _build_config(
    manifest: Manifest,
    settings: Settings,
    shift: str | None,
    judge: Judge | None,
    rename: Mapping[str, str] | None,
    conventions: Iterable[Convention | None],
) -> dict[str, Any]:
    """Return the contents of `suite.json`."""
    stored_settings = asdict(settings)
    del stored_settings["max_offset"]  # A suite does not adapt.
    if settings.denoising_steps is None:  # An absent key means the run's default.
        del stored_settings["denoising_steps"]
    convention_names = {convention.name for convention in conventions if convention and convention.list_effects()}
    return {
        "run": manifest.id,
        "settings": stored_settings,
        "meta-policy": _hash_meta_policy(settings),
        "shift": None if shift is None else shift.strip().lower(),
        "judge": None if judge is None else _get_function_name(judge),
        "camera map": dict(rename or {}),
        "convention": sorted(convention_names) or None,
    }


def _hash_meta_policy(settings: Settings) -> str | None:
    meta_policy = load_meta_policy(settings, has_run=True)
    if meta_policy is None:
        return None
    weights = b"".join(layer.tobytes() for layer in meta_policy.layers)
    return sha256(weights).hexdigest()


def _get_function_name(function: Judge) -> str:
    qualified_name = getattr(function, "__qualname__", "")  # A callable instance has none.
    return f"{function.__module__}:{qualified_name}"
