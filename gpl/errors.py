"""The exceptions that GPL raises on purpose. The command line prints each without a traceback, with exit status 2."""


class Refusal(ValueError):
    """The base class. Its message names the cause and the fix."""


class ConfigError(Refusal):
    """An argument, option, setting or config file is invalid."""


class DatasetError(Refusal):
    """A dataset or a label file is missing, damaged or unsuitable."""


class CheckpointError(Refusal):
    """A base, a run or a meta-policy cannot be loaded, or does not match the robot or the other files."""


class ObservationError(Refusal):
    """An observation has the wrong keys, shapes or values."""


class RequestError(Refusal):
    """A steering request is invalid, or no sampled plan satisfies it."""


class StorageError(Refusal):
    """An output path or an outcome file cannot be read or written, or an outcome is invalid."""


class UsageError(Refusal):
    """A method was called in a state that does not allow it, such as `report` with no outcome store open."""


class NumericalError(Refusal):
    """Training diverged, or the policy computed a value that is not finite."""


class SimulatorError(Refusal):
    """An env or a simulator is not installed, cannot start, or does not meet the task interface."""


class SimulatorConnectionError(SimulatorError):
    """A simulator was lost during an episode. A caller that catches this keeps the finished episodes."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's error, cut to 200 characters, to quote in a message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:200] or type(error).__name__
