"""`record`: the demos of a task's scripted expert, as a LeRobot dataset."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import gymnasium as gym
import numpy as np

from gpl.data.collection import Frame, SceneDemos, check_mode_schedule, collect_demos, get_scripted_task
from gpl.data.spool import iter_spooled_demos
from gpl.errors import ConfigError, SimulatorConnectionError
from gpl.task import IMAGE, PLAN, TASK, EnvFactory, get_feature_names
from gpl.utils.argument_checks import RECORDED_ROBOT_TYPE, check_counts, check_dataset_output, check_fractions
from gpl.utils.progress import track_progress
from lerobot_policy_gpl.envs import make_env_factory

FIRST_DEMO_SEED = 1_000_000  # Evaluation starts at seed 0, so by default it never repeats a recorded scene.
SHIFTED_SEED_OFFSET = 500_000
DEFAULT_FPS = 10
SPOOL_HASH_LENGTH = 12

type Demo = list[Frame]


@dataclass(frozen=True)
class _RobotSpec:
    """An env's spaces and frame rate, which must be equal for all the tasks of a dataset, and its dimension names."""

    observation_space: gym.Space
    action_space: gym.Space
    fps: int
    feature_names: dict[str, list[str]] = field(compare=False)

    @classmethod
    def from_env(cls, env: gym.Env) -> Self:
        fps = env.metadata.get("render_fps", DEFAULT_FPS)
        return cls(env.observation_space, env.action_space, fps, get_feature_names(env))


@dataclass(frozen=True)
class _DemoGroup:
    """The demos of one task, with or without the shift. They are spooled in the subdirectory `name`."""

    name: str
    make_env: EnvFactory
    episode_count: int
    first_seed: int

    def iter_demos(self, spool_directory: Path, false_starts: float, modes: str) -> Iterator[Demo]:
        """Yield the demos that an earlier call spooled, and then collect the rest."""

        def collect_remaining(next_seed: int, spooled_count: int) -> Iterator[SceneDemos]:
            return collect_demos(self.make_env, self.episode_count, next_seed, false_starts, modes, spooled_count)

        return iter_spooled_demos(spool_directory / self.name, self.first_seed, collect_remaining)


def record(
    task: str | Sequence[str],
    episodes: int,
    out: str | Path,
    *,
    seed: int = FIRST_DEMO_SEED,
    shift: str | None = None,
    shifted: float = 0.25,
    false_starts: float = 0,
    modes: str = "turns",
    overwrite: bool = False,
) -> Path:
    """Write successful demos of each task's scripted expert as a LeRobot dataset.

    The dataset has a `mode` column and, for a single task, a `plan` column. The plans of different tasks have different
    meanings, so a dataset of several has none. After an interruption, the same call resumes from its last scene.

    Args:
        task: A task's name, or the names of several with the same cameras, state, action and frame rate.
        episodes: The number of demos of each task.
        out: The output directory. It appears only when the dataset is complete.
        seed: The seed of the first scene.
        shift: The name of a shift that every task has.
        shifted: The fraction of each task's demos that are under `shift`. They come last.
        false_starts: The fraction of demos whose first steps execute another mode.
        modes: How each demo's mode is chosen. With `turns` the modes alternate, with `pairs` every mode is shown on
            each scene, and with `habit` the task's `habit()` chooses.
        overwrite: Whether to replace an earlier recording in `out`.

    Returns:
        The absolute path of `out`.

    Raises:
        Refusal: If an argument is invalid, `out` holds other files, or a task cannot be recorded.
        SimulatorConnectionError: If the simulator is lost. The finished demos are kept for the next call.
    """
    check_counts(episodes, seed)
    modes = check_mode_schedule(modes)
    check_fractions(shifted=shifted, false_starts=false_starts)
    output_directory = Path(out).expanduser().resolve()
    task_names = [task] if isinstance(task, str) else list(task)
    shifted_count = 0 if shift is None else round(shifted * episodes)

    env_factories = []
    groups = []
    for index, name in enumerate(task_names):
        make_env = make_env_factory(name)
        make_shifted_env = make_env_factory(name, shift)
        env_factories.append(make_env)
        groups.append(_DemoGroup(f"{index}", make_env, episodes - shifted_count, seed))
        groups.append(_DemoGroup(f"{index}-shifted", make_shifted_env, shifted_count, seed + SHIFTED_SEED_OFFSET))
    check_dataset_output(output_directory, overwrite)
    robot = _get_common_robot(env_factories)
    _check_experts(env_factories, modes)

    arguments = [task_names, episodes, seed, shift, shifted_count, false_starts, modes]
    spool_directory = _get_spool_directory(output_directory, arguments)
    demos = chain.from_iterable(group.iter_demos(spool_directory, false_starts, modes) for group in groups)
    tracked_demos = track_progress(demos, f"Recording {', '.join(task_names)}", episodes * len(task_names))
    excluded_keys = {PLAN} if len(task_names) > 1 else set()

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory.parent, prefix=f".{output_directory.name}.") as staging_directory:
        staged_dataset = Path(staging_directory) / "new"
        _write_dataset(staged_dataset, tracked_demos, robot, excluded_keys)
        check_dataset_output(output_directory, overwrite)  # It may have changed during the recording.
        _replace_directory(output_directory, staged_dataset, backup_path=Path(staging_directory) / "old")
    shutil.rmtree(spool_directory)
    return output_directory


