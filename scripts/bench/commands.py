"""Time the `gpl` commands on nano, with small inputs and ten times larger ones: `python scripts/bench/commands.py`.

Prints JSON: for each scale, each command's wall and CPU seconds. `push` needs the Hub, so only its refusal is timed.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gpl.outcomes.store import OutcomeStore
from gpl_cli.result import EXIT_CHECK_FAILED, EXIT_REFUSED

# Input sizes at scale 1.
DEMO_COUNT = 30
EVAL_EPISODE_COUNT = 40
ADAPTATION_EPISODE_COUNT = 10
COMPARISON_EPISODE_COUNT = 4
DECISION_COUNT = 1_000
OUTCOME_COUNT = 10_000

MODES = ("left", "right", "above", "below")
PLAN_SIZE = 54
SCENE_SIZE = 74


@dataclass(frozen=True)
class Command:
    """One process to time. It may read the files that earlier commands wrote to the working directory."""

    arguments: str
    exit_codes: tuple[int, ...] = (0,)
    ready_message: str | None = None  # For a server: the text on standard error at which it is terminated.
    prepare: Callable[[Path, int], None] | None = None  # Writes its input, given the directory and the scale. Untimed.


@dataclass(frozen=True)
class Timing:
    wall_seconds: float
    cpu_seconds: float


def write_outcome_files(directory: Path, scale: int) -> None:
    """Write `large.db`, which holds plans with no outcome, and `large.csv`, which holds an outcome for each."""
    generator = np.random.default_rng(0)
    lines = ["plan,outcome"]
    with OutcomeStore(directory / "large.db", "run") as store, store.transaction():
        for number in range(1, OUTCOME_COUNT * scale + 1):
            mode_index = generator.integers(len(MODES))
            plan = generator.normal(size=PLAN_SIZE).tolist()
            store.add_plan("task", MODES[mode_index], plan, generator.normal(size=SCENE_SIZE))
            is_success = generator.random() < (mode_index + 1) / (len(MODES) + 1)
            lines.append(f"{number},{is_success:d}")
    (directory / "large.csv").write_text("\n".join(lines))


def build_commands(scale: int) -> dict[str, Command]:
    """Return the commands by label, in the order to run them. Those with no input size appear only at scale 1."""
    policy = "run --task two-cubes"
    evaluate = f"eval {policy} --steer left --episodes {EVAL_EPISODE_COUNT * scale}"
    adapt = f"eval {policy} --outcomes o.db --episodes {ADAPTATION_EPISODE_COUNT * scale}"
    suite = f"suite {policy} --request left --episodes {ADAPTATION_EPISODE_COUNT * scale} --out suite"
    train_meta = f"meta train {policy} --decisions {DECISION_COUNT * scale} --out meta.safetensors"
    evaluate_meta = f"meta eval {policy} --episodes {COMPARISON_EPISODE_COUNT * scale}"
    scaled_commands = {
        f"`record`, {DEMO_COUNT} episodes": Command(f"record two-cubes --episodes {DEMO_COUNT * scale} --out demos"),
        "`inspect` of those, with its report": Command("inspect demos --report demos.html"),
        "`fit` on those": Command("fit --base pi0-nano --dataset demos --out run"),
        f"`eval`, {EVAL_EPISODE_COUNT} episodes": Command(evaluate),
        "The same with `--report`": Command(f"{evaluate} --report eval.html"),
        f"`eval --outcomes`, {ADAPTATION_EPISODE_COUNT} episodes": Command(adapt),
        f"`suite`, 3 rows of {ADAPTATION_EPISODE_COUNT} episodes": Command(suite),
        f"`meta train`, {DECISION_COUNT:,} decisions": Command(train_meta),
        f"`meta eval`, {COMPARISON_EPISODE_COUNT} episodes": Command(evaluate_meta),
        f"`outcomes import`, {OUTCOME_COUNT:,} outcomes": Command(
            "outcomes import large.db large.csv", prepare=write_outcome_files
        ),
        "`outcomes show` of those": Command("outcomes show large.db"),
        "`outcomes show --report` of those": Command("outcomes show large.db --report outcomes.html"),
        "`outcomes export` of those": Command("outcomes export large.db exported.csv"),
        "`outcomes add` to those": Command("outcomes add large.db last 0.5 --correct"),
        "`outcomes void` of those": Command("outcomes void large.db --since 1h"),
    }
    if scale != 1:
        return scaled_commands
    return scaled_commands | {
        "`serve`, from start to stop": Command("serve run --port 0", ready_message="Serving on"),
        "`demo`": Command("demo --out demo"),
        "`doctor`": Command("doctor", (0, EXIT_CHECK_FAILED)),
        "`tasks`": Command("tasks"),
        "`--help`": Command("--help"),
        "`--version`": Command("--version"),
        "Refused: `eval` of an unknown task": Command("eval pi0-nano --task unknown", (EXIT_REFUSED,)),
        "Refused: `fit` on a missing dataset": Command(
            "fit --base pi0-nano --dataset missing --out new", (EXIT_REFUSED,)
        ),
        "Refused: `sims install` of an unknown simulator": Command("sims install unknown", (EXIT_REFUSED,)),
        "Refused: `push` to a malformed id": Command("push run malformed", (EXIT_REFUSED,)),
    }


def get_child_cpu_seconds() -> float:
    """Return the user and system time of all child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(command: Command, directory: Path) -> Timing:
    """Run one command as a new process.

    Args:
        command: The command to run.
        directory: Its working directory.

    Returns:
        Its wall and CPU time.

    Raises:
        RuntimeError: If its exit code is not in `command.exit_codes`.
    """
    argv = [str(Path(sys.executable).with_name("gpl")), *command.arguments.split()]
    start_cpu_seconds = get_child_cpu_seconds()
    start_time = time.perf_counter()
    stderr = ""
    with subprocess.Popen(argv, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            stderr += line
            if command.ready_message and command.ready_message in line:
                process.terminate()
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
    if process.returncode not in command.exit_codes:
        raise RuntimeError(f"`gpl {command.arguments}` exited with code {process.returncode}:\n{stderr}")
    return Timing(round(wall_seconds, 2), round(cpu_seconds, 2))


def time_commands(scale: int, pattern: str = "") -> dict[str, Timing]:
    """Time the commands in a temporary directory, and log each result on standard error.

    Args:
        scale: The factor on every input size.
        pattern: A regular expression. Only commands whose arguments start with a match are run.

    Returns:
        Each command's timing, by label.
    """
    timings = {}
    with TemporaryDirectory() as directory:
        for label, command in build_commands(scale).items():
            if not re.match(pattern, command.arguments):
                continue
            if command.prepare:
                command.prepare(Path(directory), scale)
            timings[label] = time_command(command, Path(directory))
            print(f"Scale {scale}, {label}: {timings[label]}", file=sys.stderr)
    return timings


def measure_wall_times(scale: int) -> dict[str, float]:
    """Return each command's wall seconds by label, with every input size multiplied by `scale`."""
    return {label: timing.wall_seconds for label, timing in time_commands(scale).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="factors on the input sizes")
    parser.add_argument("--only", default="", metavar="REGEX", help="commands to run, such as 'record|inspect'")
    arguments = parser.parse_args()
    results = {scale: time_commands(scale, arguments.only) for scale in arguments.scales}
    print(json.dumps(results, indent=2, default=asdict))


if __name__ == "__main__":
    main()
