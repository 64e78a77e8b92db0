"""Closed-loop success with 10, 2 and 1 denoising steps, and the calibration of the offline check.

    python scripts/reproduce/denoising.py [ablation] [tabletop] [disturbed] [simulator] [calibration]

Each named part rewrites its table in docs/denoising.md. With no argument, all parts run.
"""

import argparse
from dataclasses import asdict, dataclass
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import simulators
from common.cache import FIRST_TEST_SEED, Episodes, load_or_compute
from common.runs import SHARED_TASKS, TASK_MODES, load_or_fit, record_dataset, run_episodes
from common.tables import RESULTS_PAGE, compute_rate, publish_section
from gpl.config import ExecutorConfig
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.evaluation.statistics import PairedDifference
from gpl.fitting.denoising_check import FRAME_COUNT, SAMPLE_COUNT, compute_energy_score, is_few_step_lossless
from gpl.fitting.executor_trainer import ExecutorTrainer
from gpl.inference.agent import Agent
from gpl.nn import flow
from gpl.nn.rng import make_generator
from gpl.report.markdown import format_markdown_table
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.envs import make_env_factory
from lerobot_policy_gpl.fit_job import FitJob

PAGE = RESULTS_PAGE.with_name("denoising.md")
FULL_STEP_COUNT = 10
FEW_STEP_COUNTS = (2, 1)
TRAINING_SEED = 0
FIRST_TUNING_SCENE = 50_000
SCENES_PER_BLOCK = 50  # the unit of caching, so that a larger scene count reuses a smaller one's episodes
SIMULATOR = "simpler"
SIMULATOR_TASK = simulators.STUDIES[SIMULATOR].task
# The tabletop counts give 400 episodes for a task with two modes, and 600 for `ordering`, which has six.
TABLETOP_SCENE_COUNTS = dict.fromkeys(TASK_MODES, 200) | {"ordering": 100}
ABLATION_SCENE_COUNT = 100
DISTURBED_SCENE_COUNT = 50
SIMULATOR_SCENE_COUNT = 100
CALIBRATION_SCENE_COUNT = 50
ABLATION_FRACTIONS = (0.0, 0.25)
SUCCESS_COLUMNS = ("Episodes", "10 steps", "2 steps", "1 step", "2 minus 10", "1 minus 10")


@dataclass(frozen=True)
class RunSpec:
    """The options of one fit.

    Attributes:
        dataset: A tabletop task, `shared`, or `SIMULATOR`.
        base: A bundled base. The simulator's run uses its own nano instead.
        few_step_fraction: The value of `executor.few_step_fraction`.
        training_steps: The value of `executor.steps`, or None for the recipe's.
    """

    dataset: str
    base: str = "pi0-nano"
    few_step_fraction: float = ExecutorConfig().few_step_fraction
    training_steps: int | None = None

    @property
    def name(self) -> str:
        """The part of the run directory's name that follows the base and the dataset."""
        name = f"seed {TRAINING_SEED} fraction {self.few_step_fraction:g}"
        if self.training_steps is None:
            return name
        return f"{name} steps {self.training_steps}"

    def __str__(self) -> str:
        return f"{self.base} {self.dataset} {self.name}"


@dataclass(frozen=True)
class Condition:
    """A run, and the task and settings under which it is evaluated.

    Attributes:
        run: The run.
        task: A tabletop task, or `SIMULATOR`.
        shift: The task's shift, or None.
        guidance: The plan guidance. At 0 the executor ignores the plan, so only success is scored.
        execute: The actions that are executed from each chunk, or None for the base's count.
    """

    run: RunSpec
    task: str
    shift: str | None = None
    guidance: float = 1.0
    execute: int | None = None

    @property
    def modes(self) -> list[str]:
        """The modes that are requested on each scene. At guidance 0 all give the same episode, so there is one."""
        modes = simulators.MODES if self.task == SIMULATOR else TASK_MODES[self.task]
        return modes[:1] if self.guidance == 0 else modes

    def __str__(self) -> str:
        name = f"{self.run} on {self.task} shift {self.shift} guidance {self.guidance:g}"
        if self.execute is None:
            return name
        return f"{name} execute {self.execute}"


