"""A base loads completely, or is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.backbones.build import build_meta_device_model
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE, match_weight_names
from support.constants import QUICK_FIT_CONFIG
from support.files import copy_base, copy_directory, edit_json
from support.mock_hub import serve_mock_hub

PALIGEMMA_ID = "google/paligemma-3b-pt-224"


@pytest.fixture
def base(tmp_path):
    return copy_base("pi0-nano", tmp_path / "base")


@pytest.fixture
def get_eval_error(run_cli_expecting_error):
    """Return a function that runs `gpl eval` on a base, and returns the error message."""

    def run_eval(base, *arguments):
        return run_cli_expecting_error("eval", base, "--task", "two-cubes", *arguments)

    return run_eval


@pytest.mark.parametrize("name", BUNDLED_BASE_PATHS)
def test_bundled_base_is_under_5_mb_and_succeeds_in_both_modes(name):
    byte_count = sum(path.stat().st_size for path in BUNDLED_BASE_PATHS[name].rglob("*"))
    assert byte_count < 5e6
    result = gpl.evaluate(name, "two-cubes", 24)
    assert result.success.value >= 0.9
    assert {episode.executed_mode for episode in result.episodes} == {"left", "right"}


def test_missing_weights_file_is_refused(base, get_eval_error):
    (base / WEIGHTS_FILE).unlink()
    assert "has no model.safetensors" in get_eval_error(base)


@pytest.mark.parametrize("end_index", [0, 100, 1_000_000, -1])
def test_truncated_weights_file_is_refused(base, get_eval_error, end_index):
    weights_path = base / WEIGHTS_FILE
    weights_path.write_bytes(weights_path.read_bytes()[:end_index])
    assert "damaged or truncated" in get_eval_error(base)


def test_pi05_weights_with_a_pi0_config_are_refused(base, get_eval_error):
    shutil.copyfile(BUNDLED_BASE_PATHS["pi05-nano"] / WEIGHTS_FILE, base / WEIGHTS_FILE)
    message = get_eval_error(base)
    assert "missing" in message
    assert "unexpected" in message


def test_missing_tensor_is_named(base, get_eval_error):
    weights = load_file(BUNDLED_BASE_PATHS["pi0-nano"] / WEIGHTS_FILE)
    del weights["model.state_proj.bias"]
    save_file(weights, base / WEIGHTS_FILE)
    assert "1 missing (such as state_proj.bias)" in get_eval_error(base)


@pytest.mark.parametrize(
    ("name", "fields", "expected_message"),
    [
        ("pi0-nano", {"type": "act"}, "'act'"),
        ("pi0-nano", {"use_relative_actions": True}, "disagree on use_relative_actions"),
        ("pi0-nano", {"unknown_field": 1}, "unknown_field"),
        ("pi0-nano", {"use_peft": True}, "Merge the adapter"),
        ("pi05-nano", {"use_visual_memory": True}, "sets use_visual_memory=True"),
    ],
)
def test_unsupported_config_field_is_named(name, fields, expected_message, tmp_path, get_eval_error):
    base = copy_base(name, tmp_path / "base")
    edit_json(base / "config.json", lambda config: config.update(fields))
    assert expected_message in get_eval_error(base)


@pytest.mark.parametrize("step_name", ["image_crop_resize_processor", "pi05_prepare_state_tokenizer_processor_step"])
def test_preprocessor_step_that_the_family_does_not_implement_is_refused(step_name, base, get_eval_error):
    step = {"registry_name": step_name, "config": {}}
    edit_json(base / "policy_preprocessor.json", lambda pipeline: pipeline["steps"].append(step))
    assert step_name in get_eval_error(base)


def test_image_normalization_is_refused_for_pi0(base, get_eval_error):
    path = base / "policy_preprocessor.json"
    path.write_text(path.read_text().replace('"VISUAL": "IDENTITY"', '"VISUAL": "MEAN_STD"'))
    assert "image normalization" in get_eval_error(base)


def test_unknown_base_name_lists_the_bundled_bases(get_eval_error):
    assert "pi0-nano and pi05-nano" in get_eval_error("pi0nano")


def test_unavailable_device_is_refused(get_eval_error):
    assert "cuda:99" in get_eval_error("pi0-nano", "--device", "cuda:99")


def test_long_prompt_is_refused_and_not_truncated(make_observation):
    observation = make_observation() | {"task": "pick up a cube " * 100}
    with pytest.raises(gpl.Refusal, match="Shorten the task text"):
        gpl.load("pi0-nano").episode().act(observation)


def test_nan_weights_give_no_action(make_observation):
    agent = gpl.load("pi0-nano")
    agent.backbone.model.action_out_proj.bias.fill_(torch.nan)
    with pytest.raises(gpl.Refusal, match="withheld"):
        agent.episode().act(make_observation())


@pytest.mark.parametrize(("name", "format_name"), [("pi0-2025-format", "2025"), ("pi05-openpi-format", "openpi")])
def test_unsupported_checkpoint_format_is_named(shared_data, get_eval_error, name, format_name):
    message = get_eval_error(shared_data / "checkpoints" / name)
    assert format_name in message
    assert "Convert it" in message


def test_published_pi05_weight_names_and_metadata_match_the_model(shared_data, tmp_path):
    shapes = json.loads((shared_data / "checkpoints/pi05-weight-shapes.json").read_text())
    with serve_mock_hub({PALIGEMMA_ID: BUNDLED_BASE_PATHS["pi05-nano"] / "tokenizer"}, tmp_path):
        checkpoint = Checkpoint(shared_data / "checkpoints/pi05-base")
    model = build_meta_device_model(checkpoint.config)
    stored_names = match_weight_names(model, shapes, checkpoint.family.map_weight_names, checkpoint.name)

    assert len(shapes) == 813
    assert stored_names.keys() == model.state_dict().keys()
    assert len(checkpoint.spec.slots) == 3
    assert checkpoint.spec.chunk == 50
    assert checkpoint.spec.state_scale is None
    assert checkpoint.spec.action_method == "QUANTILES"


def test_gated_tokenizer_is_refused_before_the_weights_download(
    shared_data, tmp_path, tiny_dataset, run_cli_expecting_error
):
    base = copy_directory(shared_data / "checkpoints/pi05-base", tmp_path / "base")
    (base / WEIGHTS_FILE).write_bytes(b"weights")
    arguments = ("--base", "lab/pi05", "--dataset", tiny_dataset, "--out", tmp_path / "run")
    with serve_mock_hub({"lab/pi05": base}, tmp_path, gated=[PALIGEMMA_ID]) as hub:
        message = run_cli_expecting_error("fit", *arguments)
    assert PALIGEMMA_ID in message
    assert "hf auth login" in message
    assert not any(path.endswith(WEIGHTS_FILE) for path in hub.requests)


def test_run_loads_its_pinned_hub_revision_after_a_new_commit(base, tiny_dataset, tmp_path, get_eval_error):
    repositories = {"lab/base": base, "lab/demos": tiny_dataset, "lab/run": tmp_path / "run"}
    config = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32, "estimator": "ridge"}}
    with serve_mock_hub(repositories, tmp_path) as hub:
        fitted_agent = gpl.fit("lab/base", "lab/demos", tmp_path / "run", config=config)
        hub.commits["lab/base"].append(BUNDLED_BASE_PATHS["pi05-nano"])
        identity = gpl.load("lab/run").backbone.identity
        assert "lab/none" in get_eval_error("lab/none")
    assert identity == fitted_agent.backbone.identity
    assert identity.source == "lab/base"
    assert identity.revision == "0" * 40
