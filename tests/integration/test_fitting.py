"""Whole fits: a new robot, real video, another base, several processes, logging and the Hub."""

import json
import os
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.backbones.lora import is_vlm_weight
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.videos import VideoReader
from support.constants import QUICK_FIT_CONFIG
from support.datasets import copy_without_labels
from support.files import copy_base, copy_directory, edit_json
from support.mock_hub import serve_mock_hub
from support.small_models import save_small_pi05, save_smolvla_base
from support.training_data import load_nano_training_data

OTHER_ROBOT_TASK = "gpl_tasks:gpl-variant/other-robot"
TRACKIO_PROGRAM = """
import json
import sys

from trackio.sqlite_storage import SQLiteStorage

import lerobot_policy_gpl as gpl

gpl.fit("pi0-nano", sys.argv[1], "run", config=json.loads(sys.argv[2]), trackio="cubes")
print(json.dumps(SQLiteStorage.get_logs("cubes", "run")))
"""


def load_executor_vector(run_directory, names):
    """Return a run's executor weights of these names, concatenated."""
    (path,) = run_directory.glob("weights-*")
    weights = load_file(path)
    return torch.cat([weights[f"executor.{name}"].flatten() for name in names])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fit_in_two_processes(dataset, config, output_directory):
    """Run `gpl fit` under `accelerate launch`, and return its JSON output."""
    config_path = output_directory.with_name("config.yaml")
    config_path.write_text(json.dumps(config))
    command = [
        sys.executable,
        *("-m", "accelerate.commands.launch"),
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={find_free_port()}",
        *("-m", "gpl_cli", "fit"),
        "--base=pi0-nano",
        f"--dataset={dataset}",
        f"--out={output_directory}",
        f"--config={config_path}",
        "--device=cpu",
        "--json",
    ]
    return json.loads(subprocess.check_output(command, cwd=output_directory.parent))


@pytest.mark.long
def test_new_robot_is_detected_and_learned_with_a_frozen_vlm(tmp_path, capsys):
    recording = gpl.record(OTHER_ROBOT_TASK, 40, tmp_path / "recording")
    dataset = copy_without_labels(recording, tmp_path / "demos")
    agent = gpl.fit("pi0-nano", dataset, tmp_path / "run", config={"head": {"steps": 300}}, steps=600)

    stderr = capsys.readouterr().err
    assert "new to the base" in stderr
    assert "images.overhead -> observation.images.front" in stderr
    assert "whole action expert" in stderr
    assert "24 GB GPU" in stderr

    stock_weights = gpl.load("pi0-nano").backbone.model.state_dict()
    for name, weight in agent.backbone.model.state_dict().items():
        is_unchanged = torch.equal(weight, stock_weights[name])
        assert is_unchanged == is_vlm_weight(name), name
    assert gpl.evaluate(tmp_path / "run", OTHER_ROBOT_TASK, 20).success.value >= 0.5


def test_known_robot_with_an_unknown_camera_suggests_a_rename(tiny_dataset, tmp_path, run_cli_expecting_error):
    base = copy_base("pi0-nano", tmp_path / "base")
    config_path = base / "config.json"
    config_path.write_text(config_path.read_text().replace("images.front", "images.top"))
    message = run_cli_expecting_error("fit", "--base", base, "--dataset", tiny_dataset, "--out", tmp_path / "run")
    assert "--rename observation.images.front=observation.images.top" in message


@pytest.mark.long
def test_real_recording_is_fitted_under_pi05_base_metadata(shared_data, tmp_path):
    base = save_small_pi05(shared_data / "checkpoints/pi05-base", tmp_path / "base")
    dataset = shared_data / "so101-handover"
    config = {
        "episodes": [0, 4],
        "held_out": 0.5,
        "held_out_frames": 16,
        "views": 4,
        "head": {"steps": 20, "frames": 64},
        "executor": {"priming_steps": 2, "steps": 30, "batch": 4},
    }
    repositories = {"google/paligemma-3b-pt-224": BUNDLED_BASE_PATHS["pi05-nano"] / "tokenizer"}
    with (
        serve_mock_hub(repositories, tmp_path),
        patch.object(VideoReader, "decode_rows", autospec=True, side_effect=VideoReader.decode_rows) as decode_rows,
    ):
        agent = gpl.fit(base, dataset, tmp_path / "run", config=config)

    metrics = agent.fitted.manifest.metrics
    assert metrics["held_out_loss"] < metrics["held_out_loss_before"]
    slots = [slot.rpartition(".")[2] for slot in agent.interface.cameras.values()]
    assert slots == ["left_wrist_0_rgb", "base_0_rgb", "right_wrist_0_rgb"]
    # Each camera's frames are decoded exactly once, after one frame that gives the image's shape.
    frame_count = len(LeRobotDemos(dataset, config["episodes"]).get_column("index"))
    decoded_count = sum(len(call.args[-1]) for call in decode_rows.call_args_list)
    assert decoded_count == len(slots) * (frame_count + 1)


def test_truncated_video_error_names_the_file(shared_data, tmp_path, run_cli_expecting_error):
    dataset = copy_directory(shared_data / "so101-handover", tmp_path / "demos")
    video_path = next(dataset.glob("videos/*/*/*.mp4"))
    video_path.write_bytes(video_path.read_bytes()[:5000])
    message = run_cli_expecting_error("inspect", dataset, "--report", tmp_path / "report.html")
    assert str(video_path) in message