type EpisodesByStepCount = dict[int, Episodes]


def get_dataset_path(run: RunSpec) -> Path:
    """Return the directory of the demos of `run`, and record them if it does not exist."""
    return simulators.record_demos(SIMULATOR) if run.dataset == SIMULATOR else record_dataset(run.dataset)


@cache
def load_agent(run: RunSpec) -> Agent:
    """Return the agent of `run`, and fit it if its directory does not exist."""
    base = simulators.pretrain_base(SIMULATOR) if run.dataset == SIMULATOR else run.base
    config = {"executor": {"few_step_fraction": run.few_step_fraction}}
    return load_or_fit(
        base, get_dataset_path(run), run.name, seed=TRAINING_SEED, steps=run.training_steps, config=config
    )


def evaluate_block(condition: Condition, step_count: int, first_scene: int) -> Episodes:
    """Request each mode on `SCENES_PER_BLOCK` scenes.

    Args:
        condition: The run, task and settings.
        step_count: The value of `denoising_steps`.
        first_scene: The seed of the first scene. A scene's seed also fixes the plan noise and the action noise.

    Returns:
        The episodes, ordered by mode and then by scene.
    """
    settings = {"denoising_steps": step_count, "guidance": condition.guidance, "execute": condition.execute}
    episodes: Episodes = []
    for mode in condition.modes:
        agent = load_agent(condition.run).variant(mode, **settings)
        if condition.task == SIMULATOR:
            evaluation = evaluate_agent(
                agent, make_env_factory(SIMULATOR_TASK), SCENES_PER_BLOCK, first_scene, label=None
            )
            mode_episodes = [asdict(episode) for episode in evaluation.episodes]
        else:
            env_options = {"shift": condition.shift}
            mode_episodes = run_episodes(
                agent, condition.task, env_options, SCENES_PER_BLOCK, first_scene, batch_size=50
            )
        episodes += [episode | {"requested_mode": mode} for episode in mode_episodes]
    return episodes


def collect_episodes(conditions: list[Condition], first_scene: int, scene_count: int) -> EpisodesByStepCount:
    """Evaluate every step count on the same scenes.

    Args:
        conditions: The conditions whose episodes are pooled.
        first_scene: The seed of the first scene.
        scene_count: The scenes of each condition. A multiple of `SCENES_PER_BLOCK`.

    Returns:
        The episodes of each step count, in the same order. The key `passed` holds the metric.
    """
    episodes: EpisodesByStepCount = {step_count: [] for step_count in (FULL_STEP_COUNT, *FEW_STEP_COUNTS)}
    for condition in conditions:
        for block_start in range(first_scene, first_scene + scene_count, SCENES_PER_BLOCK):
            for step_count, step_episodes in episodes.items():
                block = load_or_compute(evaluate_block, condition, step_count, block_start)
                step_episodes += [episode | {"passed": _is_passed(episode, condition)} for episode in block]
    return episodes


def _is_passed(episode: dict[str, Any], condition: Condition) -> bool:
    if condition.guidance == 0:
        return episode["success"]
    return episode["success"] and episode["executed_mode"] == episode["requested_mode"]


@dataclass(frozen=True)
class HeldOutSamples:
    """Normalized action chunks on the frames that a run's executor was not trained on.

    Attributes:
        samples: For each step count, chunks of shape [frame, sample, chunk, action] from the same noise.
        expected_actions: The demos' chunks, of shape [frame, chunk, action].
        valid_mask: False for chunk positions after the end of the episode, of shape [frame, chunk].
    """

    samples: dict[int, Tensor]
    expected_actions: Tensor
    valid_mask: Tensor


