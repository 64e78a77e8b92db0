"""The manual's examples run, on a small run and dataset in place of the reader's. `make docs` checks its links."""

import os
import re
import shlex
from pathlib import Path

import pytest

import lerobot_policy_gpl as gpl
from gpl.rollout import roll_out
from gpl_cli.main import make_parser
from support.constants import QUICK_FIT_CONFIG, REPOSITORY_ROOT
from support.files import copy_directory
from support.markdown import read_code_blocks

# GPL_TEST_MANUAL can name the checkout of a release, to test that its examples still run.
MANUAL_ROOT = Path(os.environ.get("GPL_TEST_MANUAL", REPOSITORY_ROOT))
README = MANUAL_ROOT / "README.md"
PAGES = [README, *sorted(MANUAL_ROOT.glob("docs/*.md"))]
FIT_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 100, "estimator": "ridge"}}
COMMAND_PATTERN = re.compile(r"\bgpl (?:[a-z].*\\\n)*[a-z].*")
# These commands need a download, a simulator or the reader's own files, or never return, so they are only parsed.
UNRUNNABLE_PATTERN = re.compile(
    r"lerobot/|facebook/|me/my-run|libero|simpler|robocasa|my_envs|sweep|pick-or-push|outputs/train"
    r"|gpl (serve|console)|[A-Z]{4}"
)


def list_pages(language):
    parameters = []
    for page in PAGES:
        if read_code_blocks(page, language):
            marks = [pytest.mark.long] if page.stem == "when-to-plan" else []  # Its examples train with PPO.
            parameters.append(pytest.param(page, id=page.stem, marks=marks))
    return parameters


@pytest.fixture(scope="module")
def outcome_file(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("outcomes") / "outcomes.db"
    gpl.evaluate(run, "two-cubes", 1, outcomes=path)
    return path


@pytest.fixture
def working_directory(run, dataset, outcome_file, tmp_path, monkeypatch):
    """Change to a directory that holds the files which the examples assume."""
    monkeypatch.chdir(tmp_path)
    for name in ("run", "outputs/demo/run"):
        copy_directory(run, tmp_path / name)
    for name in ("me/my-demos", "me/more-demos"):
        copy_directory(dataset, tmp_path / name)
    (tmp_path / "outcomes.db").write_bytes(outcome_file.read_bytes())


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", list_pages("python"))
def test_python_examples_run(page, dataset, make_observation, make_env, monkeypatch):
    def run_robot(act):
        (rollout,) = roll_out(make_env, [0], lambda env, seed: None, lambda observations, _: [act(observations[0])])
        assert rollout.steps > 0
        return rollout.success

    def fit_quickly(*arguments, **options):
        return fit(*arguments, config=FIT_CONFIG, overwrite=True, **options)

    fit = gpl.fit
    monkeypatch.setattr(gpl, "fit", fit_quickly)
    namespace = {
        "gpl": gpl,
        "agent": gpl.load("run"),
        "observation": make_observation(),
        "run_robot": run_robot,
        "env": make_env(),
        "base": "pi0-nano",
        "dataset": dataset,
    }
    for block in read_code_blocks(page, "python"):
        exec(block.replace('"mode-1"', '"left"').replace("range(20)", "range(2)"), namespace)

    # An example must leave its agent usable, with no outcome store open.
    agent = namespace["agent"]
    assert agent.outcomes is None
    action = agent.variant().episode(0).act(make_observation())
    assert action.shape == namespace["env"].action_space.shape


def shorten_command(arguments, config_path):
    """Return the options that make a command quick."""
    if arguments[0] == "fit":
        config_path.write_text(str(FIT_CONFIG))
        return ["--config", config_path]
    if arguments[:2] == ["meta", "calibrate"]:
        return ["--episodes", 4, "--false-alarm-rate", 0.5]
    if arguments[0] == "record":
        return ["--episodes", 4]
    return ["--episodes", 2] if "--task" in arguments else []


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", list_pages("sh"))
def test_commands_parse_and_local_commands_succeed(page, run_cli, tmp_path):
    script = re.sub(r"# .*", "", "".join(read_code_blocks(page, "sh")))
    for command in COMMAND_PATTERN.findall(script):
        arguments = shlex.split(command.replace("\\\n", ""))[1:]
        make_parser().parse_args(arguments)
        if not UNRUNNABLE_PATTERN.search(command):
            exit_code, _, stderr = run_cli(*arguments, *shorten_command(arguments, tmp_path / "quick.yaml"))
            assert exit_code == 0, (command, stderr)


def test_readme_links_resolve():
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", README.read_text(encoding="utf-8"))
    assert links
    for path, anchor in links:
        target = MANUAL_ROOT / path if path else README
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
