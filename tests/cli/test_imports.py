"""Which libraries a command imports, and how it exits. The commands run in new interpreters."""

import json
import subprocess
import sys

import pytest

import lerobot_policy_gpl as gpl
from gpl.outcomes.store import OutcomeStore
from gpl.utils.sources import BUNDLED_BASES
from gpl_cli.result import EXIT_REFUSED
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from support.processes import build_environment

MODEL_LIBRARIES = {"torch", "lerobot", "transformers", "datasets", "sklearn"}
SLOW_LIBRARIES = MODEL_LIBRARIES | {"scipy", "matplotlib"}
FORBIDDEN_FOR_HELP = SLOW_LIBRARIES | {"numpy", "pydantic"}

# Runs the command in `sys.argv` as the process's entry point, and writes the interpreter's final state.
ENTRY_POINT_PROGRAM = """
import atexit, gc, json, pathlib, sys

def write_state():
    packages = sorted({name.partition(".")[0] for name in sys.modules})
    state = {"packages": packages, "frozen_count": gc.get_freeze_count()}
    pathlib.Path("state.json").write_text(json.dumps(state))

atexit.register(write_state)
from gpl_cli.main import main
sys.exit(main())
"""

# Runs each command line in `sys.argv`, and prints its result with the packages that have been imported so far.
BATCH_PROGRAM = """
import contextlib, io, json, sys
from gpl_cli.main import main

results = {}
for command_line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_code = main(command_line.split())
    packages = sorted({name.partition(".")[0] for name in sys.modules})
    results[command_line] = {"exit_code": exit_code, "stderr": stderr.getvalue(), "packages": packages}
print(json.dumps(results))
"""

JUDGE_MODULE = """
log_file = open("judge.log", "w")

def log_step(env, info):
    log_file.write("step")
"""

EXPECTED_ERRORS = {
    "record three-cubes --out demos": "Unknown task",
    "record two-cubes --out demos --episodes 0": "episodes must be",
    "record two-cubes --out demos --modes random": "Unknown way",
    "record two-cubes --out demos --false-starts 2": "false starts is 2",
    "record two-cubes --out .": "did not write",
    "inspect missing": "no dataset at missing",
    "inspect . --report report.txt": "should end in .html",
    "fit --base missing --dataset . --out run": "no base at missing",
    "fit --base pi0-nano --dataset missing --out run": "no dataset at missing",
    "fit --base pi0-nano --dataset . --out scores.csv": "is a file",
    "eval missing --task two-cubes": "no run or base at missing",
    "eval pi0-nano --task libero/goal": "is a suite",
    "eval pi0-nano --task simpler/sweep --shift missing": "Unknown shift",
    "eval pi0-nano --task two-cubes --batch-size 2000": "At most 1024",
    "eval pi0-nano --task two-cubes --judge missing:judge": "Cannot import the judge",
    "eval pi0-nano --task two-cubes --cost missing:cost": "Cannot import the cost",
    "eval pi0-nano --task two-cubes --draws 0": "draws must be",
    "eval pi0-nano --task two-cubes --like 1": "go with --examples",
    "eval . --dataset . --batch-size 2": "--batch-size applies to --task",
    "suite missing --task two-cubes --out suite": "no run at missing",
    "suite . --task libero/goal --task three-cubes --out suite": "Unknown task",
    "suite . --task two-cubes --out suite --replan never": "Unknown replan rule",
    "meta train . --task two-cubes --out old.safetensors": "--overwrite",
    "meta train . --task two-cubes --out new.safetensors --decisions 0": "decisions must be",
    "meta eval . --task two-cubes --seed -1": "seed must be",
    "serve missing": "no run or base at missing",
    "doctor missing": "Unknown simulator",
    "sims install missing": "Unknown simulator",
    "sims serve two-cubes": "Only RoboCasa",
    "push . malformed": "not a Hub id",
}


def write_sample_inputs(directory):
    with OutcomeStore(directory / "outcomes.db", "run") as store:
        plan_id = store.add_plan("task", "left", [0.0])
        store.report(plan_id, True)
        store.add_plan("task", "right", [1.0])
    (directory / "scores.csv").write_text("plan,outcome\n2,failure\n")
    (directory / "old.safetensors").touch()