def _get_common_robot(env_factories: Sequence[EnvFactory]) -> _RobotSpec:
    """Return the robot that all the envs have, with the dimension names of the last."""
    robots = []
    for make_env in env_factories:
        with make_env() as env:
            robots.append(_RobotSpec.from_env(env))
    if not robots or any(robot != robots[0] for robot in robots):
        raise ConfigError("Name one task, or several with the same cameras, state, action and frame rate.")
    return robots[-1]


def _check_experts(env_factories: Sequence[EnvFactory], modes: str) -> None:
    """Raise `Refusal` unless every env has a scripted expert that supports the schedule `modes`."""
    for make_env in env_factories:
        with make_env() as env:
            get_scripted_task(env, modes)


def _get_spool_directory(output_directory: Path, arguments: list[Any]) -> Path:
    """Return a hidden sibling of `output_directory` whose name hashes `arguments`, so only an equal call resumes."""
    digest = sha256(json.dumps(arguments).encode()).hexdigest()
    return output_directory.with_name(f".{output_directory.name}.demos-{digest[:SPOOL_HASH_LENGTH]}")


def _write_dataset(root: Path, demos: Iterable[Demo], robot: _RobotSpec, excluded_keys: set[str]) -> None:
    # These imports are slow, so they run after the arguments have been checked.
    from datasets import disable_progress_bars
    from lerobot.datasets import LeRobotDataset

    disable_progress_bars()
    dataset = None
    try:
        for demo in demos:
            frames = [_drop_keys(frame, excluded_keys) for frame in demo]
            if dataset is None:
                dataset = LeRobotDataset.create(
                    "local/demos",
                    robot.fps,
                    _describe_features(frames[0], robot.feature_names),
                    root,
                    RECORDED_ROBOT_TYPE,
                    use_videos=False,  # Video compression would shift the colors of small objects.
                    video_backend="pyav",
                )
            for frame in frames:
                dataset.add_frame(frame)
            dataset.save_episode()
    except SimulatorConnectionError as error:
        message = f"{error}\nThe finished demos are kept. Repeat the command to resume."
        raise SimulatorConnectionError(message) from error
    finally:
        if dataset is not None:
            dataset.finalize()


def _drop_keys(frame: Frame, keys: set[str]) -> Frame:
    return {key: value for key, value in frame.items() if key not in keys}


def _describe_features(frame: Frame, feature_names: dict[str, list[str]]) -> dict[str, Any]:
    """Return LeRobot's description of each column of `frame`. LeRobot stores the task's text separately."""
    features = {}
    for key, value in frame.items():
        if key.startswith(IMAGE):
            features[key] = {"dtype": "image", "shape": value.shape, "names": ["height", "width", "channels"]}
        elif isinstance(value, np.ndarray):
            features[key] = {"dtype": str(value.dtype), "shape": value.shape, "names": feature_names.get(key)}
        elif key != TASK:
            features[key] = {"dtype": "string", "shape": (1,), "names": None}
    return features


def _replace_directory(destination: Path, source: Path, backup_path: Path) -> None:
    """Rename `source` to `destination`. If that is not empty, first rename it to `backup_path`."""
    if destination.exists() and any(destination.iterdir()):
        destination.rename(backup_path)
    destination.mkdir(exist_ok=True)
    source.replace(destination)
