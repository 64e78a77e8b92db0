"""GPL as a LeRobot policy: the agent for `lerobot-eval`, and the executor's loss for `lerobot-train`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from lerobot.configs.parser import parse_arg
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.policies.rtc.modeling_rtc import RTCProcessor
from torch import Tensor, nn

from gpl.data.cameras import make_camera_mismatch_error
from gpl.errors import ConfigError, DatasetError, UsageError
from gpl.fitting.training_data import TrainingData
from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.models.executor import flatten_inputs
from gpl.models.heads import VelocityTransform
from gpl.nn import distributed
from gpl.nn.compilation import ExecutionPath
from gpl.nn.flow import Velocity
from gpl.nn.optimization import GradientPass
from gpl.outcomes.store import OutcomeStore
from gpl.runs.run import Run
from gpl.task import STATE, TASK, Observation, get_camera_keys
from lerobot_policy_gpl.api.load import load
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.config_overrides import collect_overrides
from lerobot_policy_gpl.configuration_gpl import GPLConfig
from lerobot_policy_gpl.fit_job import FitJob, load_training_data

WARM_UP_TASK = "warmup"  # the task text of LeRobot's warm-up call, whose observation is all zeros
MAX_RANDOM_SEED = 2**62


class GPLPolicy(PreTrainedPolicy):
    """Adapts an agent to LeRobot's policy interface.

    LeRobot calls only the constructor before it trains, so a new policy fits its planner there. LeRobot's steps then
    train the executor, and every checkpoint is a complete run.

    Args:
        config: The `--policy.*` options.
        agent: The agent of a saved run, or None to start from `config.base`.
        dataset_meta: The metadata of the dataset to train on, or None for inference.
    """

    config_class = GPLConfig
    name = "gpl"

    def __init__(self, config: GPLConfig, agent: Agent | None = None, dataset_meta: Any = None, **_: Any) -> None:
        super().__init__(config)
        self.training_data: TrainingData | None = None
        if agent is None:
            agent, self.training_data = _fit_planner(config, dataset_meta)
        elif dataset_meta is not None:
            self.training_data = load_training_data(agent, dataset_meta.root, config.trust_remote_code)
        if self.training_data is not None:
            config.set_features(agent.fitted.manifest, agent.backbone.spec, dataset_meta.features)
            self._frame_indices = self.training_data.table.get_column("index")
        self.agent = _configure_agent(agent, config)
        self._pinned_episode: Episode | None = None
        self._episode_count = 0

        # Only the trainable weights are registered, so that LeRobot neither saves nor synchronizes the base.
        executor = agent.fitted.executor
        self.trained = nn.ParameterList(executor.weights.values())
        training_runner = agent.backbone.runner.make_training_runner(ExecutionPath.COMPILED)
        self.gradient_pass = GradientPass(executor.compute_loss, list(self.trained), training_runner)
        if self.training_data is None:
            self.agent.warm_up()  # A robot's control loop must not wait for the compiler.
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, revision: str | None = None, **options: Any
    ) -> Self:
        """Load a run from a directory or the Hub. With `dataset_meta` in `options`, it is trainable."""
        source = str(pretrained_name_or_path)
        config = config or GPLConfig.from_pretrained(source, revision=revision)
        dataset_meta = options.get("dataset_meta")
        agent = load(
            source,
            revision=revision,
            base=config.base,
            device=config.device,
            compile=config.compile,
            trainable=dataset_meta is not None,
        )
        return cls(config, agent, dataset_meta).eval()

    def _save_pretrained(self, save_directory: Path) -> None:
        if distributed.get_rank() != 0:
            return
        self.config._save_pretrained(save_directory)
        run = self.agent.fitted
        manifest = run.manifest
        # Training invalidates the metrics, and the check that selected the number of denoising steps.
        is_trainable = self.training_data is not None
        metrics = {} if is_trainable else manifest.metrics
        denoising_steps = None if is_trainable else manifest.denoising_steps
        Run.from_fit(save_directory, manifest, manifest.interface, run.planner, run.executor, metrics, denoising_steps)

    def get_optim_params(self) -> Any:
        return [{"params": list(self.trained), "lr": self.config.optimizer_lr}]

    def forward(self, batch: dict[str, Any], reduction: str = "mean") -> tuple[Tensor, dict[str, float]]:
        """Return the executor's loss, and an empty dict of metrics.

        Args:
            batch: LeRobot's batch. Only its frame indices and its images, with any augmentation, are read.
            reduction: "mean", or "none" for a loss for each frame.

        Raises:
            Refusal: If the policy has no dataset, or `batch` has other episodes or cameras than the run.
        """
        data = self.training_data
        if data is None:
            raise UsageError("Cannot train a policy that has no dataset. Construct it with `dataset_meta`.")
        rows = self._find_table_rows(batch["index"])
        camera_keys = data.interface.used_cameras.keys()
        if not camera_keys <= batch.keys():
            raise make_camera_mismatch_error(get_camera_keys(batch), list(camera_keys))

        run = self.agent.fitted
        frames = data.make_batch(run.executor, rows, run.planner.held_out_error, torch.default_generator)
        prefix = data.cache.encode_images(rows.tolist(), batch)
        frames = data.append_tracking(run.executor, frames, rows, prefix.context)
        # LeRobot samples frames uniformly, so the sampling weights apply to the loss.
        frame_weights = data.weights[rows] / data.weights.mean() / frames.valid_mask.sum()

        is_eager = self.agent.backbone.runner.is_eager
        if reduction == "mean" and torch.is_grad_enabled() and not is_eager:
            loss = self.gradient_pass.compute_differentiable_loss(frame_weights, *flatten_inputs(prefix, frames))
            return loss, {}
        frame_losses = run.executor.compute_frame_losses(prefix, frames)
        weighted_losses = frame_losses * (frame_weights * len(rows)).to(frame_losses)
        if reduction == "none":
            return weighted_losses, {}
        return weighted_losses.mean(), {}

    def reset(self) -> None:
        self.episodes: list[Episode] = [] if self._pinned_episode is None else [self._pinned_episode]
        self.drop_queued_actions()

    def start_episode(self) -> Episode:
        """Return a new episode. Its seed counts up from `config.seed`, or else comes from PyTorch's global RNG."""
        if self.config.seed is None:
            seed = int(torch.randint(MAX_RANDOM_SEED, ()))
        else:
            seed = self.config.seed + self._episode_count
        self._episode_count += 1
        return self.agent.episode(seed)

    def pin_episode(self, episode: Episode) -> None:
        """Make every later `reset` continue with `episode`, in place of starting a new one."""
        self._pinned_episode = episode

    def supports_rtc(self) -> bool:
        return True

    def drop_queued_actions(self) -> None:
        for episode in self.episodes:
            episode.clear_actions()

    def count_queued_actions(self) -> int:
        return min((episode.queued_action_count for episode in self.episodes), default=0)

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        observations = _split_batch(batch)
        episodes = self._resolve_episodes(len(observations))
        return self._stack_actions(self.agent.act(observations, episodes))

    @torch.compiler.disable  # `lerobot-rollout` would compile this method, on top of the agent's compiled passes.
    def predict_action_chunk(
        self, batch: dict[str, Any], inference_delay: int = 0, prev_chunk_left_over: Tensor | None = None, **_: Any
    ) -> Tensor:
        observations = _split_batch(batch)
        episodes = self._resolve_episodes(len(observations))
        if observations[0][TASK] == WARM_UP_TASK:
            episodes = [self.agent.start_warm_up_episode() for _ in observations]
        guide = None
        if prev_chunk_left_over is not None and getattr(self.config.rtc_config, "enabled", False):
            guide = self._make_rtc_guide(prev_chunk_left_over, batch[STATE], inference_delay)
        chunks = self.agent.predict_chunks(observations, episodes, guide=guide)
        for episode in episodes:
            episode.advance(episode.horizon)
        return self._stack_actions(chunks)

    def _find_table_rows(self, frame_indices: Tensor) -> Int[np.ndarray, "batch"]:
        """Map the dataset's frame indices to rows of the training data, which may have only some of its episodes."""
        indices = frame_indices.flatten().cpu().numpy()
        if not np.isin(indices, self._frame_indices).all():
            raise DatasetError(
                "The batch has episodes that this run's config excludes. Set --dataset.episodes to match it."
            )
        return np.searchsorted(self._frame_indices, indices)

    def _resolve_episodes(self, env_count: int) -> list[Episode]:
        """Return an episode for each env. The first batch after a reset starts them."""
        if len(self.episodes) != env_count:
            self.episodes = [self.start_episode() for _ in range(env_count)]
        return self.episodes

    def _make_rtc_guide(
        self, remaining_actions: Tensor, states: Float[Tensor, "batch state"], inference_delay: int
    ) -> VelocityTransform:
        """Return real-time chunking's guidance toward the previous chunk's `remaining_actions`, in robot units."""
        processor = RTCProcessor(self.config.rtc_config)
        remaining_chunks = remaining_actions.reshape(len(states), *remaining_actions.shape[-2:])
        targets = self.agent.interface.encode_actions(remaining_chunks, states)

        def guide_velocity(velocity: Velocity) -> Velocity:
            def compute_guided_velocity(actions: Tensor, time: Tensor) -> Tensor:
                # LeRobot's processor has no sample dimension.
                unguided = velocity(actions, time)[:, 0]
                flow_time = float(time[0, 0])
                guided = processor.denoise_step(actions[:, 0], targets, inference_delay, flow_time, lambda _: unguided)
                return guided[:, None]

            return compute_guided_velocity

        return guide_velocity

    def _stack_actions(self, actions: Any) -> Tensor:
        return torch.from_numpy(np.array(actions)).to(self.agent.backbone.device)


