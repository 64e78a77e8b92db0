"""A fit, from its validated input to its run."""

import json
import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpl.backbone import should_use_bf16
from gpl.config import merge_configs
from gpl.data.cameras import UNUSED_SLOT
from gpl.data.robot import RobotInterface
from gpl.data.summary import DatasetSummary
from gpl.errors import ConfigError, DatasetError
from gpl.evaluation.offline import OfflineChecker
from gpl.fitting.executor_trainer import ExecutorTrainer
from gpl.fitting.labelling import Labelling
from gpl.fitting.planner_trainer import PlannerTrainer
from gpl.fitting.training_data import TrainingData
from gpl.inference.agent import Agent
from gpl.models.executor import NewScene
from gpl.models.heads import HEADS
from gpl.models.planner import Planner
from gpl.nn import distributed
from gpl.nn.loop import MetricLogger
from gpl.plans.formats import PlanFunction, normalize_format_name
from gpl.report.plans import write_check_report
from gpl.runs.directory import RunDirectory
from gpl.runs.manifest import CHECK_REPORT_FILE, CHECK_RESULT_FILE, FitSpec
from gpl.runs.run import Run
from gpl.utils.files import write_atomically
from lerobot_policy_gpl import fit_choices
from lerobot_policy_gpl.backbones.bases import get_kind_class
from lerobot_policy_gpl.backbones.devices import select_device
from lerobot_policy_gpl.backbones.protocol import Base
from lerobot_policy_gpl.configuration_gpl import GPLConfig
from lerobot_policy_gpl.dataset import LeRobotDemos, build_table, load_table

logger = logging.getLogger(__name__)

REFERENCE_GPU_GB = 24  # The summary compares a fit's memory with a GPU of this size.
BYTES_PER_GB = 1e9
BYTES_PER_TRAINED_WEIGHT = 16  # for a weight, its gradient and Adam's two moments

type ConfigLayer = Mapping[str, Any] | Path


