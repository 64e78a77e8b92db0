"""A package outside the repository, assembled from the examples of docs/extending.md, used on the command line."""

import json
import os
import subprocess
import tomllib

import pytest
from safetensors.numpy import load_file

from support.constants import QUICK_FIT_CONFIG, REPOSITORY_ROOT
from support.files import copy_base, edit_json
from support.markdown import read_code_blocks
from support.processes import build_command, build_environment

PAGE = REPOSITORY_ROOT / "docs" / "extending.md"
TASK_OPTIONS = ("--task=two-cubes", "--episodes=2")


@pytest.fixture
def site_directory(tmp_path):
    """The files that pip would install for the manual's package."""
    directory = tmp_path / "site-packages"
    metadata_directory = directory / "my_plugins-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (directory / "my_plugins.py").write_text("\n\n".join(read_code_blocks(PAGE, "py")))
    (recipe,) = read_code_blocks(PAGE, "yaml")
    (directory / "recipe.yaml").write_text(recipe)

    (project_toml,) = read_code_blocks(PAGE, "toml")
    lines = []
    for group, entry_points in tomllib.loads(project_toml)["project"]["entry-points"].items():
        lines.append(f"[{group}]")
        lines += [f"{name} = {target}" for name, target in entry_points.items()]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: my_plugins\nVersion: 1.0\n")
    return directory


def run_gpl(site_directory, *arguments):
    environment = build_environment()
    environment["PYTHONPATH"] += os.pathsep + str(site_directory)
    command = build_command("gpl", *arguments, "--json")
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.long
def test_external_head_scorer_format_and_backbone_work_in_fit_and_eval(site_directory, tiny_dataset, tmp_path):
    base = copy_base("pi0-nano", tmp_path / "base")
    edit_json(base / "config.json", lambda config: config.update(type="my_pi0"))
    config_path = tmp_path / "config.yaml"
    head_config = {"kind": "gaussian", "estimator": "ridge", "steps": 5}
    config_path.write_text(json.dumps(QUICK_FIT_CONFIG | {"head": head_config}))
    run = tmp_path / "run"

    inputs = (f"--base={base}", f"--dataset={tiny_dataset}", f"--config={config_path}")
    run_gpl(site_directory, "fit", *inputs, "--plan=final-pose", f"--out={run}")
    manifest = json.loads((run / "run.json").read_bytes())
    assert manifest["base"]["kind"] == "my_pi0"
    assert manifest["config"]["executor"]["lora_rank"] == 4
    assert manifest["plans"]["about"] == "each arm's final pose"
    assert load_file(next(run.glob("weights-*")))["planner.head.log_std"].any()

    outcome_options = ("--scorer=greedy", f"--outcomes={tmp_path / 'outcomes.db'}")
    result = run_gpl(site_directory, "eval", run, *TASK_OPTIONS, *outcome_options)
    assert {episode["planned_mode"] for episode in result["episodes"]} == {"left", "right"}