def _split_batch(batch: dict[str, Any]) -> list[Observation]:
    """Return each env's observation. The batch has a task for each env, or one for all."""
    env_count = len(batch[STATE])
    tasks = batch.get(TASK)
    if not isinstance(tasks, list | tuple):
        tasks = [tasks] * env_count
    keys = [STATE, *get_camera_keys(batch)]
    observations: list[Observation] = []
    for index in range(env_count):
        observation = {key: batch[key][index] for key in keys}
        observation[TASK] = tasks[index]
        observations.append(observation)
    return observations


def _configure_agent(agent: Agent, config: GPLConfig) -> Agent:
    """Return a variant of `agent` under `config`, GPL_STEER and GPL_OUTCOMES.

    The environment variables exist because `lerobot-policy-server` passes no options to a policy.
    """
    request = config.steer or os.environ.get("GPL_STEER") or None
    variant = agent.variant(request, **asdict(config.settings))
    outcomes_path = os.environ.get("GPL_OUTCOMES")
    if outcomes_path:
        variant.outcomes = OutcomeStore(outcomes_path, agent.fitted.id)
    return variant


def _fit_planner(config: GPLConfig, dataset_meta: Any) -> tuple[Agent, TrainingData]:
    """Return an agent with a fitted planner and an untrained executor, and its training data."""
    if config.base is None or dataset_meta is None:
        raise ConfigError("A new GPL policy needs --policy.base and a dataset. To load a run, pass --policy.path.")
    # LeRobot does not pass this option to a policy, so it is read from the command line.
    episodes = json.loads(parse_arg("dataset.episodes") or "null")
    overrides, _ = collect_overrides(config.recipe_file, config.plan, config.labels, episodes=episodes)
    base = open_base(config.base)
    job = FitJob(base, dataset_meta.root, *overrides, device=config.device, compile=config.compile)
    planner = job.planner_trainer(job.config.head)
    new_scene = job.choose_scene_recipe(planner)
    keypoint_frames = job.planner_trainer.keypoint_frames
    executor = job.training_data.build_executor(planner.held_out_error, new_scene, keypoint_frames)

    # The run's manifest records these options, with the base's revision pinned.
    config.base = None
    config.recipe_file = None
    config.plan = None
    config.labels = None
    run = Run.from_fit(None, job.fit_spec, job.interface, planner, executor, {})
    return Agent(job.training_data.backbone, job.interface, run), job.training_data
