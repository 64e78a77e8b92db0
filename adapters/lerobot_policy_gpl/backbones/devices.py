"""The choice of a backbone's device and execution path."""

import torch

from gpl.errors import ConfigError
from gpl.nn.compilation import ExecutionPath


def select_device(name: str | None) -> torch.device:
    """Return the device `name` with its index, or by default CUDA if it is available.

    Raises:
        ConfigError: If `name` is not a device of this machine.
    """
    default_name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=torch.device(name or default_name)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {name!r} is not available here. Omit it to use {default_name}.") from error


def choose_fastest_path(device: torch.device, compile: bool | None) -> ExecutionPath:
    """Return the first execution path to try. With `compile` None, passes are compiled only on a CUDA GPU."""
    if compile is False:
        return ExecutionPath.EAGER
    if device.type == "cuda":
        return ExecutionPath.TRITON
    return ExecutionPath.COMPILED if compile else ExecutionPath.EAGER
