"""Fitting, resuming, and the run that a fit writes."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lerobot_policy_gpl as gpl
from gpl.models.heads import HEADS, register_head
from gpl.nn import loop
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from support.agents import predict_first_chunk
from support.constants import QUICK_FIT_CONFIG
from support.example_head import GaussianHead
from support.files import copy_base, copy_directory, edit_json

FIT_CONFIG_FILE = "fit.yaml"
FIT_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32}}
MINIMAL_FIT_CONFIG = {
    "head": {"steps": 2, "frames": 8, "estimator": "ridge"},
    "executor": {"priming_steps": 2, "steps": 2, "batch": 2},
    "views": 4,
    "held_out": 0,
}
FILE_OPERATIONS = ("replace", "rename", "unlink", "rmdir")
KILLED_FIT_SCRIPT = """
import json, os, signal, sys

import lerobot_policy_gpl as gpl
from gpl.nn import loop
from gpl.nn.training_state import save_training_state

def save_and_kill(path, completed_steps, *arguments):
    save_training_state(path, completed_steps, *arguments)
    if path.name == "executor" and completed_steps == 3:
        os.kill(os.getpid(), signal.SIGKILL)

loop.SECONDS_BETWEEN_CHECKPOINTS = 0
loop.save_training_state = save_and_kill
dataset, output_directory, config = sys.argv[1:]
gpl.fit("pi0-nano", dataset, output_directory, config=json.loads(config), steps=6)
"""


@pytest.fixture
def fit_run(tiny_dataset):
    def fit_tiny_dataset(output_directory, config=FIT_CONFIG, base="pi0-nano", **options):
        return gpl.fit(base, tiny_dataset, output_directory, config=config, **options)

    return fit_tiny_dataset


@pytest.fixture
def make_fit_command(tiny_dataset, tmp_path):
    config_path = tmp_path / FIT_CONFIG_FILE
    config_path.write_text(json.dumps(FIT_CONFIG))

    def make_command(output_directory, base="pi0-nano"):
        return "fit", "--base", base, "--dataset", tiny_dataset, "--config", config_path, "--out", output_directory

    return make_command


def make_eval_command(run_directory):
    return "eval", run_directory, "--task", "two-cubes"


def assert_same_actions(actual_agent, expected_agent, observation):
    actual = predict_first_chunk(actual_agent, observation)
    expected = predict_first_chunk(expected_agent, observation)
    np.testing.assert_array_equal(actual, expected)


@contextlib.contextmanager
def hook_file_operations(hook):
    """Checkpoint at every training step, and call `hook` before each of `FILE_OPERATIONS`."""

    def wrap_operation(operation):
        def call_operation(*arguments, **options):
            hook()
            return operation(*arguments, **options)

        return call_operation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        for name in FILE_OPERATIONS:
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield


def make_interrupt_hook(call_number):
    """Return a function that raises `KeyboardInterrupt` on that call, counted from 1."""
    call_counter = itertools.count(1)

    def raise_interrupt():
        if next(call_counter) == call_number:
            raise KeyboardInterrupt

    return raise_interrupt


def assert_fit_resumes(fit_run, output_directory, expected_id):
    assert fit_run(output_directory, MINIMAL_FIT_CONFIG, resume=True).run.id == expected_id
    assert (output_directory / "config.json").exists()
    assert not (output_directory / "unfinished").exists()


@pytest.mark.parametrize("base", BUNDLED_BASE_PATHS)
def test_a_fit_trains_the_lora_and_leaves_the_base_bit_identical(base, fit_run, tmp_path):
    merged_weights = fit_run(tmp_path, base=base).backbone.model.state_dict()
    base_weights = gpl.load(base).backbone.model.state_dict()
    unmerged_state = gpl.load(tmp_path, trainable=True).backbone.model.state_dict()
    unmerged_weights = {name.replace(".base_layer", ""): weight for name, weight in unmerged_state.items()}

    for name, weight in base_weights.items():
        assert torch.equal(unmerged_weights[name], weight)
    added_names = unmerged_weights.keys() - base_weights.keys()
    assert all(".lora_" in name for name in added_names)
    lora_b_names = [name for name in added_names if ".lora_B" in name]
    assert all(unmerged_weights[name].any() for name in lora_b_names)
    changed_names = {name for name, weight in merged_weights.items() if not torch.equal(weight, base_weights[name])}
    assert changed_names == {name.replace("lora_B.default.", "") for name in lora_b_names}


def test_a_moved_run_predicts_the_fitted_actions_and_differs_from_its_base(fit_run, tmp_path, make_observation):
    observation = make_observation()
    fitted_agent = fit_run(tmp_path / "run")
    moved_directory = (tmp_path / "run").rename(tmp_path / "new location é")
    assert_same_actions(gpl.load(moved_directory), fitted_agent, observation)

    base_chunk = predict_first_chunk(gpl.load("pi0-nano"), observation)
    fitted_chunk = predict_first_chunk(fitted_agent, observation)
    assert np.abs(base_chunk - fitted_chunk).max() > 1e-3


def test_a_run_holds_no_base_weights_and_no_pickle(run):
    suffixes = sorted(path.suffix for path in run.iterdir())
    assert suffixes == [".html", ".json", ".json", ".json", ".safetensors"]
    (weights_path,) = run.glob("*.safetensors")
    for name in load_file(weights_path):
        assert name.startswith(("planner.", "executor.projector.")) or ".lora_" in name


def test_a_head_from_another_package_is_fitted_and_loads_only_while_registered(fit_run, tmp_path, make_observation):
    config = FIT_CONFIG | {"head": FIT_CONFIG["head"] | {"kind": "gaussian"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HEADS, "_components", dict(HEADS._components))
        register_head("gaussian")(GaussianHead)
        fitted_agent = fit_run(tmp_path, config)
        loaded_agent = gpl.load(tmp_path)
    assert loaded_agent.fitted.planner.head.log_std.any()
    assert_same_actions(loaded_agent, fitted_agent, make_observation())
    with pytest.raises(gpl.Refusal, match="Unknown plan head 'gaussian'"):
        gpl.load(tmp_path)


@pytest.mark.long
def test_a_fit_resumes_after_sigkill_to_the_same_actions(
    tiny_dataset,
    tmp_path,
    make_observation,
    fit_run,
    make_fit_command,
    run_cli,
    run_cli_expecting_error,
):
    output_directory = tmp_path / "killed"
    script_arguments = [tiny_dataset, output_directory, json.dumps(FIT_CONFIG)]
    process = subprocess.run([sys.executable, "-c", KILLED_FIT_SCRIPT, *script_arguments], check=False)
    assert process.returncode == -signal.SIGKILL

    fit_command = make_fit_command(output_directory)
    assert "--resume" in run_cli_expecting_error(*make_eval_command(output_directory))
    assert "--resume" in run_cli_expecting_error(*fit_command, "--steps", 6)
    assert "another config" in run_cli_expecting_error(*fit_command, "--steps", 5, "--resume")

    exit_code, _, _ = run_cli(*fit_command, "--steps", 6, "--resume")
    assert exit_code == 0
    uninterrupted_agent = fit_run(tmp_path / "uninterrupted", steps=6)
    assert_same_actions(gpl.load(output_directory), uninterrupted_agent, make_observation())
    _, _, stderr = run_cli(*fit_command, "--steps", 6, "--resume")
    assert "already finished" in stderr


@pytest.mark.parametrize("is_sampled", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_fit_resumes_to_the_same_run_from_the_state_before_any_file_operation(fit_run, tmp_path, is_sampled):
    """Each snapshot is the directory that a process would leave if it were killed at that point.

    The default suite resumes from every third snapshot, and the long suite from the others.
    """
    output_directory = tmp_path / "run"
    output_directory.mkdir()
    snapshots = []

    def save_snapshot():
        snapshot_directory = tmp_path / f"snapshot-{len(snapshots)}"
        snapshots.append(copy_directory(output_directory, snapshot_directory))

    with hook_file_operations(save_snapshot):
        expected_id = fit_run(output_directory, MINIMAL_FIT_CONFIG).run.id
    assert len(snapshots) >= 10
    for index, snapshot in enumerate(snapshots):
        if (index % 3 == 0) == is_sampled:
            assert_fit_resumes(fit_run, snapshot, expected_id)


@pytest.mark.long
def test_an_overwrite_interrupted_at_any_file_operation_leaves_a_loadable_run_and_resumes(fit_run, tmp_path):
    expected_id = fit_run(tmp_path / "uninterrupted", MINIMAL_FIT_CONFIG).run.id
    previous_id = fit_run(tmp_path / "previous", MINIMAL_FIT_CONFIG, seed=1).run.id

    # Before its first file operation completes, a fit has recorded nothing to resume.
    for operation_number in itertools.count(2):
        output_directory = copy_directory(tmp_path / "previous", tmp_path / str(operation_number))
        interrupt_hook = make_interrupt_hook(operation_number)
        with contextlib.suppress(KeyboardInterrupt), hook_file_operations(interrupt_hook):
            fit_run(output_directory, MINIMAL_FIT_CONFIG, overwrite=True)
            break
        assert gpl.load(output_directory).run.id in (previous_id, expected_id)
        assert_fit_resumes(fit_run, output_directory, expected_id)
    assert operation_number > 10


def test_the_error_for_a_different_base_names_both(run, run_cli_expecting_error):
    message = run_cli_expecting_error(*make_eval_command(run), "--base", "pi05-nano")
    assert "pi0-nano" in message
    assert "pi05-nano" in message


def test_a_modified_or_missing_base_is_an_error_and_a_copy_loads(
    make_fit_command, tmp_path, run_cli, run_cli_expecting_error
):
    base_directory = copy_base("pi0-nano", tmp_path / "base")
    run_cli(*make_fit_command(tmp_path / "run", base_directory))
    base_copy = copy_directory(base_directory, tmp_path / "copy")
    eval_command = make_eval_command(tmp_path / "run")

    weights_path = base_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"\1\1\1\1")
    assert run_cli_expecting_error(*eval_command).count("sha256") == 2

    base_directory.rename(tmp_path / "renamed")
    assert "--base" in run_cli_expecting_error(*eval_command)
    exit_code, _, _ = run_cli(*eval_command, "--episodes", 1, "--base", base_copy)
    assert exit_code == 0


def test_a_run_is_replaced_only_by_a_valid_fit_with_overwrite(
    run, make_fit_command, tmp_path, run_cli, run_cli_expecting_error
):
    original_id = gpl.load(run).run.id
    output_directory = copy_directory(run, tmp_path / "run")
    user_file = output_directory / "notes.txt"
    user_file.write_text("user content")
    fit_command = make_fit_command(output_directory)

    assert "--overwrite" in run_cli_expecting_error(*fit_command)
    assert "no_such_camera" in run_cli_expecting_error(*fit_command, "--overwrite", "--rename", "no_such_camera=")
    assert gpl.load(output_directory).run.id == original_id

    exit_code, _, _ = run_cli(*fit_command, "--overwrite")
    assert exit_code == 0
    assert gpl.load(output_directory).run.id != original_id
    assert user_file.read_text() == "user content"
    assert len(list(output_directory.iterdir())) == 6


def test_an_output_path_that_is_a_file_or_holds_other_files_is_an_error(
    make_fit_command, tiny_dataset, tmp_path, run_cli_expecting_error
):
    file_path = tmp_path / "file"
    file_path.touch()
    assert "holds other files" in run_cli_expecting_error(*make_fit_command(tiny_dataset), "--overwrite")
    assert "is a file" in run_cli_expecting_error(*make_fit_command(file_path))
    assert "Cannot write" in run_cli_expecting_error(*make_fit_command(file_path / "run"))


def truncate_weights(run_directory):
    (weights_path,) = run_directory.glob("*.safetensors")
    weights_path.write_bytes(b"x")


def truncate_manifest(run_directory):
    (run_directory / "run.json").write_text("{")


def set_future_format(run_directory):
    edit_json(run_directory / "run.json", lambda manifest: manifest.update(format=99))


def set_unreleased_format(run_directory):
    edit_json(run_directory / "run.json", lambda manifest: manifest.update(format=1))


def set_wrong_head_width(run_directory):
    edit_json(run_directory / "run.json", lambda manifest: manifest["config"]["head"].update(width=3))


@pytest.mark.parametrize(
    ("modify_run", "expected_message"),
    [
        (truncate_weights, "damaged"),
        (truncate_manifest, "Cannot read the run"),
        (set_future_format, "Upgrade GPL"),
        (set_unreleased_format, "it has format 1"),
        (set_wrong_head_width, "do not fit"),
    ],
)
def test_the_error_for_an_invalid_run_names_the_cause(
    run, tmp_path, run_cli_expecting_error, modify_run, expected_message
):
    run_directory = copy_directory(run, tmp_path / "run")
    modify_run(run_directory)
    assert expected_message in run_cli_expecting_error(*make_eval_command(run_directory))


@pytest.mark.parametrize(
    ("config_text", "expected_fragments"),
    [
        ("executor: {lora_targets: [q_proj, v_prj]}", ["'v_prj'", "q_proj, state_proj, up_proj, v_proj"]),
        ("executor:\n  lora_rnak: 4", ["executor.lora_rnak", "lora_rank"]),
        ("sead: 1", ["'sead'", "seed"]),
        ("head:\n  steps: -1", ["head.steps"]),
        ("head:\n\tsteps: 1", ["line 2"]),
        ("seed: &one 1\nviews: *one", ["line 2", "alias"]),
        ("- head", ["key: value"]),
    ],
)
def test_an_invalid_config_is_reported_before_the_output_is_created(
    make_fit_command, tmp_path, run_cli_expecting_error, config_text, expected_fragments
):
    (tmp_path / FIT_CONFIG_FILE).write_text(config_text)
    output_directory = tmp_path / "run"
    message = run_cli_expecting_error(*make_fit_command(output_directory))
    for fragment in expected_fragments:
        assert fragment in message
    assert not output_directory.exists()
