"""The memory of a full-size training step in bf16, counted on the CPU: `python scripts/bench/training_memory.py`."""

from types import SimpleNamespace
from typing import Any

import torch
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from torch import Tensor

from gpl.backbone import BackboneSpec, CheckpointId, Context, Prefix
from gpl.config import merge_configs
from gpl.models.executor import Executor
from lerobot_policy_gpl.backbones.build import build_meta_device_model, get_backbone_class
from lerobot_policy_gpl.fit_job import BYTES_PER_TRAINED_WEIGHT, get_recipe_paths

TOKEN_COUNT = 850  # three cameras and a long prompt
TOKEN_CACHE_SHAPE = (18, 2, 256)  # layers, keys and values, channels
VECTOR_SIZE = 12  # of the state, the plan and an action
SPEC = BackboneSpec((), {}, 224, 32, 32, 50, 50, 10, "IDENTITY", "IDENTITY", None, None)


def count_activation_bytes(executor: Executor, model: Any, frame_count: int) -> int:
    """Return the size of the tensors that autograd saves for the backward pass, other than the weights."""
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved_bytes = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_addresses:
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    cache = torch.zeros(frame_count, TOKEN_COUNT, *TOKEN_CACHE_SHAPE, dtype=torch.bfloat16)
    mask = torch.ones(frame_count, TOKEN_COUNT, dtype=torch.bool)
    vectors = torch.zeros(frame_count, VECTOR_SIZE)
    actions = torch.zeros(frame_count, SPEC.chunk, VECTOR_SIZE)
    batch = executor.make_batch(vectors, vectors, actions, mask[:, : SPEC.chunk], torch.Generator())
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        executor.compute_frame_losses(Prefix(cache, Context(cache[:, :, -1, 1], mask)), batch)
    return sum(saved_bytes.values())


def print_memory(config: Any, new_robot: bool) -> None:
    recipe = merge_configs(*get_recipe_paths(config.type, new_robot)).executor
    model = build_meta_device_model(config, bf16=True).to_empty(device="cpu")
    identity = CheckpointId(kind=config.type, source="", revision=None, sha256="")
    backbone = get_backbone_class(config)(model, SimpleNamespace(model_max_length=TOKEN_COUNT), SPEC, identity)
    executor = Executor(backbone, recipe, plan_size=VECTOR_SIZE, state_size=VECTOR_SIZE)
    weight_bytes = 0
    for weight in model.parameters():
        weight_bytes += BYTES_PER_TRAINED_WEIGHT * weight.numel() if weight.requires_grad else weight.nbytes
    first_frame_bytes = count_activation_bytes(executor, model, 1)
    extra_frame_bytes = count_activation_bytes(executor, model, 2) - first_frame_bytes
    activation_bytes = first_frame_bytes + extra_frame_bytes * (recipe.batch - 1)
    print(
        f"{config.type} {recipe.scope}: {weight_bytes / 1e9:.1f} GB, and {activation_bytes / 1e9:.1f} GB of activations"
    )


if __name__ == "__main__":
    for policy_config in (PI0Config(device="cpu"), PI05Config(device="cpu")):
        for is_new_robot in (False, True):
            print_memory(policy_config, is_new_robot)
