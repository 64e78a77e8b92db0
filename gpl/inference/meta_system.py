"""An agent and its envs as a system of the meta-MDP. Training runs the same engine code as deployment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gpl.backbone import EncodedObservations
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.inference.state import EpisodeState
from gpl.meta.mdp import Option, OptionResult
from gpl.replanning.options import REPLAN_OPTIONS, SIGNALS
from gpl.rollout import Rollout
from gpl.task import EnvFactory

SUCCESS_REWARD = 100.0  # the value of one success, in backbone passes


@dataclass
class PendingEpisode:
    """An episode between its VLM pass and the meta-policy's decision."""

    task_index: int
    env: gym.Env
    rollout: Rollout[Episode]
    encoded: EncodedObservations = field(init=False)


class AgentSystem(ExitStack):
    """Implements `System` for an agent. Closing it closes its envs.

    Args:
        agent: An agent with a run.
        tasks: The env factories. Each episode samples one uniformly.
        price: The value of one success, in backbone passes.
    """

    signals: Sequence[str] = SIGNALS

    def __init__(self, agent: Agent, tasks: Sequence[EnvFactory], price: float = SUCCESS_REWARD) -> None:
        super().__init__()
        self.agent = agent
        self.tasks = tasks
        self.options: Sequence[Option] = [
            Option(str(option), option.relative_cost / price) for option in REPLAN_OPTIONS
        ]
        self._idle_envs: list[list[gym.Env]] = [[] for _ in tasks]

    def begin(self, seed: int) -> PendingEpisode:
        """Start an episode in an idle env, or in a new one."""
        rng = np.random.default_rng(seed)
        task_index = int(rng.integers(len(self.tasks)))
        idle_envs = self._idle_envs[task_index]
        make_env = self.tasks[task_index]
        env = idle_envs.pop() if idle_envs else self.enter_context(make_env())
        rollout = Rollout.from_env(env, seed, self.agent.start_env_episode)
        return PendingEpisode(task_index, env, rollout)

    def sense(self, episodes: Sequence[PendingEpisode]) -> Float[np.ndarray, "episode signal"]:
        """Run the VLM on the current observations, and return the monitor's signals."""
        engine = self.agent.engine
        observations = [episode.rollout.observation for episode in episodes]
        states = _get_states(episodes)
        encoded = engine.encode_observations(observations, states, strict=False)
        for row, episode in enumerate(episodes):
            episode.encoded = encoded[[row]]
        return engine.compute_signals(encoded, states)

    def carry_out(self, episodes: Sequence[PendingEpisode], options: Sequence[int]) -> list[OptionResult]:
        """Apply each episode's option, and execute the resulting actions in its env."""
        encoded = EncodedObservations.from_parts([episode.encoded for episode in episodes])
        chunks = self.agent.engine.apply_options(encoded, _get_states(episodes), options)
        return [self._execute_chunk(episode, chunk) for episode, chunk in zip(episodes, chunks, strict=True)]

    def _execute_chunk(self, pending: PendingEpisode, chunk: Float[np.ndarray, "chunk action"]) -> OptionResult:
        rollout = pending.rollout
        episode = rollout.state
        has_ended = False
        for action in chunk[: episode.horizon]:
            if rollout.take_step(pending.env, action):
                has_ended = True
                self._idle_envs[pending.task_index].append(pending.env)
                break
        episode.advance(episode.horizon)
        reward = float(has_ended and rollout.success)
        return OptionResult(reward, has_ended, rollout.success)


def _get_states(episodes: Sequence[PendingEpisode]) -> list[EpisodeState]:
    agent_episodes = [pending.rollout.state for pending in episodes]
    return [episode.state for episode in agent_episodes]
