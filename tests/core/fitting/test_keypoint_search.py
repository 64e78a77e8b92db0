"""Searching for a keypoint and training its heatmap, on synthetic images of a red square."""

import pytest
import torch

from gpl.fitting.heatmap_features import HeatmapFeatures
from gpl.fitting.heatmap_trainer import TrainingFrames, train_heatmap
from gpl.fitting.keypoint_search import MIN_EPISODES, iter_targets, search_positions
from gpl.nn.rng import make_generator

EPISODE_COUNT = 16
IMAGE_SIZE = 64
SQUARE_RADIUS = 3  # pixels
CONTACTS = [[0, 1]]


def list_targets(plans, contacts=CONTACTS):
    episode_count = len(plans)
    states = torch.zeros(episode_count, 1)
    labels = torch.zeros(episode_count, dtype=torch.long)
    return list(iter_targets(plans, states, tasks=labels, modes=labels, contacts=contacts))


def render_squares(pixel_positions):
    images = torch.full((len(pixel_positions), 3, IMAGE_SIZE, IMAGE_SIZE), 40, dtype=torch.uint8)
    for image, (x, y) in zip(images, pixel_positions.tolist(), strict=True):
        rows = slice(y - SQUARE_RADIUS, y + SQUARE_RADIUS)
        columns = slice(x - SQUARE_RADIUS, x + SQUARE_RADIUS)
        image[0, rows, columns] = 230
    return images


@pytest.mark.parametrize(
    "plans",
    [torch.ones(EPISODE_COUNT, 2), torch.eye(MIN_EPISODES - 1, 2)],
    ids=["constant-contact", "too-few-episodes"],
)
def test_uninformative_plans_have_no_target(plans):
    assert list_targets(plans) == []


def test_contacts_that_follow_one_object_have_one_standardized_target():
    positions = torch.rand(EPISODE_COUNT, 2)
    plans = torch.cat([positions, 2 * positions + 1], dim=1)
    (target,) = list_targets(plans, contacts=[[0, 1], [2, 3]])
    assert target.dimensions == [0, 1]
    covariance = target.values.T @ target.values / EPISODE_COUNT
    torch.testing.assert_close(covariance, torch.eye(2))


def test_heatmap_locates_the_object_in_held_out_episodes():
    pixel_positions = torch.randint(16, 48, (EPISODE_COUNT, 2))
    expected_positions = 2 * pixel_positions / IMAGE_SIZE - 1
    (target,) = list_targets(plans=0.3 * expected_positions.flip(1) + 5)
    tokens = torch.zeros(EPISODE_COUNT, 4, 2)
    is_first_frame = torch.ones(EPISODE_COUNT, dtype=torch.bool)
    features = HeatmapFeatures.from_frames(tokens, render_squares(pixel_positions), is_first_frame)
    frames = TrainingFrames(
        episodes=torch.arange(EPISODE_COUNT),
        modes=torch.zeros(EPISODE_COUNT, dtype=torch.long),
        mode_count=1,
    )

    proposed_positions, _ = search_positions(features.values, target, make_generator(0))
    heatmap = train_heatmap(features, frames, target, proposed_positions)
    errors = (heatmap.held_out[:, :2] - expected_positions).norm(dim=1)
    assert errors.max() < 2 * SQUARE_RADIUS / IMAGE_SIZE
