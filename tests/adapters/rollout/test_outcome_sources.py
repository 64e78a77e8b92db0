"""The values of `--strategy.mark`."""

from types import SimpleNamespace

import pytest
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.rewards.classifier.configuration_classifier import RewardClassifierConfig
from lerobot.rewards.classifier.modeling_classifier import Classifier
from lerobot.rewards.classifier.processor_classifier import make_classifier_processor
from transformers import ResNetConfig, ResNetModel

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.rollout.outcome_sources import make_outcome_source
from support.constants import CAMERA

REAL_ROBOT = SimpleNamespace()


def save_constant_classifier(directory, logit):
    """Save a small reward classifier whose output is dominated by `logit`, and return its path."""
    encoder_config = ResNetConfig(embedding_size=4, hidden_sizes=[4] * 3, depths=[1] * 3)
    ResNetModel(encoder_config).save_pretrained(directory / "encoder")
    config = RewardClassifierConfig(
        model_name=str(directory / "encoder"),
        input_features={CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 64, 64))},
        num_cameras=1,
    )
    model = Classifier(config)
    model.classifier_head[-1].bias.data[:] = logit
    preprocessor, _ = make_classifier_processor(model.config)
    model.save_pretrained(directory / "model")
    preprocessor.save_pretrained(directory / "model")
    return str(directory / "model")


@pytest.mark.parametrize(("logit", "expected_score"), [(-100, 0), (100, 1)])
def test_reward_classifier_scores_an_observation(tmp_path, make_observation, logit, expected_score):
    source = save_constant_classifier(tmp_path, logit)
    predict_outcome = make_outcome_source(source, REAL_ROBOT, [CAMERA])
    assert predict_outcome(make_observation()) == expected_score


def test_reward_classifier_requires_its_cameras(tmp_path):
    source = save_constant_classifier(tmp_path, logit=0)
    with pytest.raises(gpl.Refusal, match="the robot has top"):
        make_outcome_source(source, REAL_ROBOT, ["top"])


def test_real_robot_defaults_to_the_operator_and_rejects_the_simulator():
    assert make_outcome_source("auto", REAL_ROBOT, [CAMERA]) is None
    with pytest.raises(gpl.Refusal, match="needs a simulated robot"):
        make_outcome_source("simulator", REAL_ROBOT, [CAMERA])