def test_smolvla_is_fitted_and_steered(tiny_dataset, tmp_path, make_observation):
    base = save_smolvla_base(tmp_path, chunk_size=8, n_action_steps=8, num_steps=3)
    config = QUICK_FIT_CONFIG | {
        "precision": "bf16",
        "held_out": 0.25,
        "executor": {"priming_steps": 2, "batch": 4, "learning_rate": 3e-3},
    }
    agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=config, steps=40)
    metrics = agent.fitted.manifest.metrics
    assert metrics["held_out_loss"] < metrics["held_out_loss_before"]

    steered_agent = gpl.load(tmp_path / "run", steer="left")
    action = steered_agent.episode().act(make_observation())
    assert action.shape == (5,)


@pytest.mark.long
@pytest.mark.parametrize(("scope", "reuse"), [("lora", 2), ("expert", 1)])
def test_two_processes_make_the_same_update_as_one(dataset, tmp_path, scope, reuse):
    config = {
        "views": 3,
        "head": {"steps": 5, "frames": 60},
        "executor": {"priming_steps": 2, "steps": 4, "batch": 5, "scope": scope, "reuse": reuse},
    }
    run = gpl.fit("pi0-nano", dataset, tmp_path / "one", config=config, device="cpu").fitted
    result = fit_in_two_processes(dataset, config, tmp_path / "two")
    assert result["metrics"] == pytest.approx(run.manifest.metrics, rel=1e-4)

    training_data = load_nano_training_data(dataset, config)
    initial_weights = training_data.build_executor(run.planner.held_out_error).weights
    initial_vector = torch.cat([weight.flatten() for weight in initial_weights.values()])
    one_process_vector = load_executor_vector(tmp_path / "one", initial_weights)
    two_process_vector = load_executor_vector(tmp_path / "two", initial_weights)
    update_norm = (one_process_vector - initial_vector).norm()
    difference_norm = (one_process_vector - two_process_vector).norm()
    print(f"The updates differ by {difference_norm / update_norm:.1e} of their norm.")
    # Adam amplifies the rounding error of a gradient near zero to a full step.
    assert difference_norm < 1e-2 * update_norm


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["base", "bf16"])
def test_gpu_fit_follows_requests_on_the_gpu_and_the_cpu(unlabelled_dataset, tmp_path, precision):
    gpl.fit("pi0-nano", unlabelled_dataset, tmp_path, config={"precision": precision}, device="cuda")
    for device in ("cuda", "cpu"):
        result = gpl.evaluate(tmp_path, "two-cubes", 20, steer="mode-1", device=device)
        successful_modes = [episode.executed_mode for episode in result.episodes if episode.success]
        assert successful_modes.count("left") >= 17


@pytest.mark.long
def test_losses_are_logged_to_trackio(dataset, tmp_path):
    command = [sys.executable, "-c", TRACKIO_PROGRAM, dataset, json.dumps(QUICK_FIT_CONFIG)]
    environment = os.environ | {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    records = json.loads(output.splitlines()[-1])
    logged_keys = set().union(*records)
    assert {"head_loss", "action_loss", "held_out_loss", "held_out_loss_without_plan"} <= logged_keys


def test_run_is_pushed_only_on_request_and_loads_by_its_id(tiny_dataset, tmp_path, run_cli, run_cli_expecting_error):
    run_directory = tmp_path / "run"
    with serve_mock_hub({"lab/base": BUNDLED_BASE_PATHS["pi05-nano"]}, tmp_path) as hub:
        agent = gpl.fit("lab/base", tiny_dataset, run_directory, config=QUICK_FIT_CONFIG)
        assert not hub.created
        (run_directory / "notes.txt").write_text("private")
        status, _, _ = run_cli("push", run_directory, "lab/run")
        assert status == 0
        assert gpl.load("lab/run").fitted.id == agent.fitted.id
        assert "--overwrite" in run_cli_expecting_error("push", run_directory, "lab/run")

    pushed_directory = hub.commits["lab/run"][-1]
    assert hub.created[0]["visibility"] == "private"
    assert not (pushed_directory / "notes.txt").exists()
    assert "base_model: lab/base" in (pushed_directory / "README.md").read_text()


def test_pushed_run_names_the_terms_of_its_base_and_no_local_path(run, tmp_path):
    run_directory = copy_directory(run, tmp_path / "run")
    local_base = {"kind": "pi05", "source": str(tmp_path / "my-pi05")}
    edit_json(run_directory / "run.json", lambda manifest: manifest["base"].update(local_base))
    with serve_mock_hub({}, tmp_path) as hub:
        gpl.push(run_directory, "lab/run")
        with pytest.raises(gpl.Refusal, match="--base"):
            gpl.load("lab/run")

    pushed_directory = hub.commits["lab/run"][-1]
    model_card = (pushed_directory / "README.md").read_text()
    assert "Gemma Terms of Use" in model_card
    assert "my-pi05" in model_card
    for path in pushed_directory.iterdir():
        assert str(tmp_path).encode() not in path.read_bytes(), path.name
