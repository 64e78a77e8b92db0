"""Search the Triton kernels' tiles on this GPU, and print the fastest as a replacement for `triton_layer.TILES`.

It times 18 layers of π0.5's action expert in a CUDA graph, so that their weights are not already in the L2 cache.
"""

import sys
from collections.abc import Callable

import torch
from harness import HAS_GPU, measure_latency
from lerobot.policies.factory import make_policy_config
from torch import Tensor
from triton.runtime import OutOfResources

from gpl.nn.compilation import ExecutionPath, use_path
from gpl.nn.cuda_graphs import GraphPool
from gpl.nn.runner import TOLERANCE
from lerobot_policy_gpl.backbones.build import build_meta_device_model
from lerobot_policy_gpl.backbones.decoder import DecoderTower, unstack_cache
from lerobot_policy_gpl.backbones.decoder_layer import Norm
from lerobot_policy_gpl.backbones.token_block import ExpertLayout, build_expert_block
from lerobot_policy_gpl.backbones.triton_layer import TILES

PREFIX_TOKEN_COUNT = 576
LAYOUT = ExpertLayout(plan_token_count=8, state_token_count=0, chunk_size=50, sample_count=1, has_causal_actions=False)
REPEAT_COUNT = 50
PRODUCT_OPTIONS = {"rows": (32, 64), "columns": (32, 64), "depth": (64, 128, 256), "stage_count": (3, 4, 6, 8)}
SPLIT_OPTIONS = PRODUCT_OPTIONS | {"split_count": (2, 4, 8)}
OPTIONS: dict[str, dict[str, tuple[int, ...]]] = {
    "qkv": PRODUCT_OPTIONS,
    "attend": {"rows": (32, 64), "columns": (64, 128), "depth": (128, 256), "warp_count": (4, 8)},
    "merge": {"rows": (1, 2, 4), "warp_count": (2, 4, 8)},
    "attention_output": SPLIT_OPTIONS,
    "attention_norm": {"warp_count": (4, 8)},
    "gate_up": PRODUCT_OPTIONS,
    "down": SPLIT_OPTIONS,
    "mlp_norm": {"warp_count": (4, 8)},
}


def build_expert_pass(device: torch.device) -> Callable[[], Tensor]:
    """Return a function that runs one denoising step's layers, with random weights and inputs."""
    model = build_meta_device_model(make_policy_config("pi05", device="cpu"), bf16=True)
    expert = model.paligemma_with_expert.gemma_expert.model
    frequencies = expert.rotary_emb.inv_freq.to(device)
    for weight in expert.to_empty(device=device).parameters():
        weight.normal_(0, 0.02)
    tower = DecoderTower(expert, frequencies, gain_offset=1, pack=True)
    width = expert.config.hidden_size
    cache_shape = 1, PREFIX_TOKEN_COUNT, len(tower.layers), 2, tower.config.head_size
    past = unstack_cache(torch.randn(cache_shape, device=device).bfloat16())
    block = build_expert_block(LAYOUT, torch.ones(1, PREFIX_TOKEN_COUNT, dtype=torch.bool, device=device), None)
    block_inputs = tower.prepare_block(block, past)
    norms = [Norm(*norm) for norm in 0.3 * torch.randn(len(tower.norm_modules), 3, 1, 2, width, device=device)]
    tokens = torch.randn(1, len(block.groups), width, device=device)
    return lambda: tower.compute_features(tokens, norms, block_inputs).float()


def measure_tiles(run_pass: Callable[[], Tensor], expected: Tensor) -> float:
    """Return the median milliseconds with `TILES`, or infinity if they do not fit or give a wrong result."""
    with use_path(ExecutionPath.TRITON):
        try:
            error = (run_pass() - expected).norm() / expected.norm()
        except OutOfResources:
            return torch.inf
        replay = GraphPool(expected.device).capture_function(run_pass)
    return measure_latency(replay, REPEAT_COUNT)["median"] if error < TOLERANCE else torch.inf


@torch.no_grad()
def search_tiles() -> None:
    """Change one field of one tile at a time, and keep each change that is faster."""
    run_pass = build_expert_pass(torch.device("cuda:0"))
    expected = run_pass()
    for name, fields in OPTIONS.items():
        for field, values in fields.items():
            candidates = [TILES[name]._replace(**{field: value}) for value in values]
            durations = {}
            for tile in candidates:
                TILES[name] = tile
                durations[tile] = measure_tiles(run_pass, expected)
            TILES[name] = min(durations, key=durations.__getitem__)
        print(f'"{name}": {TILES[name]},  # {durations[TILES[name]]:.3f} ms a denoising step', flush=True)


if __name__ == "__main__":
    if not HAS_GPU:
        sys.exit("This needs a CUDA GPU, and PyTorch finds none.")
    search_tiles()
