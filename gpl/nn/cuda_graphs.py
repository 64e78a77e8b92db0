"""Capture of a function as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

CAPTURE_ERROR_MODE = "thread_local"  # In the default mode, a CUDA call in any other thread would abort a capture.


class GraphPool:
    """Captures CUDA graphs that share the memory of their intermediate tensors.

    Replaying one graph may overwrite the outputs of another, so read or copy an output before the next replay.

    Args:
        device: The CUDA device of every graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last_graph: torch.cuda.CUDAGraph | None = None  # A memory pool exists only while a graph uses it.

    def capture_function[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Record the kernels that `function` launches, without running them.

        Args:
            function: A function that has already run once, so that it compiles and initializes nothing. It must not
                read a tensor's value on the host or copy from host memory.

        Returns:
            A function that replays the kernels and returns the output tensors, which each replay overwrites.

        Raises:
            RuntimeError: If `function` runs an operation that a CUDA graph cannot record.
        """
        graph = torch.cuda.CUDAGraph()
        memory_pool = self._last_graph.pool() if self._last_graph else None
        self._last_graph = None  # A failed capture leaves its memory pool unusable.
        torch.cuda.synchronize(self.device)
        # A graph allocates from a private pool, and cached memory cannot be freed during a capture.
        torch.cuda.empty_cache()
        with torch.cuda.device(self.device), torch.cuda.stream(_get_capture_stream(self.device)), _pause_gc():
            graph.capture_begin(memory_pool, capture_error_mode=CAPTURE_ERROR_MODE)
            try:
                outputs = function()
            except BaseException:
                _abort_capture(graph, self.device)
                raise
            graph.capture_end()
        self._last_graph = graph

        def replay_graph() -> T:
            graph.replay()
            return outputs

        return replay_graph


def _abort_capture(graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    """End a capture that failed. PyTorch's random generator stays in capture mode until another one succeeds."""
    with suppress(RuntimeError):
        graph.capture_end()
    empty_graph = torch.cuda.CUDAGraph()
    empty_graph.capture_begin(capture_error_mode=CAPTURE_ERROR_MODE)
    torch.zeros(1, device=device)
    empty_graph.capture_end()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Disable garbage collection, because destroying an unused graph during a capture is an error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
