"""An agent's inference settings. This module imports no third-party library, so that `gpl --help` is fast."""

import re
from dataclasses import dataclass
from numbers import Integral

from gpl.errors import ConfigError
from gpl.utils.validation import check_minimum

MAX_DRAWS = 4096
MAX_DENOISING_STEPS = 100

_META_RULE = re.compile(r"meta(?:\s*:\s*(?P<path>\S.*))?", re.IGNORECASE)
_FIXED_RULE = re.compile(r"once|every\s*:\s*0*(?P<interval>[1-9]\d*)", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """How an agent runs. Changing a setting does not require a new fit.

    Attributes:
        replan: When the plan is resampled: `once`, `every:N` env steps, or by a meta-policy (`meta` or `meta:FILE`).
        execute: The number of actions between backbone passes. None selects the base's default.
        draws: The number of plans to sample and select from.
        steering: The weight of the request's gradient in the plan flow.
        guidance: The weight of plan guidance in the action expert. 0 ignores the plan, and above 1 amplifies it.
        scorer: The name of the scorer that weights modes by outcomes. `load` and the agent validate it.
        beta: The inverse temperature of the `table` and `critic` scorers.
        denoising_steps: The number of Euler steps for one chunk. None selects the run's default.
        max_offset: The largest offset that the `auto` scorer may add to a plan, in standard deviations of the demos'
            plans within a mode. 0 disables offsets.

    Raises:
        ConfigError: If a value is out of range, or `execute` is combined with a meta-policy.
    """

    replan: str = "once"
    execute: int | None = None
    draws: int = 16
    steering: float = 4.0
    guidance: float = 1.0
    scorer: str = "auto"
    beta: float = 10.0
    denoising_steps: int | None = None
    max_offset: float = 1.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "scorer", self.scorer.strip().lower())
        self._check_replan()
        self._check_draws()
        self._check_execute()
        check_minimum(0, steering=self.steering, guidance=self.guidance, beta=self.beta, max_offset=self.max_offset)
        self._check_denoising_steps()

    @property
    def meta_file(self) -> str | None:
        """The meta-policy's path. It is empty for the bundled meta-policy, and None under a fixed rule."""
        match = _META_RULE.fullmatch(self.replan.strip())
        if match is None:
            return None
        return match["path"] or ""

    @property
    def replan_interval(self) -> int | None:
        """The number of env steps after which a plan is resampled, or None unless `replan` is `every:N`."""
        match = _FIXED_RULE.fullmatch(self.replan.strip())
        if match is None or match["interval"] is None:
            return None
        return int(match["interval"])

    def resolve_action_horizon(self, default: int, chunk: int) -> int:
        """Return the number of actions to execute between backbone passes.

        Args:
            default: The base's horizon, which applies if `execute` is None.
            chunk: The base's chunk length.

        Raises:
            ConfigError: If `execute` exceeds `chunk`.
        """
        if self.execute is None:
            return default
        if self.execute > chunk:
            raise ConfigError(f"execute must be at most {chunk}, the chunk length of this base, not {self.execute}.")
        return self.execute

    def _check_replan(self) -> None:
        if self.meta_file is None and not _FIXED_RULE.fullmatch(self.replan.strip()):
            raise ConfigError(
                f"Unknown replan rule {self.replan!r}. Choose once, meta, meta:FILE or every:N with N of 1 or more."
            )

    def _check_draws(self) -> None:
        check_minimum(1, draws=self.draws)
        if self.draws > MAX_DRAWS:
            raise ConfigError(f"draws must be at most {MAX_DRAWS}, not {self.draws}.")

    def _check_execute(self) -> None:
        if self.execute is None:
            return
        check_minimum(1, execute=self.execute)
        if self.meta_file is not None:
            raise ConfigError(
                f"execute={self.execute} conflicts with replan={self.replan!r}: the meta-policy selects the number of "
                "actions to execute. Omit one of them."
            )

    def _check_denoising_steps(self) -> None:
        step_count = self.denoising_steps
        if step_count is None:
            return
        if not isinstance(step_count, Integral) or not 1 <= step_count <= MAX_DENOISING_STEPS:
            raise ConfigError(f"denoising_steps must be an integer from 1 to {MAX_DENOISING_STEPS}, not {step_count}.")