class FitJob:
    """One fit. The constructor validates all of its input and resolves its config, and loads no weights.

    Args:
        base: The result of `open_base`.
        dataset: A LeRobot dataset's directory or Hub id.
        layers: Mappings or YAML files, which override the base's recipe in order.
        device: A PyTorch device. None selects CUDA if it is available.
        function: The function that computes the plans, if the config's `plan` is "function".
        compile: Whether to compile the passes. None compiles them only on a CUDA GPU.

    Attributes:
        base: The base, with its spec for the demos' robot.
        config: The recipe, with `layers` and the values that are derived from the demos.
        interface: The robot's cameras and normalizers.
        labelling: The demos' plans and modes.
        fit_spec: Everything that determines the result.

    Raises:
        Refusal: If the config or the dataset is invalid, or does not suit the base.
    """

    def __init__(
        self,
        base: Base,
        dataset: str | Path,
        *layers: ConfigLayer,
        device: str | None = None,
        function: PlanFunction | None = None,
        compile: bool | None = None,
    ) -> None:
        requested = merge_configs(*layers)
        HEADS.get(requested.head.kind)  # An unknown name raises before any long work.
        self.compile = compile
        self.device = select_device(device)
        self.dataset_name = str(dataset)
        self.demos = LeRobotDemos(dataset, requested.episodes, requested.state_columns, requested.action_columns)
        table = build_table(self.demos, requested)

        relative_dimensions, actions = fit_choices.compute_model_actions(table, base.spec, requested.relative_actions)
        self.new_robot_reason = fit_choices.find_new_robot_reason(requested, base.spec, table.state, actions)
        self.recipe_paths = get_recipe_paths(base.kind, new_robot=self.new_robot_reason is not None)
        config_layers: list[ConfigLayer] = [*self.recipe_paths, *layers]
        config = merge_configs(*config_layers)
        cameras = [key for key in self.demos.cameras if config.rename.get(key) != UNUSED_SLOT]
        config_layers.append(base.choose_overrides(config, table, cameras))
        self.config = merge_configs(*config_layers)

        self.base = base.with_robot(cameras, table.state.shape[1], actions.shape[1], self.config)
        self._check_batch_size()
        self.bf16 = should_use_bf16(self.config.precision, self.device)
        self.weight_sizes = self.base.measure_weights(self.config.executor, self.bf16)
        self.interface = self._build_interface(table.state, actions, relative_dimensions).with_demo_limits(table)

        self.labelling = Labelling(table, self.config, function)
        step_overrides = fit_choices.choose_training_steps(self.base, self.labelling, self.config, requested)
        plan_override = {"plan": normalize_format_name(self.config.plan)}
        self.config = merge_configs(*config_layers, step_overrides, plan_override)
        self.labelling.config = self.config
        self.fit_spec = FitSpec(
            base=self.base.identity,
            demos_sha256=self.labelling.compute_sha256(),
            config=self.config,
            dataset=DatasetSummary.from_table(table, (Path(dataset).name,)),
        )

    def _check_batch_size(self) -> None:
        batch_size = self.config.executor.batch
        process_count = distributed.get_world_size()
        if batch_size < process_count:
            raise ConfigError(
                f"executor.batch is the total over all {process_count} processes, "
                f"so it must be at least {process_count}, not {batch_size}."
            )

    def _build_interface(
        self, states: np.ndarray, actions: np.ndarray, relative_dimensions: tuple[int, ...]
    ) -> RobotInterface:
        spec = self.base.spec
        if self.new_robot_reason is not None:
            spec = replace(spec, state_scale=None, action_scale=None)
        interface = RobotInterface.from_demos(
            spec, self.demos.cameras, self.config.rename, states, actions, relative_dimensions
        )
        self.base.check_cameras(interface.used_cameras.values())
        return interface

    def format_summary(self) -> list[str]:
        """Return the lines that describe the fit's choices."""
        precision_note = " in bf16" if self.bf16 else ""
        camera_lines = [f"Camera: {key} -> {slot or '(not used)'}" for key, slot in self.interface.cameras.items()]
        return [
            f"Base: {self.base.identity}, on {self.device}{precision_note}",
            *self.base.describe_inputs(),
            *self.labelling.format_summary(),
            *self.labelling.table.exclusions,
            self._format_robot_line(),
            *camera_lines,
            self._format_recipe_line(),
            self._format_memory_line(),
        ]

    def _format_robot_line(self) -> str:
        if self.new_robot_reason is None:
            return "Robot: known to the base, which keeps its statistics"
        return f"Robot: new to the base, as {self.new_robot_reason}. Statistics come from these demos"

    def _format_recipe_line(self) -> str:
        recipe_names = " + ".join(path.name for path in self.recipe_paths)
        description = self.base.describe_trained_weights(self.config.executor.scope)
        weight_count = self.weight_sizes.trainable_count
        return f"Recipe: {recipe_names}. It trains {description} ({weight_count:,} weights). The VLM stays frozen"

    def _format_memory_line(self) -> str:
        trainable_bytes = BYTES_PER_TRAINED_WEIGHT * self.weight_sizes.trainable_count
        used_gb = (self.weight_sizes.frozen_bytes + trainable_bytes) / BYTES_PER_GB
        remaining_gb = REFERENCE_GPU_GB - used_gb
        comparison = f"leaves {remaining_gb:.1f} GB for activations on" if remaining_gb > 0 else "does not fit"
        return (
            f"Memory: {used_gb:.2f} GB of weights, gradients and optimizer state, "
            f"which {comparison} a {REFERENCE_GPU_GB} GB GPU"
        )

    @cached_property
    def training_data(self) -> TrainingData:
        """The demos with the backbone that encodes them. The first access logs the summary and loads the weights."""
        logger.info("\n".join(self.format_summary()))
        backbone = self.base.load_backbone(str(self.device), self.config.precision, self.compile)
        return TrainingData(backbone, self.labelling, self.interface)

    @cached_property
    def planner_trainer(self) -> PlannerTrainer:
        """The trainer of the plan head, which can fit several heads on the same encoded frames."""
        return PlannerTrainer(self.training_data)

    def run_fit(self, run_directory: RunDirectory, log_metrics: MetricLogger | None = None) -> Agent:
        """Fit the planner and the executor, and return their agent. The process of rank 0 writes the run.

        Args:
            run_directory: The destination of the run, and of the checkpoints that a fit resumes from.
            log_metrics: Receives the metrics of each training step.
        """
        training_data = self.training_data  # The weights load first, so that a damaged base changes no output file.
        is_main_process = distributed.get_rank() == 0
        distributed.wait_for_processes()  # Each process has checked the directory before any changes it.
        if is_main_process:
            run_directory.start_fit(self.fit_spec)
        distributed.wait_for_processes()
        with self._cache_video_frames(run_directory.scratch):
            agent = self._fit_agent(training_data, run_directory, log_metrics)
            if is_main_process:
                self._check_offline(agent, run_directory.path)
            distributed.wait_for_processes()
        if is_main_process:
            run_directory.clear_scratch()
        return agent

    @contextmanager
    def _cache_video_frames(self, scratch_directory: Path) -> Iterator[None]:
        """Read frames from a cache until the context exits. One process on each machine decodes the videos into it."""
        cache_path = scratch_directory / f"frames-{socket.gethostname()}.db"
        cameras = list(self.interface.used_cameras)
        should_decode = distributed.is_local_main_process()
        with self.demos.videos.cache_frames(cameras, self.base.max_frame_size, cache_path, should_decode):
            distributed.wait_for_processes()
            yield

    def _fit_agent(
        self, training_data: TrainingData, run_directory: RunDirectory, log_metrics: MetricLogger | None
    ) -> Agent:
        planner = self.planner_trainer(self.config.head, run_directory.scratch / "planner", log_metrics)
        new_scene = self.choose_scene_recipe(planner)
        keypoint_frames = self.planner_trainer.keypoint_frames
        executor_trainer = ExecutorTrainer(training_data, planner.held_out_error, new_scene, keypoint_frames)
        executor, metrics = executor_trainer(run_directory.scratch / "executor", log_metrics)
        metrics |= executor_trainer.compute_energy_scores()
        distributed.wait_for_processes()
        if planner.estimator is not None:
            planner.estimator.record.is_held_out[executor_trainer.held_out_episodes] = True
        metrics["held_out_plan_error"] = planner.held_out_error.mean().item()
        denoising_steps = self.choose_denoising_steps(metrics)

        output_directory = run_directory.path if distributed.get_rank() == 0 else None
        run = Run.from_fit(output_directory, self.fit_spec, self.interface, planner, executor, metrics, denoising_steps)
        if output_directory is not None:
            policy_config = GPLConfig.from_manifest(run.manifest, self.base.spec, self.demos.features)
            policy_config.save_pretrained(output_directory)
        training_data.backbone.finish()
        return Agent(training_data.backbone, self.interface, run)

    def _check_offline(self, agent: Agent, output_directory: Path) -> None:
        """Log the offline check, and write it beside the run, which is already complete."""
        check = OfflineChecker(agent, self.training_data.cache).run_check()
        result_json = json.dumps(check.to_json(), indent=2)
        write_atomically(output_directory / CHECK_RESULT_FILE, result_json.encode())
        report_path = output_directory / CHECK_REPORT_FILE
        write_check_report(report_path, agent, check, self.dataset_name)
        logger.info(f"{check.format_text()}\nReport: {report_path}")

    def choose_scene_recipe(self, planner: Planner) -> NewScene | None:
        """Return what the executor needs in a new scene, or None in a known one, and log the reason.

        Args:
            planner: The result of `planner_trainer`.
        """
        new_scene = NewScene.from_estimator(planner.estimator, self.config.new_scene)
        estimator_fit = self.planner_trainer.estimator_fit
        assert estimator_fit is not None
        keypoint_count = len(estimator_fit.estimator.layout.keypoint_cameras)
        if self.config.scene != "auto":
            reason = f"the recipe or the config sets `scene: {self.config.scene}`"
        elif keypoint_count:
            reason = f"its features locate the objects to {estimator_fit.base_error_ratio:.0%} of their spread"
        elif self.config.new_scene.assumed:
            reason = "the robot is new to it, and no keypoint was found to test its features on"
        else:
            reason = "no keypoint was found to test its features on"

        if new_scene is None:
            logger.info(f"Scene: known to the base, as {reason}. The executor reads the plan and the base's features")
            return None
        context_fraction = 1 - new_scene.config.context_dropout
        logger.info(
            f"Scene: new to the base, as {reason}. The executor trains on the plan and the keypoints "
            f"({keypoint_count} found), and on the base's features in {context_fraction:.0%} of frames"
        )
        return new_scene

    def choose_denoising_steps(self, metrics: Mapping[str, float]) -> int | None:
        """Return the run's default number of denoising steps, or None for the base's, given the fit's `metrics`."""
        return fit_choices.choose_denoising_steps(self.base, metrics)


