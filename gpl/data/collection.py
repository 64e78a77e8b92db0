"""Collecting demos from a task's scripted expert."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium as gym
import numpy as np

from gpl.errors import ConfigError, SimulatorError
from gpl.rollout import roll_out
from gpl.task import ACTION, MODE, PLAN, EnvFactory, Observation, ScriptedTask, get_action_noise_std, get_habit
from gpl.utils.validation import match_choice

type Frame = dict[str, Any]

MODE_SCHEDULES = ("turns", "pairs", "habit")
MAX_CONSECUTIVE_FAILURES = 50
MAX_FALSE_START_STEPS = 5


@dataclass(frozen=True)
class SceneDemos:
    """The demos of one scene, and the seed that the env was reset with."""

    scene_seed: int
    demos: list[list[Frame]]


def check_mode_schedule(modes: str) -> str:
    """Return the member of `MODE_SCHEDULES` that `modes` names, or raise `ConfigError`."""
    return match_choice(modes, MODE_SCHEDULES, "way to choose modes")


def get_scripted_task(env: gym.Env, mode_schedule: str) -> ScriptedTask:
    """Return the unwrapped env, after checking that its expert can be recorded.

    Args:
        env: The env.
        mode_schedule: One of `MODE_SCHEDULES`.

    Raises:
        SimulatorError: If the env has no scripted expert, or its action space is not a `Box`.
        ConfigError: If `mode_schedule` is "habit" and the env has no `habit` method.
    """
    task = env.unwrapped
    has_box_actions = isinstance(env.action_space, gym.spaces.Box)
    if not isinstance(task, ScriptedTask) or not has_box_actions:
        raise SimulatorError("This task has no scripted expert to record. See docs/tasks.md for the required methods.")
    if mode_schedule == "habit" and get_habit(env) is None:
        raise ConfigError("This task has no habit() method, which `--modes habit` requires. Use `turns` or `pairs`.")
    return task


def collect_demos(
    make_env: EnvFactory,
    episode_count: int,
    first_seed: int,
    false_start_fraction: float = 0,
    mode_schedule: str = "turns",
    collected_count: int = 0,
) -> Iterator[SceneDemos]:
    """Run a task's scripted expert on consecutive scenes, and yield its successful demos.

    Args:
        make_env: Creates the env.
        episode_count: The total number of demos, including `collected_count`.
        first_seed: The seed of the first scene.
        false_start_fraction: The fraction of demos whose first steps execute another mode. They train a policy to
            follow a change of request.
        mode_schedule: "turns" cycles through the modes, "pairs" demonstrates every mode in each scene, and "habit"
            takes the mode that the env's `habit` method returns for the scene.
        collected_count: The number of demos that an interrupted collection has already made.

    Yields:
        The demos of each scene in which the expert succeeded at every scheduled mode.

    Raises:
        SimulatorError: If the expert fails in `MAX_CONSECUTIVE_FAILURES` consecutive scenes.
    """
    collector = _DemoCollector(
        episode_count=episode_count,
        false_start_fraction=false_start_fraction,
        mode_schedule=mode_schedule,
        collected_count=collected_count,
    )
    return collector.iter_scene_demos(make_env, first_seed)


@dataclass
class _Demonstrator:
    """Records the expert's action and executes a noisy one, so that the demos include recoveries from errors."""

    task: ScriptedTask
    mode: str
    rng: np.random.Generator
    noise_std: np.ndarray
    false_start_mode: str
    false_start_step_count: int  # the initial steps at which `false_start_mode` is executed
    frames: list[Frame] = field(default_factory=list)

    def select_action(self, observation: Observation) -> np.ndarray:
        is_false_start = len(self.frames) < self.false_start_step_count
        action = self.task.expert(self.mode)
        plan = self.task.plan(self.mode)
        self.frames.append({**observation, ACTION: action, PLAN: plan, MODE: self.mode})
        if is_false_start:
            action = self.task.expert(self.false_start_mode)
        return action + self.rng.normal(0, self.noise_std)


def _select_actions(observations: list[Observation], demonstrators: list[_Demonstrator]) -> list[np.ndarray]:
    (observation,) = observations
    (demonstrator,) = demonstrators
    return [demonstrator.select_action(observation)]


@dataclass
class _DemoCollector:
    """The state of `collect_demos`. It relies on `roll_out` to request a seed only after yielding the last episode."""

    episode_count: int
    false_start_fraction: float
    mode_schedule: str
    collected_count: int
    demos_per_scene: int = 1
    current_demos: list[list[Frame]] = field(default_factory=list)  # of the current scene
    has_scene_failed: bool = False

    def iter_scene_demos(self, make_env: EnvFactory, first_seed: int) -> Iterator[SceneDemos]:
        failure_count = 0
        seeds = self._iter_seeds(first_seed)
        for rollout in roll_out(make_env, seeds, self._make_demonstrator, _select_actions):
            mode = rollout.state.mode
            executed_mode = rollout.info.get("executed_mode", mode)
            self.has_scene_failed = not rollout.success or executed_mode != mode
            if self.has_scene_failed:
                failure_count += 1
            else:
                self.current_demos.append(rollout.state.frames)

            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise SimulatorError(
                    f"The expert failed {failure_count} consecutive times at mode {mode!r}, so it cannot be recorded."
                )
            if len(self.current_demos) == self.demos_per_scene:
                remaining_count = self.episode_count - self.collected_count
                self.collected_count += self.demos_per_scene
                failure_count = 0
                yield SceneDemos(rollout.seed, self.current_demos[:remaining_count])

    def _iter_seeds(self, first_seed: int) -> Iterator[int]:
        """Yield consecutive seeds, repeating each until its scene has all of its demos or has failed."""
        seed = first_seed
        while self.collected_count < self.episode_count:
            self.current_demos = []
            yield seed
            while not self.has_scene_failed and len(self.current_demos) < self.demos_per_scene:
                yield seed
            seed += 1

    def _make_demonstrator(self, env: gym.Env, seed: int) -> _Demonstrator:
        task = get_scripted_task(env, self.mode_schedule)
        if self.mode_schedule == "pairs":
            self.demos_per_scene = len(task.modes)
        mode = self._choose_mode(task)

        rng = np.random.default_rng([seed, 1 + len(self.current_demos)])
        other_modes = [name for name in task.modes if name != mode]
        false_start_mode = str(rng.choice(other_modes or [mode]))
        step_count = 1 + int(rng.integers(MAX_FALSE_START_STEPS))
        has_false_start = rng.random() < self.false_start_fraction

        return _Demonstrator(
            task=task,
            mode=mode,
            rng=rng,
            noise_std=get_action_noise_std(env),
            false_start_mode=false_start_mode,
            false_start_step_count=step_count if has_false_start else 0,
        )

    def _choose_mode(self, task: ScriptedTask) -> str:
        if self.mode_schedule == "habit":
            return cast(Any, task).habit()
        demo_index = self.collected_count + len(self.current_demos)
        return task.modes[demo_index % len(task.modes)]
