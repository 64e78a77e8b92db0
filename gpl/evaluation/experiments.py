"""The experiments that the demo and `scripts/reproduce` share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
from jaxtyping import Bool, Float

from gpl.evaluation.closed_loop import Evaluation, evaluate_agent
from gpl.evaluation.statistics import Proportion
from gpl.inference.agent import Agent, Draws
from gpl.rollout import add_task_text
from gpl.task import EnvFactory, Observation, ProjectableTask
from gpl.utils.progress import track_progress

MAX_VALID_DISTANCE = 0.02  # In meters, from a ground-truth plan.
BATCH_SIZE = 50


@dataclass(frozen=True)
class SampledScene:
    """An initial scene and the plans that were sampled for it.

    Attributes:
        seed: The seed of the scene and of the samples.
        observation: The first observation.
        draws: The sampled plans and their modes.
        pixels: Each plan's position in the first camera's image, as (column, row).
        distances: The distance from each plan to each mode's ground-truth plan.
    """

    seed: int
    observation: Observation
    draws: Draws
    pixels: Float[np.ndarray, "k 2"]
    distances: Float[np.ndarray, "k mode"]


def sample_scenes(agent: Agent, make_env: EnvFactory, seeds: Iterable[int]) -> list[SampledScene]:
    """Sample plans for the initial scene of each seed.

    Args:
        agent: An agent with a run.
        make_env: Returns a new env, which must implement `ProjectableTask`.
        seeds: The scenes' seeds.
    """
    scenes = []
    with make_env() as env:
        task = cast(ProjectableTask, env.unwrapped)
        for seed in seeds:
            observation, _ = env.reset(seed=seed)
            observation = add_task_text(env, observation)
            draws = agent.draw(observation, seed=seed)
            true_plans = [task.plan(mode) for mode in task.modes]
            distances = np.linalg.norm(draws.plans[:, None] - true_plans, axis=-1)
            pixels = task.project_plans(draws.plans)
            scenes.append(SampledScene(seed, observation, draws, pixels, distances))
    return scenes


def compute_mode_coverage(scenes: Sequence[SampledScene]) -> Proportion:
    """Return the proportion of `scenes` that have a sample within `MAX_VALID_DISTANCE` of every ground-truth plan."""
    is_covered = []
    for scene in scenes:
        mode_distances = scene.distances.min(axis=0)
        is_covered.append(np.all(mode_distances <= MAX_VALID_DISTANCE))
    return Proportion.from_trials(is_covered)


def compute_invalid_fraction(scenes: Sequence[SampledScene]) -> float:
    """Return the fraction of samples that are farther than `MAX_VALID_DISTANCE` from every ground-truth plan."""
    sample_distances = np.array([scene.distances.min(axis=1) for scene in scenes])
    return float(np.mean(sample_distances > MAX_VALID_DISTANCE))


def evaluate_each_mode(
    agent: Agent, make_env: EnvFactory, episode_count: int, seed: int, video_count: int = 0, **settings: Any
) -> dict[str, Evaluation]:
    """Evaluate a request for each of the task's modes, on the same scenes.

    Args:
        agent: An agent with a run.
        make_env: Returns a new env.
        episode_count: The number of episodes for each mode.
        seed: The first episode's seed.
        video_count: The number of episodes to record for each mode.
        settings: Overrides of the agent's `Settings`.

    Returns:
        The evaluations, by requested mode.
    """
    with make_env() as env:
        modes = env.get_wrapper_attr("modes")
    evaluations = {}
    for mode in modes:
        steered_agent = agent.variant(mode, **settings)
        evaluations[mode] = evaluate_agent(
            steered_agent, make_env, episode_count, seed, BATCH_SIZE, video_count, label=None
        )
    return evaluations


def measure_steering_curve(
    agent: Agent, make_env: EnvFactory, weights: Sequence[float], episode_count: int, seed: int
) -> dict[float, Proportion]:
    """Measure the effect of the steering weight. Only one plan is sampled, so selection has no effect.

    Args:
        agent: An agent with a run.
        make_env: Returns a new env.
        weights: The values of `Settings.steering`.
        episode_count: The number of episodes for each weight and mode.
        seed: The first episode's seed.

    Returns:
        The proportion of episodes that followed the request and succeeded, by weight.
    """
    curve = {}
    for weight in track_progress(weights, "Measuring the steering curve"):
        evaluations = evaluate_each_mode(agent, make_env, episode_count, seed, draws=1, steering=weight)
        trials = []
        for evaluation in evaluations.values():
            trials += [episode.success and episode.followed for episode in evaluation.episodes]
        curve[weight] = Proportion.from_trials(trials)
    return curve


def run_deployments(
    agent: Agent, make_env: EnvFactory, deployment_count: int, episode_count: int, seed: int, adapt: bool
) -> Bool[np.ndarray, "deployment episode"]:
    """Run independent sequences of episodes.

    Args:
        agent: An agent with a run.
        make_env: Returns a new env.
        deployment_count: The number of sequences.
        episode_count: The number of episodes in each.
        seed: The first episode's seed. Seeds are consecutive across the sequences.
        adapt: Whether the agent adapts to outcomes. Each sequence starts with an empty outcome store.

    Returns:
        The success of each episode.
    """
    label = "Deploying with outcomes" if adapt else "Deploying without outcomes"
    successes = []
    for deployment_index in track_progress(range(deployment_count), label):
        first_seed = seed + deployment_index * episode_count
        with _use_temporary_store(agent) if adapt else nullcontext():
            evaluation = evaluate_agent(agent, make_env, episode_count, first_seed, label=None)
        successes.append([episode.success for episode in evaluation.episodes])
    return np.array(successes)


@contextmanager
def _use_temporary_store(agent: Agent) -> Iterator[None]:
    with TemporaryDirectory() as directory:
        store_path = Path(directory) / "outcomes.db"
        with agent.adapting(store_path):
            yield
