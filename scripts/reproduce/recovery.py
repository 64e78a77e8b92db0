"""One mode stops working, and the agent is told only whether each episode succeeded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from common.cache import FIRST_TEST_SEED, Episodes, load_or_compute
from common.runs import BATCH_SIZE, TRAINING_SEEDS, load_run_for_task, run_episodes
from common.tables import (
    Estimate,
    compute_success_difference,
    compute_success_rate,
    publish_plot,
    publish_section,
)
from gpl.inference.episode import Episode
from gpl.report.markdown import format_markdown_table

DEPLOYMENT_COUNT = 5
CURVE_WINDOW = 20  # episodes


class Protocol(NamedTuple):
    scored_episodes: range
    robot_count: int  # the concurrent episodes


class Shift(NamedTuple):
    task: str
    get_working_mode: Callable[[Any], str]  # from the env, which only the oracle reads
    protocol: Protocol
    paper_result: str


FIXED = Protocol(range(30, 80), 5)
BY_SCENE = Protocol(range(200, 300), 10)
SHIFTS = {
    "wider": Shift("pick-or-push", lambda env: "push", FIXED, "50 to 99"),
    "left-forbidden": Shift("maze", lambda env: "right", FIXED, "to 100"),
    "too-large": Shift("two-cubes", lambda env: env.modes[env.large == "left"], BY_SCENE, "49 to 97"),
    "barrier": Shift("grasp-angle", lambda env: env.modes[int(env.barred < 0)], BY_SCENE, "44 to 88"),
    "lip": Shift("sweep", lambda env: env.modes[int(env.lip < 0)], BY_SCENE, "32 to 83"),
}
CONDITION_HEADINGS = {
    "unadapted": "No outcomes",
    "auto": "`auto`",
    "oracle": "Oracle",
    "table": "`table`",
    "shuffled": "Shuffled outcomes",
}


def make_shuffled_score(unadapted: Episodes, seed: int) -> Callable[[dict[str, Any]], float]:
    """Sample the outcomes of a run that did not adapt. A run's own, in any order, would still carry information."""
    rng = np.random.default_rng(seed)
    return lambda info: unadapted[rng.integers(len(unadapted))]["outcome"]


def run_deployment(shift_name: str, condition: str, index: int) -> Episodes:
    shift = SHIFTS[shift_name]
    scored_episodes, robot_count = shift.protocol
    agent = load_run_for_task(shift.task, TRAINING_SEEDS[index % len(TRAINING_SEEDS)])
    first_seed = FIRST_TEST_SEED + scored_episodes.stop * index
    env_options = {"shift": shift_name}

    def request_working_mode(env: gym.Env, episode: Episode) -> None:
        if episode.plan is None:
            episode.steer(shift.get_working_mode(env.unwrapped))

    if condition in ("unadapted", "oracle"):
        options = {"batch_size": BATCH_SIZE, "operator": request_working_mode if condition == "oracle" else None}
        first_scored_seed = first_seed + scored_episodes.start
        return run_episodes(agent, shift.task, env_options, len(scored_episodes), first_scored_seed, **options)

    agent = agent.variant(scorer="table" if condition == "table" else "auto")
    score = None
    if condition == "shuffled":
        score = make_shuffled_score(load_or_compute(run_deployment, shift_name, "unadapted", index), index)
    with agent.adapting(":memory:"):
        episode_count = scored_episodes.stop
        return run_episodes(
            agent, shift.task, env_options, episode_count, first_seed, batch_size=robot_count, score=score
        )


def collect_deployments(shift_name: str, condition: str, start: int, stop: int | None = None) -> Episodes:
    """Return the episodes `[start:stop]` of every deployment."""
    episodes = []
    for index in range(DEPLOYMENT_COUNT):
        episodes += load_or_compute(run_deployment, shift_name, condition, index)[start:stop]
    return episodes


def compute_learning_curve(shift_name: str) -> dict[int, Estimate]:
    curve = {}
    for start in range(0, BY_SCENE.scored_episodes.stop, CURVE_WINDOW):
        stop = start + CURVE_WINDOW
        curve[stop] = compute_success_rate(collect_deployments(shift_name, "auto", start, stop))
    return curve


def main() -> None:
    rows = []
    curves = {}
    for name, shift in SHIFTS.items():
        scored_count = len(shift.protocol.scored_episodes)
        scored = {condition: collect_deployments(name, condition, -scored_count) for condition in CONDITION_HEADINGS}
        rates = map(compute_success_rate, scored.values())
        difference = compute_success_difference(scored["auto"], scored["oracle"])
        rows.append([f"`{shift.task}`, `{name}`", *rates, difference, shift.paper_result])
        if shift.protocol == BY_SCENE:
            curves[name] = compute_learning_curve(name)
    header = ["Shift", *CONDITION_HEADINGS.values(), "`auto` minus oracle", "Paper"]
    publish_section(
        "recovery", format_markdown_table(header, rows), publish_plot("recovery", "Episode", "Success", curves)
    )


if __name__ == "__main__":
    main()
