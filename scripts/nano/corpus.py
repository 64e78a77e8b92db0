"""Collect the corpus that the nano bases are pretrained on. Each part takes about a minute.

    python scripts/nano/corpus.py DIRECTORY [PART ...]

It covers every tabletop task, with generic instructions and with instructions that name a mode. Under a shift, each
mode is attempted equally often, and failures are stored like successes, with no label. So a base learns a shift's
geometry, but not which mode succeeds.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float, Int

from gpl.rollout import roll_out
from gpl.task import ACTION, STATE, TASK, Observation, get_camera_keys
from gpl_tasks import TABLETOP_STEP_LIMITS
from gpl_tasks.tabletop import Tabletop

# The corpus's columns, besides the observation and the action.
SCENE_COLUMN = "scene"  # the episode's seed
NAMING_COLUMN = "naming"  # the instruction that names the mode
LANDMARKS_COLUMN = "landmarks"
UNPERTURBED_COLUMN = "course_kept"  # whether the next frame results from this frame's action, with small noise only

# The first frames of `grasp-angle`. In later frames the wrist reveals the block's yaw, so they do not train vision.
FIRST_FRAMES_PART = "openings"
PARTS = [*TABLETOP_STEP_LIMITS, FIRST_FRAMES_PART]
FIRST_SEED = 2_000_000  # Far from the seeds that `gpl record` and `gpl eval` use by default.
SEEDS_PER_PART = 100_000
FRAMES_PER_TASK = 50_000
FIRST_FRAME_COUNT = FRAMES_PER_TASK // 2
FIRST_FRAME_WEIGHT = 5.0  # in sampling, relative to another frame

SHIFT_PROBABILITY = 0.3
SHIFTED_STEP_LIMIT = 20
MAX_DISTURBANCE_STEP = 5
# Two are invisible, one mixes other shifts, and one changes only the camera.
EXCLUDED_SHIFTS = ("left-unreliable", "left-forbidden", "disturbed", "camera-bumped")

# Standard deviations, in the action's units.
NOISE_STD = 0.06
PERTURBATION_STD = 0.7
NOISE_SCALES = np.array([1, 1, 1, 1, 0.8])  # for each action dimension
PERTURBATION_PROBABILITY_RANGE = (0.05, 0.35)  # for each step
FALSE_START_PROBABILITY = 0.2
MAX_FALSE_START_STEPS = 6

LANDMARK_COUNT = 9
ANGLE_LANDMARK_INDEX = 6
HIDDEN_FLAG = 0.05  # appended to the landmarks while the targets are hidden
POSITION_SCALE = 0.05  # meters
STATE_SCALES = np.array([POSITION_SCALE, POSITION_SCALE, POSITION_SCALE, 1, POSITION_SCALE], np.float32)

type Frame = dict[str, Any]
type Columns = dict[str, np.ndarray]


@dataclass
class NoisyExpert:
    """Records the expert's actions and executes perturbed ones, so that a base learns to recover from errors.

    Attributes:
        task: The env.
        rng: The source of the noise.
        mode: The mode whose actions are recorded.
        false_start_mode: The mode that is executed during the first `false_start_steps` steps.
        false_start_steps: The length of the false start, or 0.
        perturbation_probability: The probability that a step's noise has `PERTURBATION_STD` and not `NOISE_STD`.
        frames: The frames recorded so far.
    """

    task: Tabletop
    rng: np.random.Generator
    mode: str
    false_start_mode: str
    false_start_steps: int
    perturbation_probability: float
    frames: list[Frame] = field(default_factory=list)

    @classmethod
    def from_task(cls, task: Tabletop, rng: np.random.Generator) -> Self:
        """Sample the modes and the noise level of one episode."""
        mode, false_start_mode = rng.permutation(task.modes)[:2]
        perturbation_probability = rng.uniform(*PERTURBATION_PROBABILITY_RANGE)
        step_count = int(rng.integers(1, MAX_FALSE_START_STEPS + 1))
        has_false_start = rng.random() < FALSE_START_PROBABILITY
        false_start_steps = step_count if has_false_start else 0
        return cls(task, rng, mode, false_start_mode, false_start_steps, perturbation_probability)

    def select_action(self, observation: Observation) -> np.ndarray:
        """Record a frame, and return the action to execute."""
        expert_action = self.task.expert(self.mode)
        is_false_start = self.task.steps < self.false_start_steps
        is_perturbed = self.rng.random() < self.perturbation_probability
        mode_instruction = self.task.instructions[self.mode]
        frame = {
            **observation,
            ACTION: expert_action,
            # Only an instruction that names the mode explains the change of mode after a false start.
            TASK: mode_instruction if self.false_start_steps else self.task.task_description,
            NAMING_COLUMN: mode_instruction,
            LANDMARKS_COLUMN: _get_visible_landmarks(self.task),
            UNPERTURBED_COLUMN: not (is_false_start or is_perturbed),
        }
        self.frames.append(frame)

        noise_std = PERTURBATION_STD if is_perturbed else NOISE_STD
        noise = self.rng.normal(0, noise_std, len(NOISE_SCALES)) * NOISE_SCALES
        executed_action = self.task.expert(self.false_start_mode) if is_false_start else expert_action
        return executed_action + noise


@dataclass
class Corpus:
    """The frames to pretrain on.

    Attributes:
        columns: One row for each frame, sorted by `SCENE_COLUMN`.
        positions: The VLM's regression targets, at about unit scale. An unknown value is NaN.
        sampling_weights: Each frame's relative probability in a batch.
        angle_mask: The frames in which the landmark `ANGLE_LANDMARK_INDEX` has an additional loss term.
    """

    columns: Columns
    positions: Float[np.ndarray, "frame position"]
    sampling_weights: Float[np.ndarray, "frame"]
    angle_mask: Bool[np.ndarray, "frame"]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read every part that this script wrote to `directory`."""
        columns = concatenate_columns([np.load(directory / f"{part}.npz") for part in PARTS])
        is_first_frame = columns[SCENE_COLUMN] >= _get_first_seed(FIRST_FRAMES_PART)
        landmarks = columns[LANDMARKS_COLUMN] / POSITION_SCALE
        states = columns[STATE] / STATE_SCALES
        sampling_weights = np.where(is_first_frame, FIRST_FRAME_WEIGHT, 1.0)
        return cls(columns, np.column_stack([landmarks, states]), sampling_weights, is_first_frame)

    @property
    def camera(self) -> str:
        """The key of the only camera."""
        (camera,) = get_camera_keys(self.columns)
        return camera

    @cached_property
    def _last_rows(self) -> Int[np.ndarray, "frame"]:
        """For each frame, the row of its episode's last frame."""
        scenes = self.columns[SCENE_COLUMN]
        return np.searchsorted(scenes, scenes, side="right") - 1

    def get_action_chunks(
        self, rows: Int[np.ndarray, "batch"], length: int
    ) -> tuple[Float[np.ndarray, "batch length action"], Float[np.ndarray, "batch length"]]:
        """Return the actions from each of `rows` on, and a mask of those that no perturbation precedes.

        A chunk that extends past its episode repeats the last action.
        """
        chunk_rows = np.minimum(rows[:, None] + np.arange(length), self._last_rows[rows, None])
        is_unperturbed = self.columns[UNPERTURBED_COLUMN][chunk_rows[:, :-1]]
        follows_unperturbed_step = np.column_stack([np.ones(len(rows)), is_unperturbed])
        valid_mask = follows_unperturbed_step.cumprod(axis=1, dtype=np.float32)
        return self.columns[ACTION][chunk_rows], valid_mask


