"""Execution paths, and layer functions that are compiled once and shared by every layer of their type."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import cache, wraps

import torch

MAX_COMPILED_VARIANTS = 64  # of one layer function, over all models, dtypes and static shapes


class ExecutionPath(IntEnum):
    """The ways to run a pass, from the simplest to the fastest. On a GPU, all but `EAGER` replay a CUDA graph."""

    EAGER = 0  # plain PyTorch calls
    CAPTURED = 1  # eager layers
    COMPILED = 2  # layers from `torch.compile`
    TRITON = 3  # Triton kernels for the layers that have them, and compiled layers for the rest


_active_path = ContextVar("active_path", default=ExecutionPath.EAGER)
_has_dynamic_shapes = ContextVar("has_dynamic_shapes", default=False)


def get_active_path() -> ExecutionPath:
    """Return the execution path of the pass that the current thread is running."""
    return _active_path.get()


@contextmanager
def use_path(path: ExecutionPath, dynamic_shapes: bool = False) -> Iterator[None]:
    """Select the implementation of the layer functions that the current thread calls in this context.

    Args:
        path: The execution path.
        dynamic_shapes: Whether one compilation serves every batch size and token count. Static shapes run faster.
    """
    path_token = _active_path.set(path)
    shapes_token = _has_dynamic_shapes.set(dynamic_shapes)
    try:
        yield
    finally:
        _active_path.reset(path_token)
        _has_dynamic_shapes.reset(shapes_token)


def compile_layer[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that runs compiled on the `COMPILED` and `TRITON` paths, and eagerly on the others.

    Args:
        function: A function without side effects that takes its weights as arguments and does not branch on the
            values of tensors.

    Returns:
        A function with the same signature.
    """

    @wraps(function)
    def dispatch_layer(*args: P.args, **kwargs: P.kwargs) -> T:
        if get_active_path() < ExecutionPath.COMPILED:
            return function(*args, **kwargs)
        compiled_function = _compile_function(function, _has_dynamic_shapes.get())
        # Python numbers are hyperparameters here, so they stay constants under dynamic shapes too.
        with torch._dynamo.config.patch(
            recompile_limit=MAX_COMPILED_VARIANTS, specialize_int=True, specialize_float=True
        ):
            return compiled_function(*args, **kwargs)

    return dispatch_layer


@cache
def _compile_function[**P, T](function: Callable[P, T], dynamic_shapes: bool) -> Callable[P, T]:
    # Shape padding benchmarks every matrix product at compile time, and the callers align their shapes already.
    return torch.compile(function, fullgraph=True, dynamic=dynamic_shapes, options={"shape_padding": False})
