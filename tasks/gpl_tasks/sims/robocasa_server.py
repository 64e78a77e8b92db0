"""LeRobot's env server, as a subprocess in RoboCasa's interpreter."""

import json
import os
import socket
import subprocess
import time
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpl.errors import ConfigError, SimulatorError
from gpl_tasks.sims.installation import get_robocasa_python, require_simulator

SERVER_PACKAGE = "gpl_robosuite_envs"  # The name under which RoboCasa's interpreter imports `robosuite_envs`.
SERVER_PACKAGE_DIRECTORY = Path(__file__).parents[1] / "robosuite_envs"
MAX_SESSIONS = 32
READY_MESSAGE = b"Serving gym task"
STARTUP_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.05
MAX_LOG_LINE_LENGTH = 200
LIST_GROUP_PROGRAM = (
    "import sys; from lerobot.sim.integrations.robocasa import env_fns; print(*env_fns(sys.argv[1], 1))"
)


def find_free_endpoint() -> str:
    """Return a Zenoh endpoint on a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return f"tcp/127.0.0.1:{port}"


class RoboCasaServer:
    """A running server for one task. It stops on `stop()`, on garbage collection, or when this process ends.

    Args:
        options: The arguments of `robosuite_envs.kitchen.RoboCasaServerEnv`.
        fps: The task's control rate.
        endpoint: The Zenoh endpoint to listen on. By default, a free loopback port.

    Raises:
        SimulatorError: If the server exits during startup, or is not ready within `STARTUP_TIMEOUT_SECONDS`.
    """

    def __init__(self, options: dict[str, Any], fps: int, endpoint: str | None = None) -> None:
        self.endpoint = endpoint or find_free_endpoint()
        directory = TemporaryDirectory(prefix="gpl-robocasa-")
        self.log_path = Path(directory.name) / "log"
        config = _build_server_config(options, fps, self.endpoint)
        self.process = _start_process(Path(directory.name), config, self.log_path)
        self._finalizer = weakref.finalize(self, _stop_process, self.process, directory)
        self._wait_until_ready()

    def stop(self) -> None:
        """Kill the server and delete its temporary files. Later calls do nothing."""
        self._finalizer()

    def has_exited(self) -> bool:
        """Return whether the server's process has ended."""
        return self.process.poll() is not None

    def read_last_log_line(self) -> str:
        """Return the last line of the server's output, which names the error after a crash."""
        log = self.log_path.read_text(errors="replace")
        return _get_last_line(log)[:MAX_LOG_LINE_LENGTH]

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while READY_MESSAGE not in self.log_path.read_bytes():
            if self.has_exited() or time.monotonic() > deadline:
                cause = self.read_last_log_line()
                self.stop()
                raise SimulatorError(f"RoboCasa's env server did not start: {cause}\nRun `gpl doctor` for the fix.")
            time.sleep(POLL_INTERVAL_SECONDS)


def list_group_tasks(name: str) -> list[str]:
    """Return the task names in one of RoboCasa's groups.

    Args:
        name: The group's name, such as `atomic_seen`.

    Raises:
        SimulatorError: If RoboCasa is not installed.
        ConfigError: If it has no such group.
    """
    require_simulator("robocasa")
    command: list[str | Path] = [get_robocasa_python(), "-c", LIST_GROUP_PROGRAM, name]
    process = subprocess.run(command, input="", capture_output=True, text=True)
    task_names = _get_last_line(process.stdout).split()
    is_group = process.returncode == 0 and task_names != [name]  # LeRobot treats an unknown name as one task.
    if not is_group:
        raise ConfigError(
            f"RoboCasa has no group {name!r}. Name one such as atomic_seen, or a task such as OpenDrawer."
        )
    return task_names


def _build_server_config(options: dict[str, Any], fps: int, endpoint: str) -> dict[str, Any]:
    return {
        "sim": {
            "type": "gym",
            "task": options["name"],
            "fps": fps,
            "control_mode": "delta",
            "kwargs": {"gym_id": f"{SERVER_PACKAGE}/kitchen", "gym_kwargs": options},
        },
        "deployment": "robocasa",
        "zenoh": {"listen_endpoints": [endpoint]},
        "max_sessions": MAX_SESSIONS,
    }


def _start_process(directory: Path, config: dict[str, Any], log_path: Path) -> subprocess.Popen:
    # Only this package goes on the server's path, since RoboCasa rejects the versions of GPL's dependencies.
    (directory / SERVER_PACKAGE).symlink_to(SERVER_PACKAGE_DIRECTORY)
    config_path = directory / "server.yaml"
    config_path.write_text(json.dumps(config))
    with log_path.open("wb") as log:
        return subprocess.Popen(
            [get_robocasa_python(), "-u", "-m", f"{SERVER_PACKAGE}.server_main", f"--config_path={config_path}"],
            stdin=subprocess.PIPE,  # The server exits when this pipe closes.
            stdout=log,
            stderr=log,
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(directory)},
        )


def _stop_process(process: subprocess.Popen, directory: TemporaryDirectory) -> None:
    process.kill()
    process.communicate()
    directory.cleanup()


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