def run_program(program, arguments, directory):
    """Run Python source code in a new interpreter, raise if it fails, and return the completed process."""
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=directory, env=build_environment())
    assert process.returncode == 0, process.stderr
    return process


def run_entry_point(command_line, directory):
    """Run a valid command, and return its standard error and the interpreter's final state."""
    process = run_program(ENTRY_POINT_PROGRAM, command_line.split(), directory)
    state = json.loads((directory / "state.json").read_text())
    return process.stderr, state


@pytest.fixture(scope="module")
def error_results(tmp_path_factory):
    """The results of `EXPECTED_ERRORS`. They share an interpreter, so a slow import also fails the later cases."""
    directory = tmp_path_factory.mktemp("inputs")
    write_sample_inputs(directory)
    process = run_program(BATCH_PROGRAM, EXPECTED_ERRORS, directory)
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("command_line", "forbidden_packages"),
    [
        ("--help", FORBIDDEN_FOR_HELP),
        ("--version", FORBIDDEN_FOR_HELP),
        ("sims serve --help", FORBIDDEN_FOR_HELP),
        ("tasks", SLOW_LIBRARIES),
        ("outcomes add outcomes.db last success", SLOW_LIBRARIES),
        ("outcomes void outcomes.db --since 1h", SLOW_LIBRARIES),
        ("outcomes import outcomes.db scores.csv", SLOW_LIBRARIES),
        ("outcomes export outcomes.db", SLOW_LIBRARIES),
        ("outcomes show outcomes.db", MODEL_LIBRARIES | {"matplotlib"}),
        ("outcomes show outcomes.db --report outcomes.html", MODEL_LIBRARIES),
    ],
)
def test_command_without_a_model_imports_no_slow_library(command_line, forbidden_packages, tmp_path):
    write_sample_inputs(tmp_path)
    _, state = run_entry_point(command_line, tmp_path)
    assert "gpl_cli" in state["packages"]
    assert not forbidden_packages.intersection(state["packages"])


@pytest.mark.parametrize(("command_line", "expected_message"), EXPECTED_ERRORS.items())
def test_invalid_argument_is_refused_before_any_slow_import(error_results, command_line, expected_message):
    result = error_results[command_line]
    assert result["exit_code"] == EXIT_REFUSED
    assert expected_message in result["stderr"]
    assert not SLOW_LIBRARIES.intersection(result["packages"])


@pytest.mark.parametrize(
    ("command_line", "function_name", "arguments"),
    [
        ("eval missing --task two-cubes", "evaluate", ["missing", "two-cubes", 1]),
        ("suite missing --task two-cubes --out suite", "evaluate_suite", ["missing", "two-cubes", 1, "suite"]),
        ("fit --base missing --dataset . --out run", "fit", ["missing", ".", "run"]),
        ("inspect missing", "inspect", ["missing"]),
    ],
)
def test_precheck_has_the_same_message_as_the_python_function(
    command_line, function_name, arguments, run_cli_expecting_error, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    function = getattr(gpl, function_name)
    with pytest.raises(gpl.Refusal) as error_info:
        function(*arguments)
    assert run_cli_expecting_error(*command_line.split()) == f"gpl: {error_info.value}\n"


def test_prechecks_accept_every_bundled_base():
    assert tuple(BUNDLED_BASE_PATHS) == BUNDLED_BASES


def test_tasks_command_in_a_new_interpreter_matches_the_python_function(tmp_path):
    process = run_program(ENTRY_POINT_PROGRAM, ["tasks", "--json"], tmp_path)
    assert json.loads(process.stdout) == gpl.tasks()


@pytest.mark.long
def test_exit_keeps_imports_frozen_without_a_leak_report_and_flushes_open_files(tmp_path):
    (tmp_path / "user_judge.py").write_text(JUDGE_MODULE)
    command_line = "eval pi0-nano --task two-cubes --episodes 1 --judge user_judge:log_step"
    stderr, state = run_entry_point(command_line, tmp_path)
    assert state["frozen_count"] > 100_000
    assert "leaked" not in stderr
    assert (tmp_path / "judge.log").read_text().startswith("step")
