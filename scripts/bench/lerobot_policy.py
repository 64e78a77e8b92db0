"""Stock LeRobot's side of the full-size benchmark, through its own loader, processors and policy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import (
    ACTION_SIZE,
    BATCH_SIZE,
    DEVICE,
    NOISE,
    REPEAT_COUNT,
    BenchmarkConfig,
    make_float_observation,
    measure_cost,
    measure_latency,
    measure_loading,
    measure_seconds,
    run_requested_stage,
    update_weights,
)
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from peft import LoraConfig, inject_adapter_in_model

from gpl.task import ACTION, TASK
from lerobot_policy_gpl.backbones.lora import find_lora_layers

GPU_REPEAT_COUNT = 30


class StockPolicy:
    """LeRobot's policy with its two processors."""

    def __init__(self, benchmark: BenchmarkConfig) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True  # as LeRobot's own commands set it
        self.benchmark = benchmark
        config: Any = PreTrainedConfig.from_pretrained(benchmark.base)
        config.device = DEVICE
        load_policy: Any = partial(get_policy_class(benchmark.family).from_pretrained, benchmark.base, config=config)
        with torch.device(DEVICE):  # On a CPU, the random initialization that loading overwrites takes two minutes.
            self.loading_cost, self.policy = measure_loading(load_policy, benchmark)
        overrides = {"device_processor": {"device": DEVICE}}
        self.preprocess, self.postprocess = make_pre_post_processors(
            config, str(benchmark.base), preprocessor_overrides=overrides
        )

    def predict_chunk(self, camera_count: int) -> Any:
        batch = self.preprocess(_make_batch(camera_count, 1))
        chunks = self.policy.predict_action_chunk(batch, noise=NOISE.to(DEVICE))
        return self.postprocess(chunks)[0]

    def prepare_training(self) -> Callable[[int], None]:
        """Add a LoRA like GPL's, and return a function that takes one training step with a number of cameras."""
        recipe = self.benchmark.recipe.executor
        self.policy.requires_grad_(False).train()
        layer_names = find_lora_layers(self.policy.model, recipe.lora_targets)
        inject_adapter_in_model(LoraConfig(r=recipe.lora_rank, target_modules=layer_names), self.policy.model)
        weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, recipe.learning_rate, fused=True)

        def take_step(camera_count: int) -> None:
            loss, _ = self.policy(self.preprocess(_make_batch(camera_count, BATCH_SIZE)))
            update_weights(loss, optimizer)

        return take_step

    def drop_language_heads(self) -> float:
        """Return the GB that are freed. Nothing reads those heads, so a step takes as long without them."""
        bytes_before = sum(weight.nbytes for weight in self.policy.parameters())
        towers = self.policy.model.paligemma_with_expert
        towers.paligemma.lm_head = None
        towers.gemma_expert.lm_head = None
        bytes_after = sum(weight.nbytes for weight in self.policy.parameters())
        return (bytes_before - bytes_after) / 1e9


def _make_batch(camera_count: int, batch_size: int) -> dict[str, Any]:
    observation = make_float_observation(camera_count)
    batch = {TASK: [observation.pop(TASK)] * batch_size, ACTION: torch.ones(batch_size, NOISE.shape[1], ACTION_SIZE)}
    for key, value in observation.items():
        batch[key] = torch.stack([torch.from_numpy(value)] * batch_size)
    return batch


def measure_gpu_latency(benchmark: BenchmarkConfig) -> dict[str, Any]:
    """Return the actions, and the milliseconds of a chunk and of a training step."""
    stock = StockPolicy(benchmark)
    predict_chunk = partial(stock.predict_chunk, 2)
    results = {"actions": predict_chunk().tolist(), "chunk": measure_latency(predict_chunk, GPU_REPEAT_COUNT)}
    take_step = stock.prepare_training()
    return results | {"step": measure_latency(partial(take_step, 2), GPU_REPEAT_COUNT)}


def measure_inference(benchmark: BenchmarkConfig) -> dict[str, Any]:
    stock = StockPolicy(benchmark)
    actions = stock.predict_chunk(2).tolist()
    chunk_seconds = {count: measure_seconds(partial(stock.predict_chunk, count)) for count in benchmark.camera_counts}
    return {"load": stock.loading_cost, "actions": actions, "chunk": chunk_seconds}


def measure_training(benchmark: BenchmarkConfig) -> dict[str, Any]:
    stock = StockPolicy(benchmark)
    take_step = stock.prepare_training()
    exceeds_memory = benchmark.family == "pi05" and benchmark.dtype == "float32"  # of a 24 GB machine
    dropped_gigabytes = stock.drop_language_heads() if exceeds_memory else 0

    def measure_step(camera_count: int, repeat_count: int = REPEAT_COUNT) -> dict[str, float]:
        cost = measure_cost(partial(take_step, camera_count), repeat_count)
        return cost | {"peak": cost["peak"] + dropped_gigabytes}

    results: dict[str, Any] = {"step": {count: measure_step(count) for count in benchmark.camera_counts}}
    if not benchmark.is_brief:
        stock.policy.model.gradient_checkpointing_enable()
        results["checkpointed step"] = measure_step(2, repeat_count=1)
    return results


if __name__ == "__main__":
    run_requested_stage(measure_training, measure_inference, measure_gpu_latency)
