"""Recovery from shifts that no mode avoids: the default scorer's plan offset, beside a search over the action noise.

The deployments of one run advance together, one episode at a time, and share each backbone pass.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, REPOSITORY_ROOT, STUDY_DIRECTORY, Episodes, load_or_compute, make_lock
from common.noise_search import Noise, NoiseSearch, select_actions_with_noises
from common.scene_data import record_unlabelled
from common.tables import Estimate, estimate_mean, format_columns, get_column, publish_section
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.report.markdown import format_markdown_table
from gpl.rollout import roll_out
from gpl.runs.manifest import MANIFEST_FILE
from gpl.task import Observation
from gpl_tasks.catalog import make_env_factory

PAGE = REPOSITORY_ROOT / "docs" / "outcomes.md"
SHIFT_TASKS = {"camera-bumped": "two-cubes", "heavy-end": "bar"}
DEMO_COUNT = 50
TUNING_VARIANT = 0
TEST_VARIANT = 5
DEPLOYMENT_COUNT = 10
SEEDS_PER_DEPLOYMENT = 100

SCORED_EPISODES = range(30, 60)
RESTORED_EPISODES = range(60, 80)  # The shift has ended in these.
UNADAPTED_EPISODE_COUNT = 6
UNSHIFTED_EPISODE_COUNT = 30
TARGET_SUCCESS_RATE = 0.85
TARGET_WINDOW = 10  # episodes

NOISE_STDS = (1, 2, 4)
TUNING_EPISODE_COUNT = 4


@dataclass(frozen=True)
class Method:
    """How a deployment uses its outcomes.

    Attributes:
        name: `none`, `offset` for the default scorer, or `noise` for its mode selection with a noise search.
        noise_std: The standard deviation of the noise search's samples.
        is_noise_shared: Whether all steps of a chunk have the same noise.
    """

    name: str
    noise_std: float = 0
    is_noise_shared: bool = False


@dataclass
class Deployment:
    """One robot, with its own outcome store and its own direction of the shift."""

    index: int
    agent: Agent
    noise_search: NoiseSearch | None


@dataclass
class DeployedEpisode:
    deployment: Deployment
    episode: Episode
    noise: Noise | None


@cache
def load_run(task: str) -> Agent:
    """Return the agent of a default fit on unlabelled demos, fitting it if it does not exist."""
    directory = STUDY_DIRECTORY / "runs" / f"offsets {task}"
    with make_lock(directory.name):
        if (directory / MANIFEST_FILE).exists():
            return library.load(directory)
        return library.fit("pi0-nano", record_unlabelled(task, DEMO_COUNT), directory, resume=True)


def start_deployment(agent: Agent, method: Method, index: int, exit_stack: ExitStack) -> Deployment:
    noise_search = None
    deployed_agent = agent.variant()
    if method.name == "noise":
        spec = agent.backbone.spec
        shape = (1 if method.is_noise_shared else spec.chunk, spec.max_action)
        noise_search = NoiseSearch(shape, method.noise_std, np.random.default_rng(index))
        deployed_agent = agent.variant(max_offset=0)
    if method.name != "none":
        exit_stack.enter_context(deployed_agent.adapting(":memory:"))
    return Deployment(index, deployed_agent, noise_search)


def skip_unread_images(env: Any, action_horizon: int) -> None:
    """Render only at the steps that have a backbone pass. The agent reads no other image, so only the time changes."""
    render_image = env.render
    env.render = lambda: render_image() if env.steps % action_horizon == 0 else None


def run_round(agent: Agent, task: str, shift: str | None, deployments: Sequence[Deployment], seed: int) -> Episodes:
    """Run one episode of each deployment, and report its outcome."""
    deployments_by_seed = {seed + SEEDS_PER_DEPLOYMENT * deployment.index: deployment for deployment in deployments}
    directions = iter(2 * np.pi * (deployment.index + 0.25) / DEPLOYMENT_COUNT for deployment in deployments)
    make_shifted_env: Callable[..., gym.Env] = make_env_factory(task, shift)

    def make_env() -> gym.Env:
        env = make_shifted_env(shift_direction=next(directions), disable_env_checker=True)
        skip_unread_images(env.unwrapped, agent.backbone.spec.execute)
        return env

    def start_episode(env: gym.Env, episode_seed: int) -> DeployedEpisode:
        deployment = deployments_by_seed[episode_seed]
        noise = deployment.noise_search.select_noise() if deployment.noise_search else None
        return DeployedEpisode(deployment, deployment.agent.episode(episode_seed), noise)

    def select_actions(observations: list[Observation], states: list[DeployedEpisode]) -> list[np.ndarray]:
        episodes = [state.episode for state in states]
        for observation, episode in zip(observations, episodes, strict=True):
            if episode.plan is None:
                episode.preview(observation)  # This selects the plan with the deployment's own outcomes.
        noises = [state.noise for state in states if state.noise is not None]
        if noises:
            return select_actions_with_noises(agent, observations, episodes, noises)
        return agent.act(observations, episodes)

    results = []
    for rollout in roll_out(make_env, deployments_by_seed, start_episode, select_actions, len(deployments)):
        deployment = rollout.state.deployment
        episode = rollout.state.episode
        if deployment.agent.outcomes:
            episode.report(rollout.success)
        if deployment.noise_search:
            deployment.noise_search.report_outcome(rollout.success)
        offset = episode.state.required_plan.offset
        has_offset = offset is not None and bool(offset.vector.any())
        results.append({"deployment": deployment.index, "success": rollout.success, "has_offset": has_offset})
    return sorted(results, key=lambda result: result["deployment"])


def run_deployments(task: str, variant: int, shift: str | None, method: Method, episode_count: int) -> list[Episodes]:
    """Return the results of each round of `DEPLOYMENT_COUNT` deployments."""
    task = f"{task}@variant{variant}"
    agent = load_run(task)
    first_seed = 0 if variant == TUNING_VARIANT else FIRST_TEST_SEED
    rounds = []
    with ExitStack() as exit_stack:
        deployments = [start_deployment(agent, method, index, exit_stack) for index in range(DEPLOYMENT_COUNT)]
        for episode_index in range(episode_count):
            round_shift = None if episode_index in RESTORED_EPISODES else shift
            rounds.append(run_round(agent, task, round_shift, deployments, first_seed + episode_index))
    return rounds


def collect_test_rounds(task: str, shift: str | None, method: Method, episode_count: int) -> list[Episodes]:
    return load_or_compute(run_deployments, task, TEST_VARIANT, shift, method, episode_count)


def tune_noise_search(task: str, shift: str) -> Method:
    """Return the noise search with the most successes on the tuning variant."""
    success_rates = {}
    for noise_std, is_noise_shared in product(NOISE_STDS, (True, False)):
        method = Method("noise", noise_std, is_noise_shared)
        rounds = load_or_compute(run_deployments, task, TUNING_VARIANT, shift, method, TUNING_EPISODE_COUNT)
        success_rates[method] = fmean(list_values(rounds, "success"))
    return max(success_rates, key=success_rates.__getitem__)


def list_values(rounds: Sequence[Episodes], key: str) -> list[float]:
    return [value for results in rounds for value in get_column(results, key)]


def estimate_rate(rounds: Sequence[Episodes], episodes: range, key: str = "success") -> Estimate:
    """Return the mean of `key` in these episodes, with an interval from a bootstrap over the deployments."""
    selected_rounds = rounds[episodes.start : episodes.stop]
    return estimate_mean(list_values(selected_rounds, key), list_values(selected_rounds, "deployment"), ".1f")


def format_episodes_to_target(rounds: Sequence[Episodes]) -> str:
    """Return the last episode of the first window in which the deployments together reach the target."""
    for stop in range(TARGET_WINDOW, len(rounds) + 1):
        if fmean(list_values(rounds[stop - TARGET_WINDOW : stop], "success")) >= TARGET_SUCCESS_RATE:
            return str(stop)
    return f"Over {len(rounds)}"


def measure_shift(task: str, shift: str) -> dict[str, Any]:
    """Return a column of the table, by row label."""
    offset = collect_test_rounds(task, shift, Method("offset"), RESTORED_EPISODES.stop)
    unadapted = collect_test_rounds(task, shift, Method("none"), UNADAPTED_EPISODE_COUNT)
    noise_method = tune_noise_search(task, shift)
    noise = collect_test_rounds(task, shift, noise_method, SCORED_EPISODES.stop)
    noise_layout = "shared by a chunk's steps" if noise_method.is_noise_shared else "separate for each step"
    return {
        "Success with no outcomes": estimate_rate(unadapted, range(UNADAPTED_EPISODE_COUNT)),
        "Success in episodes 31 to 60: `auto`": estimate_rate(offset, SCORED_EPISODES),
        "The same: noise search": estimate_rate(noise, SCORED_EPISODES),
        "Episodes to reach 85%: `auto`": format_episodes_to_target(offset[: SCORED_EPISODES.stop]),
        "The same count: noise search": format_episodes_to_target(noise),
        "The tuned noise": f"σ = {noise_method.noise_std:g}, {noise_layout}",
        "Success in the 20 episodes after the shift ends: `auto`": estimate_rate(offset, RESTORED_EPISODES),
        "Plans that still have an offset in the last 5 of those": estimate_rate(
            offset, RESTORED_EPISODES[-5:], "has_offset"
        ),
    }


def format_shift_table() -> str:
    columns = {f"`{task}`, `{shift}`": measure_shift(task, shift) for shift, task in SHIFT_TASKS.items()}
    return format_columns("", columns)


def format_unshifted_table() -> str:
    episodes = range(UNSHIFTED_EPISODE_COUNT)
    rows = []
    for task in SHIFT_TASKS.values():
        unadapted = collect_test_rounds(task, None, Method("none"), len(episodes))
        adapted = collect_test_rounds(task, None, Method("offset"), len(episodes))
        differences = np.subtract(list_values(adapted, "success"), list_values(unadapted, "success"), dtype=float)
        difference = estimate_mean(differences.tolist(), list_values(adapted, "deployment"))
        offset_count = sum(list_values(adapted, "has_offset"))
        rates = [estimate_rate(rounds, episodes) for rounds in (unadapted, adapted)]
        rows.append([f"`{task}`", *rates, difference, f"{offset_count} of {len(differences)}"])
    return format_markdown_table(["No shift", "No outcomes", "`auto`", "Difference", "Plans with an offset"], rows)


if __name__ == "__main__":
    publish_section("offsets", format_shift_table(), format_unshifted_table(), page=PAGE)
