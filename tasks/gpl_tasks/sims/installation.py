"""Each simulator's prerequisites, and its installation from its upstream sources."""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import yaml

from gpl.errors import SimulatorError, summarize_error

LIBERO_ASSET_DIRECTORIES = (
    "articulated_objects",
    "stable_scanned_objects",
    "turbosquid_objects",
    "stable_hope_objects",
    "scenes",
)
LIBERO_DOWNLOAD_PROGRAM = (
    "from libero.libero.utils.download_utils import download_assets_from_huggingface as download; download()"
)
SIMPLER_ASSET_DIRECTORIES = {  # by ManiSkill's asset id
    "bridge_v2_real2sim": "tasks/bridge_v2_real2sim_dataset",
    "widowx250s": "robots/widowx",
}
ROBOCASA_HOME = Path("~/.cache/gpl/robocasa").expanduser()
ROBOCASA_SOURCES = {
    "robosuite": "https://github.com/ARISE-Initiative/robosuite",
    "robocasa": "https://github.com/robocasa/robocasa",
}
# These replace RoboCasa's requirements, which pin a LeRobot that has no env server.
ROBOCASA_REQUIREMENTS = ("lerobot[remote]>=0.7.1,<0.8", "mujoco==3.3.1", "numpy==2.2.5", "h5py", "imageio", "lxml")
PROMPT_CONFIRMATIONS = b"y\n" * 64
STDERR_DESCRIPTOR = 2

type Command = list[str]


@dataclass(frozen=True)
class Prerequisite:
    """One thing that a simulator requires.

    Attributes:
        description: A noun phrase that follows "The simulator lacks".
        is_met: Whether this machine has it.
        fix: The instruction to get it, with no final period.
    """

    description: str
    is_met: bool
    fix: str


def get_robocasa_python() -> Path:
    """Return the path of RoboCasa's interpreter: `ROBOCASA_PYTHON`, or the one that `install_simulator` creates."""
    path = os.environ.get("ROBOCASA_PYTHON", ROBOCASA_HOME / "venv/bin/python")
    return Path(path).expanduser().absolute()


def _check_package(module_name: str, extra: str) -> Prerequisite:
    is_installed = find_spec(module_name) is not None
    fix = f"In GPL's directory, run: pip install '.[{extra}]'"
    return Prerequisite(f"the package {module_name}", is_installed, fix)


def _has_libero_assets() -> bool:
    asset_roots = [Path("~/.cache/libero/assets").expanduser()]
    spec = find_spec("libero")
    if spec is not None and spec.submodule_search_locations:
        asset_roots += [Path(location, "libero/assets") for location in spec.submodule_search_locations]
    return any(all((root / name).is_dir() for name in LIBERO_ASSET_DIRECTORIES) for root in asset_roots)


def _check_libero_config() -> Prerequisite:
    """LIBERO writes absolute paths into its config on first import, and they go stale if the package moves."""
    config_directory = Path(os.environ.get("LIBERO_CONFIG_PATH", "~/.libero")).expanduser()
    config_path = config_directory / "config.yaml"
    is_valid = True
    if config_path.exists():
        config = yaml.safe_load(config_path.read_bytes())
        is_valid = Path(config["bddl_files"]).is_dir()
    fix = f"Delete {config_path}, which LIBERO then writes again"
    return Prerequisite("a config that names its task files", is_valid, fix)


def _iter_libero_prerequisites() -> Iterator[Prerequisite]:
    yield _check_package("libero", extra="libero")
    yield Prerequisite("its assets", _has_libero_assets(), "Run: gpl sims install libero")
    yield _check_libero_config()


def _iter_simpler_prerequisites() -> Iterator[Prerequisite]:
    yield _check_package("mani_skill", extra="simpler")
    asset_root = Path(os.environ.get("MS_ASSET_DIR", "~/.maniskill")).expanduser() / "data"
    has_assets = all((asset_root / name).is_dir() for name in SIMPLER_ASSET_DIRECTORIES.values())
    yield Prerequisite("its assets", has_assets, "Run: gpl sims install simpler")