def get_recipe_paths(kind: str, new_robot: bool) -> list[Path]:
    """Return the recipes of a base, of which a later one overrides an earlier one.

    Args:
        kind: LeRobot's policy type, or "encoder".
        new_robot: Whether the base was not tuned on the demos' robot.
    """
    kind_class = get_kind_class(kind)
    recipe_paths = [Path(kind_class.default_recipe)]
    if new_robot and kind_class.new_robot_recipe is not None:
        recipe_paths.append(Path(kind_class.new_robot_recipe))
    return recipe_paths


def load_training_data(agent: Agent, dataset: str | Path, trusted: bool) -> TrainingData:
    """Return the data on which to continue training a run's executor.

    Args:
        agent: The run's agent.
        dataset: The demos that it was fitted on. No others will do, since its planner is fixed.
        trusted: Whether the plan function that the run names, if any, may be imported.

    Raises:
        ConfigError: If the run names a plan function and `trusted` is false.
        DatasetError: If `dataset` has other demos.
    """
    manifest = agent.fitted.manifest
    config = manifest.config
    has_plan_function = ":" in config.plan
    if has_plan_function and not trusted:
        raise ConfigError(
            f"This run's plans come from {config.plan}. To import that, add --policy.trust_remote_code=true."
        )
    table = load_table(dataset, config)
    labelling = Labelling(table, config)
    if labelling.compute_sha256() != manifest.demos_sha256:
        raise DatasetError(
            "This run was fitted on other demos. To fit these, start from its base with --policy.type=gpl."
        )
    estimator = agent.fitted.planner.estimator
    if estimator is not None:
        estimator.record.is_held_out.zero_()  # LeRobot trains on every episode.
    return TrainingData(agent.backbone, labelling, manifest.interface)
