"""Comparison of a meta-policy with fixed schedules, on the same scenes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from gpl.evaluation.closed_loop import Evaluation, evaluate_agent
from gpl.inference.agent import Agent
from gpl.task import EnvFactory
from gpl.utils.progress import track_progress

META_POLICY_LABEL = "meta"
HORIZON_DIVISORS = (8, 4, 2, 1)  # Of the chunk size.

type Schedule = tuple[str, int]
"""The values of `Settings.replan` and `Settings.execute`."""

type OperatingPoint = tuple[float, float]
"""The mean number of backbone passes per episode, and the success rate."""


def list_fixed_schedules(chunk_size: int) -> list[Schedule]:
    """Return the schedules to compare with.

    The action horizons range from an eighth of `chunk_size` to all of it. Each is combined with `once`, and with
    every replanning interval from the same range that is at least as long.
    """
    horizons = sorted({max(1, round(chunk_size / divisor)) for divisor in HORIZON_DIVISORS})
    schedules = [("once", horizon) for horizon in horizons]
    for horizon, interval in product(horizons, horizons):
        if interval >= horizon:
            schedules.append((f"every:{interval}", horizon))
    return schedules


def interpolate_frontier(points: Iterable[OperatingPoint], pass_budget: float) -> float:
    """Return the highest success rate that one schedule, or a mixture of two, reaches within a budget.

    Args:
        points: The operating point of each schedule.
        pass_budget: The maximum mean number of backbone passes. It is raised to that of the cheapest schedule.
    """
    points = sorted(points)
    min_passes, _ = points[0]
    pass_budget = max(pass_budget, min_passes)
    within_budget = [(passes, success) for passes, success in points if passes <= pass_budget]
    over_budget = points[len(within_budget) :]

    success_rates = [success for _, success in within_budget]
    for low_passes, low_success in within_budget:
        for high_passes, high_success in over_budget:
            increase = (high_success - low_success) * (pass_budget - low_passes) / (high_passes - low_passes)
            success_rates.append(low_success + increase)
    return max(success_rates)


def get_operating_point(evaluation: Evaluation) -> OperatingPoint:
    """Return the evaluation's mean number of backbone passes and its success rate."""
    return evaluation.backbone_calls, evaluation.success.value


@dataclass(frozen=True)
class Comparison:
    """The evaluations of a meta-policy and of the fixed schedules.

    Attributes:
        meta: The meta-policy's evaluation.
        fixed: The evaluation of each fixed schedule.
    """

    meta: Evaluation
    fixed: dict[Schedule, Evaluation]

    @property
    def fixed_points(self) -> list[OperatingPoint]:
        """The operating point of each fixed schedule."""
        return [get_operating_point(evaluation) for evaluation in self.fixed.values()]

    @property
    def frontier(self) -> float:
        """The success rate that fixed schedules reach with the meta-policy's number of backbone passes."""
        return interpolate_frontier(self.fixed_points, self.meta.backbone_calls)

    def format_summary(self) -> dict[str, str]:
        """Return each evaluation's metrics and the frontier as text, by label."""
        summary = {META_POLICY_LABEL: _format_metrics(self.meta)}
        for (replan, execute), evaluation in self.fixed.items():
            summary[f"{replan}, execute {execute}"] = _format_metrics(evaluation)
        summary["Fixed schedules at equal passes"] = f"{self.frontier:.1%}"
        return summary

    def to_json(self) -> dict[str, Any]:
        """Return the value that `gpl meta eval --json` prints."""
        fixed_results = [
            {"replan": replan, "execute": execute} | evaluation.to_json()
            for (replan, execute), evaluation in self.fixed.items()
        ]
        return {
            META_POLICY_LABEL: self.meta.to_json(),
            "fixed": fixed_results,
            "frontier": self.frontier,
        }


def _format_metrics(evaluation: Evaluation) -> str:
    return f"{evaluation.backbone_calls:5.1f} passes, success {evaluation.success}"


def compare_schedules(
    agent: Agent, make_env: EnvFactory, episode_count: int, seed: int, batch_size: int | None
) -> Comparison:
    """Evaluate an agent with its meta-policy and with each fixed schedule.

    Args:
        agent: An agent whose settings select a meta-policy.
        make_env: Returns a new env.
        episode_count: The number of episodes in each evaluation.
        seed: The first episode's seed.
        batch_size: The number of concurrent envs, or None for the default.
    """

    def evaluate_variant(variant: Agent) -> Evaluation:
        return evaluate_agent(variant, make_env, episode_count, seed, batch_size, label=None)

    meta_evaluation = evaluate_variant(agent)
    schedules = list_fixed_schedules(agent.backbone.spec.chunk)
    fixed_evaluations = {}
    for replan, execute in track_progress(schedules, "Evaluating the fixed schedules"):
        fixed_agent = agent.copy_with_settings(replan=replan, execute=execute)
        fixed_evaluations[replan, execute] = evaluate_variant(fixed_agent)
    return Comparison(meta_evaluation, fixed_evaluations)
