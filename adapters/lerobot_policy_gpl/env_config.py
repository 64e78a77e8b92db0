"""`--env.type=gpl` in LeRobot's commands, which runs any task that `gpl eval` accepts."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from lerobot.envs.configs import EnvConfig

from gpl.task import ACTION, STATE, get_camera_keys, get_feature_names
from lerobot_policy_gpl.envs import make_env_factory

GYM_ID = "lerobot_policy_gpl/task"  # LeRobot's workers import the part before the slash.


@EnvConfig.register_subclass("gpl")
@dataclass
class GPLEnvConfig(EnvConfig):
    """LeRobot's config of a GPL task.

    Attributes:
        task: A name from `gpl tasks`, or a Gymnasium `module:id`.
        fps: The frame rate. The simulated robot uses the task's `render_fps` instead, if it has one.
        shift: The name of one of the task's shifts.
    """

    task: str | None = "two-cubes"
    fps: int = 10
    shift: str | None = None

    @property
    def gym_id(self) -> str:
        return GYM_ID

    @property
    def gym_kwargs(self) -> dict[str, Any]:
        return {"task": self.task, "shift": self.shift}

    def sim_settings(self) -> dict[str, Any]:
        """Add the task's frame rate and dimension names, which LeRobot's simulated robot uses as its joint names."""
        make_env = make_env_factory(self.task or "", self.shift)
        with make_env() as env:
            feature_names = get_feature_names(env)
            fps = env.metadata.get("render_fps", self.fps)
        task_settings = {
            "fps": fps,
            "state_names": tuple(feature_names.get(STATE, ())),
            "action_names": tuple(feature_names.get(ACTION, ())),
        }
        return super().sim_settings() | task_settings


class LeRobotEnvWrapper(gym.ObservationWrapper):
    """Gives a task's observations LeRobot's env keys, and exposes `task_description` on the outermost wrapper."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        spaces = self.observation(dict(env.observation_space))  # type: ignore[call-overload]
        spaces["pixels"] = gym.spaces.Dict(spaces["pixels"])
        self.observation_space = gym.spaces.Dict(spaces)

    @property
    def task_description(self) -> str:
        """The task's instruction."""
        return self.env.get_wrapper_attr("task_description")

    def observation(self, observation: Any) -> dict[str, Any]:
        images = {key.removeprefix("observation.images."): observation[key] for key in get_camera_keys(observation)}
        return {"pixels": images, "agent_pos": observation[STATE]}


def _make_lerobot_env(**options: Any) -> gym.Env:
    make_env = make_env_factory(**options)
    return LeRobotEnvWrapper(make_env())


gym.register(GYM_ID, _make_lerobot_env, order_enforce=False, disable_env_checker=True)
