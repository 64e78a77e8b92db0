"""The selection and the merging of trainable weights, on a model of a few layers."""

import pytest
import torch
from torch import nn

from gpl.errors import ConfigError
from lerobot_policy_gpl.backbones.lora import (
    WeightGroups,
    find_lora_layers,
    merge_trained_weights,
    prepare_trainable_weights,
)

GROUPS = WeightGroups(vlm=("encoder.",), projections=("output",), without_lora=("norm",))


@pytest.fixture
def model():
    modules = {
        "encoder": nn.Linear(4, 4),
        "attention": nn.MultiheadAttention(4, 1),
        "mlp": nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)),
        "norm": nn.Linear(4, 4),
        "output": nn.Linear(4, 2),
    }
    return nn.ModuleDict(modules).requires_grad_(False)


def test_target_selects_every_layer_of_a_sequential(model):
    assert find_lora_layers(model, ["MLP"], GROUPS) == ["mlp.0", "mlp.2"]


@pytest.mark.parametrize("target", ["encoder", "norm", "out_proj"])
def test_layer_that_cannot_take_a_lora_is_not_a_valid_target(target, model):
    with pytest.raises(ConfigError, match="mlp, output"):
        find_lora_layers(model, [target], GROUPS)


@pytest.mark.parametrize(
    ("scope", "expected_modules"),
    [("lora", {"mlp"}), ("projections", {"mlp", "output"}), ("expert", {"attention", "mlp", "norm", "output"})],
)
def test_scope_selects_the_trainable_modules(scope, expected_modules, model):
    weights = prepare_trainable_weights(model, scope, 2, ["mlp"], GROUPS)
    assert {name.partition(".")[0] for name in weights} == expected_modules
    assert weights.keys() == {name for name, weight in model.named_parameters() if weight.requires_grad}


def test_merging_restores_the_weight_names_and_keeps_the_output(model):
    dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
    for weight in prepare_trainable_weights(model, "lora", 2, ["mlp"], GROUPS).values():
        weight.data.normal_()
    inputs = torch.randn(3, 4)
    expected = model["mlp"](inputs)
    merge_trained_weights(model, dtypes)
    assert model.state_dict().keys() == dtypes.keys()
    torch.testing.assert_close(model["mlp"](inputs), expected)
