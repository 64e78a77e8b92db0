"""An evaluation of several tasks and requests. Each episode is stored, so it can be resumed and distributed.

An arm is one of the conditions that are compared: the stock base, the run with no request, or the run with a request.

    DIR/suite.json                  the configuration
    DIR/episodes/HASH/SEED.json     one episode's result; HASH identifies the task and the arm
    DIR/episodes/HASH/SEED.webp     its video, for the first `VIDEO_COUNT` seeds
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gpl.errors import StorageError
from gpl.evaluation.closed_loop import EpisodeResult, Evaluation, iter_results
from gpl.evaluation.statistics import PairedDifference
from gpl.inference.agent import Agent
from gpl.nn import distributed
from gpl.task import EnvFactory, Observation
from gpl.utils.files import check_writable, write_atomically
from gpl.utils.progress import track_progress

SUITE_FORMAT = 1
SUITE_FILE = "suite.json"
STOCK_ARM = "stock base"
UNSTEERED_ARM = "no request"
POOLED_TASK = "all tasks"
VIDEO_COUNT = 2  # For each task and arm.
HASH_LENGTH = 16  # Hexadecimal digits.

_RESULT_ADAPTER = TypeAdapter(EpisodeResult)

type VideoEncoder = Callable[[Sequence[Observation]], bytes]


@dataclass(frozen=True)
class SuiteRow:
    """The results of one arm on one task.

    Attributes:
        task: The task's name, or `POOLED_TASK`.
        arm: `STOCK_ARM`, `UNSTEERED_ARM` or the text of a request.
        evaluation: The episodes' results.
        gain_over_stock: The success rate minus the stock base's. None for the stock base, or if it was not evaluated.
        video_paths: The WebP files of the recorded episodes, by seed.
    """

    task: str
    arm: str
    evaluation: Evaluation
    gain_over_stock: PairedDifference | None
    video_paths: Mapping[int, Path] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return one element of the list that `gpl suite --json` prints."""
        gain = self.gain_over_stock
        return {
            "task": self.task,
            "arm": self.arm,
            "gain_over_stock": None if gain is None else asdict(gain),
            **self.evaluation.to_json(),
        }


