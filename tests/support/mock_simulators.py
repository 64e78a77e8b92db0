"""Envs with each simulator's cameras and dimensions and no physics, and nano checkpoints that are tuned to them."""

from typing import ClassVar
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from safetensors.torch import save_file

from gpl.task import ACTION, STATE
from gpl_tasks.sims.base import SimulatorEnv
from gpl_tasks.sims.libero import Libero
from gpl_tasks.sims.robocasa import RoboCasa
from gpl_tasks.sims.simpler.env import Simpler
from support.files import copy_base, edit_json

STEP_LIMIT = 12
INSTRUCTION = "go"
SIMULATOR_CLASSES = {"libero": Libero, "simpler": Simpler, "robocasa": RoboCasa}
MOCK_TASKS = {simulator: f"{__name__}:mock-{simulator}" for simulator in SIMULATOR_CLASSES}
STATE_MEANS = {
    "libero": np.array([-0.05, 0.03, 0.76, 2.97, -0.22, -0.13, 0.027, -0.027]),
    "simpler": np.array([0.31, 0.03, 0.06, 0.01, -0.08, 0.11, 0.71]),
    "robocasa": np.array([2.5, -1.5, 0.7, 0, 0, 0.3, 0.6, 0.27, -0.03, 0.46, 0.8, 0.1, 0.2, 0.15, 0.03, -0.03]),
}
STATE_STDS = {simulator: 0.1 * np.abs(means) for simulator, means in STATE_MEANS.items()}


class MockSimulatorEnv(SimulatorEnv):
    """Observes seeded noise. All instances append to `observations` and `actions`, in the simulator's own order."""

    observations: ClassVar[list[dict]] = []
    actions: ClassVar[list[np.ndarray]] = []
    modes = ("left", "right")
    plan_names = ("y",)
    task_description = INSTRUCTION

    def __init__(self, simulator, **options):
        for name in ("simulator", "fps", "cameras", "state_names", "action_names"):
            setattr(self, name, getattr(SIMULATOR_CLASSES[simulator], name))
        with patch("gpl_tasks.sims.base.require_simulator"):
            super().__init__(**options)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.expert_mode = None
        return self._sample_observation(), {}

    def step(self, action):
        self.actions.append(np.array(action))
        self.step_count += 1
        is_success = self.step_count == STEP_LIMIT
        info = {"is_success": is_success, "executed_mode": self.expert_mode}
        return self._sample_observation(), 0.0, is_success, False, info

    def expert(self, mode):
        self.expert_mode = mode
        return np.full(self.action_space.shape, self.plan(mode)[0])

    def plan(self, mode):
        return np.array([0.5 if mode == "left" else -0.5], np.float32)

    def _sample_observation(self):
        observation = {}
        for key, (height, width) in self.cameras.items():
            blocks = self.np_random.integers(256, size=(4, 4, 3), dtype=np.uint8)
            observation[key] = blocks.repeat(height // 4, axis=0).repeat(width // 4, axis=1)
        state = self.np_random.normal(STATE_MEANS[self.simulator], STATE_STDS[self.simulator])
        observation[STATE] = state.astype(np.float32)
        self.observations.append(observation)
        return self._store_observation(observation)


def write_checkpoint(
    directory, state_means, action_size, cameras, *, base="pi0-nano", image_shape=(256, 256), execute=50
):
    """Write a nano with these features and a chunk of 50. A state dimension whose mean is 0 is constant."""
    copy_base(base, directory)
    features = {key: {"type": "VISUAL", "shape": [3, *image_shape]} for key in cameras}
    features[STATE] = {"type": "STATE", "shape": [len(state_means)]}
    config_fields = {
        "input_features": features,
        "output_features": {ACTION: {"type": "ACTION", "shape": [action_size]}},
        "chunk_size": 50,
        "n_action_steps": execute,
    }
    edit_json(directory / "config.json", lambda config: config.update(config_fields))

    moments = {
        STATE: (state_means, 0.1 * np.abs(state_means)),
        ACTION: (np.zeros(action_size), np.full(action_size, 0.5)),
    }
    statistics = {}
    for key, (means, stds) in moments.items():
        values_by_name = {"mean": means, "std": stds, "q01": means - 2 * stds, "q99": means + 2 * stds}
        statistics |= {f"{key}.{name}": torch.tensor(values).float() for name, values in values_by_name.items()}
    for path in directory.glob("policy_*normalizer_processor.safetensors"):
        save_file(statistics, path)
    return directory


for simulator_name in SIMULATOR_CLASSES:
    gym.register(
        f"mock-{simulator_name}",
        MockSimulatorEnv,
        max_episode_steps=STEP_LIMIT,
        disable_env_checker=True,
        kwargs={"simulator": simulator_name},
    )
