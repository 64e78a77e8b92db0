"""The options that a meta-policy selects from at each backbone pass, and their costs."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpl.errors import ConfigError
from gpl.meta.policy import MetaPolicy
from gpl.settings import Settings

# Meta-policy files store the names of the signals, kinds and horizons.
SIGNALS = ("disagreement", "fit", "progress", "confidence", "drift")
KEEP = "keep"
REDRAW = "redraw"  # Resample the plan in the current mode.
SWITCH = "switch"  # Resample the plan in another mode.
KINDS = (KEEP, REDRAW, SWITCH)
HORIZON_FRACTIONS = {"a quarter": 0.25, "half": 0.5, "all": 1.0}  # of the chunk length

BUNDLED_META_POLICY_PATH = Path(__file__).with_name("meta.safetensors")
LATENCY_PATH = Path(__file__).with_name("latency.json")  # written by scripts/bench/performance.py


@dataclass(frozen=True)
class ReplanOption:
    """One option of the meta-MDP.

    Attributes:
        kind: One of `KINDS`.
        horizon: A key of `HORIZON_FRACTIONS`.
    """

    kind: str
    horizon: str

    def __str__(self) -> str:
        return f"{self.kind}, execute {self.horizon}"

    def get_action_count(self, chunk_length: int) -> int:
        """Return the number of actions to execute from a chunk of `chunk_length`, which is at least 1."""
        return max(1, round(HORIZON_FRACTIONS[self.horizon] * chunk_length))

    @property
    def relative_cost(self) -> float:
        """The option's latency on a full-size base, as a multiple of that of the VLM and the denoising alone."""
        latencies = load_latencies()
        extra_seconds = latencies["monitor"]
        if self.kind != KEEP:
            extra_seconds += latencies["redraw"]
        pass_seconds = latencies["prefix"] + latencies["denoising"]
        return 1 + extra_seconds / pass_seconds


@dataclass(frozen=True)
class Decision:
    """An option as it was applied.

    Attributes:
        step: The number of env steps before it.
        kind: Its effect on the plan, one of `KINDS`. A switch that had no other mode available is a redraw.
        execute: The number of actions to execute.
        mode: The plan's mode afterwards.
        signals: The meta-policy's inputs, by name.
    """

    step: int
    kind: str
    execute: int
    mode: str
    signals: dict[str, float]


REPLAN_OPTIONS = tuple(ReplanOption(kind, horizon) for kind in KINDS for horizon in HORIZON_FRACTIONS)


@cache
def load_latencies() -> dict[str, float]:
    """Return the measured seconds of each stage of a full-size pass."""
    return json.loads(LATENCY_PATH.read_bytes())["seconds"]


def load_meta_policy(settings: Settings, has_run: bool) -> MetaPolicy | None:
    """Load the meta-policy that `settings.replan` names, or return None under a fixed rule.

    Args:
        settings: The agent's settings.
        has_run: Whether the agent has a fitted run, whose monitor computes the signals.

    Raises:
        Refusal: If a meta-policy is requested without a run, or its file is invalid.
    """
    if settings.meta_file is None:
        return None
    if not has_run:
        raise ConfigError(f"replan={settings.replan!r} needs a fitted run, and this is a stock base. Run `gpl fit`.")
    path = Path(settings.meta_file or BUNDLED_META_POLICY_PATH).expanduser()
    option_names = [str(option) for option in REPLAN_OPTIONS]
    return MetaPolicy.load(path, SIGNALS, option_names)
