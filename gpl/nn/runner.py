"""Running a pass on the fastest execution path that reproduces its eager result."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from gpl.errors import summarize_error
from gpl.nn.compilation import ExecutionPath, use_path
from gpl.nn.cuda_graphs import GraphPool

logger = logging.getLogger(__name__)

MAX_CACHED_PASSES = 128
# The largest error of an output relative to its eager norm. Rounding to bfloat16 moves a full-size VLM's cache by 2e-2.
TOLERANCE = 5e-2

type Outputs = Tensor | tuple[Tensor, ...]


@dataclass(frozen=True)
class StaticPass:
    """A function bound to input buffers of fixed shapes and addresses.

    Attributes:
        buffers: One for each tensor argument, to be filled before `run`.
        run: Runs the function on the buffers. Its next call may overwrite the result.
        path: The execution path that `run` uses.
    """

    buffers: list[Tensor]
    run: Callable[[], Any]
    path: ExecutionPath


class PassRunner:
    """Calls functions of tensors, and replays them as CUDA graphs when their shapes recur.

    The first call with a set of shapes builds a pass on `fastest_path` and compares its result with the eager one. If
    the build fails or the results differ, the runner logs the cause and tries the next simpler path.

    Args:
        device: The device that tensor arguments are moved to. On a CPU, everything but the graph capture applies.
        fastest_path: The first path to try.
        pads_batch: Whether every tensor argument and output has the batch first, to be padded to a power of two.

    Attributes:
        passes: The cache of built passes, with the least recently used first.
        warm_keys: The callers' record of what they have warmed up. It is cleared whenever a pass is discarded.
        build_count: The number of attempts to build a pass.
    """

    def __init__(
        self, device: torch.device, fastest_path: ExecutionPath = ExecutionPath.EAGER, pads_batch: bool = True
    ) -> None:
        self.device = device
        self.fastest_path = fastest_path
        self.pads_batch = pads_batch
        self.passes: OrderedDict[Hashable, StaticPass] = OrderedDict()
        self.warm_keys: set[Hashable] = set()
        self.build_count = 0
        self._graph_pool = GraphPool(device)
        self._lock = RLock()  # Passes share buffers, and real-time chunking calls from a second thread.

    @property
    def is_eager(self) -> bool:
        return self.fastest_path is ExecutionPath.EAGER

    def make_training_runner(self, fastest_path: ExecutionPath) -> "PassRunner":
        """Return a runner for unpadded batches on the same device, with no path faster than this runner's."""
        return PassRunner(self.device, min(fastest_path, self.fastest_path), pads_batch=False)

    def clear_passes(self) -> None:
        """Discard every built pass. A graph holds the addresses of weights, so call this after replacing any."""
        with self._lock:
            self.passes.clear()
            self.warm_keys.clear()
            self._graph_pool = GraphPool(self.device)

    def __call__[T: Outputs](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, with the tensor arguments moved to the device.

        Args:
            function: A function that gives the same result when it is called again, does not branch on the values of
                tensors, and returns a tensor or a tuple of tensors.
            arguments: Tensors, and hashable constants. Each combination of constants has a separate pass.
        """
        if self.is_eager:
            return self.run_eager(function, *arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        row_count = len(tensors[0]) if self.pads_batch else None
        # The key also keeps alive the owners of the weights that a graph reads.
        key = (function, *map(self._describe_argument, arguments))
        with self._lock:
            static_pass = self.passes.get(key) or self._build_pass(function, arguments)
            if static_pass is None:
                return self.run_eager(function, *arguments)
            self._cache_pass(key, static_pass)
            for buffer, tensor in zip(static_pass.buffers, tensors, strict=True):
                destination = buffer if buffer.shape == tensor.shape else buffer[:row_count]
                destination.copy_(tensor, non_blocking=buffer.is_cuda)
            return _copy_outputs(static_pass.run(), row_count)

    def run_eager[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)` on the eager path, with the tensor arguments moved to the device."""
        inputs = [move_tensor(value, self.device) if isinstance(value, Tensor) else value for value in arguments]
        return function(*inputs)

    def _cache_pass(self, key: Hashable, static_pass: StaticPass) -> None:
        """Mark a pass as the most recently used, and evict the least recently used one if the cache is full."""
        self.passes[key] = static_pass
        self.passes.move_to_end(key)
        if len(self.passes) > MAX_CACHED_PASSES:
            self.passes.popitem(last=False)
            self.warm_keys.clear()  # Any of them may depend on the evicted pass.

    def _describe_argument(self, argument: Any) -> Hashable:
        """Return an argument's part of the cache key: a constant itself, or a tensor's dtype and padded shape."""
        if not isinstance(argument, Tensor):
            return argument
        if self.pads_batch:
            batch_size, *row_shape = argument.shape
            return argument.dtype, round_up_batch_size(batch_size), *row_shape
        return argument.dtype, argument.shape

    def _allocate_buffer(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy on the device. Padding repeats the input's rows, so that every row is valid."""
        if self.pads_batch:
            row_count = len(tensor)
            row_indices = torch.arange(round_up_batch_size(row_count)) % row_count
            tensor = tensor[row_indices]
        return tensor.detach().to(self.device, copy=True).contiguous()

    def _build_pass(self, function: Callable[..., Outputs], arguments: Sequence[Any]) -> StaticPass | None:
        """Return the fastest pass that matches the eager one, or None if these arguments give no finite result."""
        self.build_count += 1
        inputs = [self._allocate_buffer(value) if isinstance(value, Tensor) else value for value in arguments]
        buffers = [value for value in inputs if isinstance(value, Tensor)]

        def call_function() -> Outputs:
            with _isolate_autocast(self.device):
                return function(*inputs)

        expected = _as_tuple(_copy_outputs(call_function()))
        if not all(output.isfinite().all() for output in expected):
            return None

        # Batch size 1 decides the latency, so it gets kernels for its exact shapes. Larger batches share theirs.
        dynamic_shapes = self.pads_batch and len(buffers[0]) > 1
        for path in map(ExecutionPath, range(self.fastest_path, ExecutionPath.EAGER, -1)):
            try:
                run = self._prepare_path(call_function, path, dynamic_shapes)
                _check_outputs(_as_tuple(run()), expected)
            except Exception as error:  # Compilers and drivers raise many types, and the eager call succeeded.
                _log_fallback(function, path, error)
            else:
                return StaticPass(buffers, run, path)
        return StaticPass(buffers, call_function, ExecutionPath.EAGER)

    def _prepare_path(
        self,
        function: Callable[[], Outputs],
        path: ExecutionPath,
        dynamic_shapes: bool,
    ) -> Callable[[], Outputs]:
        def run_on_path() -> Outputs:
            with use_path(path, dynamic_shapes):
                return function()

        if self.device.type != "cuda":
            return run_on_path
        if path > ExecutionPath.CAPTURED:
            with torch.cuda.device(self.device):
                run_on_path()  # Compilation cannot be captured.
        return self._graph_pool.capture_function(run_on_path)


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU does not wait for the kernels that are queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def round_up_batch_size(batch_size: int) -> int:
    """Return the smallest power of two that is at least `batch_size`."""
    return 1 << (batch_size - 1).bit_length()


@contextmanager
def _isolate_autocast(device: torch.device) -> Iterator[None]:
    """Disable a caller's autocast. A graph would keep reading the weight copies in its cache after they are freed."""
    torch.clear_autocast_cache()
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()


def _log_fallback(function: Callable[..., Outputs], failed_path: ExecutionPath, error: Exception) -> None:
    logger.warning(
        "The %s path of %s failed, so it falls back to the %s path: %s",
        failed_path.name.lower(),
        getattr(function, "__qualname__", function),
        ExecutionPath(failed_path - 1).name.lower(),
        summarize_error(error),
    )
    logger.debug("The full error:", exc_info=error)


def _as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def _copy_outputs(outputs: Any, row_count: int | None = None) -> Any:
    """Copy the first `row_count` rows of each output, because the next replay overwrites them."""
    if isinstance(outputs, Tensor):
        rows = outputs if row_count is None else outputs[:row_count]
        return rows.clone()
    return tuple(_copy_outputs(output, row_count) for output in outputs)


def _check_outputs(actual_outputs: Sequence[Tensor], expected_outputs: Sequence[Tensor]) -> None:
    """Raise `ArithmeticError` if an output's relative error exceeds `TOLERANCE` or is NaN."""
    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        error_norm = (actual.float() - expected.float()).norm()
        expected_norm = expected.float().norm()
        if not error_norm <= TOLERANCE * expected_norm:
            raise ArithmeticError(f"output {index} differs from the eager one by {error_norm / expected_norm:.2g}")
