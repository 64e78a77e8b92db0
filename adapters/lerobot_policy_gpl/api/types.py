"""The core's classes that `lerobot_policy_gpl` exports."""

from gpl.errors import (
    CheckpointError,
    ConfigError,
    DatasetError,
    NumericalError,
    ObservationError,
    Refusal,
    RequestError,
    SimulatorError,
    StorageError,
    UsageError,
)
from gpl.requests.types import Away, Cost, Like, Mode, Near, Not, Pixel
from gpl.settings import Settings
from gpl.utils.logs import set_log_level

__all__ = [
    "Away",
    "CheckpointError",
    "ConfigError",
    "Cost",
    "DatasetError",
    "Like",
    "Mode",
    "Near",
    "Not",
    "NumericalError",
    "ObservationError",
    "Pixel",
    "Refusal",
    "RequestError",
    "Settings",
    "SimulatorError",
    "StorageError",
    "UsageError",
    "set_log_level",
]
