"""`gpl sims install` and `gpl sims serve`."""

import logging
from typing import Any, NoReturn

from gpl.errors import ConfigError, SimulatorError
from gpl.utils.validation import match_choice
from gpl_cli import arguments
from gpl_cli.arguments import SIMULATOR_HELP, Options, Subparsers
from gpl_cli.result import CommandResult

logger = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command, its actions and their options."""
    summary = "install a simulator's assets, or serve a RoboCasa task to another machine"
    parser = arguments.add_subparser(subparsers, "sims", summary)
    parser.set_defaults(handler=run_command)
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _add_install_parser(actions)
    _add_serve_parser(actions)


def run_command(options: Options) -> CommandResult:
    """Run the selected action."""
    run_action = options.pop("action_handler")
    return run_action(**options)


def _add_install_parser(actions: Subparsers) -> None:
    summary = "download the files that pip does not install, from the simulator's upstream sources"
    parser = arguments.add_subparser(actions, "install", summary)
    parser.set_defaults(action_handler=_install_assets)
    parser.add_argument("name", metavar="SIMULATOR", help=SIMULATOR_HELP)


def _install_assets(name: str) -> CommandResult:
    from gpl_tasks.catalog import SIMULATORS
    from gpl_tasks.sims.installation import install_simulator

    simulator = match_choice(name, SIMULATORS, "simulator")
    install_simulator(simulator)
    return CommandResult({"installed": simulator}, f"Installed. Check it with: gpl doctor {simulator}")


def _add_serve_parser(actions: Subparsers) -> None:
    parser = arguments.add_subparser(actions, "serve", "run a RoboCasa task in LeRobot's env server")
    parser.set_defaults(action_handler=_serve_task)
    parser.add_argument("name", metavar="TASK", help="a RoboCasa task, such as robocasa/two-drawers")
    arguments.add_shift_option(parser)
    parser.add_argument(
        "--listen",
        default="tcp/127.0.0.1:7448",
        metavar="ENDPOINT",
        help="the endpoint to listen on; the server has no authentication",
    )


def _serve_task(name: str, listen: str, shift: str | None = None) -> NoReturn:
    """Run the env server until it is interrupted. If it exits by itself, raise `SimulatorError`."""
    from gpl_tasks.catalog import make_env_factory
    from gpl_tasks.sims.robocasa_server import RoboCasaServer

    make_env = make_env_factory(name, shift)
    env: Any = make_env().unwrapped
    if not hasattr(env, "served"):
        raise ConfigError(f"Only RoboCasa runs in an env server, and {name} is not one of its tasks.")
    server = RoboCasaServer(env.served, env.fps, listen)
    logger.info(f"Serving {name}. On the client, set ROBOCASA_SERVER={listen}, with this machine's address.")
    server.process.wait()
    raise SimulatorError(f"The env server stopped: {server.read_last_log_line()}")
