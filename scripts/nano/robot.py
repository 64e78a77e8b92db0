"""Pretrain a nano for a simulator's robot, from `pi0-nano` and a recording of one of its tasks at `@small`.

    python scripts/nano/robot.py libero/two-bowls@small DATASET --out BASE

Besides the actions, the model regresses each mode's plan, as a substitute for a real VLM's web pretraining. The first
frames of additional scenes give that more data. Repeat the command to resume.
"""

import argparse
from io import BytesIO
from itertools import batched
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from corpus import (
    FIRST_SEED,
    NAMING_COLUMN,
    POSITION_SCALE,
    SCENE_COLUMN,
    UNPERTURBED_COLUMN,
    Columns,
    Corpus,
    concatenate_columns,
    stack_frames,
)
from jaxtyping import Float, UInt8
from pretrain import pretrain_nano

from gpl.data.table import FrameTable, encode_categories
from gpl.rollout import add_task_text
from gpl.task import ACTION, MODE, PLAN, STATE, TASK, ScriptedTask
from gpl.utils.files import write_atomically
from gpl.utils.progress import track_progress
from lerobot_policy_gpl.backbones.nano import BUNDLED_BASE_PATHS
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.envs import make_env_factory

DEFAULT_STEP_COUNT = 3000
DEFAULT_FIRST_FRAME_COUNT = 800
FIRST_FRAME_FRACTION = 0.3  # of a batch
IMAGE_BATCH_SIZE = 512
MAX_LOW_RATE_FPS = 10
LOW_RATE_ACTION_HORIZON = 2
HIGH_RATE_ACTION_HORIZON = 4


def pretrain_robot_nano(
    task: str, dataset: Path, output_directory: Path, step_count: int, first_frame_count: int
) -> None:
    """Train `pi0-nano` on another robot, and write the new base.

    Args:
        task: The task's name, with the suffix `@small`.
        dataset: A recording of `task`.
        output_directory: The new base's directory. The first frames are cached in a file beside it.
        step_count: The number of training steps.
        first_frame_count: The number of additional scenes.
    """
    demo_columns = _read_demos(dataset)
    cache_path = output_directory.with_name(f"{output_directory.name}-openings.npz")
    first_frame_columns = _load_or_collect_first_frames(task, first_frame_count, cache_path)
    corpus = _build_corpus(demo_columns, first_frame_columns)

    make_env = make_env_factory(task)
    with make_env() as env:
        is_low_rate = env.metadata["render_fps"] <= MAX_LOW_RATE_FPS
    action_horizon = LOW_RATE_ACTION_HORIZON if is_low_rate else HIGH_RATE_ACTION_HORIZON
    pretrain_nano("pi0", corpus, output_directory, step_count, BUNDLED_BASE_PATHS["pi0-nano"], action_horizon)


def _build_corpus(demo_columns: Columns, first_frame_columns: Columns) -> Corpus:
    columns = concatenate_columns([demo_columns, first_frame_columns])
    columns[NAMING_COLUMN] = columns[TASK]
    frame_count = len(columns[STATE])
    targets = np.column_stack([columns[PLAN].reshape(frame_count, -1), columns[STATE]])
    target_scales = np.nanstd(targets, axis=0).clip(min=POSITION_SCALE)
    positions = (targets - np.nanmean(targets, axis=0)) / target_scales

    frame_counts = [len(demo_columns[STATE]), len(first_frame_columns[STATE])]
    batch_fractions = np.array([1 - FIRST_FRAME_FRACTION, FIRST_FRAME_FRACTION])
    sampling_weights = np.repeat(batch_fractions / frame_counts, frame_counts)
    return Corpus(columns, positions, sampling_weights, angle_mask=np.zeros(frame_count, bool))


def _read_demos(dataset: Path) -> Columns:
    demos = LeRobotDemos(dataset)
    table = FrameTable(demos)
    (camera,) = demos.cameras
    return {
        camera: _read_images(demos, camera, len(table)),
        STATE: table.state,
        ACTION: table.action,
        PLAN: _get_plans_by_mode(table),
        TASK: np.array(table.tasks)[table.task],
        SCENE_COLUMN: table.episode,
        UNPERTURBED_COLUMN: np.ones(len(table), bool),
    }


def _read_images(demos: LeRobotDemos, camera: str, frame_count: int) -> UInt8[np.ndarray, "frame height width 3"]:
    batches = []
    for rows in batched(range(frame_count), IMAGE_BATCH_SIZE):
        images = demos.read_images(rows, [camera])[camera]
        batches.append((images * 255).round().byte())
    return torch.cat(batches).permute(0, 2, 3, 1).numpy()


def _get_plans_by_mode(table: FrameTable) -> Float[np.ndarray, "frame mode plan"]:
    """Return each frame's plan at its mode's index. The other modes' plans are not recorded, so they are NaN."""
    mode_names, mode_indices = encode_categories(table.get_column(MODE))
    recorded_plans = table.get_vectors(PLAN)
    frame_count, plan_size = recorded_plans.shape
    plans = np.full((frame_count, len(mode_names), plan_size), np.nan, np.float32)
    plans[np.arange(frame_count), mode_indices] = recorded_plans
    return plans


def _load_or_collect_first_frames(task: str, scene_count: int, cache_path: Path) -> Columns:
    if not cache_path.exists():
        columns: dict[str, Any] = _collect_first_frames(task, scene_count)
        buffer = BytesIO()
        np.savez(buffer, allow_pickle=False, **columns)
        write_atomically(cache_path, buffer.getvalue())
    return dict(np.load(cache_path))


def _collect_first_frames(task: str, scene_count: int) -> Columns:
    """Return the first frame of each scene, with the plans of all its modes."""
    frames = []
    make_env = make_env_factory(task)
    with make_env() as env:
        scripted_task = cast(ScriptedTask, env.unwrapped)
        modes = sorted(scripted_task.modes)
        for seed in track_progress(range(FIRST_SEED, FIRST_SEED + scene_count), "Rendering first frames"):
            observation, _ = env.reset(seed=seed)
            frame = {
                **add_task_text(env, observation),
                PLAN: [scripted_task.plan(mode) for mode in modes],
                ACTION: scripted_task.expert(modes[seed % len(modes)]),
                SCENE_COLUMN: seed,
                UNPERTURBED_COLUMN: False,
            }
            frames.append(frame)
    return stack_frames(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", help="the task's name, with the suffix @small")
    parser.add_argument("dataset", type=Path, help="a recording of the task")
    parser.add_argument("--out", type=Path, required=True, help="the new base's directory")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEP_COUNT, help="the number of training steps")
    parser.add_argument(
        "--openings", type=int, default=DEFAULT_FIRST_FRAME_COUNT, help="the number of first frames of other scenes"
    )
    args = parser.parse_args()
    pretrain_robot_nano(args.task, args.dataset, args.out, args.steps, args.openings)


if __name__ == "__main__":
    main()
