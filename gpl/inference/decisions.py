"""Queries a meta-policy for one episode, and describes the effect of its option."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from gpl.inference.state import StateUpdate
from gpl.meta.mdp import DecisionHistory, OptionPolicy
from gpl.replanning.options import KEEP, REDRAW, REPLAN_OPTIONS, SIGNALS, SWITCH, Decision, ReplanOption

SIGNAL_DECIMALS = 3
RECOVERY_HORIZON = "a quarter"  # so that the next pass soon confirms or clears a warning


def stage_option(meta_policy: OptionPolicy, update: StateUpdate, signals: Float[np.ndarray, "signal"]) -> int:
    """Return the index of the option that `meta_policy` selects, and stage a history that ends with it.

    The episode's committed history is not modified.
    """
    history = DecisionHistory()
    history.signals.extend(update.decision_history.signals)
    history.taken.extend(update.decision_history.taken)
    history.signals.append(signals)
    option_index = meta_policy(history, update.rngs.meta_policy)
    if update.alarm.warning_count == 1:
        option_index = _select_recovery_option(option_index)
    history.taken.append(option_index)
    update.decision_history = history
    return option_index


def _select_recovery_option(option_index: int) -> int:
    """Return the response to a first warning: a switch if the policy selected one, or else a redraw."""
    kind = SWITCH if REPLAN_OPTIONS[option_index].kind == SWITCH else REDRAW
    return REPLAN_OPTIONS.index(ReplanOption(kind, RECOVERY_HORIZON))


def describe_decision(update: StateUpdate, previous_mode: int, mode_names: Sequence[str]) -> Decision:
    """Return the effect of the option that has just been applied to `update`.

    Args:
        update: The episode.
        previous_mode: The plan's mode before the option was applied.
        mode_names: The names of the run's modes.
    """
    mode = update.required_plan.mode
    is_first_pass = update.backbone_calls == 1
    if mode != previous_mode:
        kind = SWITCH
    elif update.plan_age == 0 and not is_first_pass and update.fixed_plan is None:
        kind = REDRAW
    else:
        kind = KEEP
    signal_values = update.decision_history.signals[-1].astype(float).round(SIGNAL_DECIMALS)
    signals = dict(zip(SIGNALS, signal_values.tolist(), strict=True))
    return Decision(update.step_count, kind, update.horizon, mode_names[mode], signals)