class SuiteDirectory:
    """The output directory of a suite. A later evaluation may add tasks, arms or seeds to it.

    Args:
        path: The directory.
        seeds: The seeds to evaluate for each task and arm.
        encode_video: Encodes an episode's observations as an animated WebP image.
    """

    def __init__(self, path: Path, seeds: range, encode_video: VideoEncoder) -> None:
        self.path = path
        self.seeds = seeds
        self.encode_video = encode_video

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Check that the directory is empty or has the same configuration, and write `suite.json`.

        In a distributed evaluation, every process must call this.

        Args:
            config: Everything but the task, the arm and the seed that determines an episode's result.

        Raises:
            StorageError: If the directory is not writable, or has another configuration or unrelated files.
        """
        check_writable(self.path, is_directory=True)
        content = json.dumps({"format": SUITE_FORMAT, **config}, indent=2)
        self._check_contents(json.loads(content))
        distributed.wait_for_processes()
        if distributed.get_rank() == 0:
            write_atomically(self.path / SUITE_FILE, content.encode())

    def _check_contents(self, config: Mapping[str, Any]) -> None:
        config_path = self.path / SUITE_FILE
        if config_path.exists():
            stored_config = json.loads(config_path.read_bytes())
            changed_keys = [key for key in config if config[key] != stored_config.get(key)]
            if changed_keys:
                key_list = " and ".join(changed_keys)
                raise StorageError(f"The suite in {self.path} differs in its {key_list}. Choose another --out.")
        elif any(self.path.glob("[!.]*")):
            raise StorageError(
                f"{self.path} is not empty and has no {SUITE_FILE}. Choose a new or empty directory for --out."
            )

    def find_missing_seeds(self, task: str, arm: str) -> list[int]:
        """Return the seeds that are assigned to this process and have no stored result."""
        process_count = distributed.get_world_size()
        # The offset depends on the task and the arm, which balances the load when there are few seeds.
        offset = int(_hash_task_and_arm(task, arm), 16) + distributed.get_rank()
        assigned_seeds = self.seeds[offset % process_count :: process_count]
        return [seed for seed in assigned_seeds if not self._get_result_path(task, arm, seed).exists()]

    def run_missing_episodes(
        self, task: str, arm: str, agent: Agent, make_env: EnvFactory, batch_size: int | None
    ) -> None:
        """Run the episodes of `find_missing_seeds`, and store each one when it finishes.

        Args:
            task: The task's name.
            arm: The arm's name.
            agent: The arm's agent, with its request.
            make_env: Returns a new env of the task.
            batch_size: The number of concurrent envs, or None for the default.
        """
        seeds = self.find_missing_seeds(task, arm)
        if not seeds:
            return
        video_seeds = self.seeds[:VIDEO_COUNT]
        finished_episodes = iter_results(agent, make_env, seeds, batch_size, video_seeds)
        for result, frames in track_progress(finished_episodes, f"{task}, {arm}", len(seeds)):
            if frames:
                video_path = self._get_video_path(task, arm, result.seed)
                write_atomically(video_path, self.encode_video(frames))
            result_path = self._get_result_path(task, arm, result.seed)
            write_atomically(result_path, _RESULT_ADAPTER.dump_json(result))

    def build_rows(self, tasks: Sequence[str], arms: Sequence[str]) -> list[SuiteRow]:
        """Read the stored results.

        Args:
            tasks: The tasks' names.
            arms: The arms' names.

        Returns:
            A row for each task and arm. If there are several tasks, a pooled row for each arm follows.
        """
        results = {(task, arm): self._read_results(task, arm) for task, arm in product(tasks, arms)}
        if len(tasks) > 1:
            for arm in arms:
                results_by_task = {task: results[task, arm] for task in tasks}
                results[POOLED_TASK, arm] = _pool_results(results_by_task)

        rows = []
        for (task, arm), episodes in results.items():
            stock_episodes = results.get((task, STOCK_ARM))
            gain = None
            if stock_episodes and arm != STOCK_ARM:
                gain = _compute_success_difference(episodes, stock_episodes)
            video_paths = self._find_videos(task, arm)
            rows.append(SuiteRow(task, arm, Evaluation(episodes), gain, video_paths))
        return rows

    def _read_results(self, task: str, arm: str) -> list[EpisodeResult]:
        paths = [self._get_result_path(task, arm, seed) for seed in self.seeds]
        return [_RESULT_ADAPTER.validate_json(path.read_bytes()) for path in paths]

    def _find_videos(self, task: str, arm: str) -> dict[int, Path]:
        video_seeds = self.seeds[:VIDEO_COUNT]
        paths = {seed: self._get_video_path(task, arm, seed) for seed in video_seeds}
        return {seed: path for seed, path in paths.items() if path.exists()}

    def _get_result_path(self, task: str, arm: str, seed: int) -> Path:
        return self.path / "episodes" / _hash_task_and_arm(task, arm) / f"{seed}.json"

    def _get_video_path(self, task: str, arm: str, seed: int) -> Path:
        return self._get_result_path(task, arm, seed).with_suffix(".webp")


def _hash_task_and_arm(task: str, arm: str) -> str:
    digest = sha256(f"{task}\n{arm}".encode())
    return digest.hexdigest()[:HASH_LENGTH]


def _pool_results(results_by_task: Mapping[str, Sequence[EpisodeResult]]) -> list[EpisodeResult]:
    """Concatenate the results. Each scene identifier gets its task as a prefix, so that tasks share no scene."""
    return [
        replace(episode, scene=f"{task} {episode.scene}")
        for task, episodes in results_by_task.items()
        for episode in episodes
    ]


def _compute_success_difference(
    episodes: Sequence[EpisodeResult], baseline_episodes: Sequence[EpisodeResult]
) -> PairedDifference:
    return PairedDifference.from_trials(
        trials=[episode.success for episode in episodes],
        baseline=[episode.success for episode in baseline_episodes],
        scenes=[episode.scene for episode in episodes],
    )
