"""`console`: a web page that shows a run's plans on a simulator's or a dataset's images, and steers them."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from gpl.errors import ConfigError
from gpl.inference.agent import Agent
from gpl.requests.parser import RequestLike
from gpl.task import EnvFactory
from gpl.utils.argument_checks import check_counts
from lerobot_policy_gpl.access import LOOPBACK_HOST
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.api.record import DEFAULT_FPS
from lerobot_policy_gpl.convention_selection import PolicyMetadata, apply_convention_settings, select_convention
from lerobot_policy_gpl.convention_wrapper import add_convention
from lerobot_policy_gpl.dataset import load_table
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.web.console import Console
from lerobot_policy_gpl.web.players import DatasetPlayer, Player, SimulatorPlayer

logger = logging.getLogger(__name__)


def console(
    run: Agent | str | Path,
    *,
    task: str | None = None,
    dataset: str | Path | None = None,
    shift: str | None = None,
    seed: int = 0,
    outcomes: str | Path | None = None,
    steer: RequestLike = None,
    host: str = LOOPBACK_HOST,
    port: int = 8080,
    **load_options: Any,
) -> None:
    """Serve the web console on a simulator or on a dataset, until SIGINT or SIGTERM.

    Args:
        run: An agent, or a run as `load` accepts it.
        task: The simulator to drive: a name from `tasks`, or a Gymnasium `module:id`.
        dataset: In place of `task`, the LeRobot dataset whose recordings to step through.
        shift: The name of one of the task's shifts.
        seed: The first seed. Episode i has seed `seed + i`.
        outcomes: With `task`, the outcome file to adapt from and to record in. The default is a temporary one.
        steer: The request of episodes for which the operator gives none.
        host: The address to listen on. Any but loopback requires a token in the environment variable GPL_TOKEN.
        port: The port to listen on. 0 selects a free one.
        **load_options: Keyword arguments of `load`.

    Raises:
        Refusal: If an argument is invalid, `run` is a stock base or of another robot, or the port is in use.
    """
    if (task is None) == (dataset is None):
        raise ConfigError("The console needs either a task or a dataset, and not both.")
    if dataset is not None and (shift is not None or outcomes is not None):
        raise ConfigError("--shift and --outcomes apply to --task. With --dataset, nothing is run in closed loop.")
    check_counts(seed=seed)
    make_env = None if task is None else make_env_factory(task, shift)
    web_console = Console(host, port)
    agent = resolve_agent(run, steer, **load_options)

    with ExitStack() as resources:
        player: Player
        if make_env is None:
            player = _make_dataset_player(agent, str(dataset), seed)
        else:
            player = resources.enter_context(_open_simulator_player(agent, str(task), make_env, outcomes, seed))
        stop_event = resources.enter_context(_catch_stop_signals())
        player.start_episode()
        resources.enter_context(web_console.attach_panel(player.panel))
        resources.enter_context(web_console.open_listener(player.agent))
        player.run_until(stop_event)


def _make_dataset_player(agent: Agent, dataset: str, seed: int) -> DatasetPlayer:
    config = agent.fitted.manifest.config
    table = load_table(dataset, config.model_copy(update={"episodes": None}))
    return DatasetPlayer(agent, Path(dataset).name, table, seed)


@contextmanager
def _open_simulator_player(
    agent: Agent, task: str, make_env: EnvFactory, outcomes: str | Path | None, seed: int
) -> Iterator[SimulatorPlayer]:
    convention = select_convention(PolicyMetadata.from_agent(agent), make_env)
    agent = apply_convention_settings(agent, convention)
    with ExitStack() as resources:
        if outcomes is None and agent.outcomes is None:
            logger.info("The outcomes are discarded on exit. To keep them, add --outcomes FILE.")
            outcomes = Path(resources.enter_context(TemporaryDirectory()), "outcomes.db")
        if outcomes is not None:
            resources.enter_context(agent.adapting(outcomes))
        env = resources.enter_context(add_convention(make_env, convention)())
        yield SimulatorPlayer(agent, task, env, env.metadata.get("render_fps", DEFAULT_FPS), seed)


@contextmanager
def _catch_stop_signals() -> Iterator[Event]:
    """Yield an event that SIGINT and SIGTERM set, so that neither interrupts the write of an outcome."""
    stop_event = Event()
    with ExitStack() as handlers:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(signal_number, lambda *_: stop_event.set())
            handlers.callback(signal.signal, signal_number, previous_handler)
        yield stop_event
