"""The selection of the weights that a fit trains, and their merging into the model afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gpl.config import Scope
from gpl.utils.validation import match_choice

LORA_MARKER = ".lora_"  # PEFT puts this in the name of every LoRA weight.


@dataclass(frozen=True)
class WeightGroups:
    """The parts of a model, by the names in `model.named_parameters()`.

    Attributes:
        vlm: Substrings, of which the name of every VLM weight has one. The other weights are the action expert's.
        projections: Name prefixes of the layers that `executor.scope: projections` trains in full, beside the LoRA.
        without_lora: Name suffixes of the expert's linear layers that cannot take a LoRA.
    """

    vlm: tuple[str, ...]
    projections: tuple[str, ...] = ()
    without_lora: tuple[str, ...] = ()


JOINT_ATTENTION_WEIGHTS = WeightGroups(
    vlm=(".paligemma.", ".vlm."),
    projections=("state_proj", "action_in_proj", "action_out_proj"),
    without_lora=("dense",),  # π0.5's adaptive norms
)


def is_vlm_weight(name: str, groups: WeightGroups = JOINT_ATTENTION_WEIGHTS) -> bool:
    """Return whether the weight `name` belongs to the VLM, which a fit never changes."""
    return any(substring in name for substring in groups.vlm)


def find_lora_layers(
    model: nn.Module, targets: Sequence[str], groups: WeightGroups = JOINT_ATTENTION_WEIGHTS
) -> list[str]:
    """Return the full names of the action expert's linear layers that `targets` selects.

    Args:
        model: The model.
        targets: Attribute names of layers, such as "q_proj". The layers of an `nn.Sequential` share its name.
        groups: The parts of `model`.

    Raises:
        ConfigError: If a target selects no layer.
    """
    layer_names = [name for name, module in model.named_modules() if _can_take_lora(name, module, groups)]
    valid_targets = sorted(set(map(_get_target_name, layer_names)))
    selected_targets = {match_choice(target, valid_targets, "LoRA target") for target in targets}
    return [name for name in layer_names if _get_target_name(name) in selected_targets]


def _can_take_lora(name: str, module: nn.Module, groups: WeightGroups) -> bool:
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False  # `nn.MultiheadAttention` reads this layer's weight and never calls it.
    if is_vlm_weight(f"{name}.", groups) or name.endswith(groups.without_lora):
        return False
    return isinstance(module, nn.Linear)


def _get_target_name(layer_name: str) -> str:
    attribute_names = [part for part in layer_name.split(".") if not part.isdigit()]
    return attribute_names[-1]


def prepare_trainable_weights(
    model: nn.Module, scope: Scope, rank: int, targets: Sequence[str], groups: WeightGroups
) -> dict[str, nn.Parameter]:
    """Add a LoRA to a frozen model, unless `scope` is "expert", and unfreeze the weights that a fit trains.

    Args:
        model: The model, which is changed in place.
        scope: The value of `executor.scope`.
        rank: The LoRA's rank.
        targets: The layers that take the LoRA, as in `find_lora_layers`.
        groups: The parts of `model`.

    Returns:
        The trainable weights by name, in float32.
    """
    layer_names = find_lora_layers(model, targets, groups)
    if scope != "expert":
        lora_config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layer_names)
        inject_adapter_in_model(lora_config, model)

    weights = {name: weight for name, weight in model.named_parameters() if _is_in_scope(name, scope, groups)}
    for weight in weights.values():
        weight.requires_grad_()
        weight.data = weight.data.to(torch.float32, copy=True)  # Small updates vanish in bfloat16.
    return weights


def _is_in_scope(name: str, scope: Scope, groups: WeightGroups) -> bool:
    if scope == "expert":
        return not is_vlm_weight(name, groups)
    if scope == "projections" and name.startswith(groups.projections):
        return True
    return LORA_MARKER in name


@torch.no_grad()
def merge_trained_weights(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
    """Replace each trained weight with a frozen copy, and merge the LoRA into its layers.

    The trained tensors themselves are not changed, so a run can still save them.

    Args:
        model: The model, which is changed in place.
        dtypes: The dtype of each of its weights before the fit.
    """
    for name, weight in list(model.named_parameters()):
        if weight.requires_grad and LORA_MARKER not in name:
            module_name, _, attribute_name = name.rpartition(".")
            original_dtype = dtypes[name.replace(".base_layer", "")]
            frozen_copy = nn.Parameter(weight.to(original_dtype, copy=True), requires_grad=False)
            setattr(model.get_submodule(module_name), attribute_name, frozen_copy)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLinear):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
