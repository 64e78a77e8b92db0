"""Every implementation of a decoder layer meets one contract. `test_parity.py` ties the eager one to LeRobot."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from lerobot.policies.factory import make_policy_config

from gpl.nn.compilation import ExecutionPath, use_path
from lerobot_policy_gpl.backbones.build import build_meta_device_model
from lerobot_policy_gpl.backbones.decoder import DecoderTower
from lerobot_policy_gpl.backbones.decoder_layer import run_decoder_layer
from support import layer_cases
from support.layer_cases import CASES, SHARED_MEMORY_BYTES, compute_contract_error, make_arguments

pytestmark = pytest.mark.compiled
requires_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
KERNELS_PER_LAYER = 8
FULL_SIZE_LAYER_COUNT = 18


def run_without_gpu(command, **variables):
    """Triton chooses between its interpreter and its compiler as it is imported, so each needs a separate process."""
    # Without -P, the modules beside the script would shadow `html` and `datasets`.
    arguments = [sys.executable, "-P", layer_cases.__file__, command]
    environment = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.check_output(arguments, env=environment))


def test_compiled_layer_meets_the_contract():
    def run_compiled_layer(*arguments):
        with use_path(ExecutionPath.COMPILED):
            return run_decoder_layer(*arguments)

    error = compute_contract_error(run_compiled_layer, CASES["batch with guidance"], DEVICE)
    assert error < TOLERANCES[torch.float32]


@requires_triton
def test_triton_layer_meets_the_contract_in_the_interpreter():
    errors = run_without_gpu("interpret", TRITON_INTERPRET="1")
    assert errors.keys() == CASES.keys()
    assert all(error < TOLERANCES[torch.float32] for error in errors.values()), errors


@requires_triton
def test_triton_kernels_compile_within_the_shared_memory_of_each_architecture():
    shared_memory_sizes = run_without_gpu("compile")
    for capability, limit in SHARED_MEMORY_BYTES.items():
        kernel_sizes = shared_memory_sizes[str(capability)]
        assert len(kernel_sizes) == KERNELS_PER_LAYER
        assert 0 < max(kernel_sizes) <= limit


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_triton_layer_meets_the_contract_on_a_gpu_and_is_deterministic(name):
    from lerobot_policy_gpl.backbones import triton_layer

    error = compute_contract_error(triton_layer.run_decoder_layer, CASES[name], "cuda", torch.bfloat16)
    assert error < TOLERANCES[torch.bfloat16]
    arguments = make_arguments(CASES[name], "cuda", torch.bfloat16)
    first, *repeats = (triton_layer.run_decoder_layer(*arguments).normalized for _ in range(50))
    assert all(torch.equal(first, repeat) for repeat in repeats)


@requires_triton
@pytest.mark.parametrize("family", ["pi0", "pi05"])
@torch.no_grad()
def test_triton_layer_supports_the_full_size_expert(family):
    from lerobot_policy_gpl.backbones.triton_layer import is_supported

    model = build_meta_device_model(make_policy_config(family, device="cpu"), bf16=True)
    expert = model.paligemma_with_expert.gemma_expert.model
    tower = DecoderTower(expert, expert.rotary_emb.inv_freq, gain_offset=1, pack=True)
    _, normalized, _, _, block, _ = make_arguments(CASES["pi05"], "cpu", tower.dtype)
    assert len(tower.layers) == FULL_SIZE_LAYER_COUNT
    assert all(is_supported(normalized, weights, block, tower.config) for weights in tower.layers)


@requires_triton
def test_triton_layer_is_selected_only_for_bfloat16_inference_with_a_merged_lora():
    from lerobot_policy_gpl.backbones.triton_layer import is_supported

    _, normalized, weights, _, block, config = make_arguments(CASES["pi05"], "cpu", torch.bfloat16)
    with_lora = weights._replace(down=weights.down._replace(lora_down=torch.zeros(4, 4096)))
    assert not is_supported(normalized, weights, block, config)
    with torch.no_grad():
        assert is_supported(normalized, weights, block, config)
        assert not is_supported(normalized, with_lora, block, config)
        assert not is_supported(normalized.float(), weights, block, config)
        assert not is_supported(normalized.expand(16, -1, -1), weights, block, config)
        assert not is_supported(normalized, weights, block, config._replace(key_head_count=2))
