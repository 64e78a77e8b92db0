"""Collective operations over the processes of `accelerate launch`. Every function also works in a single process."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn


def get_rank() -> int:
    """Return the index of this process among all processes."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes on all machines."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_local_world_size() -> int:
    """Return the number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_local_main_process() -> bool:
    """Return whether this is the first process on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) == 0


def get_rank_slice(batch_size: int) -> slice:
    """Return the rows that this process handles, in a batch of `batch_size` rows over all processes."""
    rank = get_rank()
    world_size = get_world_size()
    start = batch_size * rank // world_size
    stop = batch_size * (rank + 1) // world_size
    return slice(start, stop)


def wait_for_processes() -> None:
    """Block until every process has called this function."""
    if get_world_size() > 1:
        distributed.barrier()


def all_reduce_sum(values: Tensor) -> Tensor:
    """Replace `values` in place with its sum over all processes, and return it."""
    if get_world_size() > 1:
        distributed.all_reduce(values)
    return values


def compute_minimum(value: int, device: torch.device) -> int:
    """Return the smallest `value` of any process. `device` is the one that this process trains on."""
    values = torch.tensor(value, device=device)
    if get_world_size() > 1:
        distributed.all_reduce(values, distributed.ReduceOp.MIN)
    return int(values)


def all_reduce_gradients(weights: Iterable[nn.Parameter]) -> None:
    """Replace each gradient in place with its sum over all processes, in one collective operation."""
    if get_world_size() == 1:
        return
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
    sizes = [gradient.numel() for gradient in gradients]
    flat_sums = all_reduce_sum(flat_gradients).split(sizes)
    for gradient, flat_sum in zip(gradients, flat_sums, strict=True):
        gradient.copy_(flat_sum.view_as(gradient))