def stack_frames(frames: Sequence[Frame]) -> Columns:
    """Return one array for each key of `frames`."""
    return {key: np.stack([frame[key] for frame in frames]) for key in frames[0]}


def concatenate_columns(parts: Sequence[Columns]) -> Columns:
    """Return the rows of all `parts`, under the keys of the first."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def collect_part(part: str) -> Columns:
    """Run the noisy expert for one member of `PARTS`, and return its frames."""
    first_seed = _get_first_seed(part)
    rng = np.random.default_rng(first_seed)
    if part == FIRST_FRAMES_PART:
        seeds = range(first_seed, first_seed + FIRST_FRAME_COUNT)
        frames = _iter_episode_frames("grasp-angle", seeds, rng, max_episode_steps=1)
        return stack_frames([frame | {UNPERTURBED_COLUMN: False} for frame in frames])
    frames = _iter_task_frames(part, first_seed, rng)
    return stack_frames(list(islice(frames, FRAMES_PER_TASK)))


def _get_first_seed(part: str) -> int:
    return FIRST_SEED + SEEDS_PER_PART * PARTS.index(part)


def _get_visible_landmarks(task: Tabletop) -> Float[np.ndarray, "landmark"]:
    """Return `LANDMARK_COUNT` landmarks, which are NaN while the targets are hidden, and then a flag for that."""
    if task.shift == "hidden" and task.steps >= task.when:
        return np.array([*np.full(LANDMARK_COUNT, np.nan), HIDDEN_FLAG], np.float32)
    landmarks = np.pad(task.landmarks(), (0, LANDMARK_COUNT))[:LANDMARK_COUNT]
    return np.array([*landmarks, 0], np.float32)


def _list_training_shifts(task_name: str) -> list[str]:
    with gym.make(f"gpl/{task_name}") as env:
        shifts = env.get_wrapper_attr("shifts")
    # Only `two-cubes` has another target to switch to when one is removed.
    excluded_shifts = EXCLUDED_SHIFTS if task_name == "two-cubes" else (*EXCLUDED_SHIFTS, "removed")
    return [shift for shift in shifts if shift not in excluded_shifts]


def _iter_task_frames(task_name: str, first_seed: int, rng: np.random.Generator) -> Iterator[Frame]:
    """Yield the frames of an unbounded number of episodes, of which `SHIFT_PROBABILITY` are under a shift."""
    shifts = _list_training_shifts(task_name)
    for seed in count(first_seed):
        options: dict[str, Any] = {}
        if shifts and rng.random() < SHIFT_PROBABILITY:
            options["shift"] = rng.choice(shifts)
            options["when"] = rng.integers(1, MAX_DISTURBANCE_STEP + 1)
            options["max_episode_steps"] = SHIFTED_STEP_LIMIT
        yield from _iter_episode_frames(task_name, [seed], rng, **options)


def _iter_episode_frames(
    task_name: str, seeds: Iterable[int], rng: np.random.Generator, **options: Any
) -> Iterator[Frame]:
    """Yield the frames of one episode for each seed, in an env that `gym.make` constructs with `options`."""

    def make_expert(env: gym.Env, seed: int) -> NoisyExpert:
        return NoisyExpert.from_task(cast(Tabletop, env.unwrapped), rng)

    def select_actions(observations: list[Observation], experts: list[NoisyExpert]) -> list[np.ndarray]:
        return [experts[0].select_action(observations[0])]

    make_env = partial(gym.make, f"gpl/{task_name}", disable_env_checker=True, **options)
    for rollout in roll_out(make_env, seeds, make_expert, select_actions):
        for frame in rollout.state.frames:
            yield frame | {SCENE_COLUMN: rollout.seed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the output directory, with one file for each part")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for part in args.parts or PARTS:
        columns: dict[str, Any] = collect_part(part)
        np.savez(args.directory / f"{part}.npz", allow_pickle=False, **columns)


if __name__ == "__main__":
    main()
