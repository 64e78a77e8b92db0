"""`Agent`: the public interface to a policy. Evaluation, the servers and the LeRobot plugin all use it."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gpl.backbone import Backbone
from gpl.data.robot import RobotInterface
from gpl.data.trajectory import Trajectory
from gpl.errors import SimulatorError, UsageError
from gpl.inference.alarm import Alarm
from gpl.inference.denoising import ChunkSampler
from gpl.inference.engine import InferenceEngine
from gpl.inference.episode import Episode
from gpl.inference.state import EpisodeRngs, EpisodeState
from gpl.inference.store_stack import StoreStack
from gpl.models.heads import VelocityTransform
from gpl.outcomes.store import OutcomeStore
from gpl.requests.constraint import PlanConstraint
from gpl.requests.context import PlanClassifier
from gpl.requests.parser import RequestLike, compile_requests, list_requests
from gpl.requests.types import Request
from gpl.runs.run import Run
from gpl.settings import Settings
from gpl.task import Observation
from gpl.utils.validation import check_minimum

RANDOM_SEED_BITS = 63


@dataclass(frozen=True)
class Draws:
    """Sampled plans in the dataset's units, and the name of each one's mode."""

    plans: Float[np.ndarray, "k plan"]
    modes: list[str]


class Agent:
    """A frozen base with a run's planner and executor. `load` and `fit` create it.

    Args:
        backbone: The base.
        interface: The robot's cameras and units.
        run: The fitted run, or None for the stock policy.
        settings: The inference settings, or None for the defaults.

    Raises:
        Refusal: If `settings` names an unknown scorer, or a meta-policy that cannot be loaded.
    """

    def __init__(
        self, backbone: Backbone, interface: RobotInterface, run: Run | None = None, settings: Settings | None = None
    ) -> None:
        self.engine = InferenceEngine(backbone, interface, run, settings or Settings())

    @property
    def backbone(self) -> Backbone:
        """The frozen base."""
        return self.engine.backbone

    @property
    def interface(self) -> RobotInterface:
        """The robot's cameras and units."""
        return self.engine.interface

    @property
    def run(self) -> Run | None:
        """The fitted run, or None for the stock policy."""
        return self.engine.run

    @property
    def fitted(self) -> Run:
        """The fitted run. For the stock policy, this raises `UsageError`."""
        return self.engine.fitted

    @property
    def modes(self) -> tuple[str, ...]:
        """The names of the run's modes. The stock policy has none."""
        return self.engine.mode_names

    @property
    def request(self) -> PlanConstraint | None:
        """The compiled result of `steer`."""
        return self.engine.default_request

    @property
    def classes(self) -> Mapping[str, PlanClassifier]:
        """The classifiers that `learn` has fitted, by class name."""
        return self.engine.classes

    @property
    def settings(self) -> Settings:
        """The inference settings. Assigning them affects running episodes too."""
        return self.engine.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.engine.apply_settings(settings)

    @property
    def alarm(self) -> Alarm | None:
        """The failure alarm, which `load` reads from a calibrated run. Assigning None disables it."""
        return self.engine.alarm

    @alarm.setter
    def alarm(self, alarm: Alarm | None) -> None:
        if alarm is not None and alarm.run != self.fitted.id:
            raise UsageError(f"The alarm was calibrated for the run {alarm.run}, and this is {self.fitted.id}.")
        self.engine.alarm = alarm

    @property
    def outcomes(self) -> OutcomeStore | None:
        """The outcome store, while the agent is adapting."""
        return self.engine.outcomes

    @outcomes.setter
    def outcomes(self, store: OutcomeStore | None) -> None:
        self.engine.stores = StoreStack([] if store is None else [store])

    def steer(self, request: RequestLike = None, *more: str | Request) -> None:
        """Set the request of all episodes that have none. Running episodes apply it at their next action.

        Args:
            request: A request or a list of requests. None removes the current one.
            *more: Further requests. A plan must satisfy all of them.

        Raises:
            Refusal: If a request is invalid, or the agent is a stock base.
        """
        requests = [*list_requests(request), *more]
        constraint = compile_requests(requests, self.engine.request_context) if requests else None
        self.engine.default_request = constraint

    def learn(self, examples: Mapping[str, Sequence[Trajectory]]) -> None:
        """Fit a classifier of plans, so that a request can name its classes as it names modes.

        Args:
            examples: Episodes of at least two classes, by class name.

        Raises:
            Refusal: If a class is empty or has a mode's name, or an episode resembles no mode's demos.
        """
        self.engine.classes = self.engine.request_context.with_classes(examples).classes

    def describe(self, descriptions: Mapping[str, str]) -> None:
        """Give modes or classes descriptions, which later free-text requests are matched to.

        Args:
            descriptions: A few words for each name, such as `{"mode-1": "grasp the mug by its handle"}`.

        Raises:
            Refusal: If a name is unknown, a description is not text, or the agent is a stock base.
        """
        self.engine.descriptions = self.engine.request_context.with_descriptions(descriptions).descriptions

    def variant(self, request: RequestLike = None, **settings: Any) -> "Agent":
        """Return an agent that shares this one's weights, classes and descriptions, and its open outcome store.

        Args:
            request: Its request. This agent's is not inherited.
            **settings: The fields of `Settings` to override.
        """
        agent = self.copy_with_settings(**settings)
        agent.steer(request)
        return agent

    def copy_with_settings(self, **settings: Any) -> "Agent":
        """Return a `variant` that keeps this agent's request.

        Args:
            **settings: The fields of `Settings` to override.
        """
        agent = copy(self)
        agent.engine = copy(self.engine)
        agent.engine.stores = StoreStack(self.engine.stores.list_stores())
        agent.settings = replace(self.settings, **settings)
        return agent

    @contextmanager
    def adapting(self, path: str | Path) -> Iterator[OutcomeStore]:
        """Inside this context, weight the modes by the outcomes in a file, and record new plans there.

        Several threads may each be inside their own context. A thread that is in none uses another thread's file.

        Args:
            path: The outcome file. It is created if it does not exist.

        Raises:
            Refusal: If the file cannot be opened or belongs to another run, or the agent is a stock base.
        """
        with OutcomeStore(path, self.fitted.id) as store:
            self.engine.stores.push_store(store)
            yield store

    def warm_up(self, batch_size: int = 1, prompt_lengths: Collection[int] | None = None) -> None:
        """Compile and capture the passes of the current settings now. On the eager path this does nothing.

        Args:
            batch_size: The maximum number of observations in one pass.
            prompt_lengths: The padded prompt lengths to prepare for. The default covers every task text.

        Raises:
            ConfigError: If `batch_size` is below 1.
        """
        check_minimum(1, batch_size=batch_size)
        if not self.backbone.runner.is_eager:
            self.engine.warm_up(batch_size, prompt_lengths or self.backbone.prompt_lengths)

    def episode(self, seed: int | None = None, *, is_recorded: bool = True) -> Episode:
        """Start an episode.

        Args:
            seed: The seed of its plans and actions. None selects a random one.
            is_recorded: Whether its plans are added to the outcome store, while one is open.
        """
        if seed is None:
            seed = secrets.randbits(RANDOM_SEED_BITS)
        return Episode(self.engine, EpisodeState(EpisodeRngs.from_seed(seed), is_recorded))

    def start_env_episode(self, env: gym.Env, seed: int) -> Episode:
        """Return `episode(seed)`, or raise `SimulatorError` if `env` takes actions of another shape."""
        action_size = len(self.interface.action)
        if env.action_space.shape != (action_size,):
            raise SimulatorError(
                f"The task takes actions of shape {env.action_space.shape}, but the policy gives {action_size} values."
            )
        return self.episode(seed)

    def start_warm_up_episode(self) -> Episode:
        """Start an episode for synthetic observations: its units are not checked, and its plans are not recorded."""
        state = EpisodeState(EpisodeRngs.from_seed(0), is_recorded=False, checks_units=False)
        return Episode(self.engine, state)

    def draw(self, observation: Observation, k: int = 16, seed: int | None = None) -> Draws:
        """Sample plans for a scene. They are steered toward the request, but not filtered by it.

        Args:
            observation: The scene.
            k: The number of plans.
            seed: The seed of the samples. None selects a random one.

        Raises:
            Refusal: If `observation` or `k` is invalid, or the agent is a stock base.
        """
        samples = self.engine.sample_plans(observation, self.episode(seed).state, k)
        mode_names = [self.modes[mode] for mode in samples.modes.tolist()]
        return Draws(samples.plans.numpy(), mode_names)

    def act(
        self, observations: Sequence[Observation], episodes: Sequence[Episode], strict: bool = True
    ) -> list[np.ndarray]:
        """Return the next action of each env. The episodes that need a backbone pass share one.

        Args:
            observations: Each env's observation.
            episodes: Each env's episode.
            strict: Whether to raise if no sampled plan satisfies a request. Otherwise the episode executes another
                plan, and its `meets_request` is false.

        Raises:
            Refusal: If an observation is invalid or a request is not satisfied. All of `episodes` and the outcome
                store are then unchanged.
        """
        states = [episode.state for episode in episodes]
        return self.engine.select_actions(observations, states, strict)

    def predict_chunks(
        self,
        observations: Sequence[Observation],
        episodes: Sequence[Episode],
        strict: bool = True,
        guide: VelocityTransform | None = None,
    ) -> Float[np.ndarray, "batch chunk action"]:
        """Run one backbone pass, and return a chunk of actions for each episode. It raises as `act` does.

        The caller executes `episode.horizon` actions of each chunk, and counts them with `episode.advance`.

        Args:
            observations: Each env's observation.
            episodes: Each env's episode.
            strict: As in `act`.
            guide: A transformation of the normalized actions' velocity, such as real-time chunking's.
        """
        states = [episode.state for episode in episodes]
        return self.engine.predict_chunks(observations, states, strict, guide)

    def make_chunk_sampler(self, is_guided: bool = False) -> ChunkSampler:
        """Return the sampler for the current settings. `is_guided` is whether it will be given a `guide`."""
        return self.engine.make_chunk_sampler(is_guided)

    def get_camera_keys(self) -> list[str]:
        """Return the keys of the cameras that are used, in the order of their tokens in a context."""
        return self.interface.order_cameras(self.backbone.spec.slots)
