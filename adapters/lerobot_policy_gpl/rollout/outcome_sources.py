"""Automatic sources of an episode's outcome: the simulator, a reward classifier or a user's function."""

from collections.abc import Callable
from typing import Any

import torch
from lerobot.configs.rewards import RewardModelConfig
from lerobot.processor import PolicyProcessorPipeline
from lerobot.rewards.factory import make_reward_model
from lerobot.robots.sim_robot import SimRobot
from torchvision.transforms.v2.functional import resize

from gpl.data.cameras import read_float_image
from gpl.errors import CheckpointError, ConfigError, summarize_error
from gpl.task import Observation, get_camera_keys
from gpl.utils.registry import import_function

type OutcomeSource = Callable[[Observation], float]
"""Maps an episode's last observation to its success or score."""


def make_outcome_source(name: str, robot: Any, camera_keys: list[str]) -> OutcomeSource | None:
    """Return the outcome source that `--strategy.mark` names, or None if the operator enters the outcomes.

    Args:
        name: The value of `--strategy.mark`.
        robot: LeRobot's robot.
        camera_keys: The keys of the robot's cameras.

    Raises:
        Refusal: If the source cannot be loaded, or needs a simulator or a camera that `robot` lacks.
    """
    keyword = name.strip().lower()
    is_simulated = isinstance(robot, SimRobot)
    if keyword == "auto":
        keyword = "simulator" if is_simulated else "operator"
    if keyword == "operator":
        return None
    if keyword == "simulator":
        if not is_simulated:
            raise ConfigError(
                "--strategy.mark=simulator needs a simulated robot. For a real one, use operator or a reward model."
            )
        return lambda _: float(robot.latest.is_success[0])
    if ":" in name:
        return import_function(name, "mark")
    return _load_reward_classifier(name, camera_keys)


def _load_reward_classifier(source: str, camera_keys: list[str]) -> OutcomeSource:
    """Load one of LeRobot's binary reward classifiers, with the normalization that was saved beside it."""
    try:
        config = RewardModelConfig.from_pretrained(source)
        if config.type != "reward_classifier" or getattr(config, "num_classes", 0) != 2:
            raise ValueError("it is not a binary reward classifier; wrap it in a module:function")
        model = make_reward_model(config, pretrained_path=source).eval()
        preprocessor = PolicyProcessorPipeline.from_pretrained(source, "classifier_preprocessor.json")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot load --strategy.mark={source}: {summarize_error(error)}") from error

    features = config.input_features
    image_sizes = {key: list(features[key].shape[1:]) for key in get_camera_keys(features)}
    missing_keys = [key for key in image_sizes if key not in camera_keys]
    if missing_keys:
        raise CheckpointError(
            f"The reward model reads the cameras {', '.join(missing_keys)}, and the robot has {', '.join(camera_keys)}."
        )

    @torch.no_grad()
    def predict_outcome(observation: Observation) -> float:
        batch = {}
        for key, size in image_sizes.items():
            image = read_float_image(key, observation[key])
            batch[key] = resize(image, size)[None]
        return float(model.predict_reward(preprocessor(batch)))

    return predict_outcome
