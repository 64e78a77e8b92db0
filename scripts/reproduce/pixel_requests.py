"""How often a click on an object lifts that object, on scenes that no base has seen.

The simulator gives the click's position, as a user's eye would. The policy receives only the click.
"""

from dataclasses import asdict, dataclass
from typing import Any

import gymnasium as gym
import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, REPOSITORY_ROOT, Episodes, load_or_compute
from common.runs import BATCH_SIZE, get_task_id, load_or_fit
from common.scene_data import record_unlabelled
from common.tables import compute_follow_rate, publish_section
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.report.markdown import format_markdown_table
from lerobot_policy_gpl.envs import make_env_factory

PAGE = REPOSITORY_ROOT / "docs" / "requests.md"
BASE = "pi0-nano"
TEST_VARIANTS = (5, 6, 7)
DEMO_COUNT = 50
EPISODE_COUNT = 100  # of each variant
MAX_CLICK_OFFSET = 0.012  # meters from the object's center along x and y, which is within a cube and a disc


@dataclass(frozen=True)
class Case:
    """A row of the table: the task of the demos, and that of the clicks."""

    demo_task: str
    task: str


CASES = {
    "`two-cubes`, end-effector state": Case("two-cubes", "two-cubes"),
    "`four-cubes`, with the runs of `two-cubes`": Case("two-cubes", "four-cubes"),
    "`scara`, joint space": Case("scara", "scara"),
}


def load_or_fit_agent(case: Case, variant: int) -> Agent:
    """Return the agent with its default settings, fitting its run if that does not exist."""
    dataset = record_unlabelled(f"{get_task_id(case.demo_task)}@variant{variant}", DEMO_COUNT)
    agent = load_or_fit(BASE, dataset, "pixels")
    return agent.variant(denoising_steps=None)


def evaluate_clicks(label: str, variant: int) -> Episodes:
    """Click on one object at the start of each episode. The seeds cycle through the objects."""
    case = CASES[label]
    clicked_modes = {}

    def click_object(env: gym.Env, episode: Episode) -> None:
        if episode.steps > 0:
            return
        task: Any = env.unwrapped
        seed = task.np_random_seed
        clicked_modes[seed] = task.modes[seed % len(task.modes)]
        offset = np.random.default_rng([seed, variant]).uniform(-MAX_CLICK_OFFSET, MAX_CLICK_OFFSET, 2)
        (pixel,) = task.project_plans(task.plan(clicked_modes[seed])[None] + offset)
        episode.steer(library.Pixel(*pixel.round()))

    agent = load_or_fit_agent(case, variant)
    make_env = make_env_factory(f"{get_task_id(case.task)}@variant{variant}")
    evaluation = evaluate_agent(
        agent, make_env, EPISODE_COUNT, FIRST_TEST_SEED, BATCH_SIZE, label=None, operator=click_object
    )
    episodes = []
    for result in evaluation.episodes:
        overrides = {
            "requested_mode": clicked_modes[result.seed],
            "success": result.success and result.request_met,
            "scene": f"{variant} {result.seed}",
        }
        episodes.append(asdict(result) | overrides)
    return episodes


def format_table() -> str:
    rows = []
    for label in CASES:
        variant_episodes = [load_or_compute(evaluate_clicks, label, variant) for variant in TEST_VARIANTS]
        episodes = [episode for episodes in variant_episodes for episode in episodes]
        variant_rates = ", ".join(f"{100 * compute_follow_rate(part).value:.0f}" for part in variant_episodes)
        accepted_episodes = [episode for episode in episodes if episode["request_met"]]
        wrong_count = sum(
            episode["executed_mode"] not in (None, episode["requested_mode"]) for episode in accepted_episodes
        )
        refused_count = len(episodes) - len(accepted_episodes)
        rows.append([label, len(episodes), compute_follow_rate(episodes), variant_rates, refused_count, wrong_count])
    variant_heading = f"In variants {', '.join(map(str, TEST_VARIANTS))}"
    header = ["Task", "Clicks", "Lifted the clicked object, %", variant_heading, "Refused", "Took another object"]
    return format_markdown_table(header, rows)


if __name__ == "__main__":
    publish_section("pixel-requests", format_table(), page=PAGE)