def _iter_robocasa_prerequisites() -> Iterator[Prerequisite]:
    yield _check_package("zenoh", extra="robocasa")
    python = get_robocasa_python()
    is_available = "ROBOCASA_SERVER" in os.environ or python.is_file()
    fix = "Run `gpl sims install robocasa`, or set ROBOCASA_PYTHON to an interpreter that has RoboCasa"
    yield Prerequisite(f"its interpreter, {python}", is_available, fix)


PREREQUISITES: dict[str, Callable[[], Iterator[Prerequisite]]] = {
    "libero": _iter_libero_prerequisites,
    "simpler": _iter_simpler_prerequisites,
    "robocasa": _iter_robocasa_prerequisites,
}
"""For each simulator, a function that checks its prerequisites. The first is always its Python package."""


def require_simulator(simulator: str) -> None:
    """Check that `simulator` is installed, without importing it.

    Raises:
        SimulatorError: For the first prerequisite that is not met.
    """
    for prerequisite in PREREQUISITES[simulator]():
        if not prerequisite.is_met:
            raise SimulatorError(f"The simulator {simulator} lacks {prerequisite.description}. {prerequisite.fix}.")


@contextmanager
def disable_stdin() -> Iterator[None]:
    """While a simulator starts, give it an empty standard input, and redirect its standard output to standard error.

    Raises:
        SimulatorError: If the body prompts for input, or raises.
    """
    try:
        with patch("sys.stdin", io.StringIO()), redirect_stdout(sys.stderr):
            yield
    except EOFError as error:
        raise SimulatorError("The simulator lacks an asset. Run `gpl doctor` for its name and the fix.") from error
    except Exception as error:  # A missing driver or file can raise almost any type.
        fix = "Run `gpl doctor`, or `gpl sims install` for a missing file."
        raise SimulatorError(f"The simulator did not start: {summarize_error(error)}\n{fix}") from error


def install_simulator(simulator: str) -> None:
    """Install what pip cannot: a simulator's assets and, for RoboCasa, its interpreter.

    The upstream scripts prompt before a download. Calling this function confirms those prompts.

    Args:
        simulator: A key of `PREREQUISITES`.

    Raises:
        SimulatorError: If the simulator's Python package is missing, or a command fails.
    """
    package = next(PREREQUISITES[simulator]())
    if not package.is_met:
        raise SimulatorError(f"The simulator {simulator} first needs {package.description}. {package.fix}.")
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    for command in _list_install_commands(simulator):
        print("$", *command, file=sys.stderr)
        process = subprocess.run(command, input=PROMPT_CONFIRMATIONS, stdout=STDERR_DESCRIPTOR, env=environment)
        if process.returncode != 0:
            raise SimulatorError(
                f"Cannot install {simulator}: the command above exited with status {process.returncode}. "
                "Fix the error that it reports, and repeat the installation."
            )


def _list_install_commands(simulator: str) -> list[Command]:
    if simulator == "libero":
        return [[sys.executable, "-c", LIBERO_DOWNLOAD_PROGRAM]]
    if simulator == "simpler":
        download = [sys.executable, "-m", "mani_skill.utils.download_asset", "-y"]
        return [[*download, asset_id] for asset_id in SIMPLER_ASSET_DIRECTORIES]
    return _list_robocasa_install_commands()


def _list_robocasa_install_commands() -> list[Command]:
    clone_commands = [
        ["git", "clone", "--depth=1", url, str(ROBOCASA_HOME / name)]
        for name, url in ROBOCASA_SOURCES.items()
        if not (ROBOCASA_HOME / name).exists()
    ]
    python = str(ROBOCASA_HOME / "venv/bin/python")
    pip_install = [python, "-m", "pip", "install"]
    return [
        *clone_commands,
        [sys.executable, "-m", "venv", str(ROBOCASA_HOME / "venv")],
        [*pip_install, *ROBOCASA_REQUIREMENTS, "--editable", str(ROBOCASA_HOME / "robosuite")],
        [*pip_install, "--no-deps", "--editable", str(ROBOCASA_HOME / "robocasa")],
        [python, "-m", "robocasa.scripts.download_kitchen_assets"],
    ]
