"""LeRobot's env server, which exits when its standard input closes, so that it cannot outlive a killed parent."""

import os
import sys
import threading


def _exit_on_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    """Run the server with the arguments in `sys.argv`."""
    threading.Thread(target=_exit_on_end_of_input, daemon=True).start()

    from lerobot.scripts.lerobot_env_server import main as run_env_server  # Slow, so the thread starts first.

    run_env_server()


if __name__ == "__main__":
    main()
