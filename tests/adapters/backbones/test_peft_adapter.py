"""The identity and the validation of a PEFT checkpoint. test_lerobot_train.py compares its actions with stock."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.backbones.build import build_model
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.backbones.peft_adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from lerobot_policy_gpl.backbones.weights import WEIGHTS_FILE
from support.agents import predict_first_chunk
from support.constants import QUICK_FIT_CONFIG
from support.files import copy_base, copy_directory, edit_json
from support.mock_hub import serve_mock_hub
from support.small_models import allow_dit_without_diffusers, save_multi_task_dit_base, save_smolvla_base


def save_adapter(base, directory, **options):
    """Save a random LoRA of `base` in LeRobot's layout, and return the stock policy with the LoRA merged."""
    with allow_dit_without_diffusers():
        policy = build_model(Checkpoint(base).config, policy=True)
    policy.load_state_dict(load_file(base / WEIGHTS_FILE), strict=False)
    policy.name_or_path = str(base)
    peft_model = get_peft_model(policy, LoraConfig(r=2, init_lora_weights=False, **options))
    copy_directory(base, directory)
    (directory / WEIGHTS_FILE).unlink()
    edit_json(directory / "config.json", lambda config: config.update(use_peft=True))
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    return peft_model.merge_and_unload()


def edit_adapter_config(adapter, **fields):
    edit_json(adapter / ADAPTER_CONFIG_FILE, lambda config: config.update(fields))


def edit_first_weight(path, transform):
    """Replace the first tensor of a safetensors file with `transform` of it, or remove it if that is None."""
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    name = min(weights)
    weights[name] = transform(weights[name])
    save_file({name: weight for name, weight in weights.items() if weight is not None}, path)


@pytest.fixture
def base(tmp_path):
    return copy_base("pi0-nano", tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", target_modules=["action_out_proj"])
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("save_base", "prefix"), [(save_smolvla_base, "model."), (save_multi_task_dit_base, "")], ids=["smolvla", "dit"]
)
def test_adapter_of_every_linear_layer_is_merged(save_base, prefix, tmp_path):
    base = save_base(tmp_path)
    policy = save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    expected_weights = policy.state_dict()
    for name, weight in Checkpoint(tmp_path / "adapter").load_backbone("cpu").model.state_dict().items():
        torch.testing.assert_close(weight, expected_weights[prefix + name])


def test_identity_covers_the_model_the_adapter_and_its_options(base, adapter, tmp_path):
    hashes = [Checkpoint(base).identity.sha256, Checkpoint(adapter).identity.sha256]
    edit_first_weight(base / WEIGHTS_FILE, torch.neg)
    hashes.append(Checkpoint(adapter).identity.sha256)
    edit_first_weight(adapter / ADAPTER_WEIGHTS_FILE, torch.neg)
    hashes.append(Checkpoint(adapter).identity.sha256)
    edit_adapter_config(adapter, lora_alpha=1)
    hashes.append(Checkpoint(adapter).identity.sha256)
    assert len(set(hashes)) == len(hashes)

    edit_adapter_config(adapter, base_model_name_or_path=str(base.rename(tmp_path / "moved")))
    assert Checkpoint(adapter).identity.sha256 == hashes[-1]


@pytest.mark.parametrize("base_model", [None, "/missing/base"])
def test_missing_model_is_refused(adapter, base_model, run_cli_expecting_error):
    edit_adapter_config(adapter, base_model_name_or_path=base_model)
    assert "Set base_model_name_or_path" in run_cli_expecting_error("eval", adapter, "--task", "two-cubes")


def test_incomplete_adapter_is_refused(adapter):
    weights_path = adapter / ADAPTER_WEIGHTS_FILE
    edit_first_weight(weights_path, lambda weight: None)
    with pytest.raises(gpl.Refusal, match="1 missing"):
        gpl.load(adapter)
    weights_path.write_bytes(weights_path.read_bytes()[:-1])
    with pytest.raises(gpl.Refusal, match="Cannot merge"):
        gpl.load(adapter)
    weights_path.rename(adapter / "adapter_model.bin")
    with pytest.raises(gpl.Refusal, match=f"has no {ADAPTER_WEIGHTS_FILE}"):
        gpl.load(adapter)


def test_run_pins_the_hub_model_of_its_adapter(base, adapter, tiny_dataset, tmp_path, make_observation):
    edit_adapter_config(adapter, base_model_name_or_path="lab/base")
    config = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32, "estimator": "ridge"}}
    with serve_mock_hub({"lab/base": base, "lab/adapter": adapter}, tmp_path) as hub:
        fitted_agent = gpl.fit("lab/adapter", tiny_dataset, tmp_path / "run", config=config)
        hub.commits["lab/base"].append(copy_base("pi05-nano", tmp_path / "next"))
        loaded_agent = gpl.load(tmp_path / "run")
    observation = make_observation()
    torch.testing.assert_close(
        predict_first_chunk(loaded_agent, observation), predict_first_chunk(fitted_agent, observation)
    )