def sample_held_out_chunks(run: RunSpec, guidance: float, frame_count: int, sample_count: int) -> HeldOutSamples:
    """Sample chunks with every step count, conditioned on each held-out frame's labelled plan.

    Args:
        run: The run.
        guidance: The plan guidance.
        frame_count: The maximum number of held-out frames.
        sample_count: The chunks to sample for each frame.

    Returns:
        The samples and their targets.
    """
    agent = load_agent(run)
    manifest = agent.fitted.manifest
    spec = agent.backbone.spec
    overrides = {"held_out_frames": frame_count}
    job = FitJob(
        Checkpoint(manifest.base.source), get_dataset_path(run), manifest.config.model_dump(mode="json"), overrides
    )
    training_data = job.training_data
    rows = ExecutorTrainer(training_data, agent.fitted.planner.held_out_error).held_out

    prefix = training_data.cache[[(int(row), 0) for row in rows]]
    states = training_data.get_states(rows)
    plans = training_data.get_plans(rows)
    expected_actions, valid_mask = training_data.get_action_chunks(rows, spec.chunk)
    noise = torch.randn(len(rows), sample_count, spec.chunk, spec.max_action, generator=make_generator(TRAINING_SEED))
    noise = noise.to(agent.backbone.device)

    samples = {}
    for step_count in (FULL_STEP_COUNT, *FEW_STEP_COUNTS):
        with torch.no_grad():
            velocity = agent.fitted.executor.make_velocity(prefix, states, plans, guidance, step_count)
            # With guidance other than 1, the velocity takes one sample for each frame.
            chunks = [
                flow.integrate_velocity(velocity, sample_noise, step_count) for sample_noise in noise.split(1, dim=1)
            ]
        samples[step_count] = torch.cat(chunks, dim=1)[..., : expected_actions.shape[-1]].cpu()
    return HeldOutSamples(samples, expected_actions, valid_mask)


def compute_held_out_scores(run: RunSpec, guidance: float) -> dict[str, float]:
    """Return the energy score of each step count, keyed by the count as a string, as JSON requires."""
    held_out = sample_held_out_chunks(run, guidance, FRAME_COUNT, SAMPLE_COUNT)
    return {
        str(step_count): compute_energy_score(samples, held_out.expected_actions, held_out.valid_mask)
        for step_count, samples in held_out.samples.items()
    }


def compute_paired_difference(episodes: EpisodesByStepCount, step_count: int) -> PairedDifference:
    """Return the pass rate with `step_count` steps minus the pass rate with `FULL_STEP_COUNT`."""
    few_step_results = [episode["passed"] for episode in episodes[step_count]]
    full_results = [episode["passed"] for episode in episodes[FULL_STEP_COUNT]]
    scenes = [episode["scene"] for episode in episodes[FULL_STEP_COUNT]]
    return PairedDifference.from_trials(few_step_results, full_results, scenes)


def _build_success_row(label: str, episodes: EpisodesByStepCount) -> list[Any]:
    """Return the cells under `SUCCESS_COLUMNS`, after `label`."""
    episode_count = len(episodes[FULL_STEP_COUNT])
    rates = [compute_rate(step_episodes, itemgetter("passed")) for step_episodes in episodes.values()]
    differences = [compute_paired_difference(episodes, step_count) for step_count in FEW_STEP_COUNTS]
    return [label, f"{episode_count:,}", *rates, *differences]


def build_ablation_table() -> str:
    """Compare values of `executor.few_step_fraction` on the tuning scenes of `ordering`, the hardest task."""
    rows = []
    for fraction in ABLATION_FRACTIONS:
        condition = Condition(RunSpec("ordering", few_step_fraction=fraction), "ordering")
        episodes = collect_episodes([condition], FIRST_TUNING_SCENE, ABLATION_SCENE_COUNT)
        rows.append(_build_success_row(f"{fraction:g}", episodes))
    return format_markdown_table(["`few_step_fraction`", *SUCCESS_COLUMNS], rows)


def build_tabletop_table() -> str:
    """Compare the step counts on the test scenes of each tabletop task."""
    rows = []
    for task, scene_count in TABLETOP_SCENE_COUNTS.items():
        run = RunSpec("shared" if task in SHARED_TASKS else task)
        episodes = collect_episodes([Condition(run, task)], FIRST_TEST_SEED, scene_count)
        rows.append(_build_success_row(f"`{task}`", episodes))
    return format_markdown_table(["Task", *SUCCESS_COLUMNS], rows)


