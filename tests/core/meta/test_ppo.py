"""Training a meta-policy, on a system with no VLA."""

import numpy as np
import pytest
from stable_baselines3 import PPO

from gpl.errors import ConfigError
from gpl.meta import ppo
from gpl.meta.mdp import play
from gpl.meta.policy import MetaPolicy
from support.meta_systems import PLAN, REACT, Corridor, make_constant_policy

RETURN_TOLERANCE = 0.03


def compute_mean_return(policy):
    return np.mean([result.total for result in play(Corridor(), policy, range(200))])


def select_optimal_option(history, _rng):
    uncertainty, _ = history.signals[-1]
    return PLAN if uncertainty > 0 else REACT


def test_trained_policy_plans_only_under_uncertainty(tmp_path):
    path = tmp_path / "meta.safetensors"
    ppo.train(Corridor(), 10_000, count=16, first_scene=1000).save(path)
    policy = MetaPolicy.load(path, Corridor.signals, ["react", "plan"])

    optimal_return = compute_mean_return(select_optimal_option)
    assert compute_mean_return(policy) == pytest.approx(optimal_return, abs=RETURN_TOLERANCE)
    assert optimal_return > compute_mean_return(make_constant_policy(PLAN)) + 0.4


def test_policy_without_the_uncertainty_input_is_no_better_than_always_planning():
    policy = ppo.train(Corridor(), 4000, count=16, first_scene=1000, without=["Uncertainty"])
    baseline_return = compute_mean_return(make_constant_policy(PLAN))
    assert compute_mean_return(policy) <= baseline_return + RETURN_TOLERANCE


def test_schedules_decay_linearly_and_after_round_follows_each_update(monkeypatch):
    events = []
    update_policy = PPO.train

    def record_update(model):
        update_policy(model)
        learning_rate = model.policy.optimizer.param_groups[0]["lr"]
        events.append((learning_rate, model.ent_coef))

    monkeypatch.setattr(PPO, "train", record_update)
    decision_count = ppo.MIN_ROUND_DECISIONS + 1  # Rounded up to two rounds.
    ppo.train(Corridor(), decision_count, entropy=0.2, after_round=lambda: events.append("after_round"))

    assert events == [
        (ppo.INITIAL_LEARNING_RATE, 0.2),
        "after_round",
        (ppo.INITIAL_LEARNING_RATE / 2, 0.1),
        "after_round",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count"),
        ({"unit": 0}, "unit"),
        ({"without": ["speed"]}, "uncertainty, distance, last option, history"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ppo.train(Corridor(), 1, **arguments)


class RecordingCorridor(Corridor):
    def __init__(self):
        self.seeds = []

    def begin(self, seed):
        self.seeds.append(seed)
        return super().begin(seed)


def test_interrupted_training_resumes_from_its_weights_on_unused_seeds(tmp_path):
    round_count = 20
    decision_count = round_count * ppo.MIN_ROUND_DECISIONS
    options = {"count": 16, "checkpoint": tmp_path / "checkpoint"}
    completed_rounds = []

    def interrupt_before_the_last_round():
        completed_rounds.append(None)
        if len(completed_rounds) == round_count - 1:
            raise KeyboardInterrupt

    interrupted = RecordingCorridor()
    with pytest.raises(KeyboardInterrupt):
        ppo.train(interrupted, decision_count, after_round=interrupt_before_the_last_round, **options)
    resumed = RecordingCorridor()
    policy = ppo.train(resumed, decision_count, after_round=lambda: completed_rounds.append(None), **options)

    assert len(completed_rounds) == round_count
    assert set(interrupted.seeds).isdisjoint(resumed.seeds)
    optimal_return = compute_mean_return(select_optimal_option)
    assert compute_mean_return(policy) == pytest.approx(optimal_return, abs=RETURN_TOLERANCE)
