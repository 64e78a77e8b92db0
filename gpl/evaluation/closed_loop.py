"""Closed-loop evaluation: run an agent in a task's envs, and aggregate the results."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from gpl.errors import SimulatorConnectionError
from gpl.evaluation.statistics import Proportion
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.outcomes.store import convert_outcome
from gpl.replanning.options import Decision
from gpl.rollout import Rollout, roll_out
from gpl.task import EnvFactory, Observation, get_batch_size
from gpl.utils.argument_checks import check_counts
from gpl.utils.progress import track_progress

type StepCallback = Callable[[gym.Env, Episode], None]
type ScoreFunction = Callable[[dict[str, Any]], float]


class Recording(Protocol):
    """The part of `EpisodeRecording` that an evaluation uses."""

    def add_frame(self, observation: Observation, action: np.ndarray) -> None: ...

    def report(self, outcome: float, is_success: bool | None = None) -> None: ...

    def finish(self) -> None: ...


class Recorder(Protocol):
    """The part of `EpisodeRecorder` that an evaluation uses."""

    def start_episode(self, episode: Episode) -> Recording: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class EpisodeResult:
    """The result of one episode. The field names are JSON keys.

    Attributes:
        seed: The seed of the env and of the agent.
        scene: The identifier of the initial scene. Some benchmarks cycle through a few scenes, so it can repeat.
        success: Whether the task was completed.
        planned_mode: The mode of the last plan, or None for a stock base.
        executed_mode: The mode that the judge determined from the simulator's state.
        followed: Whether the executed mode matches the request or, without one, the plan. None if the judge cannot
            identify those modes.
        request_met: Whether the executed plan satisfied the request.
        steps: The number of env steps.
        backbone_calls: The number of backbone passes.
        outcome: The score, which is `success` by default.
        decisions: The decisions of the meta-policy, if one was used.
        alarm_step: The number of env steps after which the failure alarm was raised, or None. The episode went on.
    """

    seed: int
    scene: str
    success: bool
    planned_mode: str | None
    executed_mode: str | None
    followed: bool | None
    request_met: bool
    steps: int
    backbone_calls: int
    outcome: float
    decisions: list[Decision] = field(default_factory=list)
    alarm_step: int | None = None


@dataclass(frozen=True)
class Evaluation:
    """The results of several episodes.

    Attributes:
        episodes: The results, ordered by seed.
        videos: The observations of each recorded episode, by seed.
    """

    episodes: list[EpisodeResult]
    videos: dict[int, list[Observation]] = field(default_factory=dict)

    @property
    def success(self) -> Proportion:
        """The proportion of episodes that succeeded."""
        return self._compute_proportion(lambda episode: episode.success)

    @property
    def followed(self) -> Proportion | None:
        """The proportion that executed an expected mode, or None if that is unknown for any episode."""
        if not self._is_judged:
            return None
        return self._compute_proportion(lambda episode: episode.followed)

    @property
    def followed_and_succeeded(self) -> Proportion | None:
        """The proportion that executed an expected mode and succeeded. None whenever `followed` is."""
        if not self._is_judged:
            return None
        return self._compute_proportion(lambda episode: episode.success and episode.followed)

    @property
    def backbone_calls(self) -> float:
        """The mean number of backbone passes per episode."""
        return fmean(episode.backbone_calls for episode in self.episodes)

    @property
    def _is_judged(self) -> bool:
        return all(episode.followed is not None for episode in self.episodes)

    def _compute_proportion(self, predicate: Callable[[EpisodeResult], object]) -> Proportion:
        trials = [predicate(episode) for episode in self.episodes]
        scenes = [episode.scene for episode in self.episodes]
        return Proportion.from_trials(trials, scenes)

    def get_episode(self, seed: int) -> EpisodeResult:
        """Return the result of the first episode that has this seed."""
        return next(episode for episode in self.episodes if episode.seed == seed)

    def format_summary(self) -> dict[str, str]:
        """Return the main metrics as text, by label."""
        mode_counts = Counter(episode.executed_mode or "none" for episode in self.episodes)
        mode_texts = [f"{mode} {count}" for mode, count in sorted(mode_counts.items())]
        followed = self.followed_and_succeeded or "unknown, because the task has no judge for these modes"
        summary = {
            "Success": str(self.success),
            "Followed and succeeded": str(followed),
            "Executed modes": ", ".join(mode_texts),
            "Backbone passes per episode": f"{self.backbone_calls:.1f}",
        }
        unmet_count = sum(not episode.request_met for episode in self.episodes)
        if unmet_count:
            summary["Episodes where no draw met the request"] = str(unmet_count)
        alarmed_episodes = [episode for episode in self.episodes if episode.alarm_step is not None]
        if alarmed_episodes:
            success_count = sum(episode.success for episode in alarmed_episodes)
            summary["Alarms"] = f"{len(alarmed_episodes)}, of which {success_count} in episodes that succeeded"
        return summary

    def to_json(self) -> dict[str, Any]:
        """Return the value that `gpl eval --json` prints."""
        success = self.success
        followed = self.followed_and_succeeded
        return {
            "success": success.value,
            "success_interval": success.interval,
            "followed_and_succeeded": None if followed is None else followed.value,
            "followed_and_succeeded_interval": None if followed is None else followed.interval,
            "backbone_calls": self.backbone_calls,
            "episodes": [asdict(episode) for episode in self.episodes],
        }


class IncompleteEvaluationError(SimulatorConnectionError):
    """The connection to a simulator was lost during an evaluation.

    Attributes:
        episodes: The results of the episodes that had finished.
    """

    def __init__(self, message: str, episodes: list[EpisodeResult]) -> None:
        super().__init__(message)
        self.episodes = episodes


def evaluate_agent(
    agent: Agent,
    make_env: EnvFactory,
    episodes: int,
    seed: int = 0,
    batch_size: int | None = None,
    video_count: int = 0,
    label: str | None = "Evaluating",
    operator: StepCallback | None = None,
    score: ScoreFunction | None = None,
    recorder: Recorder | None = None,
) -> Evaluation:
    """Run an agent on consecutive seeds. If it has an outcome store open, each outcome is reported to it.

    Args:
        agent: The agent, with its request and settings.
        make_env: Returns a new env.
        episodes: The number of episodes.
        seed: The first seed. Episode i has seed `seed + i`.
        batch_size: The number of concurrent envs. The default is `gpl.task.get_batch_size`.
            With an outcome store open it is 1, so that each plan is selected with all previous outcomes.
        video_count: The number of episodes, from the first, whose observations are returned in `Evaluation.videos`.
        label: The label of the progress bar, or None for no progress bar.
        operator: Called with the env and the episode before each action. It may steer the episode.
        score: Computes the outcome from an episode's last `info`. The default outcome is the success.
        recorder: Receives each episode's frames and outcome.

    Raises:
        ConfigError: If `episodes`, `seed` or `batch_size` is out of range.
        IncompleteEvaluationError: If the connection to the simulator is lost.
    """
    check_counts(episodes, seed, batch_size)
    seeds = range(seed, seed + episodes)
    video_seeds = range(seed, seed + video_count)
    finished_episodes = iter_results(agent, make_env, seeds, batch_size, video_seeds, operator, score, recorder)
    if label:
        finished_episodes = track_progress(finished_episodes, label, episodes)

    results: list[EpisodeResult] = []
    videos: dict[int, list[Observation]] = {}
    try:
        for result, frames in finished_episodes:
            results.append(result)
            if frames:
                videos[result.seed] = frames
    except SimulatorConnectionError as error:
        raise IncompleteEvaluationError(str(error), results) from error
    results.sort(key=lambda result: result.seed)
    return Evaluation(results, dict(sorted(videos.items())))


@dataclass(frozen=True)
class _RolloutState:
    """An episode in progress. `frames` is None unless its observations are returned for a video."""

    env: gym.Env
    episode: Episode
    frames: list[Observation] | None
    recording: Recording | None


def iter_results(
    agent: Agent,
    make_env: EnvFactory,
    seeds: Iterable[int],
    batch_size: int | None,
    video_seeds: Container[int],
    step_callback: StepCallback | None = None,
    score: ScoreFunction | None = None,
    recorder: Recorder | None = None,
) -> Iterator[tuple[EpisodeResult, list[Observation]]]:
    """Run one episode for each seed.

    Args:
        agent: The agent. If it has an outcome store open, each outcome is reported to it.
        make_env: Returns a new env.
        seeds: The episodes' seeds.
        batch_size: The number of concurrent envs, or None for the default of `evaluate_agent`.
        video_seeds: The seeds of the episodes whose observations are recorded.
        step_callback: Called with the env and the episode before each action.
        score: Computes the outcome from an episode's last `info`. The default outcome is the success.
        recorder: Receives each episode's frames and outcome.

    Yields:
        Each episode's result and its recorded observations, in order of completion.
    """
    unknown_modes: set[str] = set()  # The run's modes that are not among the task's.

    def start_episode(env: gym.Env, seed: int) -> _RolloutState:
        if env.has_wrapper_attr("modes"):
            task_modes = env.get_wrapper_attr("modes")
            unknown_modes.update(set(agent.modes).difference(task_modes))
        episode = agent.start_env_episode(env, seed)
        recording = recorder.start_episode(episode) if recorder else None
        return _RolloutState(env, episode, [] if seed in video_seeds else None, recording)

    def compute_actions(observations: list[Observation], states: list[_RolloutState]) -> list[np.ndarray]:
        for observation, state in zip(observations, states, strict=True):
            if state.frames is not None:
                state.frames.append(observation)
            if step_callback:
                step_callback(state.env, state.episode)
        episodes = [state.episode for state in states]
        actions = agent.act(observations, episodes, strict=False)
        for observation, action, state in zip(observations, actions, states, strict=True):
            if state.recording:
                state.recording.add_frame(observation, action)
        return actions

    batch_size = batch_size or _get_default_batch_size(agent, make_env)
    for rollout in roll_out(make_env, seeds, start_episode, compute_actions, batch_size):
        state = rollout.state
        outcome = convert_outcome(score(rollout.info) if score else rollout.success)
        if agent.outcomes:
            state.episode.report(outcome)
        if recorder and state.recording:
            state.recording.report(outcome, rollout.success)
            state.recording.finish()
            recorder.flush()
        frames = [] if state.frames is None else [*state.frames, rollout.observation]
        yield _build_result(rollout, float(outcome), unknown_modes), frames


def _get_default_batch_size(agent: Agent, make_env: EnvFactory) -> int:
    if agent.outcomes:
        return 1
    with make_env() as env:
        batch_size = get_batch_size(env)
    return batch_size


def _build_result(rollout: Rollout[_RolloutState], outcome: float, unknown_modes: set[str]) -> EpisodeResult:
    episode = rollout.state.episode
    return EpisodeResult(
        seed=rollout.seed,
        scene=str(rollout.info.get("scene", rollout.seed)),
        success=rollout.success,
        planned_mode=episode.mode,
        executed_mode=rollout.info.get("executed_mode"),
        followed=_is_followed(episode, rollout.info, unknown_modes),
        request_met=episode.meets_request,
        steps=rollout.steps,
        backbone_calls=episode.backbone_calls,
        outcome=outcome,
        decisions=episode.decisions,
        alarm_step=episode.alarm_step,
    )


def _is_followed(episode: Episode, info: dict[str, Any], unknown_modes: set[str]) -> bool | None:
    """Return whether the episode executed an expected mode, or None if the judge cannot identify those modes."""
    if not episode.meets_request:
        return False
    expected_modes = _get_expected_modes(episode)
    if not expected_modes:  # A stock base has no plan.
        return True
    if "executed_mode" not in info or not unknown_modes.isdisjoint(expected_modes):
        return None
    return info["executed_mode"] in expected_modes


def _get_expected_modes(episode: Episode) -> list[str]:
    """Return the allowed modes if the request constrains only the mode, and otherwise the plan's mode."""
    if episode.request is not None and not episode.request.has_penalties:
        return episode.allowed_modes
    return [episode.mode] if episode.mode else []
