"""Parsing, and the commands that load no model."""

import inspect
import json

import pytest

import lerobot_policy_gpl as gpl
from gpl_cli.main import make_parser

# Each command with only its required arguments, and the name of its Python function.
MINIMAL_COMMANDS = {
    "demo": "demo",
    "record TASK --out OUT": "record",
    "inspect DATASET": "inspect",
    "fit --base BASE --dataset DATASET --out OUT": "fit",
    "eval RUN --task TASK": "evaluate",
    "eval RUN --dataset DATASET": "evaluate_offline",
    "compare RUN OTHER --task TASK": "compare",
    "compare RUN OTHER --dataset DATASET": "compare_offline",
    "console RUN --task TASK": "console",
    "serve RUN": "serve",
    "suite RUN --task TASK --out OUT": "evaluate_suite",
    "doctor": "doctor",
    "meta train RUN --task TASK --out OUT": "train_meta",
    "meta eval RUN --task TASK": "evaluate_meta",
    "meta calibrate RUN --task TASK": "calibrate_alarm",
    "push RUN OWNER/NAME": "push",
}
OTHER_COMMANDS = [
    "tasks",
    *(f"sims {action}" for action in ("install", "serve")),
    *(f"outcomes {action}" for action in ("show", "add", "void", "import", "export")),
]


def parse_options(command_line):
    return vars(make_parser().parse_args(command_line.split()))


@pytest.mark.parametrize(("command_line", "function_name"), MINIMAL_COMMANDS.items())
def test_option_defaults_equal_those_of_the_python_function(command_line, function_name):
    options = parse_options(command_line)
    parameters = inspect.signature(getattr(gpl, function_name)).parameters
    for name in options.keys() - {"json", "handler", "action_handler"}:
        default = parameters[name].default
        if default is not inspect.Parameter.empty and f"--{name}" not in command_line.split():
            assert options[name] == default, name


def test_every_command_prints_its_help(capsys):
    parser = make_parser()
    for command_line in [*MINIMAL_COMMANDS, *OTHER_COMMANDS]:
        with pytest.raises(SystemExit, match="0"):
            parser.parse_args([*command_line.split(), "--help"])
        assert "--json" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command_line",
    ["--json outcomes show FILE", "outcomes --json show FILE", "outcomes show FILE --json"],
)
def test_json_option_is_accepted_at_every_level(command_line):
    assert parse_options(command_line)["json"]


def test_repeated_mapping_option_builds_a_dict():
    options = parse_options("serve RUN --rename top=front --rename depth=")
    assert options["rename"] == {"top": "front", "depth": ""}


def test_mapping_option_without_an_equals_sign_is_refused(run_cli_expecting_error):
    assert "--rename: 'top' should be" in run_cli_expecting_error("inspect", "DATASET", "--rename", "top")


def test_tasks_lists_modes_shifts_and_suites(run_cli):
    _, output, _ = run_cli("tasks", "--json")
    tasks = {task.pop("name"): task for task in json.loads(output)}
    assert list(tasks)[:6] == ["two-cubes", "grasp-angle", "pick-or-push", "sweep", "ordering", "maze"]
    assert tasks["maze"] == {"modes": ["left", "right"], "shifts": ["left-forbidden"], "suite": None}
    assert tasks["libero/10-9"]["suite"] == "libero/10"
    assert tasks["robocasa/two-drawers"]["modes"] == ["left", "right"]


def test_unknown_task_error_lists_the_tasks(run_cli_expecting_error):
    assert "two-cubes" in run_cli_expecting_error("eval", "pi0-nano", "--task", "three-cubes")


@pytest.mark.parametrize(
    ("simulator", "task"),
    [("simpler", "simpler/stack-cube"), ("robocasa", "robocasa/OpenDrawer")],
)
def test_missing_simulator_is_refused_with_the_fix_that_doctor_prints(
    simulator, task, run_cli, run_cli_expecting_error, tmp_path, monkeypatch
):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path))
    monkeypatch.setenv("ROBOCASA_PYTHON", str(tmp_path / "python"))
    message = run_cli_expecting_error("eval", "pi0-nano", "--task", task)
    assert f"sims install {simulator}" in message or f"'.[{simulator}]'" in message

    exit_code, output, _ = run_cli("doctor", simulator, "--json")
    assert exit_code == 1
    fixes = [check["mend"] for check in json.loads(output) if not check["ok"]]
    assert any(fix in message for fix in fixes)