def build_disturbed_table() -> str:
    """Compare the step counts on the test scenes of the shared run's tasks, under the `disturbed` shift."""
    conditions = [Condition(RunSpec("shared"), task, shift="disturbed") for task in SHARED_TASKS]
    episodes = collect_episodes(conditions, FIRST_TEST_SEED, DISTURBED_SCENE_COUNT)
    return format_markdown_table(["Shift", *SUCCESS_COLUMNS], [_build_success_row("`disturbed`", episodes)])


def build_simulator_table() -> str:
    """Compare the step counts on the test scenes of `SIMULATOR_TASK`."""
    episodes = collect_episodes([Condition(RunSpec(SIMULATOR), SIMULATOR)], FIRST_TEST_SEED, SIMULATOR_SCENE_COUNT)
    return format_markdown_table(["Task", *SUCCESS_COLUMNS], [_build_success_row(f"`{SIMULATOR_TASK}`", episodes)])


def list_calibration_cases() -> dict[str, list[Condition]]:
    """Return each calibration row's label and conditions. A row's conditions differ only in their task."""
    shared_run = RunSpec("shared")
    maze_run = RunSpec("maze")
    ordering_run = RunSpec("ordering")
    return {
        "Shared": [Condition(shared_run, task) for task in SHARED_TASKS],
        "Shared, execute 8": [Condition(shared_run, task, execute=8) for task in SHARED_TASKS],
        "Shared, guidance 0": [Condition(shared_run, task, guidance=0) for task in SHARED_TASKS],
        "Shared, guidance 0, execute 8": [Condition(shared_run, task, guidance=0, execute=8) for task in SHARED_TASKS],
        "`maze`": [Condition(maze_run, "maze")],
        "`maze`, guidance 0": [Condition(maze_run, "maze", guidance=0)],
        "`maze`, guidance 0, execute 8": [Condition(maze_run, "maze", guidance=0, execute=8)],
        "`maze`, guidance 4": [Condition(maze_run, "maze", guidance=4)],
        "`maze`, 20 training steps": [Condition(RunSpec("maze", training_steps=20), "maze")],
        "`ordering`": [Condition(ordering_run, "ordering")],
        "`ordering`, fraction 0": [Condition(RunSpec("ordering", few_step_fraction=0), "ordering")],
        "`ordering`, guidance 0": [Condition(ordering_run, "ordering", guidance=0)],
    }


def build_calibration_table() -> str:
    """Tabulate the offline check's result beside the closed-loop difference on the tuning scenes."""
    rows = []
    for label, conditions in list_calibration_cases().items():
        episodes = collect_episodes(conditions, FIRST_TUNING_SCENE, CALIBRATION_SCENE_COUNT)
        scores = load_or_compute(compute_held_out_scores, conditions[0].run, conditions[0].guidance)
        full_score = scores[str(FULL_STEP_COUNT)]
        row: list[Any] = [label, len(episodes[FULL_STEP_COUNT])]
        for step_count in FEW_STEP_COUNTS:
            few_step_score = scores[str(step_count)]
            result = "pass" if is_few_step_lossless(few_step_score, full_score) else "fail"
            row.append(f"{few_step_score / full_score:.2f}, {result}")
            row.append(compute_paired_difference(episodes, step_count))
        rows.append(row)
    return format_markdown_table(
        ["Run and settings", "Episodes", "Ratio, 2 steps", "2 minus 10", "Ratio, 1 step", "1 minus 10"], rows
    )


TABLE_BUILDERS = {
    "ablation": build_ablation_table,
    "tabletop": build_tabletop_table,
    "disturbed": build_disturbed_table,
    "simulator": build_simulator_table,
    "calibration": build_calibration_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(TABLE_BUILDERS))
    for part in parser.parse_args().parts or TABLE_BUILDERS:
        publish_section(f"denoising-{part}", TABLE_BUILDERS[part](), page=PAGE)
