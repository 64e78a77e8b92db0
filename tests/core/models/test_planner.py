"""Each head learns a small problem, and is steered in it.

The context holds a position. The plan's x is that position minus or plus 1, by mode, and its y is Gaussian noise.
"""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gpl.backbone import Context
from gpl.config import HeadConfig
from gpl.data.trajectory import DemoTrajectory
from gpl.errors import RequestError
from gpl.models.heads import HeadInputs
from gpl.models.planner import Planner
from gpl.nn.loop import run_training
from gpl.nn.normalization import Normalizer
from gpl.nn.rng import make_generator, seed_initialization
from gpl.plans.space import PlanSpace
from gpl.requests.constraint import PlanConstraint

TASK = "task"
SPACE = PlanSpace(
    about="",
    names=("x", "y"),
    scale=Normalizer(center=(0, 0), spread=(1, 1)),
    varying=(0, 1),
    modes=("left", "right"),
    tasks=(TASK,),
)
Y_STD = 0.2
BATCH_SIZE = 128
FLOW_STEP_COUNT = 700
BASELINE_STEP_COUNT = 300
SCENE_COUNT = 20
DRAW_COUNT = 32
FLOW_HEADS = ["mode-first", "plain"]


class Samples(NamedTuple):
    """Each field has the shape [scene, draw]."""

    x_offsets: torch.Tensor  # from the scene's position
    y_values: torch.Tensor
    modes: torch.Tensor


def make_context(positions):
    """Return one image token and one prompt token, each of which holds the position."""
    token = torch.stack([positions, torch.ones_like(positions)], dim=-1)
    tokens = token[:, None].expand(-1, 2, -1)
    return Context(tokens, torch.ones(len(positions), 2, dtype=torch.bool))


def build_planner(kind):
    backbone = SimpleNamespace(context_width=2, patches=1)
    interface = SimpleNamespace(used_cameras=["front"], state=["joint"], action=["joint"])
    planner = Planner(HeadConfig(kind=kind, width=64), SPACE, backbone, interface)
    planner.prior.fit_frequencies(np.zeros(2, int), np.arange(2))
    planner.slopes[:, 0, 0] = 1
    planner.offsets[:, 0] = torch.tensor([-1, 1])
    return planner


@cache
@seed_initialization(0)
def train_planner(kind):
    planner = build_planner(kind)
    task_indices = torch.zeros(BATCH_SIZE, dtype=torch.long)

    def compute_losses(step, generator):
        positions = torch.rand(BATCH_SIZE) - 0.5
        modes = torch.randint(2, (BATCH_SIZE, 1))
        x_values = positions + 2 * modes[:, 0] - 1
        y_values = Y_STD * torch.randn(BATCH_SIZE)
        plans = torch.stack([x_values, y_values], dim=-1)[:, None]
        context = make_context(positions)
        estimates = planner.estimate_plans(context, planner.summary(context), None, task_indices)
        head_noise = planner.head.sample_noise(BATCH_SIZE, generator)
        classifier_noise = planner.classifier.sample_noise(BATCH_SIZE, generator)
        return {
            "head": planner.head.compute_loss(HeadInputs(context, estimates), plans, modes, head_noise),
            "classifier": planner.classifier.compute_loss(context, plans, modes, classifier_noise),
        }

    weights = dict(planner.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-2, fused=True)
    step_count = FLOW_STEP_COUNT if kind in FLOW_HEADS else BASELINE_STEP_COUNT
    run_training(compute_losses, weights, [optimizer], step_count, kind)
    return planner


def sample_scenes(kind, allowed_modes=(0, 1), steering=0.0, limits=(), costs=()):
    positions = torch.linspace(-0.4, 0.4, SCENE_COUNT)
    constraint = PlanConstraint("", frozenset(allowed_modes), limits, costs)
    plans, modes = train_planner(kind).sample_plans(
        make_context(positions),
        state=None,
        tasks=[TASK] * SCENE_COUNT,
        constraints=[constraint] * SCENE_COUNT,
        draw_count=DRAW_COUNT,
        steering=steering,
        generators=[make_generator(scene) for scene in range(SCENE_COUNT)],
    )
    return Samples(plans[..., 0] - positions[:, None], plans[..., 1], modes)


def compute_fraction_near(values, target):
    is_near = (values - target).abs() < 0.25
    return is_near.float().mean().item()


@pytest.mark.parametrize("kind", FLOW_HEADS)
def test_a_flow_head_samples_both_modes_with_their_variance(kind):
    x_offsets, y_values, modes = sample_scenes(kind)
    assert compute_fraction_near(x_offsets, -1) > 0.35
    assert compute_fraction_near(x_offsets, 1) > 0.35
    assert compute_fraction_near(x_offsets.abs(), 1) > 0.9
    is_labeled_correctly = modes == (x_offsets > 0)
    assert is_labeled_correctly.float().mean() > 0.95
    assert 0.6 * Y_STD < y_values.std() < 1.3 * Y_STD


def test_regression_predicts_the_mean_of_the_modes():
    assert compute_fraction_near(sample_scenes("regression").x_offsets, 0) == 1


def test_winner_take_all_predicts_one_valid_plan():
    x_offsets = sample_scenes("winner-take-all").x_offsets
    assert compute_fraction_near(x_offsets.abs(), 1) > 0.8
    assert x_offsets.std(dim=1).max() == 0


@pytest.mark.parametrize(("mode", "expected_offset"), [(0, -1), (1, 1)])
def test_classifier_guidance_alone_steers_the_plain_head(mode, expected_offset):
    unguided = sample_scenes("plain", [mode], steering=0.0)
    guided = sample_scenes("plain", [mode], steering=1.0)
    assert compute_fraction_near(unguided.x_offsets, expected_offset) < 0.65
    assert compute_fraction_near(guided.x_offsets, expected_offset) > 0.85


@pytest.mark.parametrize("kind", FLOW_HEADS)
@pytest.mark.parametrize("cost_scale", [1e-3, 1e4])
def test_a_cost_shifts_samples_within_their_distribution_at_any_scale(kind, cost_scale):
    samples = sample_scenes(kind, steering=4.0, costs=(lambda plans: cost_scale * plans[:, 1],))
    assert -2 * Y_STD < samples.y_values.mean() < -0.5 * Y_STD
    assert compute_fraction_near(samples.x_offsets.abs(), 1) > 0.9


def test_a_limit_outside_the_distribution_is_left_unsatisfied():
    samples = sample_scenes("mode-first", steering=4.0, limits=(lambda plans: 2 - plans[:, 1],))
    assert samples.y_values.max() < 1.2


def test_an_unknown_task_has_index_minus_one_and_every_mode():
    planner = build_planner("mode-first")
    assert planner.get_task_indices([TASK, "unknown"]).tolist() == [0, -1]
    assert planner.get_task_modes("unknown") == [0, 1]


@pytest.mark.parametrize("states", [np.zeros((5, 2)), np.full((5, 1), np.nan)])
def test_classifying_invalid_states_raises(states):
    with pytest.raises(RequestError, match="1 finite numbers"):
        build_planner("mode-first").classify_trajectory(DemoTrajectory(TASK, states))
